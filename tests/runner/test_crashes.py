"""Real processes that are killed, interrupted or out of disk, and then resumed."""

import signal
import subprocess
import sys

import pytest
from studies import bundle_study, claims, mapdiff, refusal, results, tiny_study, unfinished_copy_of

from mapdiff.method.patch import generate
from mapdiff.models.pair import Pair
from mapdiff.record.run import Run, exclusive

# Runs the command, and fails at the given write or rename of a file whose path has the given text.
DRIVER = """
import errno, os, signal, sys
from pathlib import Path
from mapdiff.cli.app import main

fault, text, left = sys.argv[1], sys.argv[2], [int(sys.argv[3])]
del sys.argv[1:4]
replace = Path.replace

def failing(self, target):
    if text in str(target) and not left.__setitem__(0, left[0] - 1) and not left[0]:
        if fault == "full":
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        os.kill(os.getpid(), getattr(signal, fault))
    return replace(self, target)

Path.replace = failing
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it ignored
main()
"""
STATUS = {"SIGKILL": -signal.SIGKILL, "SIGINT": 130, "full": 1}


def crash(fault, text, count, *command):
    arguments = [sys.executable, "-c", DRIVER, fault, text, str(count), *map(str, command)]
    done = subprocess.run(arguments, capture_output=True, text=True)
    assert done.returncode == STATUS[fault] and "Traceback" not in done.stderr, done.stderr
    return done.stderr


def test_a_run_that_dies_at_many_points_ends_as_an_unbroken_one(bundle_run, tmp_path):
    study, run = bundle_study(tmp_path)[0], tmp_path / "run"
    crash("SIGKILL", "study/seals/001-plan.json", 1, "lock", study)
    for fault, text, count in [
        ("SIGKILL", "run/ledger.jsonl", 1),  # before the run exists
        ("SIGKILL", "run/.pending/used", 1),  # recorded beside the plan, and not yet in the run
        ("SIGKILL", "run/answers/development", 1),  # recorded, with half of its files in place
        ("full", ".work/nulls", 2),  # between shards
        ("SIGINT", ".pending/frozen/predictors", 1),  # with half of a stage's files written
        ("SIGKILL", "run/.pending/seals/002", 1),  # sealed beside the plan, and not yet in the run
        ("SIGKILL", "run/ledger.jsonl", 2),  # opened beside the plan, and not yet in the run
        ("full", "run/claims.json", 1),
    ]:
        message = crash(fault, text, count, "run", study, "--out", run)
        assert fault != "full" or "Free some space" in message
    mapdiff("run", study, "--out", run)
    assert results(run) == results(bundle_run)
    assert len(Run(run).ledger.find("candidates_sealed", "opened")) == 2
    assert len(Run(run).ledger.find("stage")) == len(Run(run).ledger.stages())
    assert "verifies" in mapdiff("verify", run)


def test_a_kill_during_generation_loses_one_shard(finished_run, tmp_path, monkeypatch):
    study, run = tiny_study(tmp_path), tmp_path / "run"
    mapdiff("lock", study)
    crash("SIGKILL", ".work/capture", 3, "run", study, "--out", run)
    batches, capture = [], Pair.capture
    monkeypatch.setattr(Pair, "capture", lambda *arguments: batches.append(1) or capture(*arguments))
    mapdiff("run", study, "--out", run, "--until", "swap")
    assert len(batches) == 1  # of three
    assert "answers/swapped-development.parquet" in results(run)
    assert results(run).items() <= results(finished_run).items()


def test_an_interrupted_intervention_resumes(finished_run, tmp_path, monkeypatch):
    study, run = unfinished_copy_of(finished_run, tmp_path)
    (run / "rows/intervention.parquet").unlink()
    calls = []
    edited = generate.under_edits

    def counted(*arguments):
        calls.append(1)
        if len(calls) == 2:
            raise OSError("the device is gone")
        return edited(*arguments)

    monkeypatch.setattr(generate, "under_edits", counted)
    with pytest.raises(OSError):
        mapdiff("run", study, "--out", run)
    mapdiff("run", study, "--out", run)
    shards = Run(run).table("rows/intervention.parquet").task.nunique()
    assert len(calls) == shards + 1
    assert results(run) == results(finished_run) and claims(run) == claims(finished_run)


def test_a_second_run_is_refused_while_the_first_is_alive(bundle_run, tmp_path):
    study, run = unfinished_copy_of(bundle_run, tmp_path)
    with exclusive(run):
        command = [sys.executable, "-m", "mapdiff", "run", study, "--out", run]
        done = subprocess.run(command, capture_output=True, text=True)
        assert "done" in mapdiff("status", run)
    assert done.returncode == 1 and "Another mapdiff is working" in done.stderr
    assert "Traceback" not in done.stderr
    assert "not a run" in refusal("status", tmp_path)
