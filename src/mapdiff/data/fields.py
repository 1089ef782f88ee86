"""Renaming a table's fields, nested ones included, to mapdiff's columns."""

import ast
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from mapdiff.data.delimited import column_name
from mapdiff.data.refusals import at_rows, listing, quoted, suggestion
from mapdiff.data.tables import as_text
from mapdiff.errors import Refusal

Fields = Mapping[Any, str | Sequence[str]]
_ABSENT = object()


def top_names(fields: Fields) -> list[str]:
    """The columns that `fields` may lie in, by which a header is told from a title above it."""
    paths = (path for field in fields.values() for path in ([field] if isinstance(field, str) else field))
    return [column_name(name) for path in paths if path for name in (path, _steps(path)[0])]


def mapped(path: Path, table: pd.DataFrame, fields: Fields) -> pd.DataFrame:
    """`table` with a column for each of `fields`. An empty field drops the column of that name."""
    columns = {}
    for name, source in fields.items():
        if not source:
            continue
        if isinstance(source, str):
            columns[name] = _column(path, table, source)
        else:
            rows = zip(*(_column(path, table, field) for field in source), strict=True)
            columns[name] = pd.Series([json.dumps(row) for row in rows], table.index, object)
    return table.drop(columns=list(fields), errors="ignore").assign(**columns)


def parsed(cell: str | None) -> Any:
    """A cell that holds a list or an object, in JSON's spelling or in Python's; otherwise the cell."""
    if cell and cell.lstrip()[0] in "[{":
        for read in (json.loads, ast.literal_eval):
            try:
                return read(cell.strip())
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                continue
    return cell


def _steps(field: str) -> list[str]:
    return re.sub(r"\[(-?\d+)\]", r".\1", field).split(".")


def _column(path: Path, table: pd.DataFrame, field: str) -> pd.Series:
    if column_name(field) in table:
        return table[column_name(field)]
    top, *inner = _steps(field)
    if (top := column_name(top)) not in table:
        raise Refusal(
            f"{path} has no column {top!r}, which bank.columns names. It has "
            f"{listing(map(quoted, table.columns), 15)}.{suggestion(top, table.columns)}"
        )
    cells = [parsed(cell) for cell in table[top]]
    values = [_inside(cell, inner) for cell in cells]
    if all(value is _ABSENT for value in values):
        raise at_rows(
            path,
            table.index[:1],
            f"there is no field {field!r}, here or in any row. {top!r} is {quoted(cells[0])}. "
            "Correct bank.columns.",
        )
    return pd.Series([None if v is _ABSENT else as_text(v) for v in values], table.index, object)


def _inside(value: Any, steps: list[str]) -> Any:
    for step in steps:
        if isinstance(value, dict):
            loose = {column_name(str(key)): inner for key, inner in value.items()}
            value = value.get(step, loose.get(column_name(step), _ABSENT))
        elif (
            isinstance(value, list) and re.fullmatch(r"-?\d+", step) and -len(value) <= int(step) < len(value)
        ):
            value = value[int(step)]
        else:
            return _ABSENT
    return value
