"""Reviews, people's labels and validation records, through the commands."""

import json
import os
import subprocess
from pathlib import Path

import pandas as pd
import pytest
from studies import bundle_study, claims, copy_of, edit_plan, finish, mapdiff, refusal

from mapdiff.judges.validation_record import find_record
from mapdiff.plan.instrument import EntailmentSettings
from mapdiff.record.history import open_history
from mapdiff.record.run import Run

RECORD = find_record(EntailmentSettings(), Path())  # with three sources


@pytest.fixture
def codex(tmp_path, monkeypatch):
    """A stand-in that sends nothing, and leaves a mark when it is run."""
    path = tmp_path / "bin/codex"
    path.parent.mkdir()
    path.write_text(
        f'#!/bin/sh\ntouch "{tmp_path}/ran"\n'
        'while [ "$1" != --output-last-message ]; do shift; done\n'
        'echo "Too few families.\nVERDICT: BLOCK" > "$2"\n'
    )
    path.chmod(0o755)
    monkeypatch.setenv("PATH", f"{path.parent}{os.pathsep}{os.environ['PATH']}")
    return tmp_path / "ran"


def test_a_plan_can_require_a_review_before_each_seal(tmp_path, codex):
    study, run = bundle_study(tmp_path)[0], tmp_path / "run"
    edit_plan(study, review={"before": ["plan", "candidates"]})
    assert "--waive" in refusal("lock", study)
    assert "Nothing was sent" in mapdiff("review", study, "--run", run)
    mapdiff("review", study, "--run", run, "--waive", "a first draft")
    edit_plan(study, seed=1)
    assert "this version has none" in refusal("lock", study)
    mapdiff("review", study, "--run", run, "--waive", "no referee is at hand")
    mapdiff("lock", study)
    assert "review of the candidates" in refusal("run", study, "--out", run)
    assert not codex.exists() and not list(run.rglob("*heldout*"))
    mapdiff("review", study, "--run", run, "--codex")
    mapdiff("run", study, "--out", run)
    assert (run / "reviews/003-candidates.md").read_text() == "Too few families.\nVERDICT: BLOCK\n"
    assert "verifies" in mapdiff("verify", run)


@pytest.mark.parametrize("ending", ["**VERDICT: PROCEED**", "VERDICT: BLOCK"])
def test_a_plan_can_leave_both_reviews_to_codex(tmp_path, codex, ending):
    study, run, program = bundle_study(tmp_path)[0], tmp_path / "run", tmp_path / "bin/codex"
    program.write_text(program.read_text().replace("VERDICT: BLOCK", ending))
    edit_plan(study, review={"before": ["plan", "candidates"], "codex": True})
    for of, command in {"plan": ["lock", study], "candidates": ["run", study, "--out", run]}.items():
        if "PROCEED" not in ending:
            assert f"Codex did not clear the {of}" in refusal(*command)
            codex.unlink()
            assert "did not clear" in refusal(*command) and not codex.exists()
            assert not list(run.rglob("*heldout*"))
            mapdiff("review", study, "--run", run, "--waive", "I disagree")
        mapdiff(*command)
    assert "Every verdict was recomputed" in mapdiff("verify", run)
    assert [e.data["of"] for e in Run(run).ledger.find("reviewed") if "reviewer" in e.data] == [
        "plan",
        "candidates",
    ]


def test_a_reply_without_a_verdict_is_not_recorded_and_codex_is_asked_again(tmp_path, codex):
    study, program = bundle_study(tmp_path)[0], tmp_path / "bin/codex"
    edit_plan(study, review={"before": ["plan"], "codex": True})
    program.write_text(program.read_text().replace("VERDICT: BLOCK", "I could not read it."))
    assert "no verdict" in refusal("lock", study) and not (study / "reviews").exists()
    program.write_text(program.read_text().replace("I could not read it.", "VERDICT: PROCEED"))
    mapdiff("lock", study)


def test_an_amendment_cannot_drop_the_review_unreviewed(tmp_path):
    study, _ = bundle_study(tmp_path)
    edit_plan(study, review={"before": ["plan"]})
    mapdiff("review", study, "--waive", "a test")
    mapdiff("lock", study)
    edit_plan(study, review={"before": []})
    assert "review of the plan" in refusal("amend", study, "--reason", "quicker")


def test_a_review_made_elsewhere_is_stored_with_the_run(finished_run, tmp_path):
    study, run = copy_of(finished_run, tmp_path)
    (tmp_path / "findings.md").write_text("Sound.")
    with open_history(study) as history:  # a later opening by another run arrives with the review
        history.append("opened", history.find("opened")[0].data | {"run": "another"}, {})
    command = ["review", study, "--run", run, "--import", tmp_path / "findings.md"]
    assert "--reviewer" in refusal(*command)
    assert "rules out Claude" in refusal(*command, "--reviewer", "claude-opus")
    mapdiff(*command, "--reviewer", "a referee")
    assert Run(run).path("reviews/001-results.md").read_text() == "Sound."
    packet = {path.name for path in (study / "review-packet").rglob("*")}
    assert packet >= {
        "prereg.toml",
        "002-candidates.json",
        "claims.json",
        "behavior.csv",
        "sample_answers.json",
    }
    assert "verifies" in mapdiff("verify", run)


@pytest.mark.parametrize("name", ["findings.md", "QUESTIONS.md", "prereg.toml"])
def test_what_a_referee_wrote_in_the_packet_is_kept(tmp_path, name):
    study, run = bundle_study(tmp_path)[0], tmp_path / "run"
    mapdiff("review", study, "--run", run)
    with (written := study / "review-packet" / name).open("a") as file:
        file.write("Too few families.")
    assert f"has {name}, which mapdiff did not write" in refusal("review", study, "--run", run)
    mapdiff("review", study, "--run", run, "--import", written, "--reviewer", "a referee")
    assert written.read_text().endswith("Too few families.")
    assert (study / "reviews/001-plan.md").read_text() == written.read_text()


@pytest.mark.parametrize(("variables", "sends"), [([], False), (["CODEX=0"], False), (["CODEX=1"], True)])
def test_make_sends_the_packet_only_when_asked(codex, variables, sends):
    command = ["make", "--dry-run", "--old-file=setup", "review", *variables]
    planned = subprocess.run(
        command, cwd=Path(__file__).parents[2], capture_output=True, text=True, check=True
    )
    assert "mapdiff review" in planned.stdout and ("--codex" in planned.stdout) == sends


def test_labels_before_the_freeze_show_an_instrument_that_errs_on_one_checkpoint(finished_run, tmp_path):
    study, run, sheet = copy_of(finished_run, tmp_path)[0], tmp_path / "early", tmp_path / "sheet.csv"
    mapdiff("run", study, "--out", run, "--until", "judge")
    mapdiff("labels", "export", run, sheet, "--rows", 60)
    assert "exists" in refusal("labels", "export", run, sheet)
    truth = Run(run).table("labels/key.csv").merge(Run(run).table("judgments/development.parquet"))
    truth["label"] = truth.score.where(truth.checkpoint == "pre", 1 - truth.score)
    rows = pd.read_csv(sheet, dtype=str).drop(columns="label")
    assert "checkpoint" not in rows
    rows.merge(truth[["label_id", "label"]]).to_csv(sheet, sep=";", index=False)
    mapdiff("labels", "import", run, sheet)
    agreement = Run(run).table("tables/label_agreement.csv").set_index("checkpoint")
    assert agreement.accuracy.to_dict() == {"post": 0, "pre": 1} and agreement.n.sum() == 60
    assert "verifies" in mapdiff("verify", run)


@pytest.mark.parametrize(
    ("identity", "least", "verdict"),
    [("simulation", 0.7, "supported"), ("simulation", 0.8, "gate_failed"), ("another", 0.7, "gate_failed")],
)
def test_the_gate_reads_the_record_of_exactly_that_instrument(tmp_path, identity, least, verdict):
    study, _ = bundle_study(tmp_path)
    record = RECORD.model_dump() | {"identity": identity}
    for figures, kappa in zip(record["sources"].values(), (0.9, 0.75, 0.9), strict=True):
        figures["kappa"]["value"] = kappa
    (study / "record.json").write_text(json.dumps(record))
    edit_plan(study, data={"exact_scores": False, "judgments_record": "record.json"}, gates={"kappa": least})
    assert claims(finish(study, tmp_path / "run"))["predicts_behavior"]["verdict"] == verdict


@pytest.mark.parametrize("kappa", [0.9, 0.1])
def test_a_study_can_validate_its_instrument_first(finished_run, tmp_path, monkeypatch, kappa):
    study, run = copy_of(finished_run, tmp_path)[0], tmp_path / "again"
    name, asked = Run(finished_run).json("frozen/instrument.json")["identity"], []
    record = RECORD.model_dump() | {"identity": name}
    for figures in record["sources"].values():
        figures["kappa"]["value"] = kappa
    made = RECORD.model_validate(record)
    monkeypatch.setattr("mapdiff.judges.validation.validate", lambda *a: asked.append(a[-2]) or made)
    monkeypatch.setattr("mapdiff.cli.check.most_calls", lambda *_: 1)
    monkeypatch.setenv("MAPDIFF_PUBLIC_DATA", str(tmp_path))
    edit_plan(study, instrument={"validate_first": True})
    mapdiff("amend", study, "--reason", "validate", "--yes")
    if kappa < 0.7:
        stopped = refusal("run", study, "--out", run, "--until", "judge")
        assert "evouna is 0.10" in stopped and "mapdiff amend" in stopped
        assert "exploratory for good: behavior_changed" in stopped
    else:
        mapdiff("run", study, "--out", run, "--until", "judge")
    last_stage = Run(run).ledger.find("stage")[-1].data["stage"]
    assert asked == [tmp_path] and last_stage == ("judge" if kappa > 0.7 else "instrument")
    assert Run(run).json("frozen/instrument.json")["record"]["identity"] == name


def test_claudes_judgments_never_pass_the_gate(tmp_path):
    study, path = bundle_study(tmp_path)[0], tmp_path / "bundle/judgments.csv"
    path.write_text(path.read_text().replace("simulation", "Claude-Sonnet"))
    assert claims(finish(study, tmp_path / "run"))["behavior_changed"]["verdict"] == "gate_failed"
