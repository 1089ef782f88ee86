"""The files that a Python scorer may read, which are sealed with it.

They are found without running the scorer: those that its code names or imports and, if that code works with
files at all, the others beside it too, since a name can be computed. mapdiff's own files never count.
"""

import ast
import os
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

from mapdiff.data.tables import SUFFIXES, read_table
from mapdiff.errors import Refusal
from mapdiff.files import TEXT, input_sha256
from mapdiff.plan.instrument import PythonSettings
from mapdiff.plan.toml import PLAN_FILE, read_toml

STUDY_FILES = {PLAN_FILE, "history.jsonl", "seals", "used", "reviews", "review-packet", "frozen"}
# A folder with one of these is a run, an exploration, another study or a virtual environment.
FOREIGN_MARKS = ("ledger.jsonl", "exploration.json", PLAN_FILE, "pyvenv.cfg")
# A table with these columns is a label sheet, or an output of `mapdiff score`.
OUTPUT_COLUMNS = ({"label_id", "label"}, {"answer", "score", "raw"})
HIDDEN_PREFIXES = (".", "~$", "__pycache__")  # ~$ marks Excel's lock on a sheet
LOG_SUFFIXES = (".log", ".out", ".err", "~")
NOTE_SUFFIXES = (".md", ".rst", ".ipynb", ".pdf")
FILE_ACCESS = {"__file__", "open", "os", "pathlib", "glob", "importlib"}
LARGEST_COPY = 2**20  # bytes


def source(settings: PythonSettings, base: Path) -> bytes:
    """The scorer's file with Unix line endings, so that a checkout on Windows has the same identity."""
    try:
        return (base / settings.file).read_bytes().replace(b"\r\n", b"\n")
    except OSError as error:
        raise Refusal(
            f"The scorer {base / settings.file} cannot be read ({error.strerror}). Put it beside the plan."
        ) from None


def hashes(settings: PythonSettings, base: Path) -> dict[str, str]:
    """The SHA-256 of each sealed file but the scorer's own, by its name from `base`, the plan's folder."""
    return {name: _sha256(base / name, _stamp(base / name)) for name in sealed_names(settings, base)}


def contents(settings: PythonSettings, base: Path) -> dict[str, bytes]:
    """The bytes of the scorer and of each file sealed with it: what another study needs to score alike."""
    others = {name: (base / name).read_bytes() for name in sealed_names(settings, base)}
    return {Path(settings.file).as_posix(): source(settings, base)} | others


def texts(names: list[str], base: Path) -> dict[str, bytes]:
    """Those of the files that are small text, as they are hashed. A record or a packet carries these."""
    copies = {}
    for name in names:
        path = base / name
        if path.stat().st_size <= LARGEST_COPY and b"\0" not in (content := path.read_bytes()):
            copies[name] = content.replace(b"\r\n", b"\n") if path.suffix.lower() in TEXT else content
    return copies


def sealed_names(settings: PythonSettings, base: Path) -> list[str]:
    """The files sealed with the scorer, in order, named from `base`."""
    return sorted(name.as_posix() for name in _sealed(settings, base))


def names_for_review(settings: PythonSettings, base: Path) -> list[str]:
    """Those that its code names. Another file, or one of the plan's inputs, may hold held-out prompts."""
    inputs = plan_paths(base)
    named = (name for name, is_named in _sealed(settings, base).items() if is_named)
    return sorted(name.as_posix() for name in named if not _lies_in(inputs, base, name))


def plan_paths(base: Path) -> set[Path]:
    """Every string in the plan, read as a path. That covers its prompts, checkpoints and SAEs."""

    def strings(value: Any) -> list[str]:
        if isinstance(value, dict):
            return [text for inner in value.values() for text in strings(inner)]
        return [value] if isinstance(value, str) and value.isprintable() else []

    # Unlike pathlib's, these functions accept any text, such as the title "~5% of answers".
    paths = (base / os.path.expanduser(text) for text in strings(read_toml(base / PLAN_FILE)))  # noqa: PTH111
    return {Path(os.path.realpath(path)) for path in paths} - {base.resolve()}


def _sealed(settings: PythonSettings, base: Path) -> dict[Path, bool]:
    """Each sealed file but the scorer's own, and whether the code names it."""
    scorer = Path(settings.file)
    words = _words_in(source(settings, base))
    inputs = plan_paths(base)  # sealed on their own
    unsealed = {path.relative_to(base) for path in _user_files(base, base)} - {scorer}
    sealed: set[Path] = set()

    def is_named(name: Path) -> bool:
        return not words.isdisjoint(name.parts) or (name.suffix == ".py" and name.stem in words)

    def is_within_reach(name: Path) -> bool:
        if words.isdisjoint(FILE_ACCESS) or not name.is_relative_to(scorer.parent):
            return False
        if name.suffix in NOTE_SUFFIXES and not any(word.endswith(name.suffix) for word in words):
            return False
        return not (_lies_in(inputs, base, name) or _is_output(base / name, _stamp(base / name)))

    # A module that is sealed may name more files.
    while added := {name for name in unsealed if is_named(name) or is_within_reach(name)}:
        sealed |= added
        unsealed -= added
        for module in (name for name in added if name.suffix == ".py"):
            words |= _words_in((base / module).read_bytes())
    return {name: is_named(name) for name in sealed}


def _lies_in(paths: set[Path], base: Path, name: Path) -> bool:
    return any((base / part).resolve() in paths for part in (name, *name.parents))


def _words_in(code: bytes) -> set[str]:
    """The names and modules that the code uses, and the parts of its strings, read as paths."""
    try:
        tree = ast.parse(code)
    except (SyntaxError, ValueError):  # running it reports that
        return set()
    words: set[str] = set()
    for node in ast.walk(tree):
        match node:
            case ast.Constant(value=str(text)):
                words.update(re.split(r"[/\\]", text))
            case ast.alias(name=module) | ast.ImportFrom(module=str(module)):
                words.update(module.split("."))
            case ast.Name(id=name) if name in FILE_ACCESS:
                words.add(name)
    return words


def _user_files(folder: Path, base: Path) -> Iterator[Path]:
    for path in folder.iterdir():
        is_mapdiffs = folder == base and path.name in STUDY_FILES
        if is_mapdiffs or path.name.startswith(HIDDEN_PREFIXES):
            continue
        if not os.access(path, os.R_OK):  # the scorer cannot read it either
            continue
        if path.is_file() and not path.name.endswith(LOG_SUFFIXES):
            yield path
        elif path.is_dir() and not any((path / mark).exists() for mark in FOREIGN_MARKS):
            is_loop = path.is_symlink() and any(path.samefile(parent) for parent in path.absolute().parents)
            if not is_loop:
                yield from _user_files(path, base)


def _stamp(path: Path) -> tuple[int, ...]:
    """Changes with the file, so that a large one is read again only then."""
    status = path.stat()
    return status.st_ino, status.st_size, status.st_ctime_ns


@cache
def _sha256(path: Path, stamp: tuple[int, ...]) -> str:
    return input_sha256(path)


@cache
def _is_output(path: Path, stamp: tuple[int, ...]) -> bool:
    if path.suffix.lower() not in SUFFIXES:
        return False
    try:
        columns = set(read_table(path, expected=("label_id", "answer")))
    except Refusal:
        return False
    return any(output <= columns for output in OUTPUT_COLUMNS)
