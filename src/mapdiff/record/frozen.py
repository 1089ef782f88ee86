"""The sealed candidates' files, kept beside their seal so that a study outlives its run and its machine.

Trained SAEs, and all that is chosen with them, come out differently on another processor.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path

from mapdiff.files import file_sha256, write_atomic
from mapdiff.record.ledger import Ledger

FOLDER = "frozen"
# GitHub warns of a file over 50 MB, and refuses one over 100 MB.
LARGEST_FILE_FOR_GIT = 50_000_000
LARGEST_TOTAL_FOR_GIT = 200_000_000


def places(study: Path, backups: Sequence[Path] = ()) -> list[Path]:
    """The folders that may hold sealed files. A backup is a run, a record, or a copy of `frozen/`."""
    roots = [study / FOLDER, *backups]
    return [*backups, *(folder for root in roots for folder in sorted(root.glob("[0-9][0-9][0-9]")))]


def find(name: str, sha256: str, folders: Sequence[Path]) -> Path | None:
    paths = (folder / name for folder in folders)
    return next((path for path in paths if path.is_file() and file_sha256(path) == sha256), None)


def keep(study: Path, seal_number: int, run: Ledger, names: Sequence[str]) -> Path:
    """Copy a run's files into `frozen/NNN`, but for those that an earlier seal's folder holds."""
    folder = study / FOLDER / f"{seal_number:03}"
    hashes = run.files()
    for name in names:
        if not find(name, hashes[name], places(study)):
            write_atomic(folder / name, run.read(name))
    return folder


def leave_out_of_git(folder: Path) -> int:
    """Have git ignore the folder if it is too large to push. Returns its bytes if so, and else 0."""
    sizes = list(_file_sizes(folder))
    if max(sizes, default=0) <= LARGEST_FILE_FOR_GIT and sum(sizes) <= LARGEST_TOTAL_FOR_GIT:
        return 0
    write_atomic(folder / ".gitignore", b"# Too large for git. Keep a copy on another machine.\n*\n")
    return sum(sizes)


def _file_sizes(folder: Path) -> Iterator[int]:
    return (path.stat().st_size for path in folder.rglob("*") if path.is_file())
