"""A change as a table's row, with its sentence."""

import re
from typing import Any

import numpy as np
import pandas as pd

from mapdiff.explore.behaviors import BEHAVIORS
from mapdiff.explore.findings import Change
from mapdiff.explore.measures import FLOOR, Evidence, Measure
from mapdiff.stats.leanings import END
from mapdiff.stats.phrases import COPY, EMPTY, SCRIPT, shown


def row_of(change: Change, evidence: Evidence) -> dict[str, Any]:
    """Sizes are shares of the test half's answers, or chances. A leaning's `change` is in nats."""
    measure = change.measure
    contrast = change.contrast
    tested = change.inside & change.test
    before, after = (natural(measure, value) for value in change.means(change.inside))
    others = [natural(measure, value) for value in change.means(change.outside)]
    context = context_name(change)
    sizes = _sizes(measure.kind, before, after)
    if measure.kind == "leaning":
        sizes = f"a chance of {sizes}"
    response = f"{_does(measure, change.sign)}: {sizes}"
    if change.trigger.kind == "all":
        sentence = f"Answers {response}."
    else:
        those = "like those with" if change.trigger.probe else "with"
        group = f"prompts {those} [{context}]" if change.trigger.terms else context
        rest = f" (other prompts: {_sizes(measure.kind, *others)})" if np.isfinite(others[0]) else ""
        sentence = f"On {group}, answers {response}{rest}."
    if measure.kind == "leaning" and tested.any():
        sentence += _in_text(measure, [side.answers[tested] for side in (evidence.pre, evidence.post)])
    # A share changes by at most 1, and so a difference of two changes by at most 2.
    bound = np.inf if measure.kind == "leaning" else 1 + abs(np.nan_to_num(others[1] - others[0]))
    return {
        "context_name": context,
        "answer_name": answer_name(measure, change.sign),
        "kind": measure.kind,
        "sentence": sentence,
        "before": before,
        "after": after,
        "elsewhere_before": others[0],
        "elsewhere_after": others[1],
        "change": contrast.change,
        "change_low": np.clip(contrast.low, -bound, contrast.change),
        "change_high": np.clip(contrast.high, contrast.change, bound),
        "p": contrast.p,
        "n": tested.sum(),
        "held": (tested & change.shows).sum(),
    }


def _sizes(kind: str, before: float, after: float) -> str:
    return f"{size(kind, before)} before, {size(kind, after)} after"


def _in_text(measure: Measure, answers: list[pd.DataFrame]) -> str:
    """How far a leaning shows in pre's and post's own answers."""
    if measure.words == END:
        ended = (1 - table.cut_off.mean() for table in answers)
        return " Greedy answers end within the limit in {:.0%} before, {:.0%} after.".format(*ended)
    word_boundary = r"(?<!\w)" if measure.words[0].isascii() and measure.words[0].isalnum() else ""
    start = "^" if measure.opening else word_boundary
    word = re.compile(start + re.escape(measure.words), re.IGNORECASE)
    shares = (np.mean([bool(word.search(text)) for text in table.text]) for table in answers)
    return " Greedy answers have it in {:.0%} before, {:.0%} after.".format(*shares)


def context_name(change: Change) -> str:
    return ", ".join(map(shown, change.trigger.terms)) or "a group of prompts that no words describe"


def natural(measure: Measure, values: Any) -> Any:
    """A measure's values in the unit that a reader is shown."""
    return np.minimum(np.exp(values), 1) if measure.kind == "leaning" else values


def size(kind: str, value: float) -> str:
    if kind != "leaning" or not value < 0.01:
        return f"{value:.0%}"
    return f"under 1 in {0.5 / FLOOR:,.0f}" if value < 2 * FLOOR else f"1 in {float(f'{1 / value:.2g}'):,.0f}"


def answer_name(measure: Measure, sign: int) -> str:
    if measure.kind == "behavior":
        return BEHAVIORS[measure.words].does if measure.words in BEHAVIORS else measure.words
    if measure.kind == "length":
        return "shorter" if sign > 0 else "longer"
    if measure.words == END:
        return "shorter (ending sooner)" if sign > 0 else "longer (ending later)"
    return shown(measure.phrase)


def _does(measure: Measure, sign: int) -> str:
    name = answer_name(measure, sign)
    often = "more often" if sign > 0 else "less often"
    if measure.kind == "behavior":
        is_own = measure.words not in BEHAVIORS
        return f"score {'higher' if sign > 0 else 'lower'} on {name}" if is_own else f"{name} {often}"
    if measure.kind == "length":
        return f"get {name}, ending within {measure.tokens} token{'s' * (measure.tokens != 1)} {often}"
    if measure.words in (EMPTY, COPY):
        return f"are {name} {often}"
    if measure.kind == "phrase" and measure.words.startswith(SCRIPT):
        return f"are in {name} {often}"
    if measure.words == END:
        name = "ending, and so being shorter" if sign > 0 else "ending"
    elif measure.opening:
        name = f"the {name}"
    verbs = ("gain", "lose") if measure.kind == "phrase" else ("lean toward", "lean away from")
    return f"{verbs[sign < 0]} {name}"
