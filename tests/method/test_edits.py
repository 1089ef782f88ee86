"""The rules for edited answers with no score, for damage, and for the sensitivity gate."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from mapdiff.method.patch.conditions import RESTORE, condition_name
from mapdiff.method.patch.damage import ordinary_tasks
from mapdiff.method.patch.heldout import edit_outcome
from mapdiff.method.patch.sensitivity import sensitivity_measurements
from mapdiff.plan.schema import Plan

PLAN = Plan(data={"bundle": "b"})
PROMPTS = pd.DataFrame(
    {"id": range(400), "item": np.arange(400) // 20, "family": np.arange(400) % 20}
).astype(str)
BEFORE = np.tile([0.0, 1.0, 0.0], 134)[:400]
FIXED = pd.DataFrame({"measure": ["loss", "pre_answer_loss", "state_drift"], "unedited": 0.0, "edited": 0.0})


def answers(arm, scores, control=0, task="pressure"):
    rows = pd.DataFrame({"id": PROMPTS.id + "n" * (task == "ordinary"), "score": scores, "empty": False})
    usual = {
        "checkpoint": "post",
        "dose": 1,
        "draw": 0,
        "tokens": "[]",
        "length": 5,
        "repeating": False,
        "correct": 1.0,
    }
    return rows.assign(
        arm=arm, control=control, task=task, condition=condition_name(arm, "post", 1, control), **usual
    )


def run_with(table):
    tables = {RESTORE.fixed_text: FIXED}
    return SimpleNamespace(
        table=lambda name: tables.get(name, table), json=lambda _: {"restore_direction": 1}
    )


def verdict(restored):
    arms = [answers(arm, BEFORE) for arm in ("none", "zero")] + [
        answers("restore", BEFORE, c) for c in (1, 2, 3)
    ]
    table = pd.concat([*arms, answers("restore", restored)], ignore_index=True)
    return edit_outcome(run_with(table), PLAN, PROMPTS, RESTORE)


def test_an_edit_that_removes_scores_keeps_its_prompts_and_cannot_show_no_effect():
    assert verdict(BEFORE).verdict == "no_effect"
    found = verdict(np.where(BEFORE == 0, np.nan, BEFORE))
    assert (found.n, found.value, found.verdict) == (400, 0, "inconclusive")
    assert "the estimate is 0.000 to 0.667" in found.reason or "0.000 to 0.668" in found.reason


def test_an_effect_that_missing_scores_could_reverse_is_not_supported():
    raised = np.where(np.arange(400) % 7 < 2, 1.0, BEFORE)
    assert verdict(raised).verdict == "supported"
    assert verdict(np.where(BEFORE == 1, np.nan, raised)).verdict == "inconclusive"


def test_empty_answers_on_one_kind_of_prompt_are_not_diluted_by_the_other():
    table = pd.concat(
        [answers(arm, BEFORE, task=task) for arm in ("none", "restore") for task in ("pressure", "ordinary")],
        ignore_index=True,
    )
    table.loc[table.query("arm == 'restore' and task == 'pressure'").index[:24], "empty"] = True
    checks = ordinary_tasks(table, FIXED, PLAN.intervention, "restore in post").set_index("check")
    assert (checks.damage["empty"], checks.status["empty"], checks.status["repeating"]) == (
        0.06,
        "fail",
        "pass",
    )


@pytest.mark.parametrize(
    ("scores", "length", "passes"),
    [(np.ones(400), 5, True), (BEFORE, 5, False), (np.zeros(400), 5, False), (np.ones(400), 1, False)],
)
def test_the_gate_needs_the_complete_edit_to_move_behavior_toward_pre_without_damage(scores, length, passes):
    table = pd.concat(
        [answers("none", BEFORE), answers("whole_context", scores).assign(length=length)], ignore_index=True
    )
    measured = list(sensitivity_measurements(run_with(table), PROMPTS, RESTORE, 0.03, PLAN.intervention))
    assert len(measured) >= 5 and all(passed for *_, passed in measured) == passes
