"""A study's history, which lies beside its plan and outlasts any run folder."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock

from mapdiff.errors import Refusal
from mapdiff.files import json_bytes, keep_line_endings, sha256
from mapdiff.plan.schema import Timestamp
from mapdiff.record.ledger import Entry, Event, Ledger
from mapdiff.record.seals import CandidatesSeal, PlanSeal
from mapdiff.record.timestamp import check_timestamp, request_timestamp

HISTORY_FILE = "history.jsonl"
SEALS: tuple[Event, ...] = ("plan_sealed", "amended", "candidates_sealed")


@contextmanager
def open_history(study: Path) -> Iterator[Ledger]:
    if not os.access(study, os.W_OK) and study.is_dir():
        raise Refusal(
            f"{study} is read-only, and a study keeps its history beside its plan. Make it writable, or copy "
            "it, with its history, to a folder that is."
        )
    with FileLock(study / ".history.lock"):
        history = Ledger(study / HISTORY_FILE)
        history.settle()
        known = history.files()
        for path in sorted(study.glob("seals/*.json")):
            if f"seals/{path.name}" not in known:
                raise Refusal(
                    f"{path} is not in {history.path}, so part of the study's history is gone. Restore that "
                    "file. For a new study, use `mapdiff init NEW --like` this one."
                )
        yield history


def next_seal_number(history: Ledger) -> int:
    return len(history.find(*SEALS)) + 1


def add_seal(
    history: Ledger, event: Event, seal: PlanSeal | CandidatesSeal, authority: Timestamp | None, **data: Any
) -> Entry:
    content = json_bytes(seal.model_dump(mode="json"))
    name = f"seals/{next_seal_number(history):03}-{seal.kind}"
    files = {f"{name}.json": content}
    if authority:
        roots = (history.folder / authority.roots).read_bytes()
        response = request_timestamp(content, authority.url)
        check_timestamp(content, response, roots)
        files |= {f"{name}.tsr": response, f"{name}.pem": roots}
    keep_line_endings(history.folder)
    held = {path: history.hold(path, value) for path, value in files.items()}
    return history.append(event, {"path": f"{name}.json", "seal": sha256(content), **data}, held)


def not_yet_copied(history: Ledger, run: Ledger) -> list[Entry]:
    """The history's entries that a run lacks. A run of another study is refused."""
    copied = [entry.data["history"] for entry in run.entries if "history" in entry.data]
    if copied != [entry.hash for entry in history.entries[: len(copied)]]:
        raise Refusal(
            f"{run.folder} was made under another history than {history.path}: it is another study's run, or "
            "that history was replaced. Restore the history, or give this study its own folder with --out."
        )
    return history.entries[len(copied) :]


def mirror(history: Ledger, run: Ledger) -> None:
    """Copy the history's new entries and their files into a run, which can then be verified alone."""
    for entry in not_yet_copied(history, run):
        held = {name: run.hold(name, history.read(name)) for name in entry.files}
        run.append(entry.event, entry.data | {"history": entry.hash}, held, entry.time)
