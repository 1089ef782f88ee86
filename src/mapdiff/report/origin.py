"""Where a record is kept: its repository and commit, and any corrections beside it."""

import re
import subprocess
from pathlib import Path
from typing import NamedTuple

from mapdiff.errors import Refusal
from mapdiff.store.run import LEDGER_FILE


class Origin(NamedTuple):
    repository: str | None = None  # its web address, if it has one
    commit: str | None = None
    path: str | None = None  # of the record in the repository


def origin(run: Path) -> Origin:
    """Empty unless the run's ledger is committed as it stands."""
    if not (commit := _git(run, "log", "-1", "--format=%H", "--", LEDGER_FILE)):
        return Origin()
    if _git(run, "rev-parse", f"{commit}:./{LEDGER_FILE}") != _git(run, "hash-object", LEDGER_FILE):
        return Origin()
    # A login is left out, and so is a remote that is a folder.
    remote = re.fullmatch(
        r"(?:https?://(?:[^/]*@)?|(?:ssh://)?\w+@)([\w.-]+)(?::\d+)?[:/]([\w./~-]+?)(?:\.git)?/?",
        _git(run, "remote", "get-url", "origin"),
    )
    return Origin(
        remote and f"https://{remote[1]}/{remote[2]}", commit, _git(run, "rev-parse", "--show-prefix")
    )


def _git(folder: Path, *arguments: str) -> str:
    try:
        done = subprocess.run(
            ["git", "-C", folder, *arguments], capture_output=True, text=True, errors="replace"
        )
    except FileNotFoundError:
        return ""
    return "" if done.returncode else done.stdout.strip()


def corrections(run: Path) -> list[str]:
    """The paragraphs of `RUN.corrections.txt`. A sealed record is never edited."""
    path = run.resolve().with_name(f"{run.resolve().name}.corrections.txt")
    try:
        text = path.read_text("utf-8-sig") if path.is_file() else ""
    except UnicodeDecodeError:
        raise Refusal(f"{path} is not UTF-8. Save it as UTF-8.") from None
    return [" ".join(paragraph.split()) for paragraph in re.split(r"\n\s*\n", text) if paragraph.strip()]
