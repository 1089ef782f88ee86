"""What an exploration measures on each prompt, before and after: phrases, length and leanings."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
import pandas as pd

from mapdiff.maths import names as naming
from mapdiff.maths.arrays import Array
from mapdiff.maths.leanings import END, log_chances

MOST_PHRASES, MOST_WORDS = 2000, 1000  # the latter for each of the two places in an answer
FLOOR = 1e-6  # added to a word's chance, so that changes among words that are never said do not count
LEAST_SHARE, LEAST_FACTOR = 0.2, 2  # the smallest finding in the text, and in a word's chance
STANDS_OUT = 4  # times the root-mean-square change of the other words
EMPTY, COPY = "<empty>", "<copy>"
# Alone, these come and go with any rewording.
FUNCTION_WORDS = {*"a an and are as at be by can for i in is it of on or that the to with you your".split()}  # noqa: SIM905
_SYMBOL = re.compile(r"[^\w\s.,'’?!-]")


def phrases_of(answer: str, prompt: str) -> set[str]:
    """An answer's symbols and the n-grams that its prompt lacks; or `EMPTY` or `COPY` alone."""
    said, asked = answer.casefold().strip(), prompt.casefold().strip()
    if not said:
        return {EMPTY}
    if said.startswith(asked) or (len(said.split()) > 3 and said in asked):
        return {COPY}
    symbols = {*_SYMBOL.findall(said), *(f"{naming.START} {first}" for first in _SYMBOL.findall(said[0]))}
    varied = {phrase for phrase in naming.ngrams(said) if len(set(words := phrase.split())) == len(words)}
    return (varied | symbols) - naming.ngrams(asked) - FUNCTION_WORDS - {naming.START}


@dataclass(frozen=True)
class Measure:
    """A phrase's presence (0 or 1), the length as a share of the limit, or a word's log chance."""

    kind: Literal["phrase", "length", "leaning"]
    words: str = ""
    opening: bool = False

    @property
    def phrase(self) -> str:
        return f"{naming.START} " * self.opening + self.words

    def overlaps(self, other: "Measure") -> bool:
        """Whether the words of one are all in the other. The length goes with the answer's end."""
        own, others = (set((END if m.kind == "length" else m.words).split()) for m in (self, other))
        return own <= others or others <= own


@dataclass(frozen=True)
class Measures:
    """r measures on n prompts. A finding must change by `least`, and by `background` [n] on its prompts."""

    each: list[Measure]
    before: Array  # [n, r]
    after: Array
    least: float
    background: Array
    scale: Array  # [r], in which the measures are compared

    @cached_property
    def change(self) -> Array:
        return self.after - self.before


def of_text(answers: dict[str, pd.DataFrame], prompts: pd.Series, limit: int, search: Array) -> Measures:
    """Length, and the phrases that come or go most often on the `search` rows."""
    pre, post = (list(map(phrases_of, answers[c].text, prompts)) for c in ("pre", "post"))
    moved = [pre[row] ^ post[row] for row in np.flatnonzero(search)]
    phrases = naming.vocabulary(moved, np.arange(len(moved)), MOST_PHRASES, fewest=3)
    before, after = (
        np.column_stack([naming.presence(own, phrases).toarray(), answers[c].tokens / limit]).astype(
            np.float32
        )
        for own, c in ((pre, "pre"), (post, "post"))
    )
    each = [Measure("phrase", p.removeprefix(f"{naming.START} "), p[0] == naming.START) for p in phrases]
    scale = np.sqrt((after - before)[search].var(0) + LEAST_SHARE**2)
    return Measures([*each, Measure("length")], before, after, LEAST_SHARE, np.zeros(len(search)), scale)


def of_leanings(pre: Array, post: Array, words: Sequence[str], search: Array) -> list[Measures]:
    """From stored chances [n, 2, words]: as the opening, and anywhere. Each keeps the most changed."""
    return [_leanings(pre[:, place], post[:, place], words, search, not place) for place in (0, 1)]


def _leanings(pre: Array, post: Array, words: Sequence[str], search: Array, opening: bool) -> Measures:
    squares, background = np.zeros(len(words)), np.zeros(len(pre))
    for row in range(len(pre)):  # by row, since the whole would take gigabytes as floats
        before, after = log_chances(pre[row], FLOOR), log_chances(post[row], FLOOR)
        possible = np.maximum(before, after) > np.log(2 * FLOOR)
        background[row] = np.sqrt(np.square(after - before)[possible].sum() / max(possible.sum(), 1))
        squares += search[row] * (after - before) ** 4
    squares[[opening and word == END for word in words]] = -1  # a line break may come before the answer
    kept = np.argsort(-squares, kind="stable")[: min(MOST_WORDS, (squares > 0).sum())]
    before, after = (log_chances(own[:, kept], FLOOR) for own in (pre, post))
    each = [Measure("leaning", words[word], opening) for word in kept]
    return Measures(each, before, after, np.log(LEAST_FACTOR), STANDS_OUT * background, np.ones(len(kept)))
