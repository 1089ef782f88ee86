"""Codex as a referee.

It gets the whole packet on standard input and has no shell. Its sandbox cannot start in an ordinary
container, where it would read no file and still end with status 0.
"""

import os
import re
import shutil
import signal
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from mapdiff.errors import Refusal
from mapdiff.record.packet import QUESTIONS_FILE

MOST_MINUTES = 30
# Codex takes 2²⁰ characters, but tables of numbers fill its model's window long before that.
MOST_CHARACTERS = 400_000
OPTIONS = (
    *("--sandbox", "read-only", "--config", "features.shell_tool=false"),
    *("--skip-git-repo-check", "--ephemeral", "--color", "never"),
)
TASK = f"Referee this study, as {QUESTIONS_FILE} asks. Every file follows below, so run no command.\n"
VERDICT = re.compile(r"(?:\A|\n)\W*verdict\W+(block|proceed)\W*\Z", re.IGNORECASE)
ELSEWHERE = "give the packet to a referee and import the findings with --import"


class Findings(NamedTuple):
    text: str
    blocking: bool


def ask_codex(packet: Path) -> Findings:
    """This sends the packet to OpenAI, so call it only when the user asks."""
    codex = shutil.which("codex")
    if codex is None:
        raise Refusal(
            "The codex command is not installed. Install it (npm install -g @openai/codex) "
            f"and run `codex login`, or {ELSEWHERE}."
        )
    # An empty folder, away from the repository: Codex follows instructions that it finds in parent folders.
    with tempfile.TemporaryDirectory() as scratch:
        reply = Path(scratch, "findings.md")
        command = [codex, "exec", *OPTIONS, "--cd", scratch, "--output-last-message", str(reply), "-"]
        _run(command, _as_prompt(packet))
        text = reply.read_text(encoding="utf-8", errors="replace") if reply.is_file() else ""
    if not (verdict := VERDICT.search(text)):
        raise Refusal(
            f"codex gave no verdict, so no review is recorded. Repeat the command, or {ELSEWHERE}."
            f"{_last_lines(text)}"
        )
    return Findings(text, blocking=verdict[1].lower() == "block")


def _run(command: list[str], prompt: str) -> None:
    with subprocess.Popen(
        command,
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        encoding="utf-8",
        errors="replace",
        start_new_session=True,  # npm's `codex` starts the real program, which must end with it
    ) as process:
        try:
            _, errors = process.communicate(prompt, timeout=60 * MOST_MINUTES)
        except subprocess.TimeoutExpired:
            raise Refusal(
                f"codex did not finish in {MOST_MINUTES} minutes, so no review is recorded. Repeat the "
                f"command, or {ELSEWHERE}."
            ) from None
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    if process.returncode:
        raise Refusal(
            f"codex failed with status {process.returncode}. Check `codex login status`, or {ELSEWHERE}."
            f"{_last_lines(errors)}"
        )


def _as_prompt(packet: Path) -> str:
    """The questions, then every file. If they are too long together, the longest are cut to one length."""
    files = {
        path.relative_to(packet).as_posix(): path.read_text(encoding="utf-8", errors="replace")
        for path in sorted(packet.rglob("[!.]*"))
        if path.is_file()
    }
    questions = files.pop(QUESTIONS_FILE)
    longest = _longest_allowed([len(text) for text in files.values()], MOST_CHARACTERS - len(questions))
    parts = [TASK, f"=== {QUESTIONS_FILE} ===\n{questions}"]
    for name, text in files.items():
        cut = f", cut to {longest:,} of its {len(text):,} characters" if len(text) > longest else ""
        parts.append(f"=== {name}{cut} ===\n{text[:longest]}")
    return "\n".join(parts)


def _longest_allowed(lengths: list[int], room: int) -> int:
    """The largest cap on `lengths` under which they sum to at most `room`."""
    for shorter, length in enumerate(sorted(lengths)):
        if length > (share := room // (len(lengths) - shorter)):
            return share
        room -= length
    return max(lengths, default=0)


def _last_lines(text: str) -> str:
    return "".join(f"\n  {line[:300]}" for line in text.strip().splitlines()[-5:])
