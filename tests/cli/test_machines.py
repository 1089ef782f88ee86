"""Studies on machines with other line endings, less memory or fewer rights."""

import os
import subprocess
import sys

from studies import bundle_study, copy_of, mapdiff, refusal

from mapdiff.cli import check
from mapdiff.files import file_sha256, input_sha256


def clone(folder, target):
    git = ["git", "-c", "user.name=t", "-c", "user.email=t@example.org", "-c", "core.autocrlf=true"]
    for words in (["init"], ["add", "."], ["commit", "-m", "study"], ["clone", ".", target]):
        subprocess.run([*git, *words], cwd=folder, check=True, capture_output=True)
    return target


def test_seals_hold_in_a_clone_with_converted_line_endings(finished_run, tmp_path):
    _, run = copy_of(finished_run, tmp_path / "original")
    mapdiff("publish", run, "--to", run.parent / "record")
    cloned = clone(run.parent, tmp_path / "clone")
    assert b"\r\n" in (cloned / "pre" / "config.json").read_bytes()
    assert "sealed, and unchanged" in mapdiff("lock", cloned / "study")
    assert all("verifies" in mapdiff("verify", cloned / name) for name in ("run", "record"))


def test_an_earlier_seal_of_a_files_exact_bytes_stands(tmp_path):
    (path := tmp_path / "config.json").write_bytes(b"{\r\n}")
    assert input_sha256(path) != (exact := file_sha256(path)) == input_sha256(path, [exact])


def test_check_compares_its_estimate_with_the_memory_that_is_allowed(tmp_path, monkeypatch):
    study, _ = bundle_study(tmp_path)
    assert "is ready" in mapdiff("check", study)
    monkeypatch.setattr(check, "memory_bytes", lambda: 10**9)
    assert "this machine allows 1.0 GB" in refusal("check", study)


def test_a_cap_on_the_address_space_counts_as_the_memory():
    code = "import resource as r; r.setrlimit(r.RLIMIT_AS, (10**9, -1)); from mapdiff.data import limits"
    assert (
        subprocess.check_output([sys.executable, "-c", f"{code}; print(limits.memory_bytes())"])
        == b"1000000000\n"
    )


def test_a_read_only_study_is_named_as_such(tmp_path, monkeypatch):
    study, _ = bundle_study(tmp_path)
    monkeypatch.setattr(os, "access", lambda *_: False)  # root may write anywhere
    assert "is read-only, and a study keeps its history" in refusal("lock", study)


def test_status_takes_out_and_suggested_commands_are_quoted(finished_run, tmp_path, monkeypatch):
    study, run = copy_of(finished_run, tmp_path / "my study")
    assert mapdiff("status", study, "--out", run) == mapdiff("status", run, "--study", study)
    monkeypatch.setattr("mapdiff.report.build.build", lambda run, _links: run)
    assert f"serve '{run}'`" in mapdiff("report", run)
