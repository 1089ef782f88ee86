"""Checks on the columns of a table from `read_table`, whose index holds the user's row numbers."""

import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from mapdiff.data.refusals import at_rows, quoted, suggestion

# A proportion needs no thousands separator, so a comma is a decimal mark.
NUMBER = re.compile(r"([+-]?(?:\d+[.,]?\d*|[.,]\d+)(?:e[+-]?\d+)?)\s*(%?)")
ROUNDING = 1e-6  # by which a sum of float32 probabilities may pass 0 or 1


def share(text: str) -> float | None:
    """Parse a proportion in [0, 1], such as `0.25`, `0,25` or `25%`. None if the text is not one."""
    number = NUMBER.fullmatch(text.lower())
    value = float(number[1].replace(",", ".")) / (100 if number[2] else 1) if number else -1
    return min(max(value, 0.0), 1.0) if -ROUNDING <= value <= 1 + ROUNDING else None


def optional(table: pd.DataFrame, name: str) -> pd.Series:
    return table[name] if name in table else pd.Series([None] * len(table), table.index, object, name)


def labels(table: pd.DataFrame, name: str) -> pd.Series:
    """The column `name` with whitespace collapsed and Unicode normalised (NFC). All None if it is absent."""
    cells = [cell and " ".join(unicodedata.normalize("NFC", cell).split()) for cell in optional(table, name)]
    return pd.Series(cells, table.index, object, name)


def filled(path: Path, column: pd.Series, remedy: str = "Fill it in on every row.") -> pd.Series:
    if column.isna().any():
        raise at_rows(path, column.index[column.isna()], f"{column.name!r} is empty. {remedy}")
    return column


def choices(path: Path, column: pd.Series, allowed: Sequence[str]) -> pd.Series:
    """Normalise each cell to one of `allowed` (`Held-out` is `heldout`), or refuse. Blanks stay blank."""
    spelt = {cell: re.sub(r"[\s_-]", "", cell.lower()) for cell in column.dropna().unique()}
    for cell, value in spelt.items():
        if value not in allowed:
            raise at_rows(
                path,
                column.index[column == cell],
                f"{quoted(cell)} is not a {column.name}. Use {', '.join(allowed)}."
                + suggestion(value, allowed),
            )
    return pd.Series([spelt.get(cell) for cell in column], column.index, object, column.name)


def one_spelling(path: Path, column: pd.Series) -> None:
    """Refuse labels that differ only in letter case: they would count as two, and could span the splits."""
    spellings = column.drop_duplicates()
    if len(twins := spellings[spellings.str.casefold().duplicated(keep=False)]):
        first = twins[twins.str.casefold() == twins.iloc[0].casefold()]
        names = " and ".join(map(quoted, first))
        raise at_rows(
            path, first.index, f"the {column.name} labels {names} differ only in case. Spell it one way."
        )


def distinct(path: Path, keys: pd.DataFrame, remedy: str) -> None:
    repeats = keys[keys.duplicated()]
    if len(repeats):
        first = repeats.iloc[0]
        key = ", ".join(f"{name} {quoted(value)}" for name, value in first.items())
        others = f" ({len(repeats):,} rows repeat an earlier one)" if len(repeats) > 1 else ""
        raise at_rows(path, keys.index[(keys == first).all(axis=1)], f"duplicate {key}{others}. {remedy}")
