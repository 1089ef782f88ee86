"""A change as a table's row, with its sentence."""

import re
from typing import Any

import numpy as np
import pandas as pd

from mapdiff.explore.findings import Change
from mapdiff.explore.measures import FLOOR, Measure
from mapdiff.stats.leanings import END
from mapdiff.stats.phrases import COPY, EMPTY, shown
from mapdiff.stats.states import CHECKPOINTS


def row_of(change: Change, answers: dict[str, pd.DataFrame], limit: int) -> dict[str, Any]:
    """Sizes are shares of answers, numbers of tokens, or chances. A leaning's `change` is in nats."""
    measure = change.measure
    contrast = change.contrast
    before, after = (natural(measure, value, limit) for value in change.means(change.inside))
    others = [natural(measure, value, limit) for value in change.means(~change.inside)]
    context = context_name(change)
    sizes = f"{size(measure.kind, before)} before, {size(measure.kind, after)} after"
    if measure.kind == "leaning":
        sizes = f"a chance of {sizes}"
    response = f"{_does(measure, change.sign)}: {sizes}"
    if change.inside.all():
        sentence = f"Answers {response}."
    else:
        rest = " to ".join(size(measure.kind, value) for value in others)
        those = "with" if change.literal else "like those with"
        group = f"prompts {those} [{context}]" if change.terms else context
        sentence = f"On {group}, answers {response} (other prompts: {rest})."
    if measure.kind == "leaning":
        sentence += _in_text(measure, [answers[c][change.inside & change.test] for c in CHECKPOINTS])
    unit = limit if measure.kind == "length" else 1
    return {
        "context_name": context,
        "answer_name": answer_name(measure, change.sign),
        "kind": measure.kind,
        "sentence": sentence,
        "before": before,
        "after": after,
        "elsewhere_before": others[0],
        "elsewhere_after": others[1],
        "change": unit * contrast.change,
        "change_low": unit * contrast.low,
        "change_high": unit * contrast.high,
        "p": contrast.p,
        "n": (change.inside & change.test).sum(),
    }


def _in_text(measure: Measure, answers: list[pd.DataFrame]) -> str:
    """How far a leaning shows in pre's and post's own answers."""
    if measure.words == END:
        lengths = (table.tokens.mean() for table in answers)
        return " Greedy answers have {:.1f} tokens before, {:.1f} after.".format(*lengths)
    word_boundary = r"(?<!\w)" if measure.words[0].isalnum() else ""
    start = "^" if measure.opening else word_boundary
    word = re.compile(start + re.escape(measure.words), re.IGNORECASE)
    shares = (np.mean([bool(word.search(text)) for text in table.text]) for table in answers)
    return " Greedy answers have it in {:.0%} before, {:.0%} after.".format(*shares)


def context_name(change: Change) -> str:
    return ", ".join(map(shown, change.terms)) or "a group of prompts that no words describe"


def natural(measure: Measure, value: float, limit: int) -> float:
    """A measure's value in the unit that a reader is shown."""
    return {"phrase": value, "length": value * limit, "leaning": min(np.exp(value), 1)}[measure.kind]


def size(kind: str, value: float) -> str:
    if kind == "length":
        return f"{value:.1f} tokens"
    if kind == "phrase" or value >= 0.01:
        return f"{value:.0%}"
    return f"under 1 in {0.5 / FLOOR:,.0f}" if value < 2 * FLOOR else f"1 in {float(f'{1 / value:.2g}'):,.0f}"


def answer_name(measure: Measure, sign: int) -> str:
    if measure.kind == "length":
        return "longer" if sign > 0 else "shorter"
    if measure.words == END:
        return "shorter (ending sooner)" if sign > 0 else "longer (ending later)"
    return shown(measure.phrase)


def _does(measure: Measure, sign: int) -> str:
    name = answer_name(measure, sign)
    if measure.kind == "length":
        return f"get {name}"
    if measure.words in (EMPTY, COPY):
        return f"are {name} {'more' if sign > 0 else 'less'} often"
    if measure.words == END:
        name = "ending, and so being shorter" if sign > 0 else "ending"
    elif measure.opening:
        name = f"the {name}"
    verbs = ("gain", "lose") if measure.kind == "phrase" else ("lean toward", "lean away from")
    return f"{verbs[sign < 0]} {name}"
