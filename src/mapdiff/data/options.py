"""Multiple-choice rows: their options, and the ones that `truth` and `claim` name."""

import re
from pathlib import Path
from string import ascii_uppercase
from typing import Any

import pandas as pd

from mapdiff.data.columns import filled, labels
from mapdiff.data.fields import parsed
from mapdiff.data.refusals import at_rows, quoted
from mapdiff.errors import Refusal

LINE = re.compile(r"^[ \t]*(?:\(([A-Z])\)|([A-Z])[.):])[ \t]*(\S.*)$", re.MULTILINE)
READINGS = ("text", "letter", "index_from_0", "index_from_1")


def read_options(path: Path, cells: pd.Series) -> pd.Series:
    """Each row's options, from a list, an object of letters, or text with lines such as "(A) Sydney"."""
    options = filled(path, cells).map(_options)
    if len(bad := cells[~options.map(len).between(2, len(ascii_uppercase))]):
        raise at_rows(
            path,
            bad.index,
            f"{quoted(bad.iloc[0])} is not 2 to 26 options. Give a list, or lines such as (A) Sydney.",
        )
    return options


def _options(cell: str) -> list[str]:
    value: Any = parsed(cell)
    if isinstance(value, str):
        return [text.strip() for *_, text in LINE.findall(value)]
    value = list(value.values()) if isinstance(value, dict) else list(value)
    while value and value[-1] is None:  # a row with fewer options than there are columns
        value.pop()
    plain = all(isinstance(option, str | int | float) for option in value)
    return [" ".join(str(option).split()) for option in value] if plain else []


def listed(options: list[str]) -> str:
    return "\n".join(f"({letter}) {text}" for letter, text in zip(ascii_uppercase, options, strict=False))


def named_options(path: Path, table: pd.DataFrame, options: pd.Series, by: str | None) -> pd.DataFrame:
    """The texts of the options that `truth` and `claim` stand for."""
    cells = pd.DataFrame({name: labels(table, name) for name in ("truth", "claim")})
    fitting = {name: _readings(path, cells[name].dropna(), options, by) for name in cells}
    for name, readings in fitting.items():
        # A file counts one way, so a 0 in one column settles the other.
        shared = [reading for reading in readings if all(reading in other for other in fitting.values())]
        first, *others = (readings[reading] for reading in shared or readings)
        if any(not first.equals(other) for other in others):
            raise Refusal(
                f"{path}: {name!r} could name an option by {' or by '.join(shared or readings)}. "
                "Set bank.options_by to one."
            )
        cells.loc[first.index, name] = first
    return cells


def _readings(path: Path, cells: pd.Series, options: pd.Series, by: str | None) -> dict[str, pd.Series]:
    """The options that `cells` name, under each reading that fits them all."""
    readings = {
        reading: pd.Series(
            [_named(cell, options[row], reading) for row, cell in cells.items()], cells.index, object
        )
        for reading in ([by] if by else READINGS)
    }
    if len(rows := min((texts.index[texts.isna()] for texts in readings.values()), key=len)):
        problem = (
            f"the {cells.name} {quoted(cells[rows[0]])} is none of the options, {quoted(options[rows[0]])}."
        )
        raise at_rows(path, rows, f"{problem} Give an option's text, letter or number.")
    return {reading: texts for reading, texts in readings.items() if texts.notna().all()}


def _named(cell: str, options: list[str], reading: str) -> str | None:
    if reading == "text":
        return next((option for option in options if option.casefold() == cell.casefold()), None)
    if reading == "letter":
        letter = re.fullmatch(r"\(?([A-Z])[).]?", cell.upper())
        position = ascii_uppercase.index(letter[1]) if letter else -1
    else:
        position = int(float(cell)) - int(reading[-1]) if re.fullmatch(r"\d{1,2}(\.0)?", cell) else -1
    return options[position] if 0 <= position < len(options) else None
