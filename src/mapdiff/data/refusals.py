"""Formatting helpers for error messages about input files."""

from collections.abc import Iterable
from difflib import get_close_matches
from pathlib import Path

from mapdiff.errors import Refusal

SHOWN = 5


def listing(values: Iterable[object], shown: int = SHOWN) -> str:
    texts = [str(value) for value in values]
    more = f" and {len(texts) - shown:,} more" if len(texts) > shown else ""
    return ", ".join(texts[:shown]) + more


def quoted(value: object) -> str:
    text = str(value)
    return repr(text if len(text) <= 60 else text[:57] + "...")


def suggestion(name: str, known: Iterable[str]) -> str:
    """A "Did you mean ...?" sentence for a misspelt name, or "" if no known name is close."""
    close = get_close_matches(name, list(known), n=1)
    return f" Did you mean {close[0]!r}?" if close else ""


def at_rows(path: Path, rows: Iterable[object], problem: str) -> Refusal:
    numbers = list(rows)
    return Refusal(f"{path}, row{'s' if len(numbers) > 1 else ''} {listing(numbers)}: {problem}")
