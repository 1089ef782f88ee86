"""A stand-in takes the place of `codex`, alone on the PATH, so nothing is sent."""

import json
import sys

import pytest

from mapdiff.errors import Refusal
from mapdiff.files import sha256
from mapdiff.record import codex
from mapdiff.record.codex import ask_codex
from mapdiff.record.packet import QUESTIONS, write_packet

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
parser.add_argument("--config")
parser.add_argument("prompt", choices=["-"])
given = parser.parse_args()
reply = given.output_last_message.write_text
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


ECHO = """
seen = [given.sandbox, given.config, list(given.cd.iterdir()), sys.stdin.buffer.read().decode()]
reply(json.dumps(seen) + "\\nVERDICT: PROCEED")
"""


def sent(packet):
    return json.loads(ask_codex(packet).text.splitlines()[0])


def test_codex_gets_the_packet_on_standard_input_and_needs_no_sandbox(install, tmp_path):
    install(ECHO)
    write_packet(tmp_path / "packet", {"tables/fit.csv": "r²\n".encode()})
    *settings, prompt = sent(tmp_path / "packet")
    assert settings == ["read-only", "features.shell_tool=false", []]
    assert QUESTIONS in prompt and prompt.endswith("=== tables/fit.csv ===\nr²\n")


def test_only_the_longest_files_are_cut_to_fit(install, tmp_path):
    install(ECHO)
    write_packet(
        tmp_path / "packet", {"a.csv": b"1\n" * 2**20, "b.csv": b"2\n" * 2**18, "plan": b"3" * 10**5}
    )
    prompt = sent(tmp_path / "packet")[-1]
    assert len(prompt) == pytest.approx(codex.MOST_CHARACTERS, abs=1000)
    assert "a.csv, cut to" in prompt and "b.csv, cut to" in prompt and "3" * 10**5 in prompt


@pytest.mark.parametrize(
    ("ending", "blocking"), [("**Verdict: proceed**\n", False), ("```\nVERDICT: BLOCK\n```", True)]
)
def test_the_last_line_is_the_verdict(install, tmp_path, ending, blocking):
    findings = f"Too few families.\n{ending}"
    install(f"reply({findings!r})")
    assert ask_codex(tmp_path / "packet") == (findings, blocking)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (None, "not installed"),
        ('sys.exit("Not logged in")', "status 1.*\n  Not logged in"),
        ("", "no verdict"),
        ('reply("I could not read the files.")', "no verdict.*\n  I could not read"),
        ('reply("I cannot say VERDICT: PROCEED")', "no verdict"),
    ],
)
def test_an_absent_or_failing_codex_is_a_refusal(install, tmp_path, action, message):
    if action is not None:
        install(action)
    with pytest.raises(Refusal, match=message):
        ask_codex(tmp_path / "packet")


def test_a_codex_that_never_ends_is_stopped(install, tmp_path, monkeypatch):
    install("import signal\nsignal.pause()")
    monkeypatch.setattr(codex, "MOST_MINUTES", 0.001)
    with pytest.raises(Refusal, match="did not finish"):
        ask_codex(tmp_path / "packet")
