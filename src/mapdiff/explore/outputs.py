"""Writing into a folder that is also the user's, through a ledger of the files that mapdiff wrote there."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mapdiff.errors import Refusal
from mapdiff.files import file_sha256, sha256
from mapdiff.progress import console
from mapdiff.record.ledger import Ledger
from mapdiff.record.run import exclusive

# Not a run's name for it, or the commands for runs would take an exploration for one.
LEDGER = "exploration-ledger.jsonl"
PENDING = ".pending"  # which the ledger empties


class Outputs:
    """No file's content is ever lost, unless the ledger shows that mapdiff wrote it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.ledger = Ledger(folder / LEDGER)

    def read(self, name: str) -> bytes | None:
        """The content that was last written under this name, or None if it is missing or was changed."""
        path = self.folder / name
        if not path.is_file():
            return None
        content = path.read_bytes()
        return content if sha256(content) == self.ledger.files().get(name) else None

    def require_room(self, names: Iterable[str]) -> None:
        """Refuse if anything of the user's lies where one of these files belongs."""
        written = self.ledger.files()
        for name in [*names] if self.ledger.entries else [*names, PENDING]:
            path = self.folder / name
            obstacles = [parent for parent in path.parents if os.path.lexists(parent) and not parent.is_dir()]
            if os.path.lexists(path) and not (name in written and path.is_file()):
                obstacles.append(path)
            if obstacles:
                raise Refusal(
                    f"{obstacles[0]} is in the way, and mapdiff did not write it. "
                    "Move it, or give another folder as --out."
                )

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Make the folder if need be, and keep other processes out of it."""
        with exclusive(self.folder):
            self.ledger = Ledger(self.folder / LEDGER)
            if not self.ledger.entries:
                self.ledger.append("started", {}, {})
            yield

    def write(self, stage: str, data: dict[str, Any], contents: dict[str, bytes]) -> None:
        """Write the files of one stage, which arrive together or not at all."""
        self.require_room(contents)
        hashes = {name: self.ledger.hold(name, content) for name, content in contents.items()}
        for name in contents:
            self._set_aside_if_changed(name)
        self.ledger.append("stage", {"stage": stage} | data, hashes)

    def _set_aside_if_changed(self, name: str) -> None:
        """A file that was damaged cannot be told from one that the user has edited."""
        path = self.folder / name
        if not path.is_file():
            return
        present = file_sha256(path)
        if not any(entry.files.get(name) == present for entry in self.ledger.entries):
            kept = path.replace(path.with_name(f"{path.name}.changed-{present[:12]}"))
            console.print(f"  {path} was changed or damaged, and is made again. It is kept as {kept.name}.")
