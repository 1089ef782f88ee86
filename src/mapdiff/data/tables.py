"""Reading CSV, TSV, JSON, JSONL and Parquet tables as text cells, indexed by the file's row numbers."""

import io
import json
import math
import re
from collections.abc import Iterator, Sequence
from difflib import get_close_matches
from itertools import islice
from pathlib import Path
from statistics import mode
from typing import Any

import pandas as pd

from mapdiff.data import limits
from mapdiff.data.delimited import column_name, delimited_rows
from mapdiff.data.limits import SMALLER
from mapdiff.data.parquet import parquet_rows
from mapdiff.data.refusals import at_rows, listing, quoted
from mapdiff.errors import Refusal

SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".parquet")
# Text that was pasted from a chat comes between code fences. Their lines stay, blank, for the rows' numbers.
FENCES = re.compile(r"```(?:(?<=\A```)\w*(?=[\r\n])|(?<=[\r\n]```)\s*\Z)")

Rows = Iterator[tuple[int, Any]]


def read_table(
    path: Path, required: Sequence[str] = (), expected: Sequence[str] = (), most: int | None = None
) -> pd.DataFrame:
    """Cells are text or None, headers are lower case with `_` for spaces, and blank rows are gone.

    The index is the spreadsheet row (CSV, TSV), the line (JSONL) or the position from 1 (JSON, Parquet).
    `required` names columns that must be there. They and those `expected` tell the header from a title.
    """
    most = min(most or limits.TABLE_ROWS, limits.TABLE_ROWS)
    numbers = list[int]()
    columns: dict[str, list[str | None]] = {}
    try:
        for number, record in _rows(path, [*required, *expected], most):
            cells = _cells(path, number, record)
            if not any(cells.values()):
                continue
            for name in cells:
                if name not in columns:
                    columns[name] = [None] * len(numbers)
            for name, column in columns.items():
                column.append(cells.get(name))
            numbers.append(number)
            limits.enforce_rows(path, len(numbers), most)
    except OSError as error:
        raise Refusal(f"{path} cannot be read ({error.strerror or error}). Check the path.") from None
    if not numbers:
        raise Refusal(f"{path} has no rows. It needs named columns and at least one row.")
    require_columns(path, list(columns), required)
    return pd.DataFrame(columns, index=numbers, dtype=object)


def read_lines(path: Path, name: str) -> pd.DataFrame:
    """A text file as a table whose one column, `name`, holds the lines that are not blank."""
    lines = enumerate(map(str.strip, io.StringIO(_decoded(path), newline=None)), 1)
    filled = dict(islice(((number, line) for number, line in lines if line), limits.PROMPTS + 1))
    return pd.DataFrame({name: filled}, dtype=object)


def table_file(folder: Path, stem: str) -> Path | None:
    """The one table in `folder` with this name, in any of the formats."""
    if not folder.is_dir():
        raise Refusal(f"{folder} is not a folder. Give the folder that holds the bundle's files.")
    named = sorted(path for path in folder.iterdir() if path.stem.lower() == stem and path.is_file())
    tables = [path for path in named if path.suffix.lower() in SUFFIXES]
    if len(tables) > 1:
        raise Refusal(f"{folder} has {' and '.join(path.name for path in tables)}. Keep only one of them.")
    # A workbook alone is returned too, so that reading refuses it and the study does not go on without it.
    return next(iter(tables + named), None)


def require_columns(path: Path, columns: Sequence[str], required: Sequence[str]) -> None:
    if missing := [name for name in required if name not in columns]:
        close = get_close_matches(missing[0], [name for name in columns if name not in required], n=1)
        raise Refusal(
            f"{path} has no column {listing(map(repr, missing))}. "
            f"It has {listing(map(quoted, columns), 15)}. "
            + (f"Rename {close[0]!r} to {missing[0]!r}." if close else "Add or rename columns to match.")
        )


def _rows(path: Path, required: Sequence[str], most: int) -> Rows:
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        raise Refusal(f"{path} is not a table that mapdiff reads. Save it as one of {', '.join(SUFFIXES)}.")
    if suffix == ".parquet":
        return parquet_rows(path, most)
    text = _decoded(path)
    return _json_rows(path, text, most) if "json" in suffix else delimited_rows(path, text, required, most)


def _decoded(path: Path) -> str:
    try:
        limits.enforce(path, path.stat().st_size, limits.TABLE_BYTES, "bytes", SMALLER)
        return FENCES.sub("", path.read_bytes().decode("utf-8-sig"))
    except OSError as error:
        raise Refusal(f"{path} cannot be read ({error.strerror}). Check the path.") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise Refusal(
            f"{path}, line {line}: the text is not UTF-8. Save the file as UTF-8 (in Excel, as 'CSV UTF-8')."
        ) from None


def _json_rows(path: Path, text: str, most: int) -> Rows:
    """One document or JSON Lines, whatever the suffix: pandas and `datasets` write lines to `.json`."""
    decoder = json.JSONDecoder(object_pairs_hook=_object)
    number = 1
    try:
        try:
            yield from enumerate(_records(decoder.decode(text.rstrip() or "[]")), 1)
        except json.JSONDecodeError as error:
            if error.msg != "Extra data" or "\n" in text[: error.pos].strip():
                raise
            limits.enforce_rows(
                path, sum(not line.isspace() for line in io.StringIO(text, newline=None)), most
            )
            for number, line in enumerate(io.StringIO(text, newline=None), 1):
                if line.strip():
                    yield number, decoder.decode(line.rstrip("\n"))
    except json.JSONDecodeError as error:
        raise Refusal(
            f"{path}, line {number + error.lineno - 1}, column {error.colno}: not valid JSON ({error.msg}). "
            "Correct it there, or export the file again as one list or as one object a line."
        ) from None
    except Refusal:
        raise
    except (ValueError, TypeError, RecursionError) as error:
        where = f"{path}, line {number}" if number > 1 else path
        raise Refusal(f"{where}: not usable JSON ({error}). Write it as a list of objects.") from None


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) < len(pairs):  # json would silently keep the last value
        raise ValueError(f"the key {quoted(mode(key for key, _ in pairs))} is given twice")
    return fields


def _records(document: Any) -> list[Any]:
    """The rows of one JSON document. pandas' reader would turn the id 7 into 7.0 in a column with a null."""
    if not isinstance(document, dict):
        rows = document if isinstance(document, list) else [document]
        return [{"text": row} for row in rows] if all(isinstance(row, str) for row in rows) else rows
    values = list(document.values())
    lists = [value for value in values if isinstance(value, list)]
    if all(isinstance(value, dict) for value in values):  # orient="columns"
        keys = dict.fromkeys(key for value in values for key in value)
        return [{name: value.get(key) for name, value in document.items()} for key in keys]
    if document.get("columns") in lists and document.get("data") in lists:  # orient="split"
        names = document["columns"]
        rows = document["data"]
        if any(not isinstance(row, list) or len(row) != len(names) for row in rows):
            raise ValueError("its columns differ in length")
        return [_object(list(zip(names, row, strict=True))) for row in rows]
    if len(lists) == len(values) > 1:
        if len(set(map(len, lists))) > 1:
            raise ValueError("its columns differ in length")
        return pd.DataFrame(document, dtype=object).to_dict("records")
    # {"prompts": [...]}, but not one row that holds a list of chat messages.
    tables = [rows for rows in lists if rows and isinstance(rows[0], dict) and "content" not in rows[0]]
    return tables[0] if len(tables) == 1 else [document]


def _cells(path: Path, number: int, record: Any) -> dict[str, str | None]:
    if not isinstance(record, dict):
        raise at_rows(
            path, [number], f'{quoted(record)} is not an object such as {{"id": ...}}. Make it one.'
        )
    try:
        cells = {column_name(str(name)): as_text(value) for name, value in record.items()}
        "".join(filter(None, cells.values())).encode()  # JSON escapes can give lone surrogates
    except UnicodeError:
        raise at_rows(path, [number], "a cell is not valid Unicode text. Correct or remove it.") from None
    if len(cells) < len(record):
        raise at_rows(path, [number], "two keys differ only in case or spaces. Rename or delete one.")
    return cells


def as_text(value: Any) -> str | None:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return None
    if isinstance(value, bytes):
        value = value.decode()
    if isinstance(value, str):
        return value if value.strip() else None
    if isinstance(value, bool | list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return str(value)
