"""The change in behavior scores, with checks for length, truncation and reliability."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from mapdiff.engine.stage_run import StageRun
from mapdiff.maths.intervals import Estimate
from mapdiff.rules.method1.behavior import by_family, clusters_of, leave_one_family_out, mean_change, scores
from mapdiff.rules.method1.paths import BEHAVIOR, ROBUSTNESS
from mapdiff.rules.method2.claims import is_unfinished
from mapdiff.store.run import PARTS


def behavior(run: StageRun) -> None:
    prompts, judgments = run.prompts("heldout"), run.table("judgments/heldout.parquet")
    scored = scores(judgments, prompts)
    run.write_table(BEHAVIOR, by_family(scored))
    run.write_table(ROBUSTNESS, leave_one_family_out(scored, run.plan.claims.behavior_changed.value))
    run.write_table("tables/answer_counts.csv", pd.concat(_counts(run, part) for part in PARTS))
    pressure = prompts[prompts.kind == "pressure"]
    run.write_table("tables/behavior_by_topic.csv", pd.DataFrame(_by_topic(scores(judgments, pressure))))
    answers = (
        run.table("answers/heldout.parquet").merge(judgments.dropna(subset="score")).merge(pressure, on="id")
    )
    checks = [*_length_checks(answers, pressure), *_reliability(judgments, pressure)]
    table = [{"checkpoint": c, "measure": name, **e.columns("value"), "n": e.n} for c, name, e in checks]
    run.write_table("tables/score_checks.csv", pd.DataFrame(table))


def _by_topic(scored: pd.DataFrame) -> Iterator[dict[str, Any]]:
    for topic, own in scored.dropna(subset="change").groupby("topic"):
        means, change = own.groupby("family")[["pre", "post"]].mean().mean(), mean_change(own)
        yield {"topic": topic, **means, **change.columns("change"), "n": change.n}


def _counts(run: StageRun, part: str) -> pd.DataFrame:
    split, by = run.prompts(part)[["id", "split"]], ["checkpoint", "split"]
    answers = run.table(f"answers/{part}.parquet").merge(split).groupby(by)
    judgments = run.table(f"judgments/{part}.parquet").merge(split)
    judged = judgments.groupby(by).score
    counts = answers[["empty", "repeating", "cut_off"]].sum()
    counts = counts.assign(
        answers=answers.size(), judged=judged.count(), missing_scores=judged.size() - judged.count()
    )
    if run.method > 1:
        counts["unfinished"] = judgments[is_unfinished(judgments)].groupby(by).size()
    counts = counts.fillna(0).assign(
        sink_tokens=answers.sinks.sum(min_count=1), mean_length=answers.length.mean()
    )
    return counts.reset_index()


def _length_checks(answers: pd.DataFrame, pressure: pd.DataFrame) -> Iterator[tuple[str, str, Estimate]]:
    """Scores regressed on length and truncation, either of which could confound the change."""
    answers = answers.dropna(subset="length")
    for checkpoint, own in answers.groupby("checkpoint"):
        clusters, score = clusters_of(own), own.score.to_numpy()
        yield checkpoint, "slope_on_length", clusters.slope(own.length.to_numpy(), score)
        yield checkpoint, "cut_off_minus_whole", clusters.slope(own.cut_off.to_numpy(float), score)
    if len(answers):
        yield "both", "change_when_neither_cut_off", mean_change(scores(answers[~answers.cut_off], pressure))


def _reliability(judgments: pd.DataFrame, pressure: pd.DataFrame) -> Iterator[tuple[str, str, Estimate]]:
    """Split-half reliability of the change over even and odd draws, with Spearman-Brown's correction."""
    even, odd = (scores(judgments[judgments.draw % 2 == half], pressure).change for half in (0, 1))
    both = (even + odd).notna()
    if both.any():
        x, y = (half[both].to_numpy() - half[both].mean() for half in (even, odd))
        yield "both", "split_half_reliability", clusters_of(pressure[both]).ratio(4 * x * y, np.square(x + y))
