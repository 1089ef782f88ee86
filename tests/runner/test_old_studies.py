"""Studies that earlier releases sealed and did not finish."""

import shutil
from pathlib import Path

import pytest
from studies import claims, copy_of, edit_plan, exploratory, mapdiff, refusal, snapshot

from mapdiff.plan.migration import migrated

RELEASED = Path(__file__).parents[1] / "released"
COMMITS = {"format_1": "1a6a0ea", "method_2": "87acdb1"}


def unpacked(archive, folder):
    shutil.unpack_archive(RELEASED / f"{archive}.tar.xz", folder)
    return folder


@pytest.mark.parametrize(("archive", "state"), [("format_1", "sealed"), ("method_2", "frozen")])
def test_one_amendment_migrates_an_unopened_study_at_no_cost(tmp_path, archive, state):
    study = unpacked(archive, tmp_path) / "bundle" / state
    run = study.with_name(f"{state}-run")
    old_files = list(snapshot(run).values())
    assert "makes no claim exploratory" in refusal("run", study, "--out", run)
    assert "makes no claim exploratory" in mapdiff("amend", study, "--reason", "upgraded")
    mapdiff("run", study, "--out", run)
    assert len(claims(run)) == 6 and not exploratory(run) and "verifies" in mapdiff("verify", run)
    if old_files:
        aside = run.with_name(f"{run.name}-old-1")
        assert sorted(snapshot(aside).values()) == sorted(old_files) and "verifies" in mapdiff(
            "verify", aside
        )


def test_a_migration_says_which_keys_it_drops_and_keeps_the_comments(tmp_path):
    study = unpacked("format_1", tmp_path) / "models/sealed"
    plan = study / "prereg.toml"
    plan.write_text(f"# My own note.\n{plan.read_text()}")
    assert "factual" in plan.read_text()
    text, changes = migrated(plan)
    assert text.startswith("# My own note.") and '"entailment"' in text
    assert "Dropped instrument.nli." in changes


def test_a_sealed_plan_keeps_pres_chat_template(tmp_path):
    plan = tmp_path / "prereg.toml"
    plan.write_text("method = 2\n[checkpoints]\nlayer = 1\n")
    assert 'template = "pre_chat"' in migrated(plan, sealed=True)[0]
    assert "template" not in migrated(plan)[0]


@pytest.mark.parametrize("archive", COMMITS)
def test_an_opened_study_names_the_commit_that_can_finish_it(tmp_path, archive):
    study = unpacked(archive, tmp_path) / "models/finished"
    before = snapshot(study)
    for command in (["run", study, "--out", tmp_path / "new"], ["amend", study, "--reason", "upgraded"]):
        assert f"at commit {COMMITS[archive]}" in refusal(*command)
    assert {path: data for path, data in snapshot(study).items() if path.suffix != ".lock"} == before


@pytest.mark.parametrize(("seed", "leaks"), [(0, False), (1, True)])
def test_rows_that_the_first_release_used_stay_used(tmp_path, seed, leaks):
    study = unpacked("format_1", tmp_path) / "unsplit/frozen"
    edit_plan(study, seed=seed)
    assert ("every claim will be exploratory" in mapdiff("amend", study, "--reason", "upgraded")) == leaks
    mapdiff("run", study, "--out", study.with_name("frozen-run"), "--until", "instrument")
    assert ("have been seen" in mapdiff("check", study, "--out", tmp_path / "new")) == leaks


@pytest.mark.parametrize("archive", COMMITS)
def test_an_old_run_is_no_pilot_and_takes_no_labels_or_reviews(bundle_run, tmp_path, archive):
    old = unpacked(archive, tmp_path / "old") / "models"
    study, _ = copy_of(bundle_run, tmp_path / "live")
    run = old / "finished-run"
    before = snapshot(run)
    for command in (
        ["power", study, "--pilot", run],
        ["labels", "export", run, tmp_path / "sheet.csv"],
        ["labels", "import", run, tmp_path / "sheet.csv"],
        ["review", old / "finished", "--run", run, "--waive", "none at hand"],
    ):
        assert f"at commit {COMMITS[archive]}" in refusal(*command)
    assert snapshot(run) == before and f"at commit {COMMITS[archive]}" in mapdiff("verify", run)
