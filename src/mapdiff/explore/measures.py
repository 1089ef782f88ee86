"""What an exploration measures on each prompt, before and after: phrases, length and leanings."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
import pandas as pd

from mapdiff.stats import ngrams
from mapdiff.stats.arrays import Array
from mapdiff.stats.leanings import END, log_chances
from mapdiff.stats.phrases import phrases_of
from mapdiff.stats.states import CHECKPOINTS

MOST_PHRASES = 2000
MOST_WORDS = 1000  # for each of the two places in an answer
FLOOR = 1e-6  # added to a word's chance, so that changes among words that are never said do not count
LEAST_SHARE = 0.2  # the smallest finding in the text
LEAST_FACTOR = 2  # the smallest finding in a word's chance
STANDS_OUT = 4  # times the root-mean-square change of the other words


@dataclass(frozen=True)
class Measure:
    """A phrase's presence (0 or 1), the length as a share of the limit, or a word's log chance."""

    kind: Literal["phrase", "length", "leaning"]
    words: str = ""
    opening: bool = False

    @property
    def phrase(self) -> str:
        return f"{ngrams.START} " * self.opening + self.words

    def overlaps(self, other: "Measure") -> bool:
        """Whether the words of one are all in the other. The length goes with the answer's end."""
        return self._word_set <= other._word_set or other._word_set <= self._word_set

    @property
    def _word_set(self) -> set[str]:
        return set((END if self.kind == "length" else self.words).split())


@dataclass(frozen=True)
class Measures:
    """r measures on n prompts. A finding must change by `least`, and by `background` [n] on its prompts."""

    columns: list[Measure]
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
    said = {c: list(map(phrases_of, answers[c].text, prompts)) for c in CHECKPOINTS}
    moved = [said["pre"][row] ^ said["post"][row] for row in np.flatnonzero(search)]
    phrases = ngrams.vocabulary(moved, np.arange(len(moved)), MOST_PHRASES, fewest=3)

    def measured(checkpoint: str) -> Array:
        present = ngrams.presence(said[checkpoint], phrases).toarray()
        return np.column_stack([present, answers[checkpoint].tokens / limit]).astype(np.float32)

    before = measured("pre")
    after = measured("post")
    columns = [
        Measure(
            "phrase", phrase.removeprefix(f"{ngrams.START} "), opening=phrase.startswith(f"{ngrams.START} ")
        )
        for phrase in phrases
    ]
    scale = np.sqrt((after - before)[search].var(0) + LEAST_SHARE**2)
    return Measures([*columns, Measure("length")], before, after, LEAST_SHARE, np.zeros(len(search)), scale)


def of_leanings(pre: Array, post: Array, words: Sequence[str], search: Array) -> list[Measures]:
    """From stored chances [n, 2, words]: as the opening, and anywhere. Each keeps the most changed."""
    return [_leanings(pre[:, place], post[:, place], words, search, not place) for place in (0, 1)]


def _leanings(pre: Array, post: Array, words: Sequence[str], search: Array, opening: bool) -> Measures:
    # Fourth powers favor a large change on a few prompts over a small one on all.
    fourth_powers = np.zeros(len(words))
    background = np.zeros(len(pre))
    for row in range(len(pre)):  # by row, since the whole would take gigabytes as floats
        before = log_chances(pre[row], FLOOR)
        after = log_chances(post[row], FLOOR)
        possible = np.maximum(before, after) > np.log(2 * FLOOR)
        background[row] = np.sqrt(np.square(after - before)[possible].sum() / max(possible.sum(), 1))
        fourth_powers += search[row] * (after - before) ** 4
    fourth_powers[[opening and word == END for word in words]] = -1  # a line break may come before the answer
    kept = np.argsort(-fourth_powers, kind="stable")[: min(MOST_WORDS, (fourth_powers > 0).sum())]
    return Measures(
        columns=[Measure("leaning", words[word], opening) for word in kept],
        before=log_chances(pre[:, kept], FLOOR),
        after=log_chances(post[:, kept], FLOOR),
        least=np.log(LEAST_FACTOR),
        background=STANDS_OUT * background,
        scale=np.ones(len(kept)),
    )
