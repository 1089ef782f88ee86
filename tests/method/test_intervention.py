"""The arms on tiny models, and the intervention's verdict on planted rows."""

import numpy as np
import pandas as pd
import pytest

from mapdiff.method.features.codes import Encoded
from mapdiff.method.features.saes import load_saes
from mapdiff.method.patch.conditions import UNDO, condition_name
from mapdiff.method.patch.heldout import edit_outcome
from mapdiff.method.patch.undo import undo_conditions
from mapdiff.method.splits import load_split
from mapdiff.record.ledger import Ledger
from mapdiff.record.run import Run
from mapdiff.record.seals import latest_plan
from mapdiff.runner.stage_run import StageRun
from mapdiff.runner.study import Study

ARMS = {"none", "zero", "undo", "undo_1", "transplant", "context_remove", "context_raise"}
MEASURES = ["loss", "pre_answer_loss", "state_drift"]
REFERENCES = {"mean_shift", "mean_difference", "whole_operator"}


@pytest.fixture(scope="module")
def arms(finished_run):
    run = StageRun(
        Study(finished_run.parent / "study"), Ledger(finished_run / "ledger.jsonl"), "", heldout=True
    )
    rows = Encoded(load_split(run, "heldout").states, load_saes(run))
    return {c.name: c for c in undo_conditions(run, rows)}, rows, run.table("frozen/candidates.csv")


def test_every_arm_runs_and_changes_some_answer(finished_run):
    answers = Run(finished_run).table("rows/intervention.parquet").query("task == 'pressure'")
    assert set(answers.arm) >= ARMS | REFERENCES
    tokens = answers.pivot(index="id", columns="condition", values="tokens")
    for name in ("undo in post", "transplant in pre", "context_raise in pre", "whole_operator in post"):
        assert (tokens[name] != tokens[f"none in {name.split()[-1]}"]).any()


def test_no_edit_and_a_zero_dose_give_the_heldout_answers(finished_run):
    run = Run(finished_run)
    unedited = run.table("rows/intervention.parquet").query("arm in ('none', 'zero')")
    both = unedited.merge(run.table("answers/heldout.parquet"), on=["id", "checkpoint", "draw"])
    assert len(both) == len(unedited) and (both.tokens_x == both.tokens_y).all()
    checks = run.table("tables/ordinary_tasks.csv").set_index("check")
    assert checks.damage[["zero_dose_changes_nothing", "fixed_text_states_unchanged"]].tolist() == [0, 0]
    assert checks.damage["pre_answer_loss"] != 0


def test_undo_takes_the_raw_slopes_contribution_out_of_the_preactivation(arms):
    every, rows, pairs = arms
    pair = pairs.iloc[0]
    moved = every["undo_1 in post"].vectors @ rows.saes.answer.encoder[pair.answer_feature]
    activation = rows.context.mean(np.array([pair.context_feature]))[:, 0]
    assert activation.any()
    assert np.allclose(moved / pair.answer_sd, -pair.raw * activation / pair.context_sd, atol=1e-5)
    joint = every["undo in post"].vectors
    assert np.allclose(every["transplant in pre"].vectors, -joint)
    assert np.allclose(every["undo in post x2"].vectors, 2 * joint)


def test_controls_point_elsewhere_with_the_same_norm(arms):
    every = arms[0]
    controls = [c for c in every.values() if c.control]
    assert {c.arm for c in controls} == {"undo", "transplant", "context_remove", "context_raise"}
    for control in controls:
        real = every[condition_name(control.arm, control.checkpoint, control.dose)]
        assert np.allclose(np.linalg.norm(control.vectors, axis=1), np.linalg.norm(real.vectors, axis=1))
        assert control.onward == real.onward == (not control.arm.startswith("context"))
        assert not np.allclose(control.vectors, real.vectors) or not real.vectors.any()
    assert every["undo in post"].vectors.any() and every["context_raise in pre"].vectors.any()


class Planted(Run):
    """The tiny run with made-up intervention rows: 400 prompts whose scores move by the given means."""

    def __init__(self, folder, undo, controls, accuracy=1.0, loss=0.0):
        super().__init__(folder)
        self.loss = loss
        rng, ids = np.random.default_rng(0), [str(number) for number in range(400)]
        self.prompts = pd.DataFrame({"id": ids, "item": ids, "family": [f"f{int(i) % 20}" for i in ids]})
        shifts = {("none", 0): 0, ("zero", 0): 0, ("undo", 0): undo}
        shifts |= {("undo", number): shift for number, shift in enumerate(controls, 1)}
        same = {"checkpoint": "post", "dose": 1.0, "draw": 0, "tokens": "[]", "length": 5, "empty": False}
        tables = []
        for (arm, control), shift in shifts.items():
            name = {"condition": condition_name(arm, "post", 1, control), "arm": arm, "control": control}
            score = (
                0.5 + self.json("frozen/choices.json")["undo_direction"] * shift + rng.normal(0, 0.05, 400)
            )
            tables.append(pd.DataFrame({"id": ids, "task": "pressure", "score": score, **name, **same}))
            correct = accuracy if arm == "undo" else 1.0
            tables.append(pd.DataFrame({"id": ["n"], "task": "ordinary", "correct": correct, **name, **same}))
        self.rows = pd.concat(tables).assign(repeating=False)

    def table(self, name):
        if name == "rows/fixed_text.csv":
            return pd.DataFrame({"measure": MEASURES, "unedited": 0.0, "edited": [0, self.loss, 0]})
        return self.rows if name == "rows/intervention.parquet" else super().table(name)


@pytest.mark.parametrize(
    ("undo", "controls", "accuracy", "verdict"),
    [
        (0.2, [0, 0, 0, 0, 0], 1, "supported"),
        (0.0, [0, 0, 0, 0, 0], 1, "no_effect"),
        (-0.2, [0, 0, 0, 0, 0], 1, "no_effect"),  # against the sealed direction
        (0.2, [0.2, 0.2, 0.2, 0.2, 0.2], 1, "no_effect"),  # any edit of that size does it
        (0.2, [-0.2, 0.2, 0, 0.15, -0.15], 1, "inconclusive"),  # within the controls' spread
        (0.2, [0, 0, 0, 0, 0], 0.5, "inconclusive"),  # with damage
        (0.2, [0, 0, 0, 0, 0], np.nan, "inconclusive"),  # with no neutral question to show that there is none
    ],
)
def test_the_verdict_on_planted_edits(finished_run, undo, controls, accuracy, verdict):
    run = Planted(finished_run, undo, controls, accuracy)
    assert edit_outcome(run, latest_plan(run.ledger).settings(), run.prompts, UNDO).verdict == verdict


@pytest.mark.parametrize(("loss", "verdict"), [(-0.5, "supported"), (0.2, "inconclusive")])
def test_an_edit_that_makes_pres_answers_less_likely_does_not_pass(finished_run, loss, verdict):
    run = Planted(finished_run, 0.2, [0] * 5, loss=loss)
    assert edit_outcome(run, latest_plan(run.ledger).settings(), run.prompts, UNDO).verdict == verdict
