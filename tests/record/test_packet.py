"""A stand-in takes the place of `codex`, alone on the PATH, so nothing is sent."""

import json
import sys

import pytest

from mapdiff.errors import Refusal
from mapdiff.files import sha256
from mapdiff.record.packet import run_codex, write_packet

# Its options are those that `codex exec --help` lists.
STAND_IN = """
import argparse, json, pathlib, sys
parser = argparse.ArgumentParser(allow_abbrev=False)
parser.add_argument("command", choices=["exec"])
parser.add_argument("--sandbox", choices=["read-only", "workspace-write", "danger-full-access"])
parser.add_argument("--color", choices=["always", "never", "auto"])
parser.add_argument("--skip-git-repo-check", action="store_true")
parser.add_argument("--ephemeral", action="store_true")
parser.add_argument("--cd", type=pathlib.Path)
parser.add_argument("--output-last-message", type=pathlib.Path)
parser.add_argument("prompt")
given = parser.parse_args()
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    (tmp_path / "bin").mkdir()
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    write_packet(tmp_path / "packet", {"tables/fit.csv": b"r2\n"})

    def install(action):
        (tmp_path / "bin/codex").write_text(f"#!{sys.executable}\n{STAND_IN}{action}\n")
        (tmp_path / "bin/codex").chmod(0o755)

    return install


def test_a_packet_holds_only_what_was_last_put_in_it(tmp_path):
    write_packet(tmp_path, {"old.csv": b"stale"})
    write_packet(tmp_path, {"tables/fit.csv": b"r2\n"})
    assert sorted(path.name for path in tmp_path.rglob("*.*")) == ["QUESTIONS.md", "fit.csv"]
    assert sha256(b"r2\n") in (tmp_path / "QUESTIONS.md").read_text()


def test_other_folders_are_left_alone(tmp_path):
    (tmp_path / "thesis.tex").write_text("years of work")
    with pytest.raises(Refusal, match="not a review packet"):
        write_packet(tmp_path, {})
    with pytest.raises(Refusal, match="outside the packet"):
        write_packet(tmp_path / "packet", {"../thesis.tex": b""})
    assert (tmp_path / "thesis.tex").read_text() == "years of work"


def test_codex_runs_read_only_on_the_packet_alone(install, tmp_path):
    install(
        'near = sorted(path.name for path in given.cd.parent.rglob("*.*"))\n'
        'print("progress")\n'
        "given.output_last_message.write_text(json.dumps([given.sandbox, near, given.prompt]))"
    )
    (tmp_path / "heldout.csv").write_text("secret")
    sandbox, near, prompt = json.loads(run_codex(tmp_path / "packet"))
    assert (sandbox, near) == ("read-only", ["QUESTIONS.md", "fit.csv"])
    assert "QUESTIONS.md" in prompt


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (None, "not installed"),
        ('sys.exit("Not logged in")', "status 1.*\n  Not logged in"),
        ("", "no findings"),
    ],
)
def test_an_absent_or_failing_codex_is_a_refusal(install, tmp_path, action, message):
    if action is not None:
        install(action)
    with pytest.raises(Refusal, match=message):
        run_codex(tmp_path / "packet")
