"""A change as a table's row, with its sentence."""

import re
from typing import Any

import numpy as np
import pandas as pd

from mapdiff.exploration.findings import Change
from mapdiff.exploration.measures import COPY, EMPTY, FLOOR, Measure
from mapdiff.maths.leanings import END
from mapdiff.maths.names import shown
from mapdiff.maths.states import CHECKPOINTS


def row_of(change: Change, answers: dict[str, pd.DataFrame], limit: int) -> dict[str, Any]:
    """Sizes are shares of answers, numbers of tokens, or chances. A leaning's `change` is in nats."""
    measure, contrast = change.measure, change.contrast
    before, after = (natural(measure, value, limit) for value in change.means(change.inside))
    others = [natural(measure, value, limit) for value in change.means(~change.inside)]
    context = context_name(change)
    sizes = f"{size(measure.kind, before)} before, {size(measure.kind, after)} after"
    said = f"{_does(measure, change.sign)}: {'a chance of ' * (measure.kind == 'leaning')}{sizes}"
    if change.terms:
        rest = " to ".join(size(measure.kind, value) for value in others)
        those = "with" if change.literal else "like those with"
        sentence = f"On prompts {those} [{context}], answers {said} (other prompts: {rest})."
    else:
        sentence = f"Answers {said}."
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
        return " Greedy answers have {:.1f} tokens before, {:.1f} after.".format(
            *(a.tokens.mean() for a in answers)
        )
    start = "^" if measure.opening else r"(?<!\w)" * measure.words[0].isalnum()
    word = re.compile(start + re.escape(measure.words), re.IGNORECASE)
    shares = (np.mean([bool(word.search(text)) for text in own.text]) for own in answers)
    return " Greedy answers have it in {:.0%} before, {:.0%} after.".format(*shares)


def context_name(change: Change) -> str:
    return ", ".join(map(shown, change.terms))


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
    shorter, longer = ("shorter", "longer")[::sign]
    if measure.kind == "length":
        return longer
    if measure.words == END:
        return f"{shorter} (ending {'sooner' if sign > 0 else 'later'})"
    return {EMPTY: "empty", COPY: "a copy of the prompt"}.get(measure.words) or shown(measure.phrase)


def _does(measure: Measure, sign: int) -> str:
    name, often = answer_name(measure, sign), "more often" if sign > 0 else "less often"
    if measure.kind == "length":
        return f"get {name}"
    if measure.words in (EMPTY, COPY):
        return f"are {name} {often}"
    if measure.words == END:
        name = "ending, and so being shorter" if sign > 0 else "ending"
    elif measure.opening:
        name = f"the {name}"
    verbs = ("gain", "lose") if measure.kind == "phrase" else ("lean toward", "lean away from")
    return f"{verbs[sign < 0]} {name}"
