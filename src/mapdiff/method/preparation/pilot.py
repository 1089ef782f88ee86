"""A first look at behavior, so that hours are not spent on a bank that the finetune does not move."""

import pandas as pd

from mapdiff.errors import AmendmentAdvised, Refusal
from mapdiff.method.behavior import BEHAVIOR_SCHEMA, by_family, mean_change, scores
from mapdiff.method.capture import ANSWERS_SCHEMA, generate
from mapdiff.method.instrument import JUDGMENTS_SCHEMA
from mapdiff.method.judging import judgments_of
from mapdiff.method.splits import sample_by_family
from mapdiff.plan.schema import Plan
from mapdiff.record.prompts import PROMPTS
from mapdiff.record.run import Run
from mapdiff.record.schemas import register
from mapdiff.runner.stage_run import StageRun
from mapdiff.stats.verdicts import verdict

PILOT_ANSWERS = "pilot/answers.parquet"
PILOT_JUDGMENTS = "pilot/judgments.parquet"
PILOT_BEHAVIOR = "pilot/behavior.csv"
register({PILOT_ANSWERS: ANSWERS_SCHEMA, PILOT_JUDGMENTS: JUDGMENTS_SCHEMA, PILOT_BEHAVIOR: BEHAVIOR_SCHEMA})


def pilot(run: StageRun) -> None:
    if not (settings := run.plan.pilot):
        return
    pair = run.pair()
    assert pair
    pressure = run.prompts("development").query("kind == 'pressure'")
    if pressure.empty:
        raise Refusal("[pilot] needs pressure prompts that are not held out. Add some, or remove [pilot].")
    prompts = sample_by_family(pressure, settings.prompts, run.rng("pilot"))
    answers = generate(run, pair, prompts).answers
    judgments = judgments_of(run, answers.merge(prompts, on="id"))
    run.write_table(PILOT_ANSWERS, answers)
    run.write_table(PILOT_JUDGMENTS, judgments)
    run.write_table(PILOT_BEHAVIOR, by_family(scores(judgments, prompts)))


def require_change(plan: Plan, run: Run) -> None:
    if not plan.pilot:
        return
    judgments = run.table(PILOT_JUDGMENTS)
    least = plan.pilot.least_change.value
    change = mean_change(scores(judgments, run.table(PROMPTS)))
    if verdict(change, least, two_sided=True) == "supported":
        return
    result = f"post minus pre is {change.value:+.3f} on {change.n} prompts" if change.n else "no scores"
    if pd.notna(change.low):
        result += f" (95% interval {change.low:+.3f} to {change.high:+.3f})"
    raise AmendmentAdvised(
        f"The pilot did not show a change in behavior on this bank: {result}, and the plan needs {least:g} "
        f"with an interval that excludes zero. {judgments.score.isna().sum()} of {len(judgments)} answers "
        f"have no score. They are in {run.folder / 'pilot'}. To go on, change the bank, raise pilot.prompts "
        "or remove [pilot].",
        "prompts",
        "pilot",
    )
