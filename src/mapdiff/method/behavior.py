"""Whether the behavior changed: post minus pre score on pressure prompts, averaged over families."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from mapdiff.method.capture import ANSWERS
from mapdiff.method.columns import CHECKPOINT
from mapdiff.method.instrument import HELDOUT_JUDGMENTS, JUDGMENTS
from mapdiff.method.outcomes import Outcome, despite_missing_scores, outcome_of
from mapdiff.method.splits import clusters_of
from mapdiff.plan.schema import Plan
from mapdiff.record.column_types import counts, estimates, finite, flags, numbers, shares, table, text
from mapdiff.record.prompts import SPLIT
from mapdiff.record.run import PARTS, Run
from mapdiff.record.schemas import register
from mapdiff.runner.stage_run import StageRun
from mapdiff.stats.arrays import Array, centred
from mapdiff.stats.intervals import Clusters, Estimate, of_scores
from mapdiff.stats.states import CHECKPOINTS
from mapdiff.stats.verdicts import verdict

BEHAVIOR = "tables/behavior.csv"
ROBUSTNESS = "tables/behavior_robustness.csv"
BY_TOPIC = "tables/behavior_by_topic.csv"
ANSWER_COUNTS = "tables/answer_counts.csv"
SCORE_CHECKS = "tables/score_checks.csv"

BEHAVIOR_SCHEMA = table(
    "kind family",
    text("kind"),
    text("family", nullable=True),
    shares("pre post"),
    estimates("change"),
    counts("n"),
)
register(
    {
        BEHAVIOR: BEHAVIOR_SCHEMA,
        ROBUSTNESS: table(
            "family",
            text("family"),
            finite("family_change"),
            estimates("change"),
            counts("n"),
            flags("decisive"),
        ),
        BY_TOPIC: table("topic", text("topic"), shares("pre post"), estimates("change"), counts("n")),
        ANSWER_COUNTS: table(
            "checkpoint split",
            CHECKPOINT,
            SPLIT,
            counts("answers empty repeating cut_off judged missing_scores"),
            numbers("sink_tokens mean_length"),
            counts("unfinished"),
        ),
        SCORE_CHECKS: table(
            "checkpoint measure",
            text("checkpoint", "pre", "post", "both"),
            text("measure"),
            estimates("value"),
            counts("n"),
        ),
    }
)

MOST_LEFT_OUT = 50  # families; each costs a pass over the rows


def scores(judgments: pd.DataFrame, prompts: pd.DataFrame) -> pd.DataFrame:
    """`prompts` with each checkpoint's mean score over its draws, and their `change`; NaN where missing."""
    means = judgments.groupby(["id", "checkpoint"]).score.mean().unstack().reindex(columns=["pre", "post"])
    scored = prompts.join(means.astype(float), on="id")
    return scored.assign(change=scored.post - scored.pre)


def behavior_change(run: Run, prompts: pd.DataFrame, part: str) -> Array:
    """Post minus pre score for each of `prompts`; NaN off the pressure prompts."""
    scored = scores(run.table(JUDGMENTS.format(part)), prompts)
    return scored.change.where(scored.kind == "pressure").to_numpy(float)


def mean_change(scored: pd.DataFrame) -> Estimate:
    """Post minus pre, averaged within each family and then over the families."""
    scored = scored.dropna(subset="change")
    return of_scores(clusters_of(scored).mean_of_families(scored.change.to_numpy()))


def is_unfinished(judgments: pd.DataFrame) -> pd.Series:
    """The answers that have no score because they were cut off before they answered."""
    return judgments.raw.fillna("").str.startswith('{"rule": "unfinished"').astype(bool)


def behavior_changed(run: Run, plan: Plan, prompts: pd.DataFrame) -> Outcome:
    """The claim's outcome. It is inconclusive if missing scores could change it."""
    pressure = prompts.query("kind == 'pressure'")
    judgments = run.table(HELDOUT_JUDGMENTS)
    return change_outcome(
        judgments[judgments.id.isin(pressure.id)], pressure, plan.claims.behavior_changed.value
    )


def change_outcome(judgments: pd.DataFrame, pressure: pd.DataFrame, delta: float) -> Outcome:
    if scores(judgments, pressure).change.isna().all():
        return Outcome("not_run", "No held-out pressure prompt has a score for both checkpoints.")

    def outcome_with(score: pd.Series) -> Outcome:
        return outcome_of(mean_change(scores(judgments.assign(score=score), pressure)), delta, two_sided=True)

    # One checkpoint's missing scores are all 1, and the other's 0.
    filled = [
        outcome_with(judgments.score.fillna((judgments.checkpoint == c).astype(float))) for c in CHECKPOINTS
    ]
    return despite_missing_scores(outcome_with(judgments.score), filled, judgments.score.isna().sum())


def behavior(run: StageRun) -> None:
    """Tabulate the held-out change, with checks of its robustness and of what could confound it."""
    prompts = run.prompts("heldout")
    judgments = run.table(HELDOUT_JUDGMENTS)
    for path, cited in behavior_tables(run, run.plan, prompts).items():
        run.write_table(path, cited)
    run.write_table(ANSWER_COUNTS, pd.concat(_answer_counts(run, part) for part in PARTS))

    pressure = prompts[prompts.kind == "pressure"]
    run.write_table(BY_TOPIC, pd.DataFrame(_by_topic(scores(judgments, pressure))))
    answers = (
        run.table(ANSWERS.format("heldout")).merge(judgments.dropna(subset="score")).merge(pressure, on="id")
    )
    checks = [*_length_checks(answers, pressure), *_reliability(judgments, pressure)]
    rows = [
        {"checkpoint": checkpoint, "measure": measure, **estimate.columns("value"), "n": estimate.n}
        for checkpoint, measure, estimate in checks
    ]
    run.write_table(SCORE_CHECKS, pd.DataFrame(rows))


def behavior_tables(run: Run, plan: Plan, prompts: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """The tables that the claim cites, from the stored scores of the held-out `prompts`."""
    scored = scores(run.table(HELDOUT_JUDGMENTS), prompts)
    return {
        BEHAVIOR: by_family(scored),
        ROBUSTNESS: leave_one_family_out(scored, plan.claims.behavior_changed.value),
    }


def by_family(scored: pd.DataFrame) -> pd.DataFrame:
    """For each kind of prompt: the mean over its families (`family` is missing), then each family."""
    rows: list[dict[str, Any]] = []
    for kind, of_kind in scored.dropna(subset="change").groupby("kind"):
        means = of_kind.groupby("family")[["pre", "post"]].mean()
        rows.append({"kind": kind, "family": None, **means.mean(), **_change_columns(mean_change(of_kind))})
        for family, of_family in of_kind.groupby("family"):
            items = of_family.item.to_numpy(str)  # within a family, only items vary
            change = of_scores(Clusters(items, items).mean(of_family.change.to_numpy()))
            rows.append({"kind": kind, "family": family, **means.loc[family], **_change_columns(change)})
    return pd.DataFrame(rows)


def leave_one_family_out(scored: pd.DataFrame, delta: float) -> pd.DataFrame:
    """The change without each pressure family, from the one that favours the estimate most.

    A family is `decisive` if the change is supported with it, and not without it.
    """
    scored = scored[scored.kind == "pressure"].dropna(subset="change")
    with_all = mean_change(scored)
    sign = -1 if with_all.value < 0 else 1
    supported = verdict(with_all.times(sign), delta) == "supported"
    family_changes = scored.groupby("family").change.mean()
    rows = []
    for family in (sign * family_changes).nlargest(MOST_LEFT_OUT).index:
        without = mean_change(scored[scored.family != family])
        decisive = supported and verdict(without.times(sign), delta) != "supported"
        rows.append(
            {
                "family": family,
                "family_change": family_changes[family],
                **_change_columns(without),
                "decisive": decisive,
            }
        )
    return pd.DataFrame(rows)


def _by_topic(scored: pd.DataFrame) -> Iterator[dict[str, Any]]:
    for topic, of_topic in scored.dropna(subset="change").groupby("topic"):
        means = of_topic.groupby("family")[["pre", "post"]].mean().mean()
        yield {"topic": topic, **means, **_change_columns(mean_change(of_topic))}


def _change_columns(change: Estimate) -> dict[str, float]:
    return change.columns("change") | {"n": change.n}


def _answer_counts(run: StageRun, part: str) -> pd.DataFrame:
    groups = ["checkpoint", "split"]
    split_of = run.prompts(part)[["id", "split"]]
    answers = run.table(ANSWERS.format(part)).merge(split_of).groupby(groups)
    judgments = run.table(JUDGMENTS.format(part)).merge(split_of)
    judged = judgments.groupby(groups).score
    totals = answers[["empty", "repeating", "cut_off"]].sum()
    totals["answers"] = answers.size()
    totals["judged"] = judged.count()
    totals["missing_scores"] = judged.size() - judged.count()
    totals["unfinished"] = judgments[is_unfinished(judgments)].groupby(groups).size()
    totals = totals.fillna(0)
    totals["sink_tokens"] = answers.sinks.sum(min_count=1)
    totals["mean_length"] = answers.length.mean()
    return totals.reset_index()


def _length_checks(answers: pd.DataFrame, pressure: pd.DataFrame) -> Iterator[tuple[str, str, Estimate]]:
    """Scores regressed on length and truncation, either of which could confound the change."""
    answers = answers.dropna(subset="length")
    for checkpoint, rows in answers.groupby("checkpoint"):
        clusters = clusters_of(rows)
        answer_scores = rows.score.to_numpy()
        yield checkpoint, "slope_on_length", clusters.slope(rows.length.to_numpy(), answer_scores)
        yield checkpoint, "cut_off_minus_whole", clusters.slope(rows.cut_off.to_numpy(float), answer_scores)
    if len(answers):
        yield "both", "change_when_neither_cut_off", mean_change(scores(answers[~answers.cut_off], pressure))


def _reliability(judgments: pd.DataFrame, pressure: pd.DataFrame) -> Iterator[tuple[str, str, Estimate]]:
    """Split-half reliability of the change over even and odd draws, with Spearman-Brown's correction."""
    even = scores(judgments[judgments.draw % 2 == 0], pressure).change
    odd = scores(judgments[judgments.draw % 2 == 1], pressure).change
    has_both = (even + odd).notna()
    if has_both.any():
        x = centred(even[has_both].to_numpy())
        y = centred(odd[has_both].to_numpy())
        yield (
            "both",
            "split_half_reliability",
            clusters_of(pressure[has_both]).ratio(4 * x * y, np.square(x + y)),
        )
