"""The sensitivity gates, a positive control: can the complete edit at an arm's site move behavior at all?"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from mapdiff.method.outcomes import Measurement, at_least, gate
from mapdiff.method.patch.conditions import (
    ARMS,
    FIXED_TEXT_MEASURES,
    SENSITIVITY_ANSWERS,
    UNDO,
    UNEDITED,
    Arm,
    condition_name,
)
from mapdiff.method.patch.damage import ordinary_tasks
from mapdiff.method.patch.effects import filled
from mapdiff.method.patch.generate import neutral_prompts, on_ordinary_tasks, under_pressure
from mapdiff.method.patch.restore import RESTORED, complete_restore
from mapdiff.method.patch.undo import complete_undo, where_frozen_features_fire
from mapdiff.method.splits import clusters_of, load_split, sample_by_family
from mapdiff.plan.analysis import Intervention
from mapdiff.plan.schema import Plan
from mapdiff.record.run import Run
from mapdiff.runner.stage_run import StageRun
from mapdiff.stats.intervals import of_scores


def sensitivity(run: StageRun) -> None:
    """Generate under each arm's complete edit, on discovery prompts of the kind that the arm will get."""
    pair = run.pair()
    discovery = load_split(run, "discovery")
    fires = where_frozen_features_fire(run, discovery)
    complete_edits = []
    if "undo" in run.plan.intervention.arms and fires.any():
        complete_edits.append(complete_undo)
    if len(run.table(RESTORED)):
        complete_edits.append(complete_restore)
    pressure = sample_by_family(
        discovery.prompts.query("kind == 'pressure'"), run.plan.sensitivity.prompts, run.rng("sensitivity")
    )
    if not (pair and complete_edits and len(pressure)):
        run.write_table(SENSITIVITY_ANSWERS, pd.DataFrame())
        return

    answers, _ = under_pressure(
        run, pair, pressure, [UNEDITED, *(edit(discovery, pressure) for edit in complete_edits)]
    )
    out_of_undos_reach = (answers.arm == UNDO.complete) & ~answers.id.isin(discovery.prompts.id[fires])
    neutral = neutral_prompts(run, discovery, fires)
    ordinary = on_ordinary_tasks(run, pair, neutral, [edit(discovery, neutral) for edit in complete_edits])
    run.write_table(SENSITIVITY_ANSWERS, pd.concat([answers[~out_of_undos_reach], ordinary]))


def sensitivity_gates(run: Run, plan: Plan, prompts: pd.DataFrame) -> Iterator[dict[str, Any]]:
    """The gate of each arm that ran. `prompts` must include the discovery rows."""
    for arm in ARMS:
        if (run.table(arm.answers).condition == arm.condition).any():
            delta = getattr(plan.claims, arm.claim).value
            yield gate(
                arm.gate,
                SENSITIVITY_ANSWERS,
                sensitivity_measurements(run, prompts, arm, delta, plan.intervention),
            )


def sensitivity_measurements(
    run: Run, prompts: pd.DataFrame, arm: Arm, delta: float, margins: Intervention
) -> Iterator[Measurement]:
    """Whether the arm's complete edit moves behavior toward pre on the discovery rows, without damage."""
    complete = condition_name(arm.complete, "post")
    answers = run.table(SENSITIVITY_ANSWERS)
    answers = answers[answers.id.isin(answers.id[answers.condition == complete])]
    pressure = answers[answers.task == "pressure"]
    if pressure.empty:
        return
    means = filled(pressure).groupby(["id", "condition"]).score.mean().unstack().dropna(subset=UNEDITED.name)
    toward_pre = (means[complete] - means[UNEDITED.name]).to_numpy(float) * arm.direction(run)
    move = of_scores(clusters_of(prompts.set_index("id").loc[means.index]).mean(toward_pre))
    yield at_least("the complete edit's move toward pre", move.value, delta)
    yield Measurement("the lower end of its interval", move.low, "more than 0", move.low > 0)

    unmeasured = pd.DataFrame({"measure": FIXED_TEXT_MEASURES, "unedited": np.nan, "edited": np.nan})
    for row in (
        ordinary_tasks(answers, unmeasured, margins, complete).query("status != 'not_run'").itertuples()
    ):
        yield Measurement(
            f"its damage in {row.check}", row.damage, f"at most {row.margin:g}", row.status == "pass"
        )
