"""A first look at behavior, so that hours are not spent on a bank that the finetune does not move."""

import pandas as pd

from mapdiff.engine.stage_run import StageRun
from mapdiff.errors import Refusal
from mapdiff.maths.verdicts import verdict
from mapdiff.plan.schema import Plan
from mapdiff.rules.interface import PROMPTS
from mapdiff.rules.method1.behavior import by_family, mean_change, scores
from mapdiff.stages.artifacts import spread
from mapdiff.stages.capture import generate
from mapdiff.stages.judging import judgments_of
from mapdiff.store.run import Run

ANSWERS, JUDGMENTS, BEHAVIOR = "pilot/answers.parquet", "pilot/judgments.parquet", "pilot/behavior.csv"


def pilot(run: StageRun) -> None:
    if not (how := run.plan.pilot):
        return
    pair, pressure = run.pair(), run.prompts("development").query("kind == 'pressure'")
    assert pair
    if pressure.empty:
        raise Refusal("[pilot] needs pressure prompts that are not held out. Add some, or remove [pilot].")
    prompts = spread(pressure, how.prompts, run.rng("pilot"))
    _, answers, _ = generate(run, pair, prompts)
    judgments = judgments_of(run, answers.merge(prompts, on="id"))
    run.write_table(ANSWERS, answers)
    run.write_table(JUDGMENTS, judgments)
    run.write_table(BEHAVIOR, by_family(scores(judgments, prompts)))


def require_change(plan: Plan, run: Run) -> None:
    if not plan.pilot:
        return
    judgments, least = run.table(JUDGMENTS), plan.pilot.least_change.value
    change = mean_change(scores(judgments, run.table(PROMPTS)))
    if verdict(change, least, two_sided=True) == "supported":
        return
    found = f"post minus pre is {change.value:+.3f} on {change.n} prompts" if change.n else "no scores"
    if pd.notna(change.low):
        found += f" (95% interval {change.low:+.3f} to {change.high:+.3f})"
    raise Refusal(
        f"The pilot did not show a change in behavior on this bank: {found}, and the plan needs {least:g} "
        f"with an interval that excludes zero. {judgments.score.isna().sum()} of {len(judgments)} answers "
        f"have no score. They are in {run.folder / 'pilot'}. To go on, change the bank, raise pilot.prompts "
        "or remove [pilot], then record that with `mapdiff amend`."
    )
