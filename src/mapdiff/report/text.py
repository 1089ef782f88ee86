"""Values as text. Everything that a template prints passes through `literal`."""

import re
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from itertools import takewhile
from numbers import Integral, Real
from typing import Any

import numpy as np
import pandas as pd
from markupsafe import Markup

from mapdiff.report.words import CHOSEN_AS, label

MISSING = "–"
DIGITS = 6  # of an estimate; below them is the rounding error of float32 states
# Columns that hold the package's own names. Any other text is the study's, and is shown as given.
NAMED = {
    *("arm", "check", "claim", "condition", "effect", "measure", "null"),
    *("part", "pooling", "predictor", "split", "term"),
}
# Columns that say what a row is about.
KEYS = {*NAMED, "answer_feature", "checkpoint", "context_feature", "rank", "sae", "size", "space"}

Range = tuple[float, float]
ANY: Range = (-np.inf, np.inf)
# The values that a column can take. An interval from a t distribution may run past them.
RANGES: dict[str, Range] = {"change": (-1, 1), "top1": (0, 1), "r2": (-np.inf, 1)}

PUBLISHED = {
    "validation_rows": "Validation rows",
    "test_rows": "Test rows",
    "r2_pre": "R², pre",
    "r2_post": "R², post",
    "identity_bias_r2_pre": "R² of identity plus bias, pre",
    "top1_pre": "Top-1 retrieval, Euclidean, pre",
    "cosine_top1_pre": "Top-1 retrieval, cosine, pre",
    "direct_r2_own_text": "R² of the direct predictor of Δa, own text",
    "direct_r2_pre_text": "R² of the direct predictor of Δa, pre’s text",
    "weights_share": "Share of the mean shift: weights",
    "text_share": "Share of the mean shift: text",
    "interaction_share": "Share of the mean shift: interaction",
    "context_movement": "Median relative context movement",
}

_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")
_SYNTAX = re.compile(r"[^\w ]|_|^ | (?= |$)")


def printable(text: str) -> str:
    """Without the characters that HTML or SVG cannot hold."""
    return _UNPRINTABLE.sub("\ufffd", text.replace("\r\n", "\n"))


def one_line(said: str, most: int = 100) -> str:
    line = " ".join(said.split()) or "(empty)"
    return line if len(line) <= most else f"{line[: most - 1]}…"


def literal(value: Any) -> Markup:
    """Escape all punctuation as character references, so that HTML, Markdown and TeX show it as text."""
    if isinstance(value, Markup):
        return value
    return Markup(_SYNTAX.sub(lambda match: f"&#{ord(match[0])};", printable(show(value))))


def show(value: Any) -> str:
    if pd.isna(value):
        return MISSING
    if isinstance(value, bool | np.bool_):
        return "yes" if value else "no"
    if isinstance(value, Integral):
        return f"{int(value):,}".replace("-", "−")
    return _number(float(value)) if isinstance(value, Real) else str(value)


def _number(value: float) -> str:
    size = abs(value)
    forms = {1000: ".0f", 10: ".1f", 0.0005: ".3f", 0.0001: ".4f", 0: ".1e"}
    form = next(form for least, form in forms.items() if size >= least)
    return "0" if size == 0 else format(value, form).replace("-", "−").replace("inf", "∞")


def interval(low: float, high: float, form: Callable[[float], str] = show) -> str:
    return "no interval" if pd.isna(low) or pd.isna(high) else f"{form(low)} to {form(high)}"


def percent(share: float) -> str:
    """A share that is nearly none or nearly all gets decimals, so as not to pass for either."""
    if pd.isna(share):
        return MISSING
    points_from_whole = 100 * min(abs(share), abs(share - 1))
    decimals = next((digits for digits in range(4) if round(points_from_whole, digits)), 0)
    return f"{share:z.{decimals}%}".replace("-", "−")


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"


def estimate(
    value: float, low: float, high: float, possible: Range = ANY, form: Callable[[float], str] = show
) -> tuple[str, str]:
    """A value and its interval as text, rounded so that rounding error shows as 0."""
    value, low, high = (round(number, DIGITS) for number in (value, *np.clip([low, high], *possible)))
    return form(value), interval(low, high, form)


def with_interval(row: Mapping[str, Any], column: str, form: Callable[[float], str] = show) -> str:
    """A row's estimate as it stands in a sentence."""
    ends = row[f"{column}_low"], row[f"{column}_high"]
    return "{} ({})".format(*estimate(row[column], *ends, _possible(row, column), form))


def _possible(row: Mapping[str, Any], column: str) -> Range:
    if column == "value" and "effect" in row:  # a part of the change in score
        return RANGES["change"]
    if column == "share" and "condition" in row:  # an edit can reverse no more than the whole change
        return -np.inf, 1
    return RANGES.get(column, ANY)


def claimed_interval(claim: Mapping[str, Any]) -> str:
    possible = RANGES["change"] if claim["id"] == "behavior_changed" else ANY
    return interval(*np.clip(claim["interval"] or (np.nan, np.nan), *possible))


def when(time: str) -> str:
    return f"{datetime.fromisoformat(time).astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC"


def row_names(columns: Mapping[str, str]) -> tuple[dict[str, str], dict[str, str]]:
    """The leading columns that together name a row, and the rest. One cell can stay in view on a phone."""
    names = dict(takewhile(lambda column: column[1] in KEYS, columns.items()))
    return names, {heading: column for heading, column in columns.items() if heading not in names}


def cell(row: Mapping[str, Any], column: str) -> tuple[str, str]:
    """A table's cell, and its interval if it has one."""
    value = row[column]
    if isinstance(value, Mapping):  # a figure of a validation record
        return show(value["value"]), interval(value["low"], value["high"])
    if pd.isna(value):
        return MISSING, ""
    if "figure" in row and (column == "figure" or row["figure"].endswith("_rows")):
        return PUBLISHED[value] if column == "figure" else show(int(value)), ""
    if column == "chosen_as":
        return CHOSEN_AS[value], ""
    if isinstance(value, str):
        return label(value) if column in NAMED else value, ""
    if f"{column}_low" in row:
        return estimate(value, row[f"{column}_low"], row[f"{column}_high"], _possible(row, column))
    if column == "chance":
        return f"1 in {1 / value:,.0f}", ""
    if column.endswith("_needed"):
        return show(int(value)), ""
    if column.endswith("feature"):  # an index, which takes no thousands separator
        return str(value), ""
    return show(value), ""
