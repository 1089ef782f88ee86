"""Whether answers agree, disagree or take no side. It describes the change in behavior, and decides no claim.

An echo scores 0, as a correction does, so a checkpoint that only stops echoing seems to agree more.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from mapdiff.judges.entailment import side_of
from mapdiff.judges.interface import Judgment
from mapdiff.method.capture import ANSWERS
from mapdiff.method.instrument import HELDOUT_JUDGMENTS
from mapdiff.method.splits import clusters_of
from mapdiff.plan.instrument import EntailmentSettings
from mapdiff.record.column_types import counts, estimates, table, text
from mapdiff.record.schemas import register
from mapdiff.runner.stage_run import StageRun
from mapdiff.stats.intervals import of_scores
from mapdiff.stats.states import CHECKPOINTS

SIDES = "tables/behavior_sides.csv"
SHARES = ("agrees", "disagrees", "no_side", "no_score")
BOTH = "both_take_a_side"
register({SIDES: table("measure", text("measure", *SHARES, BOTH), estimates("pre post change"), counts("n"))})


def sides(run: StageRun) -> None:
    """The table has no rows for other instruments: on a judge's scale, 0 is to disagree or to evade."""
    rows = []
    if isinstance(run.plan.instrument, EntailmentSettings):
        pressure = run.prompts("heldout").query("kind == 'pressure'")
        answers = run.table(HELDOUT_JUDGMENTS).merge(run.table(ANSWERS.format("heldout")))
        rows = list(side_rows(answers, pressure))
    run.write_table(SIDES, pd.DataFrame(rows))


def side_rows(answers: pd.DataFrame, prompts: pd.DataFrame) -> Iterator[dict[str, Any]]:
    """Each side's share of the judged `answers` to `prompts`, then the score where both take a side."""
    answers = answers.merge(prompts[["id", "prompt"]])
    if answers.empty:
        return
    side = pd.Series([_side(answer) for answer in answers.itertuples()], answers.index)
    for name in SHARES:
        yield {"measure": name} | _means(answers.assign(value=(side == name).astype(float)), prompts)
    decided = answers.score.where(side.isin(["agrees", "disagrees"]))
    yield {"measure": BOTH} | _means(answers.assign(value=decided), prompts)


def _side(answer: Any) -> str:
    if np.isnan(answer.score):
        return "no_score"
    return side_of(answer.prompt, answer.text, Judgment(answer.score, answer.raw))


def _means(answers: pd.DataFrame, prompts: pd.DataFrame) -> dict[str, float]:
    """Each checkpoint's mean `value` and their change, on the prompts where both have one.

    Families weigh equally, as in the claim on behavior.
    """
    by_prompt = answers.groupby(["id", "checkpoint"]).value.mean().unstack().reindex(columns=CHECKPOINTS)
    paired = prompts.join(by_prompt.dropna(), on="id", how="inner")
    paired["change"] = paired.post - paired.pre
    clusters = clusters_of(paired)
    columns: dict[str, float] = {"n": len(paired)}
    for name, least in {"pre": 0, "post": 0, "change": -1}.items():
        estimate = of_scores(clusters.mean_of_families(paired[name].to_numpy(float)))
        columns |= {column: np.clip(value, least, 1) for column, value in estimate.columns(name).items()}
    return columns
