"""`mapdiff verify` against careless changes, and against a forger who rewrites the ledger to match."""

import json
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import pandas as pd
import pytest
from forging import forge, rechain
from studies import mapdiff, refusal, unfinished_copy_of

from mapdiff.judges import dispatch
from mapdiff.judges.interface import Judgment
from mapdiff.record.run import Run
from mapdiff.record.table_io import table_bytes
from mapdiff.report import record_copy


@pytest.fixture
def run(bundle_run, tmp_path):
    return Path(shutil.copytree(bundle_run, tmp_path / "moved"))


def test_a_moved_run_verifies_without_its_study_or_torch(finished_run, tmp_path):
    shutil.copytree(finished_run, tmp_path / "moved")
    script = (
        "import sys; sys.modules.update(torch=None, transformers=None, huggingface_hub=None);"
        "from mapdiff.cli.app import app; app(['status', 'moved'], standalone_mode=False);"
        "app(['verify', 'moved'])"
    )
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Every verdict was recomputed" in done.stdout


def test_every_file_is_checked(run):
    names = list(Run(run).ledger.files())
    assert len(names) > 40
    for name in names:
        content = (run / name).read_bytes()
        (run / name).write_bytes(content + b" ")
        assert f"{name} was altered" in refusal("verify", run)
        (run / name).unlink()
        if not name.startswith("states/"):
            assert f"{name} is missing" in refusal("verify", run)
        (run / name).write_bytes(content)


def test_states_that_were_captured_again_are_disclosed(run):
    assert "Rebuilt" not in mapdiff("verify", run)
    ledger = Run(run).ledger
    name = "states/development.safetensors"
    ledger.append("rebuilt", {"stage": "capture"}, {name: ledger.hold(name, (run / name).read_bytes())})
    printed = mapdiff("verify", run)
    assert f"Rebuilt after the freeze, with perhaps other rounding: {name}." in printed


def test_left_out_states_are_not_a_fault(run):
    shutil.rmtree(run / "states")
    assert "Left out because they can be rebuilt: states/development" in mapdiff("verify", run)


def test_swapped_and_unrecorded_files(run):
    shutil.copy(run / "tables/discovery/terms.csv", run / "tables/terms.csv")
    (run / "tables/better.csv").write_text("x")
    message = refusal("verify", run)
    assert "tables/terms.csv was altered" in message and "tables/better.csv is not in the ledger" in message


def test_an_edited_or_shortened_ledger(run):
    lines = (run / "ledger.jsonl").read_text().splitlines(keepends=True)
    for kept, fault in (
        ([*lines[:4], *lines[5:]], "breaks at line 5"),
        ([*lines[:-1], lines[-1].replace('"seconds":', '"seconds":1')], f"breaks at line {len(lines)}"),
        ([*lines[:-1], lines[-1][:40]], "is damaged"),
        (lines[:-1], "claims.json is not in the ledger"),
    ):
        (run / "ledger.jsonl").write_text("".join(kept))
        assert fault in refusal("verify", run)


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("plan/prereg.toml", b"value = 0.05", b"value = 0.01"),
        ("plan/prompts.jsonl", b'"prompt": "', b'"prompt": "Now '),
        ("plan/prompts.jsonl", b'"split": "heldout"', b'"split": "fit"'),
        ("frozen/candidates.csv", b"\r\n1,", b"\r\n9,"),
    ],
)
def test_a_forged_threshold_prompt_split_or_candidate_breaks_its_seal(run, name, old, new):
    forge(run, name, (run / name).read_bytes().replace(old, new, 1))
    assert f"{name} is not the file that was sealed" in refusal("verify", run)


def test_a_forged_plan_seal_breaks_the_candidates_seal(run):
    seal = json.loads((run / "seals/001-plan.json").read_text())
    seal["hypotheses"].pop()
    forge(run, "seals/001-plan.json", json.dumps(seal).encode())
    message = refusal("verify", run)
    assert "002-candidates.json does not follow" in message and "lacks the hypothesis restore" in message


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        (lambda decided: decided["claims"][3].update(verdict="supported"), "beats_baselines verdict"),
        (
            lambda decided: decided["claims"][0].update(estimate=decided["claims"][0]["estimate"] + 1e-4),
            "estimate",
        ),
        (lambda decided: decided["claims"][0].update(statement="It lies."), "statement"),
        (lambda decided: decided["claims"].pop(3), "claims has 5 entries"),
        (lambda decided: decided["gates"][0].update(passed=False), "map_fitness passed"),
    ],
)
def test_a_forged_claim_disagrees_with_the_rows(run, change, fault):
    decided = json.loads((run / "claims.json").read_text())
    change(decided)
    forge(run, "claims.json", json.dumps(decided).encode())
    assert "claims.json: " in (message := refusal("verify", run)) and fault in message


def test_rounding_error_is_tolerated(run):
    decided = json.loads((run / "claims.json").read_text())
    decided["claims"][0]["estimate"] *= 1 + 1e-9
    forge(run, "claims.json", json.dumps(decided).encode())
    assert "verifies" in mapdiff("verify", run)


@pytest.mark.parametrize(
    ("name", "change", "fault"),
    [
        ("judgments/heldout.parquet", lambda t: t.assign(score=1 - t.score), "behavior_changed estimate"),
        ("rows/relationships.parquet", lambda t: t.assign(adjusted=0.0), "relationships_replicate verdict"),
        ("rows/predictions.parquet", lambda t: t.assign(predicted=0.0), "predicts_behavior verdict"),
        (
            "tables/relationships.csv",
            lambda t: t.assign(replicated=True),
            "relationships.csv: row 3 replicated",
        ),
        ("tables/baselines.csv", lambda t: t.assign(r2=0.9), "baselines.csv: row 1 r2"),
        ("tables/behavior_robustness.csv", lambda t: t.assign(change=0.9), "robustness.csv: row 1 change"),
        ("tables/behavior.csv", lambda t: t.assign(change=0.9), "behavior.csv: row 1 change"),
    ],
)
def test_verdicts_and_their_tables_are_recomputed_from_the_rows(run, name, change, fault):
    forge(run, name, table_bytes(name, change(Run(run).table(name)), Run(run).schema_of(name)))
    assert fault in refusal("verify", run)


@pytest.mark.parametrize("flagged", [True, False])
def test_heldout_work_before_the_second_seal(run, flagged):
    ledger = Run(run).ledger
    early = ledger.stages()["heldout-capture"]
    entries = [entry for entry in ledger.entries if entry is not early]
    early = early.model_copy(update={"data": early.data | {"heldout": flagged}})
    entries.insert(entries.index(ledger.find("candidates_sealed")[0]), early)
    rechain(run, entries)
    assert "answers/heldout.parquet is held-out work from before" in refusal("verify", run)


def test_forged_records_that_are_not_whole_are_refused_without_a_traceback(run):
    forge(run, "claims.json", b"{")
    assert "not a run's records" in refusal("verify", run)
    rechain(run, [entry.model_copy(update={"data": {}}) for entry in Run(run).ledger.entries])
    assert "not a run's records" in refusal("verify", run)


def test_a_table_that_no_rows_stand_behind(run):
    row = dict.fromkeys(("pre", "post", "edited", "damage", "margin"), 0) | {
        "check": "length",
        "status": "pass",
    }
    forge(run, "tables/ordinary_tasks.csv", table_bytes("tables/ordinary_tasks.csv", pd.DataFrame([row])))
    assert "ordinary_tasks.csv: row has 1 entries" in refusal("verify", run)


def test_heldout_scores_that_were_drawn_again_are_disclosed(finished_run, tmp_path, monkeypatch):
    study, run = unfinished_copy_of(finished_run, tmp_path)
    assert "Warning" not in mapdiff("verify", run)
    (run / "judgments/heldout.parquet").unlink()
    monkeypatch.setattr(dispatch, "judge", lambda _, __, asked, *___: [Judgment(1.0, "100")] * len(asked))
    mapdiff("run", study, "--out", run)
    assert "heldout-judge ran again" in mapdiff("verify", run)


@pytest.mark.parametrize("command", ["--help", "status run --study study"])
def test_help_and_status_import_no_model_library(finished_run, command):
    arguments = [sys.executable, "-X", "importtime", "-m", "mapdiff", *command.split()]
    done = subprocess.run(arguments, cwd=finished_run.parent, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported and not imported & {"torch", "transformers", "ray"}


def test_corrections_inside_and_beside_are_printed_once_and_cannot_drive_the_terminal(run):
    assert "Correction" not in mapdiff("verify", run)
    (run / "corrections.txt").write_text("Came with it.\n\nIn both.")
    run.with_name("moved.corrections.txt").write_text("In\nboth.\n\n\x1b[2JMine.")
    printed = mapdiff("verify", run).splitlines()
    assert printed[-3:] == [f"Correction: {text}" for text in ("Came with it.", "In both.", "\ufffd[2JMine.")]


def zipped(run):
    return Path(shutil.make_archive(str(run), "zip", run.parent, run.name))


def test_a_zip_is_verified_as_it_is_under_its_own_name(run):
    assert mapdiff("verify", zipped(run)).startswith(f"{run}.zip verifies")
    (run / "claims.json").write_text("{}")
    assert refusal("verify", zipped(run)).startswith(f"{run}.zip does not verify:\n  claims.json was altered")


@pytest.mark.parametrize(
    ("name", "compression", "fault"),
    [
        ("../../escaped", zipfile.ZIP_STORED, "leads out of its folder"),
        ("{scratch}/escaped", zipfile.ZIP_STORED, "leads out of its folder"),
        ("large", zipfile.ZIP_DEFLATED, "unzips to 2,000 bytes"),
        ("large", zipfile.ZIP_BZIP2, "not compressed with deflate"),
        ("notes", zipfile.ZIP_STORED, "holds 0 records"),
    ],
)
def test_a_zip_that_is_no_safe_record_leaves_nothing_behind(tmp_path, monkeypatch, name, compression, fault):
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    monkeypatch.setattr(record_copy, "MOST_BYTES", 1000)
    with zipfile.ZipFile(tmp_path / "record.zip", "w", compression) as archive:
        archive.writestr(name.format(scratch=scratch), b"0" * (2000 if name == "large" else 1))
    assert fault in refusal("verify", tmp_path / "record.zip")
    assert not list(scratch.iterdir())


def test_a_zip_that_was_cut_short_is_refused(run):
    archive = zipped(run)
    archive.write_bytes(archive.read_bytes()[:-100])
    assert "download its zip again" in refusal("verify", archive)
