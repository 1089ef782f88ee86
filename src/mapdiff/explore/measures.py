"""What an exploration measures on each prompt, before and after: behaviors, phrases, length and leanings."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import numpy as np
import pandas as pd

from mapdiff.stats import ngrams
from mapdiff.stats.arrays import Array
from mapdiff.stats.leanings import END, log_chances
from mapdiff.stats.phrases import phrases_in, phrases_of

MOST_PHRASES = 2000
MOST_WORDS = 1000  # for each of the two places in an answer
FLOOR = 1e-6  # added to a word's chance, so that changes among words that are never said do not count
LEAST_SHARE = 0.2  # the smallest finding in the text
LEAST_FACTOR = 2  # the smallest finding in a word's chance
STANDS_OUT = 4  # times the root-mean-square change of the other words
LENGTHS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256)  # in tokens


@dataclass(frozen=True)
class Responses:
    """What one model does on n prompts."""

    answers: pd.DataFrame  # `text`, `tokens`, `cut_off`, `empty` and `repeating`
    scores: pd.DataFrame  # a column for each behavior, NaN on prompts that do not probe it
    # Stored, [n, 2, words], along pre's answers: as the opening, and anywhere.
    chances: Array = field(default_factory=lambda: np.empty(0))
    words: Sequence[str] = ()


@dataclass(frozen=True)
class Evidence:
    prompts: pd.DataFrame
    contexts: Array  # pre's, [n, layers, d]
    pre: Responses
    post: Responses


@dataclass(frozen=True)
class Measure:
    """Whether an answer has a phrase, or ends within some `tokens`; a behavior's score; a word's log chance.

    Length is such a share, since an answer that was cut off has no length to average.
    """

    kind: Literal["phrase", "length", "leaning", "behavior"]
    words: str = ""  # or the behavior's name
    opening: bool = False
    tokens: int = 0

    @property
    def phrase(self) -> str:
        return f"{ngrams.START} " * self.opening + self.words

    @property
    def least(self) -> float:
        """The smallest change that makes a finding."""
        return float(np.log(LEAST_FACTOR)) if self.kind == "leaning" else LEAST_SHARE

    def of_answer(self, prompt: str, answer: str) -> float:
        """Whether the answer has this measure's phrase."""
        return float(self.phrase in phrases_in(answer, prompt))

    def values(self, prompts: pd.DataFrame, responses: Responses) -> Array:
        answers = responses.answers
        if self.kind == "behavior":
            return responses.scores[self.words].to_numpy(float)
        if self.kind == "length":
            return ((answers.tokens <= self.tokens) & ~answers.cut_off).to_numpy(float)
        if self.kind == "leaning":
            place = 0 if self.opening else 1
            return log_chances(responses.chances[:, place, responses.words.index(self.words)], FLOOR)
        return np.array(list(map(self.of_answer, prompts.prompt, answers.text)))

    def overlaps(self, other: "Measure") -> bool:
        """Whether the words of one are all in the other. The length goes with the answer's end."""
        if "behavior" in (self.kind, other.kind):
            return self == other
        return self._word_set <= other._word_set or other._word_set <= self._word_set

    @property
    def _word_set(self) -> set[str]:
        return set((END if self.kind == "length" else self.words).split())


@dataclass(frozen=True)
class Measures:
    """r measures on n prompts. A finding must change by `least`, and by `background` [n] on its prompts."""

    columns: list[Measure]
    before: Array  # [n, r], NaN on prompts that do not probe them
    after: Array
    least: float
    background: Array
    scale: Array  # [r], in which the measures are compared

    @cached_property
    def change(self) -> Array:
        return self.after - self.before

    @cached_property
    def measured(self) -> Array:
        return np.asarray(np.isfinite(self.change).all(1))


def of_text(evidence: Evidence, search: Array) -> Measures:
    """Lengths, and the phrases that come or go most often on the `search` rows."""
    prompts = evidence.prompts
    sides = evidence.pre, evidence.post
    said = [list(map(phrases_in, side.answers.text, prompts.prompt)) for side in sides]
    moved: list[set[str]] = []
    echoed: Counter[str] = Counter()
    for row in np.flatnonzero(search):
        differing = said[0][row] ^ said[1][row]
        naming = [phrases_of(side.answers.text.iloc[row], prompts.prompt.iloc[row]) for side in sides]
        moved.append(differing & (naming[0] | naming[1]))
        echoed.update(differing - moved[-1])
    counts = Counter(phrase for row in moved for phrase in row)
    # A phrase that mostly repeats its prompt would give one finding for each topic.
    common = ngrams.vocabulary(moved, np.arange(len(moved)), MOST_PHRASES, fewest=3)
    phrases = [phrase for phrase in common if counts[phrase] > echoed[phrase]]

    longest = max(side.answers.tokens.max() for side in sides)
    limits = sorted({tokens for tokens in (*LENGTHS, longest - 1) if 0 < tokens < longest})
    lengths = [Measure("length", tokens=int(tokens)) for tokens in limits]
    before, after = (
        np.column_stack(
            [ngrams.presence(rows, phrases).toarray(), *(length.values(prompts, side) for length in lengths)]
        ).astype(np.float32)
        for rows, side in zip(said, sides, strict=True)
    )
    opens = f"{ngrams.START} "
    columns = [Measure("phrase", phrase.removeprefix(opens), phrase.startswith(opens)) for phrase in phrases]
    scale = np.sqrt((after - before)[search].var(0) + LEAST_SHARE**2)
    return Measures([*columns, *lengths], before, after, LEAST_SHARE, np.zeros(len(search)), scale)


def of_behaviors(evidence: Evidence) -> list[Measures]:
    """One for each behavior, since each is probed by other prompts."""
    return [
        Measures(
            columns=[Measure("behavior", name)],
            before=evidence.pre.scores[[name]].to_numpy(np.float32),
            after=evidence.post.scores[[name]].to_numpy(np.float32),
            least=LEAST_SHARE,
            background=np.zeros(len(evidence.prompts)),
            scale=np.ones(1),
        )
        for name in evidence.pre.scores
    ]


def of_leanings(evidence: Evidence, search: Array) -> list[Measures]:
    """Words' chances as the opening, and anywhere. Each keeps the most changed."""
    pre = evidence.pre.chances
    post = evidence.post.chances
    return [
        _leanings(pre[:, place], post[:, place], evidence.pre.words, search, not place) for place in (0, 1)
    ]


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
