"""Finished runs are read-only, and a study is repeated in another folder."""

import re

from studies import (
    claims,
    copy_of,
    edit_plan,
    exploratory,
    finish,
    mapdiff,
    other_code,
    refusal,
    snapshot,
    tiny_study,
    unfinished_copy_of,
)

from mapdiff.codehash import RELEASE
from mapdiff.commit import source_commit
from mapdiff.record.run import Run


def test_a_finished_run_is_left_as_it_is_under_other_code(finished_run, tmp_path):
    study, run = copy_of(finished_run, tmp_path)
    files = ("stats/ridge.py", "judges/clauses.py")
    python = other_code(tmp_path / "later", dict.fromkeys(files, lambda text: text + "LATER = 1\n"))
    (run / "states/heldout.safetensors").unlink()
    before = snapshot(run) | snapshot(study)
    for *command, said in (
        ("status", run, "--study", study, "The run is finished"),
        ("lock", study, "unchanged, but for mapdiff's code"),
        ("run", study, "--out", run, "left as it is"),
    ):
        done = python("-m", "mapdiff", *command)
        assert done.returncode == 0 and said in done.stdout, done.stderr
    assert snapshot(run) | snapshot(study) == before
    before = snapshot(run)
    assert python("-m", "mapdiff", "amend", study, "--reason", "upgraded", "--yes").returncode == 0
    assert python("-m", "mapdiff", "run", study, "--out", run).returncode == 0
    assert snapshot(run) == before


def test_an_amended_study_is_run_in_another_folder(bundle_run, tmp_path):
    study, run = copy_of(bundle_run, tmp_path)
    before = snapshot(run)
    edit_plan(study, claims={"predicts_behavior": 0.01})
    mapdiff("amend", study, "--reason", "lower", "--yes")
    assert "amended in: claims.predicts_behavior. Run the amended study in another folder" in refusal(
        "run", study, "--out", run
    )
    mapdiff("review", study, "--run", run, "--waive", "none at hand")
    assert snapshot(run) == before and "finished" in mapdiff("status", run)
    assert exploratory(finish(study, tmp_path / "amended")) == {"predicts_behavior"}


def test_a_comment_needs_no_amendment_and_repeats_no_stage(bundle_run, tmp_path):
    study, run = unfinished_copy_of(bundle_run, tmp_path)
    python = other_code(tmp_path / "later", {"stats/ridge.py": lambda text: text + "# A remark.\n"})
    done = python("-m", "mapdiff", "run", study, "--out", run)
    assert re.match(r"\[(\d+)/\1\] claims", done.stdout), done.stderr
    assert claims(run) == claims(bundle_run)


def test_a_new_run_folder_is_a_reproduction(bundle_run, tmp_path):
    study, first = copy_of(bundle_run, tmp_path)
    printed = mapdiff("run", study, "--out", tmp_path / "again", "--reuse", first)
    assert "(a reproduction)" in printed and "6 of 6 verdicts" in printed
    assert claims(tmp_path / "again") == claims(bundle_run)
    assert "reproduction" in mapdiff("verify", tmp_path / "again")
    assert "reproduction" not in mapdiff("verify", bundle_run)


def test_a_reproduction_under_other_code_is_exploratory_and_amends_nothing(bundle_run, tmp_path, monkeypatch):
    study, first = unfinished_copy_of(bundle_run, tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr("mapdiff.runner.study.analysis_hash", lambda: "newer")
        command = ["run", study, "--out", tmp_path / "again"]
        assert f"Go back to mapdiff {RELEASE} at commit {source_commit()}" in refusal(*command)
        assert "The analysis code differs" in mapdiff(*command, "--reuse", first)
    assert len(exploratory(tmp_path / "again")) == 6 and "verifies" in mapdiff("verify", tmp_path / "again")
    assert claims(finish(study, first)) == claims(bundle_run)


def test_a_plain_run_gives_the_same_answers_without_the_speed_ups(finished_run, tmp_path, monkeypatch):
    study, again = tiny_study(tmp_path), tmp_path / "again"
    mapdiff("lock", study)
    monkeypatch.delattr("mapdiff.models.checkpoint.Checkpoint._forward")
    mapdiff("run", study, "--out", again, "--until", "capture", "--plain")
    plain, fast = (Run(run).table("answers/development.parquet") for run in (again, finished_run))
    assert plain.tokens.equals(fast.tokens) and Run(again).ledger.stages()["capture"].data["plain"]
