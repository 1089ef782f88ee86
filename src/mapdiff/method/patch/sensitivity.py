"""The sensitivity gates, a positive control: can an arm's complete edit reverse the change at all?"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from mapdiff.method.outcomes import Measurement, at_least, gate
from mapdiff.method.patch.conditions import ARMS, RESTORE, UNDO, Arm, Condition
from mapdiff.method.patch.damage import ordinary_tasks
from mapdiff.method.patch.generate import neutral_prompts, on_ordinary_tasks, pressure_prompts, under_pressure
from mapdiff.method.patch.restore import complete_restore, load_restored
from mapdiff.method.patch.reversal import Reversal
from mapdiff.method.patch.undo import complete_undo, load_undo
from mapdiff.method.splits import load_split
from mapdiff.plan.schema import Plan
from mapdiff.record.run import Run
from mapdiff.runner.stage_run import StageRun


def sensitivity(run: StageRun) -> None:
    """Generate under each arm's complete edit, on discovery prompts."""
    pair = run.pair()
    discovery = load_split(run, "discovery")
    complete_edits: dict[Arm, Callable[[pd.DataFrame], Condition]] = {}
    if "undo" in run.plan.intervention.arms and load_undo(run):
        complete_edits[UNDO] = lambda prompts: complete_undo(len(prompts))
    if load_restored(run) is not None:
        complete_edits[RESTORE] = partial(complete_restore, discovery)
    pressure = pressure_prompts(run, discovery, run.plan.sensitivity.prompts)
    neutral = neutral_prompts(run, discovery, np.ones(len(discovery.prompts), bool))

    tables = {}
    for arm, condition_for in complete_edits.items() if len(pressure) and pair else ():
        assert pair
        answers, _ = under_pressure(run, pair, pressure, [condition_for(pressure)])
        tables[arm] = pd.concat([answers, on_ordinary_tasks(run, pair, neutral, condition_for(neutral))])
    for arm in ARMS:
        run.write_table(arm.sensitivity, tables.get(arm, pd.DataFrame()))


def sensitivity_gates(run: Run, plan: Plan, prompts: pd.DataFrame) -> Iterator[dict[str, Any]]:
    """The gate of each arm that ran. `prompts` must include the discovery rows."""
    for arm in ARMS:
        if (run.table(arm.answers).condition == arm.name).any():
            yield gate(arm.gate, arm.sensitivity, sensitivity_measurements(run, plan, prompts, arm))


def sensitivity_measurements(run: Run, plan: Plan, prompts: pd.DataFrame, arm: Arm) -> Iterator[Measurement]:
    """Whether the arm's complete edit reverses δ of the change on the discovery rows, without damage."""
    answers = run.table(arm.sensitivity)
    if answers.empty:
        return
    share = Reversal(answers, prompts).share(arm.complete)
    yield at_least(
        "the share that the complete edit reverses", share.value, getattr(plan.claims, arm.claim).value
    )
    yield Measurement("the lower end of its interval", share.low, "more than 0", share.low > 0)
    checks = ordinary_tasks(answers, pd.DataFrame(), plan.intervention, arm.complete)
    for row in checks[checks.status != "not_run"].itertuples():
        yield Measurement(
            f"its damage in {row.check}", row.damage, f"at most {row.margin:g}", row.status == "pass"
        )
