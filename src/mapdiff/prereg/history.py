"""A study's history, which lies beside its plan and outlasts any run folder."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock

from mapdiff.errors import Refusal
from mapdiff.files import json_bytes, sha256
from mapdiff.plan.schema import Timestamp
from mapdiff.prereg.seals import CandidatesSeal, PlanSeal
from mapdiff.prereg.timestamp import check_timestamp, request_timestamp
from mapdiff.store.ledger import Entry, Event, Ledger

HISTORY_FILE = "history.jsonl"
SEALS: tuple[Event, ...] = ("plan_sealed", "amended", "candidates_sealed")


@contextmanager
def open_history(study: Path) -> Iterator[Ledger]:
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


def add_seal(
    history: Ledger, event: Event, seal: PlanSeal | CandidatesSeal, authority: Timestamp | None, **data: Any
) -> Entry:
    content = json_bytes(seal.model_dump(mode="json"))
    name = f"seals/{len(history.find(*SEALS)) + 1:03}-{seal.kind}"
    files = {f"{name}.json": content}
    if authority:
        roots = (history.folder / authority.roots).read_bytes()
        response = request_timestamp(content, authority.url)
        check_timestamp(content, response, roots)
        files |= {f"{name}.tsr": response, f"{name}.pem": roots}
    held = {path: history.hold(path, value) for path, value in files.items()}
    return history.append(event, {"path": f"{name}.json", "seal": sha256(content), **data}, held)


def require_review(history: Ledger, before: str, subject: str, remedy: str) -> None:
    """`subject` is the hash of what is about to be sealed, so a review of an older draft does not count."""
    if not any((e.data["of"], e.data["subject"]) == (before, subject) for e in history.find("reviewed")):
        raise Refusal(
            f"The plan asks for a review of the {before} before sealing, and this version has none. Run "
            f"`{remedy}` with --codex, with --import FILE --reviewer NAME, or with --waive REASON."
        )


def mirror(history: Ledger, run: Ledger) -> None:
    """Copy the history's new entries and their files into a run, which can then be verified alone."""
    copied = [entry.data["history"] for entry in run.entries if "history" in entry.data]
    if copied != [entry.hash for entry in history.entries[: len(copied)]]:
        raise Refusal(
            f"{run.folder} was made under another history than {history.path}: it is another study's run, or "
            "that history was replaced. Restore the history, or give this study its own folder with --out."
        )
    for entry in history.entries[len(copied) :]:
        held = {name: run.hold(name, (history.folder / name).read_bytes()) for name in entry.files}
        if changed := [name for name in held if held[name] != entry.files[name]]:
            raise Refusal(f"{history.folder / changed[0]} was changed after it was recorded. Restore it.")
        run.append(entry.event, entry.data | {"history": entry.hash}, held, entry.time)
