"""`mapdiff score`: trying a study's instrument on one's own examples."""

import json
import os
import tempfile
from pathlib import Path

import pandas as pd

from mapdiff.data import limits
from mapdiff.data.chat import transcript
from mapdiff.data.columns import labels, optional
from mapdiff.data.prompts import read_chats
from mapdiff.data.tables import SUFFIXES, read_table
from mapdiff.errors import Refusal
from mapdiff.files import file_sha256, sha256, write_atomic
from mapdiff.judges import dispatch, scorer_files
from mapdiff.judges.label_sheet import inert
from mapdiff.plan.instrument import PythonSettings
from mapdiff.runner.study import Study


def score(study: Study, path: Path, out: Path) -> str:
    if not (settings := study.plan.instrument):
        raise Refusal(f"{study.folder} has no [instrument] to score with. Add one to its plan.")
    if out.suffix.lower() not in SUFFIXES:
        raise Refusal(
            f"{out} is not a table that mapdiff writes. End its name in one of {', '.join(SUFFIXES)}."
        )
    _require_replaceable(out, study, path)
    table = read_table(path, ("prompt", "answer"), most=limits.PROMPTS)
    rows = pd.DataFrame({name: labels(table, name) for name in ("question", "claim", "truth")}).assign(
        id=[f"{path}, row {row}" for row in table.index],
        prompt=list(map(transcript, read_chats(path, table))),
        text=optional(table, "answer").fillna("").str.strip(),
        cut_off=False,
    )
    dispatch.preflight(settings, study.folder, rows[rows.text != ""])
    with tempfile.TemporaryDirectory() as cache:
        scores = dispatch.score(settings, study.folder, rows, Path(cache))
    # A `score` of the user's own, such as a label to compare with, is kept.
    taken = {name: _unused_name(f"given_{name}", table) for name in scores if name in table}
    content = _table_bytes(table.rename(columns=taken).join(scores), out.suffix.lower())
    write_atomic(out, content)
    write_atomic(_receipt(out), sha256(content).encode())
    mean = f", with a mean of {scores.score.mean():.2f}" if scores.score.count() else ""
    kept = "".join(f" Your column {old} is now {new}." for old, new in taken.items())
    return f"Wrote {out}: {scores.score.count():,} of {len(rows):,} answers have a score{mean}.{kept}"


def _require_replaceable(out: Path, study: Study, examples: Path) -> None:
    """Only an earlier output is replaced, and only if it is unchanged and nothing reads it."""
    if not out.exists():
        return
    inputs = {examples, *scorer_files.plan_paths(study.folder)}
    if isinstance(settings := study.plan.instrument, PythonSettings):
        inputs |= {study.folder / name for name in scorer_files.sealed_names(settings, study.folder)}
    if os.path.realpath(out) in map(os.path.realpath, inputs):
        raise Refusal(f"{out} is the file to score, or an input of the study. Give --out another name.")
    if not (out.is_file() and _receipt(out).is_file() and _receipt(out).read_text() == file_sha256(out)):
        raise Refusal(
            f"{out} exists, and `mapdiff score` did not write it as it is now. Give --out another name, or "
            "delete it."
        )


def _receipt(out: Path) -> Path:
    """Holds the hash of what was written to `out`."""
    return out.with_name(f".{out.name}.sha256")


def _unused_name(name: str, table: pd.DataFrame) -> str:
    return _unused_name(f"given_{name}", table) if name in table else name


def _table_bytes(table: pd.DataFrame, suffix: str) -> bytes:
    if suffix == ".parquet":
        return table.to_parquet(index=False)
    if suffix in (".csv", ".tsv"):
        cells = table.map(lambda cell: inert(cell) if isinstance(cell, str) else cell).rename(columns=inert)
        return cells.to_csv(
            index=False, sep="," if suffix == ".csv" else "\t", lineterminator="\r\n"
        ).encode()
    rows = table.astype(object).where(table.notna(), None).to_dict("records")
    lines = [rows] if suffix == ".json" else rows
    return "".join(f"{json.dumps(line)}\n" for line in lines).encode()
