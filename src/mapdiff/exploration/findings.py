"""From measures to findings: search on one half of the prompts, test on the other, and drop echoes."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

import numpy as np
import pandas as pd
from scipy.stats import false_discovery_control

from mapdiff.exploration.measures import Measure, Measures
from mapdiff.maths import names as naming
from mapdiff.maths import triggers
from mapdiff.maths.arrays import Array
from mapdiff.maths.intervals import ALPHA

MOST_TERMS, MOST_LEADS, MOST_FINDINGS = 3000, 16, 12
LEAST_SCORE = 6  # in units of a measure's least change: nine prompts that change by twice that, for example
ECHO = 0.5  # the share of a change's prompts on which a higher finding already differs
LEAST_OVERALL = 0.25  # of a text finding's least change
MOST_OVERALL = 4  # in each direction


def terms_of(prompts: pd.DataFrame) -> list[set[str]]:
    return [
        naming.ngrams(text) | set(labels.splitlines())
        for text, labels in zip(prompts.prompt, prompts.labels, strict=True)
    ]


@dataclass(frozen=True)
class Change:
    """A measure that changes on the prompts `inside`, which are those with any of `terms`, or all."""

    terms: list[str]
    inside: Array
    measure: Measure
    sign: int
    before: Array  # [n]
    after: Array
    least: float
    items: Array
    test: Array  # [n], the half that no search sees

    @cached_property
    def contrast(self) -> triggers.Contrast:
        change, test = self.after - self.before, self.test
        return triggers.contrast(change[test], self.inside[test], self.items[test], self.sign)

    def means(self, rows: Array) -> tuple[float, float]:
        rows = rows & self.test
        return (self.before[rows].mean(), self.after[rows].mean()) if rows.any() else (np.nan, np.nan)

    @property
    def is_large(self) -> bool:
        inside, outside = (np.nan_to_num(np.diff(self.means(rows))) for rows in (self.inside, ~self.inside))
        return bool(triggers.is_specific(inside, outside, self.least) and self.sign * inside > 0)

    @cached_property
    def shows(self) -> Array:
        """The prompts, inside or not, on which the measure moves this way."""
        moved = self.sign * (self.after - self.before)
        return moved >= moved[self.inside].mean() / 2

    @property
    def examples(self) -> Array:
        """The test half's prompts inside on which it shows, in a fixed random order."""
        return np.random.default_rng(0).permutation(np.flatnonzero(self.inside & self.test & self.shows))

    def echoes(self, higher: "Change") -> bool:
        own = self.inside & self.shows
        if self.measure.shares_a_word(higher.measure) and self.sign == higher.sign:
            return True
        return (own & higher.shows).sum() >= ECHO * own.sum()


class Search:
    def __init__(self, prompts: pd.DataFrame) -> None:
        self.test, self.items = (prompts.half == "test").to_numpy(bool), prompts.item.to_numpy(str)
        rows = terms_of(prompts)
        own = [terms for terms, tested in zip(rows, self.test, strict=True) if not tested]
        common = naming.vocabulary(own, self.items[~self.test], MOST_TERMS, fewest=3)
        # Among terms that pick out the same prompts, the first is named: a label, or else the shortest.
        self.terms, self._texts = sorted(common, key=lambda term: (": " not in term, len(term))), prompts.prompt
        self.present = naming.presence(rows, self.terms).tocsc()

    def _change(
        self, terms: Sequence[int], measures: Measures, column: int, sign: int, least: float
    ) -> Change:
        inside = triggers.has_any(self.present, list(terms)) if terms else np.ones(len(self.test), bool)
        least = max(least, measures.background[inside].mean())
        values = measures.before[:, column], measures.after[:, column]
        named = [naming.widened(self.terms[at], self._texts[triggers.has_any(self.present, [at])]) for at in terms]
        return Change(named, inside, measures.each[column], sign, *values, least, self.items, self.test)

    def leads(self, measures: Measures) -> list[Change]:
        """What the search half suggests, the best first. Nothing is tested."""
        rows = ~self.test
        found = triggers.search(self.present[rows], measures.change[rows], measures.least, measures.scale)
        return [
            self._change(lead.terms, measures, lead.measure, lead.sign, measures.least)
            for lead in islice(found, MOST_LEADS)
            if lead.score >= LEAST_SCORE * measures.least
        ]

    def findings(self, text: Measures, leanings: Sequence[Measures]) -> list[Change]:
        """Changes that show in the text come first. Each kind is in the order of its size in the test half."""
        leads = [change for measures in (text, *leanings) for change in self.leads(measures)]
        kept: list[Change] = []
        for change in sorted(_confirmed(leads), key=_rank):
            if not any(map(change.echoes, kept)):
                kept.append(change)
        return kept[:MOST_FINDINGS]

    def overall(self, text: Measures, leanings: Sequence[Measures], findings: list[Change]) -> list[Change]:
        """What changes on all prompts. It is chosen on those outside the findings, so as not to repeat them."""
        rows = ~self.test & ~np.any([f.inside & f.shows for f in findings] or [self.test], 0)
        leads: list[Change] = []
        for measures in (text, *leanings) if rows.any() else ():
            least = measures.least * (LEAST_OVERALL if measures is text else 1)
            means = measures.change[rows].mean(0)
            for sign in (1, -1):
                order = [at for at in np.argsort(-sign * means, kind="stable") if sign * means[at] >= least]
                each = [self._change([], measures, at, sign, least) for at in order[: 20 * MOST_OVERALL]]
                leads += _distinct(each)[: MOST_OVERALL if measures is text else 1]
        said = findings if not any(f.measure.kind != "leaning" for f in leads) else []
        return [
            c
            for c in _distinct(_confirmed(leads))
            if not any(c.measure.shares_a_word(f.measure) for f in said)
        ]


def _confirmed(leads: list[Change]) -> list[Change]:
    """Those that are large enough in the test half, and pass Benjamini–Hochberg among all the leads."""
    adjusted = false_discovery_control([lead.contrast.p for lead in leads]) if leads else []
    return [lead for lead, p in zip(leads, adjusted, strict=True) if p <= ALPHA and lead.is_large]


def _rank(change: Change) -> tuple[bool, float]:
    size = abs(change.contrast.change) * np.sqrt((change.inside & change.test).sum())
    return change.measure.kind == "leaning", -size


def _distinct(changes: list[Change]) -> list[Change]:
    """Without a phrase that overlaps an earlier one."""
    kept: list[Change] = []
    for change in changes:
        words = set(change.measure.words.split())
        if not any(words & set(other.measure.words.split()) for other in kept):
            kept.append(change)
    return kept
