"""`mapdiff power`, and the detectable effects beside the verdicts."""

import json
import shutil

import pandas as pd
import pytest
from studies import bundle_study, claims, mapdiff, refusal

from mapdiff.method import power
from mapdiff.record.ledger import Ledger
from mapdiff.record.prompts import PROMPTS
from mapdiff.record.run import Run
from mapdiff.runner.study import Study

POWER = "tables/power.csv"


def test_the_detectable_effects_are_sealed_and_stand_beside_the_verdicts(bundle_run):
    run = Run(bundle_run)
    sealed = json.loads(next(bundle_run.glob("seals/*candidates.json")).read_text())["files"]
    assert sealed[POWER] == run.sha256(POWER)
    table = run.table(POWER).set_index("claim")
    records = claims(bundle_run)
    for needs_a_model in ("intervention", "restore"):
        assert records.pop(needs_a_model)["detectable"] is None
    for claim, record in records.items():
        assert record["delta"] < record["detectable"] == table.detectable[claim] < 1


def test_the_command_needs_a_seal_or_a_pilot_and_never_opens_the_heldout_rows(tmp_path, bundle_run):
    study, _ = bundle_study(tmp_path)
    assert "--pilot" in refusal("power", study, "--out", tmp_path / "run")
    piloted = mapdiff("power", study, "--pilot", bundle_run)
    mapdiff("lock", study)
    unpiloted = mapdiff("power", study, "--out", tmp_path / "run")
    line = next(line for line in piloted.splitlines() if line.startswith("behavior_changed"))
    assert line in unpiloted and f"{claims(bundle_run)['behavior_changed']['detectable']:.3f}" in line
    assert not Ledger(tmp_path / "run" / "ledger.jsonl").find("opened", "candidates_sealed")
    shutil.rmtree(tmp_path / "run")
    mapdiff("run", study, "--out", tmp_path / "run", "--until", "maps")
    assert "--until power" in refusal("power", study, "--pilot", tmp_path / "run")


def test_a_larger_design_detects_smaller_effects_and_needs_about_as_many_rows(bundle_run):
    run, plan = Run(bundle_run), Study(bundle_run.parent / "study").plan
    prompts = run.table(PROMPTS)
    larger = pd.concat(prompts.assign(item=prompts.item + n, family=prompts.family + n) for n in "abcd")
    usual, large = (power.power_table(run, prompts, plan, planned)[:4] for planned in (prompts, larger))
    assert (large.detectable < usual.detectable).all() and (large.rows == 4 * usual.rows).all()
    more_needed = large.rows_needed / usual.rows_needed - 1
    assert (more_needed[:2].abs() < 0.02).all()
    # The two gains also pay for a scale that is fitted on the discovery rows, which did not grow.
    assert more_needed[2:].between(0, 0.1).all()


@pytest.mark.parametrize("claim", ["intervention", "restore"])
def test_a_model_study_has_a_figure_for_each_edit(finished_run, claim):
    row = Run(finished_run).table(POWER).set_index("claim").loc[claim]
    assert 0 < row.rows <= 24 and row.rows_needed > row.rows
