"""Reading CSV and TSV files, with detection of the delimiter and the header row."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

from mapdiff.data import limits
from mapdiff.data.refusals import at_rows, quoted
from mapdiff.errors import Refusal

DELIMITERS = ",;\t|"
HEADER_WITHIN = 30  # rows; titles and notes may stand above the header


def column_name(header: str) -> str:
    return "_".join(header.lower().split())


def delimited_rows(
    path: Path, text: str, required: Sequence[str], most: int
) -> Iterator[tuple[int, dict[str, str]]]:
    """Each data row with its spreadsheet row number, in which a multi-line cell counts as one row."""
    # The module's default is below the longest prompt that is allowed.
    csv.field_size_limit(max(csv.field_size_limit(), limits.TABLE_BYTES))
    stream = io.StringIO(text, newline="")
    delimiter, number, header = _find_header(path, stream, required)
    if len(header) == 1:  # nothing separates one column, and a spreadsheet quotes only its own separator
        delimiter = "\x1f"
    names = [column_name(cell) for cell in header]
    while not names[-1]:
        names.pop()
    if twice := [name for name in names if name and names.count(name) > 1]:
        raise at_rows(path, [number], f"two columns are named {twice[0]!r}. Rename or delete one.")
    # Answers often begin with a space, so spaces after delimiters go only if the header has them too.
    spaced = len(names) > 1 and all(cell.startswith(" ") for cell in header[1 : len(names)])

    _top(stream, delimiter, number)
    if max(text.count("\n"), text.count("\r")) > most:  # counting is many times faster than reading
        filled = (
            cells for cells in csv.reader(stream, delimiter=delimiter) if any(cells) and cells != header
        )
        limits.enforce_rows(path, sum(1 for _ in islice(filled, most + 1)), most)
        _top(stream, delimiter, number)
    # Strict, because one stray quote would otherwise swallow the rows below it.
    reader = csv.reader(stream, delimiter=delimiter, skipinitialspace=spaced, strict=True)
    try:
        for cells in reader:
            number += 1
            if extra := [cell for cell in cells[len(names) :] if cell.strip()]:
                raise at_rows(
                    path,
                    [number],
                    f"{quoted(extra[0])} lies beyond the header's {len(names)} columns. "
                    f"Put double quotes around any cell that contains {delimiter!r}, or name the column.",
                )
            if cells != header:  # files that were joined repeat it
                yield number, {name: cell for name, cell in zip(names, cells, strict=False) if name}
    except csv.Error as error:
        raise at_rows(
            path,
            [number + 1],
            f"the double quotes do not pair up ({error}). "
            'Put quotes around the whole cell, and write each quote inside it as "".',
        ) from None


def _top(stream: io.StringIO, delimiter: str, rows: int) -> list[list[str]]:
    stream.seek(0)
    return list(islice(csv.reader(stream, delimiter=delimiter), rows))


def _find_header(path: Path, stream: io.StringIO, required: Sequence[str]) -> tuple[str, int, list[str]]:
    """The header's delimiter, row number and cells: the first row that names most of `required`."""
    declared = re.fullmatch(r'"?sep=(.)"?[,;\t\r\n]*', stream.readline(), re.IGNORECASE)
    delimiters = declared[1] if declared else "\t" + DELIMITERS if path.suffix == ".tsv" else DELIMITERS
    candidates = []
    for delimiter in delimiters:
        rows = [
            (delimiter, number, cells)
            for number, cells in enumerate(_top(stream, delimiter, HEADER_WITHIN), 1)
            if _filled(cells) and not (declared and number == 1)
        ]
        if any(_matches(cells, required) for _, _, cells in rows):
            candidates.append(max(rows, key=lambda row: _matches(row[2], required)))
        elif rows:
            # With no name to go by, a title is a row with one cell.
            candidates.append(next((row for row in rows if _filled(row[2]) > 1), rows[0]))
    if not candidates:
        raise Refusal(f"{path} is empty. It needs a header and at least one row.")
    return max(candidates, key=lambda row: (_matches(row[2], required), _filled(row[2]) > 1, -row[1]))


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _matches(cells: list[str], required: Sequence[str]) -> int:
    return len({column_name(cell) for cell in cells}.intersection(required))
