"""The life cycle: lock, freeze, open, amend, repeat."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest
from authority import authority
from studies import (
    bundle_study,
    claims,
    copy_of,
    edit_plan,
    exploratory,
    finish,
    mapdiff,
    refusal,
    unfinished_copy_of,
)

from mapdiff import codehash
from mapdiff.errors import Refusal
from mapdiff.files import file_sha256
from mapdiff.record.ledger import Ledger


def events(ledger):
    return [entry.event for entry in Ledger(ledger).entries if entry.event != "stage"]


def test_the_seals_are_chained_and_the_opening_is_recorded_twice(finished_run):
    study = finished_run.parent / "study"
    assert events(study / "history.jsonl") == ["plan_sealed", "rows_used", "candidates_sealed", "opened"]
    assert events(finished_run / "ledger.jsonl")[-2:] == ["candidates_sealed", "opened"]
    candidates = json.loads((study / "seals/002-candidates.json").read_text())
    assert candidates["plan"] == file_sha256(study / "seals/001-plan.json")
    plan = json.loads((study / "seals/001-plan.json").read_text())
    head = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=Path(__file__).parent, text=True).strip()
    for seal in (plan, candidates):
        assert seal["release"] == codehash.RELEASE and seal["commit"].removesuffix("-dirty") == head
    assert candidates["code"] == codehash.analysis_hash()
    assert candidates["files"]["frozen/maps.safetensors"] == file_sha256(
        finished_run / "frozen/maps.safetensors"
    )


def test_an_artifact_records_its_inputs_seal_and_versions(finished_run):
    entry = Ledger(finished_run / "ledger.jsonl").stages()["relationships"]
    assert entry.data["seal"] == file_sha256(finished_run / "seals/002-candidates.json")
    assert entry.data["inputs"]["frozen/candidates.csv"] == file_sha256(
        finished_run / "frozen/candidates.csv"
    )
    assert {"mapdiff", "torch", "numpy"} <= entry.data["versions"].keys()


def test_a_seal_holds_no_absolute_path(tmp_path):
    study, _ = bundle_study(tmp_path)
    edit_plan(study, data={"bundle": str(tmp_path / "bundle")})
    run = finish(study, tmp_path / "run")
    for path in [*study.glob("seals/*"), study / "history.jsonl", run / "ledger.jsonl"]:
        assert str(tmp_path) not in path.read_text()


def replace_in(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new, 1))


@pytest.mark.parametrize(
    ("change", "part"),
    [
        (lambda at: edit_plan(at / "study", claims={"intervention": 0.01}), "claims.intervention"),
        (lambda at: replace_in(at / "bundle/prompts.jsonl", '"prompt":"', '"prompt":"Now '), "prompts"),
        (lambda at: replace_in(at / "bundle/judgments.csv", "\n", "\n\n"), "data"),
        (
            lambda at: shutil.copytree(
                at / "bundle/context_sae", at / "bundle/answer_sae", dirs_exist_ok=True
            ),
            "saes",
        ),
    ],
)
def test_a_change_after_the_seal_is_refused_by_run_and_by_lock(bundle_run, tmp_path, change, part):
    study, run = copy_of(bundle_run, tmp_path)
    change(tmp_path)
    for command in (["run", study, "--out", run], ["run", study, "--out", tmp_path / "new"], ["lock", study]):
        assert f"in: {part}." in refusal(*command) and "mapdiff amend" in refusal(*command)


def test_an_amendment_before_the_opening_costs_nothing(tmp_path):
    study, run = bundle_study(tmp_path)[0], tmp_path / "run"
    mapdiff("lock", study)
    mapdiff("run", study, "--out", run, "--until", "freeze")
    assert "nothing to amend" in refusal("amend", study, "--reason", "none")
    edit_plan(study, claims={"predicts_behavior": 0.99})
    assert "reason" in refusal("amend", study, "--reason", " ")
    mapdiff("amend", study, "--reason", "a higher bar")
    mapdiff("run", study, "--out", run)
    assert not exploratory(run) and claims(run)["predicts_behavior"]["verdict"] == "no_effect"
    assert [path.stem for path in sorted(run.glob("seals/*"))] == [
        "001-plan",
        "002-candidates",
        "003-plan",
        "004-candidates",
    ]
    assert "verifies" in mapdiff("verify", run)


@pytest.mark.parametrize(
    ("change", "count"),
    [
        ({"title": "Reworded"}, 0),
        ({"claims": {"predicts_behavior": 0.01}}, 1),
        ({"relationships": {"most": 3}}, 5),
    ],
)
def test_an_amendment_after_the_opening_turns_what_it_touches_exploratory(
    bundle_run, tmp_path, change, count
):
    study, run = unfinished_copy_of(bundle_run, tmp_path)
    edit_plan(study, **change)
    mapdiff("amend", study, "--reason", "second thoughts", "--yes")
    mapdiff("run", study, "--out", run)
    assert len(exploratory(run)) == count and "behavior_changed" not in exploratory(run)
    assert mapdiff("verify", run).count("second thoughts") == count


def test_neither_locking_again_nor_a_new_folder_nor_undoing_wipes_an_amendment(bundle_run, tmp_path):
    study, run = copy_of(bundle_run, tmp_path)
    original = (study / "prereg.toml").read_bytes()
    edit_plan(study, claims={"behavior_changed": 0.01})
    mapdiff("amend", study, "--reason", "lower", "--yes")
    (study / "prereg.toml").write_bytes(original)
    mapdiff("amend", study, "--reason", "back again", "--yes")
    shutil.rmtree(run)
    assert exploratory(finish(study, tmp_path / "fresh")) == {"behavior_changed"}


def test_a_change_of_code_is_an_amendment(bundle_run, tmp_path, monkeypatch):
    study, run = unfinished_copy_of(bundle_run, tmp_path)
    monkeypatch.setattr("mapdiff.runner.study.analysis_hash", lambda: "newer")
    assert "analysis code of this mapdiff differs" in refusal("run", study, "--out", run)
    mapdiff("amend", study, "--reason", "upgraded", "--yes")
    mapdiff("run", study, "--out", run)
    assert len(exploratory(run)) == 6


def test_a_wiped_history_is_noticed(bundle_run, tmp_path):
    study, run = copy_of(bundle_run, tmp_path)
    history = study / "history.jsonl"
    history.write_text(history.read_text().splitlines(keepends=True)[0])
    assert "history is gone" in refusal("run", study, "--out", tmp_path / "fresh")
    history.unlink()
    assert "history is gone" in refusal("lock", study)
    shutil.rmtree(study / "seals")
    edit_plan(study, seed=1)
    mapdiff("lock", study)
    assert "another history" in refusal("run", study, "--out", run)


def test_timestamps_are_checked_offline(bundle_run, tmp_path):
    study, _ = bundle_study(tmp_path)
    for name in ("ours", "theirs"):
        (tmp_path / name).mkdir()
    with authority(tmp_path / "ours") as (url, roots), authority(tmp_path / "theirs") as (_, other_roots):
        edit_plan(study, timestamp={"url": url, "roots": str(roots)})
        mapdiff("lock", study)
        mapdiff("run", study, "--out", tmp_path / "run", "--until", "freeze")
    assert mapdiff("verify", tmp_path / "run", "--roots", roots).count("was timestamped") == 2
    assert "001-plan.tsr" in refusal("verify", tmp_path / "run", "--roots", other_roots)
    assert mapdiff("verify", bundle_run).count("no independent timestamp") == 2


def test_a_fault_that_can_be_found_first_does_not_cost_an_opening(tmp_path, monkeypatch):
    study, run = bundle_study(tmp_path)[0], tmp_path / "run"
    mapdiff("lock", study)
    mapdiff("run", study, "--out", run, "--until", "freeze")

    def rejected(*_, **__):
        raise Refusal("The key was rejected.")

    monkeypatch.setattr("mapdiff.runner.runner.preflight", rejected)
    assert "rejected" in refusal("run", study, "--out", run)
    assert "opened" not in events(study / "history.jsonl")
