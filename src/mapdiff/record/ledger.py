"""A hash-chained log of the events in a folder, and of the files that each event wrote."""

import shutil
from datetime import UTC, datetime
from pathlib import Path, PurePosixPath
from typing import Any, Final, Literal

from pydantic import BaseModel, ConfigDict, ValidationError, field_validator

from mapdiff.errors import Refusal
from mapdiff.files import digest, file_sha256, sha256, write_atomic

FORMAT: Final = 3  # of entries and seals
Event = Literal[
    "started",
    "plan_sealed",
    "amended",
    "rows_used",
    "candidates_sealed",
    "opened",
    "reviewed",
    "plan_copied",
    "stage",
    "labels",
    "rebuilt",
    "withdrawn",
]


class Entry(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    format: Literal[1, 2, 3] = FORMAT
    event: Event
    time: str
    data: dict[str, Any]
    files: dict[str, str]  # path in the folder to SHA-256
    previous: str | None
    hash: str = ""

    @field_validator("files")
    @classmethod
    def _inside(cls, files: dict[str, str]) -> dict[str, str]:
        if any(PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts for name in files):
            raise ValueError("a path leaves the folder")
        return files

    def own_hash(self) -> str:
        return digest(self.model_dump(exclude={"hash"}))


class Ledger:
    """An entry and its files arrive together: files wait in `.pending` until their entry is written."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.folder = path.parent
        self._pending = self.folder / ".pending"
        self.entries: list[Entry] = []
        for number, line in enumerate(path.read_bytes().splitlines() if path.exists() else [], 1):
            try:
                entry = Entry.model_validate_json(line)
            except ValidationError:
                raise Refusal(
                    f"{path}, line {number} is damaged, or from a newer mapdiff. Restore it, or upgrade."
                ) from None
            if entry.hash != entry.own_hash() or entry.previous != self.head:
                raise Refusal(f"{path} was edited: its hash chain breaks at line {number}. Restore the file.")
            self.entries.append(entry)

    @property
    def head(self) -> str | None:
        return self.entries[-1].hash if self.entries else None

    def find(self, *events: Event) -> list[Entry]:
        return [entry for entry in self.entries if entry.event in events]

    def stages(self) -> dict[str, Entry]:
        """The latest entry of each stage that has not been withdrawn."""
        latest = {entry.data["stage"]: entry for entry in self.find("stage", "withdrawn")}
        return {name: entry for name, entry in latest.items() if entry.event == "stage"}

    def files(self) -> dict[str, str]:
        """The hash of every file that the folder should hold now. A rebuilt file keeps its sealed hash."""
        stages = self.stages()
        current = (
            entry
            for entry in self.entries
            if entry.event != "rebuilt"
            and (entry.event != "stage" or entry is stages.get(entry.data["stage"]))
        )
        return {name: hash_ for entry in current for name, hash_ in entry.files.items()}

    def accepted_hashes(self, name: str) -> set[str]:
        """A file's recorded hash, and that of a copy rebuilt since, which may differ by rounding."""
        if (recorded := self.files().get(name)) is None:
            return set()
        last_written = next(entry for entry in reversed(self.entries) if name in entry.files)
        return {recorded, last_written.files[name]}

    def read(self, name: str) -> bytes:
        """A recorded file's content, checked against its hash. A crash may have left it in `.pending`."""
        accepted = self.accepted_hashes(name)
        for path in (self.folder / name, self._pending / name):
            if path.is_file() and sha256(content := path.read_bytes()) in accepted:
                return content
        raise Refusal(
            f"{self.folder / name} is missing, or is not the file that {self.path.name} records. Restore it."
        )

    def hold(self, name: str, content: bytes) -> str:
        """Write a file to `.pending` for the next entry, and return its hash."""
        write_atomic(self._pending / name, content)
        return sha256(content)

    def append(
        self, event: Event, data: dict[str, Any], files: dict[str, str], time: str | None = None
    ) -> Entry:
        """Record an event with its pending `files`, and move them into place."""
        entry = Entry(event=event, time=time or now(), data=data, files=files, previous=self.head)
        entry = entry.model_copy(update={"hash": entry.own_hash()})
        write_atomic(self.path, "".join(f"{e.model_dump_json()}\n" for e in [*self.entries, entry]).encode())
        self.entries.append(entry)
        self.settle()
        return entry

    def settle(self) -> None:
        """Move the last entry's files into place, which a crash may have left undone."""
        for name, hash_ in (self.entries[-1].files if self.entries else {}).items():
            held = self._pending / name
            if held.is_file() and file_sha256(held) == hash_:
                (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
                held.replace(self.folder / name)
        for superseded in {name for entry in self.entries for name in entry.files} - self.files().keys():
            (self.folder / superseded).unlink(missing_ok=True)
        shutil.rmtree(self._pending, ignore_errors=True)


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")
