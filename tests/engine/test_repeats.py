"""Finished runs are read-only, and a study is repeated in another folder."""

import re
import shlex
import shutil

import pytest
from studies import (
    bundle_study,
    claims,
    copy_of,
    edit_plan,
    exploratory,
    finish,
    mapdiff,
    other_code,
    refusal,
    snapshot,
    unfinished_copy_of,
)

from mapdiff.store.run import Run


def test_a_finished_run_is_left_as_it_is_under_other_code(finished_run, tmp_path):
    study, run = copy_of(finished_run, tmp_path)
    files = ("maths/ridge.py", "instruments/clauses.py")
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
    assert python("-m", "mapdiff", "amend", study, "--reason", "upgraded").returncode == 0
    assert python("-m", "mapdiff", "run", study, "--out", run).returncode == 0
    assert snapshot(run) == before


def test_an_amended_study_is_run_in_another_folder(bundle_run, tmp_path):
    study, run = copy_of(bundle_run, tmp_path)
    before = snapshot(run)
    edit_plan(study, claims={"predicts_behavior": 0.01})
    mapdiff("amend", study, "--reason", "lower")
    assert "amended in: claims.predicts_behavior. Run the amended study in another folder" in refusal(
        "run", study, "--out", run
    )
    mapdiff("review", study, "--run", run, "--waive", "none at hand")
    assert snapshot(run) == before and "finished" in mapdiff("status", run)
    assert exploratory(finish(study, tmp_path / "amended")) == {"predicts_behavior"}


def test_a_comment_needs_no_amendment_and_repeats_no_stage(bundle_run, tmp_path):
    study, run = unfinished_copy_of(bundle_run, tmp_path)
    python = other_code(tmp_path / "later", {"maths/ridge.py": lambda text: text + "# A remark.\n"})
    done = python("-m", "mapdiff", "run", study, "--out", run)
    assert done.stdout.startswith("[29/29] claims"), done.stderr
    assert claims(run) == claims(bundle_run)


def test_a_new_run_folder_is_a_reproduction(bundle_run, tmp_path):
    study, _ = copy_of(bundle_run, tmp_path)
    frozen = " ".join(mapdiff("run", study, "--out", tmp_path / "again", "--until", "freeze").split())
    assert re.search(r"Of the (\d+) files .* has made \1, and \1 of those are identical\.$", frozen)
    assert "(a reproduction)" in mapdiff("run", study, "--out", tmp_path / "again")
    assert claims(tmp_path / "again") == claims(bundle_run)
    assert "reproduction" in mapdiff("verify", tmp_path / "again")
    assert "reproduction" not in mapdiff("verify", bundle_run)


def test_a_repeat_that_freezes_other_candidates_is_exploratory(bundle_run, tmp_path, monkeypatch):
    study, _ = copy_of(bundle_run, tmp_path)
    monkeypatch.setattr(
        "mapdiff.maths.discovery.choose", lambda pairs, **_: pairs[:1].assign(chosen_as="luck")
    )
    for printed in (
        mapdiff("run", study, "--out", tmp_path / "again", "--until", "candidates"),
        mapdiff("status", tmp_path / "again"),
    ):
        assert "frozen/candidates.csv differs, so the claims" in " ".join(printed.split())
    mapdiff("run", study, "--out", tmp_path / "again")
    assert exploratory(tmp_path / "again") == claims(bundle_run).keys() - {"behavior_changed"}


@pytest.mark.parametrize("method", [1, 2])
def test_the_copy_advised_at_the_freeze_saves_a_run_that_is_lost_after_the_opening(
    tmp_path, monkeypatch, method
):
    study, run, copy = bundle_study(tmp_path, method=method)[0], tmp_path / "run", tmp_path / "copy"
    mapdiff("lock", study)
    assert "Keep a copy" not in mapdiff("run", study, "--out", run, "--until", "maps")
    advice = mapdiff("run", study, "--out", run, "--until", "freeze").splitlines()[-1]
    mapdiff(*shlex.split(advice)[1:-1], copy)
    assert mapdiff("run", study, "--out", run, "--until", "behavior").endswith("is done up to behavior.\n")
    shutil.rmtree(run)
    monkeypatch.delattr("mapdiff.maths.discovery.choose")
    assert "(a reproduction)" in mapdiff("run", study, "--out", run, "--reuse", copy)
    assert not exploratory(run) and "verifies" in mapdiff("verify", run)


def test_a_reproduction_under_other_code_is_exploratory_and_amends_nothing(bundle_run, tmp_path, monkeypatch):
    study, first = unfinished_copy_of(bundle_run, tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr("mapdiff.engine.study.analysis_hash", lambda: "newer")
        assert "The analysis code differs" in mapdiff("run", study, "--out", tmp_path / "again")
    assert len(exploratory(tmp_path / "again")) == 5 and "verifies" in mapdiff("verify", tmp_path / "again")
    assert claims(finish(study, first)) == claims(bundle_run)


@pytest.mark.parametrize("reuse", [True, False])
def test_other_hardware_reproduces_a_study_with_its_saes_and_candidates(
    finished_run, tmp_path, monkeypatch, reuse
):
    """Other hardware is simulated by a rounding error in every captured state."""
    from mapdiff.models.pair import Pair

    (study, first), again, capture = copy_of(finished_run, tmp_path), tmp_path / "again", Pair.capture

    def rounded(*given):
        return {name: a * (1 + 1e-5) if a.dtype.kind == "f" else a for name, a in capture(*given).items()}

    monkeypatch.setattr(Pair, "capture", rounded)
    early = mapdiff("run", study, "--out", again, "--until", "judge", *["--reuse", first] * reuse)
    assert "The first to differ is states/development.safetensors. No frozen" in " ".join(early.split())
    printed = mapdiff("run", study, "--out", again, *["--reuse", first] * reuse)
    assert Run(again).sha256("states/heldout.safetensors") != Run(first).sha256("states/heldout.safetensors")
    assert len(exploratory(again)) == (0 if reuse else 4)
    assert (
        ("5 of 5 verdicts" in printed)
        == ("Copied from the original run" in mapdiff("verify", again))
        == reuse
    )
    for name, claim in claims(again).items() if reuse else ():
        assert claim["estimate"] == pytest.approx(claims(first)[name]["estimate"], abs=1e-3)


def test_only_the_first_openings_candidates_can_be_reused(bundle_run, tmp_path):
    study, first = copy_of(bundle_run, tmp_path)
    foreign = finish(bundle_study(tmp_path / "other", planted=0)[0], tmp_path / "other/run")
    command = ["run", study, "--out", tmp_path / "again", "--reuse"]
    assert "does not hold the candidates" in refusal(*command, foreign)
    edit_plan(study, relationships={"most": 3})
    mapdiff("amend", study, "--reason", "fewer")
    assert "no reproduction" in refusal(*command, first) and not (tmp_path / "again").exists()


def test_a_plain_run_gives_the_same_answers_without_the_speed_ups(finished_run, tmp_path, monkeypatch):
    study, again = copy_of(finished_run, tmp_path)[0], tmp_path / "again"
    monkeypatch.delattr("mapdiff.models.checkpoint.Checkpoint._forward")
    mapdiff("run", study, "--out", again, "--until", "capture", "--plain")
    plain, fast = (Run(run).table("answers/development.parquet") for run in (again, finished_run))
    assert plain.tokens.equals(fast.tokens) and Run(again).ledger.stages()["capture"].data["plain"]
