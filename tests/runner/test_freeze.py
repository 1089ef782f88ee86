"""A study survives its run and its machine, and no run seals other candidates without an amendment."""

import io
import json
import shutil

import numpy as np
import pytest
from numpy.testing import assert_allclose
from studies import (
    bundle_study,
    claims,
    copy_of,
    edit_plan,
    exploratory,
    mapdiff,
    refusal,
    snapshot,
    tiny_study,
)

from mapdiff.record.ledger import Ledger
from mapdiff.record.run import Run


@pytest.fixture(scope="module")
def opened(tmp_path_factory):
    """A bundle's run, stopped just after the opening."""
    folder = tmp_path_factory.mktemp("opened")
    study, _ = bundle_study(folder)
    mapdiff("lock", study)
    mapdiff("run", study, "--out", folder / "run", "--until", "behavior")
    return folder / "run"


@pytest.fixture
def other_machine(monkeypatch):
    """Another processor is simulated by a rounding error in every state that is read or captured."""

    from mapdiff.runner.stage_run import StageRun

    write = StageRun.write_arrays

    def rounded(run, name, arrays):
        if name.startswith("states/"):
            arrays = {key: a * (1 + 1e-5) if a.dtype.kind == "f" else a for key, a in arrays.items()}
        write(run, name, arrays)

    monkeypatch.setattr(StageRun, "write_arrays", rounded)


def sealed_candidates(study):
    return [json.loads(path.read_text()) for path in sorted(study.glob("seals/*-candidates.json"))]


def test_another_machine_finishes_a_study_from_its_folder_alone(finished_run, tmp_path, other_machine):
    study, run = copy_of(finished_run, tmp_path)
    shutil.rmtree(run)
    [sealed] = sealed_candidates(study)
    printed = mapdiff("run", study, "--out", run)
    assert "capture, again for states/" in printed and "context-sae" not in printed
    assert sealed_candidates(study) == [sealed] and not exploratory(run)
    for name in ("saes/answer/sae_weights.safetensors", "frozen/maps.safetensors"):
        assert (run / name).read_bytes() == (finished_run / name).read_bytes()
    states = "states/development.safetensors"
    assert (run / states).read_bytes() != (finished_run / states).read_bytes()
    for name, claim in claims(run).items():
        assert claim["estimate"] == pytest.approx(claims(finished_run)[name]["estimate"], abs=1e-3)
    assert "verifies" in mapdiff("verify", run)
    (run / states).write_bytes(b"neither the sealed states nor the rebuilt ones")
    assert f"{states} was altered" in refusal("verify", run)


def test_lost_states_come_back_along_the_sealed_answers(finished_run, tmp_path, monkeypatch):
    from mapdiff.models.pair import Pair

    study, run = copy_of(finished_run, tmp_path)
    shutil.rmtree(run)
    mapdiff("run", study, "--out", run, "--until", "heldout-swap")
    monkeypatch.delattr(Pair, "generate")  # on other hardware, it could give other answers
    mapdiff("run", study, "--out", run, "--until", "shared-map-control")
    splits = Run(run).table("plan/prompts.jsonl").query("split != 'heldout'").split.to_numpy()
    for file in ("states/development.safetensors", "states/swapped-development.safetensors"):
        rebuilt, sealed = Run(run).arrays(file), Run(finished_run).arrays(file)
        assert rebuilt.keys() == sealed.keys()
        for name, array in sealed.items():
            if name.endswith("_text"):
                array = np.where((splits == "discovery")[:, None], array, np.nan)
            assert_allclose(rebuilt[name], array, atol=1e-3)


@pytest.mark.parametrize(("until", "replayed"), [("baselines", True), ("heldout-judge", False)])
def test_an_opened_run_moves_without_its_states_and_weights(finished_run, tmp_path, until, replayed):
    study = tiny_study(tmp_path)
    mapdiff("lock", study)
    mapdiff("run", study, "--out", tmp_path / "run", "--until", until)
    mapdiff("publish", tmp_path / "run", "--no-weights", "--to", moved := tmp_path / "moved")
    since = len(Run(moved).ledger.entries)
    mapdiff("run", study, "--out", moved)
    done = [(entry.event, entry.data["stage"]) for entry in Run(moved).ledger.entries[since:]]
    # Until `heldout-swap`, the other arms' answers lie only among the states.
    assert (("rebuilt" if replayed else "stage"), "heldout-capture") in done
    assert not (replayed and ("stage", "behavior") in done)
    assert (("rebuilt", "capture") in done) != replayed  # the edits read no development states
    printed = mapdiff("verify", moved)
    assert "Every verdict was recomputed" in printed
    assert not any(word in printed for word in ("exploratory", "reproduction", "Warning"))
    for name, claim in claims(moved).items():
        assert claim["estimate"] == pytest.approx(claims(finished_run)[name]["estimate"], abs=1e-3)


def test_the_frozen_folder_has_no_states_and_no_supplied_sae(finished_run, opened):
    kept = {path.parent.parent.name for path in (finished_run.parent / "study/frozen").rglob("sae_weights*")}
    assert kept == {"saes"}
    assert not list((finished_run.parent / "study/frozen").glob("*/states"))
    assert not list((opened.parent / "study/frozen").glob("*/saes"))  # the bundle has them


@pytest.mark.parametrize("lost", ["states", "frozen/maps.safetensors", "frozen/candidates.csv"])
def test_a_file_lost_from_a_frozen_run_comes_back_as_sealed(opened, tmp_path, other_machine, lost):
    study, run = copy_of(opened, tmp_path)
    shutil.rmtree(run / lost) if lost == "states" else (run / lost).write_bytes(b"damaged")
    mapdiff("run", study, "--out", run, "--until", "behavior")
    assert len(sealed_candidates(study)) == 1 and "exploratory" not in mapdiff("verify", run)
    assert snapshot(run / "frozen").keys() and all(
        (opened / path.relative_to(run)).read_bytes() == data
        for path, data in snapshot(run / "frozen").items()
    )


@pytest.mark.parametrize("backup", ["run", "published", "frozen", "frozen/002"])
def test_sealed_files_that_are_missing_stop_a_run_until_a_backup_is_given(opened, tmp_path, backup):
    study, run = copy_of(opened, tmp_path)
    mapdiff("publish", run, "--no-states", "--to", tmp_path / "published")
    (study / "frozen").rename(tmp_path / "frozen")
    command = ["run", study, "--out", tmp_path / "again", "--until", "behavior"]
    stopped = refusal(*command)
    assert "--reuse" in stopped and "exploratory for good: relationships_replicate" in stopped
    assert not (tmp_path / "again").exists()
    mapdiff(*command, "--reuse", tmp_path / backup)
    assert len(sealed_candidates(study)) == 1 and "exploratory" not in mapdiff("verify", tmp_path / "again")


def test_a_backup_made_before_the_opening_is_accepted(tmp_path):
    study, _ = bundle_study(tmp_path)
    mapdiff("lock", study)
    command = ["run", study, "--out", tmp_path / "run", "--until"]
    assert "no sealed candidates" in refusal(*command, "freeze", "--reuse", tmp_path)
    assert f"Commit {study}" in mapdiff(*command, "freeze")
    mapdiff("publish", tmp_path / "run", "--no-states", "--to", tmp_path / "backup")
    for lost in (tmp_path / "run", study / "frozen"):
        shutil.rmtree(lost)
    assert "does not hold the candidates" in refusal(*command, "behavior", "--reuse", tmp_path / "bundle")
    mapdiff(*command, "behavior", "--reuse", tmp_path / "backup")
    assert len(sealed_candidates(study)) == 1 and "reproduction" not in mapdiff("verify", tmp_path / "run")


def test_candidates_with_no_copy_are_given_up_by_an_amendment_at_its_cost(opened, tmp_path, other_machine):
    study, run = copy_of(opened, tmp_path)
    for lost in (run, study / "frozen"):
        shutil.rmtree(lost)
    edit_plan(study, title="A free amendment does not give them up")
    mapdiff("amend", study, "--reason", "title")
    assert "--new-candidates" in refusal("run", study, "--out", run)
    mapdiff("amend", study, "--reason", "lost", "--new-candidates", "--yes")
    mapdiff("run", study, "--out", run)
    assert exploratory(run) == claims(run).keys() - {"behavior_changed"}


def test_an_amendment_costs_only_what_it_said_on_another_machine_too(opened, tmp_path, other_machine):
    study, run = copy_of(opened, tmp_path)
    shutil.rmtree(run)
    edit_plan(study, claims={"predicts_behavior": 0.01})
    assert "for good: predicts_behavior." in mapdiff("amend", study, "--reason", "lower", "--yes")
    mapdiff("run", study, "--out", run)
    assert exploratory(run) == {"predicts_behavior"} and "verifies" in mapdiff("verify", run)
    assert not list(study.glob("frozen/004/frozen"))  # what did not change is stored once


def test_batch_size_and_device_touch_no_claim_and_repeat_no_stage(finished_run, tmp_path):
    study, run = copy_of(finished_run, tmp_path)
    lines = (run / "ledger.jsonl").read_bytes().splitlines(keepends=True)
    (run / "ledger.jsonl").write_bytes(b"".join(lines[:-1]))
    (run / "claims.json").unlink()
    edit_plan(study, checkpoints={"batch_size": 7, "device": "cpu"})
    assert "makes no claim exploratory" in refusal("run", study, "--out", run)
    assert "checkpoints.batch_size, checkpoints.device" in mapdiff("amend", study, "--reason", "small GPU")
    mapdiff("run", study, "--out", run)
    assert len(Run(run).ledger.find("stage")) == len(Run(finished_run).ledger.find("stage"))
    assert not exploratory(run)


@pytest.mark.parametrize(("typed", "sealed"), [("", False), ("n\n", False), ("y\n", True)])
def test_a_costly_amendment_says_so_first_and_needs_a_yes(opened, tmp_path, monkeypatch, typed, sealed):
    study, run = copy_of(opened, tmp_path)
    edit_plan(study, seed=1)
    assert "exploratory for good: behavior_changed" in refusal("run", study, "--out", run)
    monkeypatch.setattr("sys.stdin", io.StringIO(typed))
    if sealed:
        printed = mapdiff("amend", study, "--reason", "luck")
        assert printed.index("exploratory for good") < printed.index("Amended seed")
    else:
        assert "Nothing was sealed" in refusal("amend", study, "--reason", "luck")
    assert bool(Ledger(study / "history.jsonl").find("amended")) == sealed


def test_files_too_large_for_git_are_named_before_the_opening(tmp_path, monkeypatch):
    monkeypatch.setattr("mapdiff.record.frozen.LARGEST_FILE_FOR_GIT", 1000)
    study, _ = bundle_study(tmp_path)
    mapdiff("lock", study)
    printed = mapdiff("run", study, "--out", tmp_path / "run", "--until", "behavior")
    assert printed.index("too large for git") < printed.index("Opened the held-out rows")
    assert (study / "frozen/002/.gitignore").read_text().endswith("\n*\n")


def test_of_two_runs_that_race_to_the_freeze_the_second_takes_the_firsts_candidates(tmp_path, request):
    study, _ = bundle_study(tmp_path)
    mapdiff("lock", study)
    mapdiff("run", study, "--out", tmp_path / "first", "--until", "power")
    request.getfixturevalue("other_machine")
    mapdiff("run", study, "--out", tmp_path / "second", "--until", "maps")
    maps = [tmp_path / name / "frozen/maps.safetensors" for name in ("first", "second")]
    assert maps[0].read_bytes() != maps[1].read_bytes()
    for name in ("first", "second"):
        mapdiff("run", study, "--out", tmp_path / name, "--until", "freeze")
    assert maps[0].read_bytes() == maps[1].read_bytes() and len(sealed_candidates(study)) == 1
