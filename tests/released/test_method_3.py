"""Studies, runs and an exploration as release 0.3.0 stored them (make_method_3.py), under today's code."""

import shutil

import pytest
from studies import edit_plan, exploratory, mapdiff, snapshot, verdicts

from mapdiff import open_run


@pytest.mark.parametrize("kind", ["bundle", "models"])
def test_a_finished_run_opens_whole_and_is_never_changed(released, kind):
    run = released / "method_3" / kind / "finished-run"
    before = snapshot(run)
    status = mapdiff("status", run, "--study", run.with_name("finished"))
    assert status.endswith("The run is finished, and is never changed.\n")
    verified = mapdiff("verify", run)
    assert "Every verdict was recomputed" in verified and not exploratory(run)
    opened = open_run(run)
    assert len([opened.table(name) for name in opened.tables]) > 30
    assert opened.maps.operator_change.shape[1] == opened.saes.context.encoder.shape[1]
    assert snapshot(run) == before


def test_its_models_give_its_answers_again(released):
    run = open_run(released / "method_3/models/finished-run")
    prompts = run.table("plan/prompts").set_index("id").prompt
    for row in run.table("answers/heldout").sample(3, random_state=0).itertuples():
        assert run.generate(prompts[row.id], reader=row.checkpoint, writer=row.checkpoint) == row.text


def test_a_frozen_run_opens(released):
    run = released / "method_3/models/frozen-run"
    assert "It has no verdicts yet" in mapdiff("verify", run)
    assert len(open_run(run).table("frozen/candidates"))


@pytest.mark.parametrize("state", ["sealed", "frozen"])
def test_an_unopened_study_finishes_after_one_amendment_with_its_standing(released, tmp_path, state):
    stored = shutil.copytree(released / "method_3/bundle", tmp_path / "bundle")
    edit_plan(stored / state, title="Upgraded")  # so that there is a change, whatever today's code
    mapdiff("amend", stored / state, "--reason", "upgraded")
    mapdiff("run", stored / state, "--out", run := stored / f"{state}-run")
    assert verdicts(run) == verdicts(stored / "finished-run") and not exploratory(run)


def test_an_exploration_opens_whole_and_starts_a_plan(released, tmp_path):
    folder = shutil.copytree(released / "method_3/explored", tmp_path / "explored") / "found"
    found = open_run(folder)
    assert "zed" in found.table("findings").context_name[0]
    assert len([found.table(name) for name in found.tables]) > 7
    prompts = found.table("prompts").set_index("id").prompt
    for row in found.table("answers").head(4).itertuples():
        assert found.generate(prompts[row.id], reader=row.checkpoint, writer=row.checkpoint) == row.text
    assert "site/index.html" in mapdiff("report", folder)
    assert "160 explored prompts" in mapdiff("init", tmp_path / "study", "--from", folder)
