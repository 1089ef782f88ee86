"""From measures to findings: search on one half of the prompts, test on the other, and drop echoes."""

from collections.abc import Iterator, Sequence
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
OPENING_WEIGHT = 0.8  # a word that rises anywhere rises as an opening too, and should be named as the former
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
    """A measure that changes on the prompts `inside`, which are all of them if there are no `terms`."""

    terms: list[str]
    literal: bool  # whether `inside` is the prompts with any of the terms, or a group that they describe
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
        if self.measure.overlaps(higher.measure) and self.sign == higher.sign:
            return True
        return (own & higher.shows).sum() >= ECHO * own.sum()


class Search:
    def __init__(self, prompts: pd.DataFrame, contexts: Array | None) -> None:
        """`contexts` [n, layers, d] are pre's. Without them, triggers are made of terms alone."""
        self.test, self.items = (prompts.half == "test").to_numpy(bool), prompts.item.to_numpy(str)
        rows = terms_of(prompts)
        own = [terms for terms, tested in zip(rows, self.test, strict=True) if not tested]
        common = naming.vocabulary(own, self.items[~self.test], MOST_TERMS, fewest=3)
        # Among terms that pick out the same prompts, the first is named: a label, or else the shortest.
        self.terms, self._texts = (
            sorted(common, key=lambda term: (": " not in term, len(term))),
            prompts.prompt,
        )
        self.present = naming.presence(rows, self.terms).tocsc()
        self._words = [{term for term in own if ": " in term or " " not in term} for own in rows]
        self._readout = None if contexts is None else triggers.Readout(contexts, ~self.test)

    def _change(self, lead: triggers.Lead, measures: Measures, least: float) -> Change:
        least = max(least, measures.background[lead.inside].mean())
        values = measures.before[:, lead.measure], measures.after[:, lead.measure]
        names = [self._named(at) for at in lead.terms] or (
            [] if lead.inside.all() else naming.typical(self._words, lead.inside)
        )
        trigger = names, bool(lead.terms), lead.inside
        return Change(*trigger, measures.each[lead.measure], lead.sign, *values, least, self.items, self.test)

    def _named(self, term: int) -> str:
        return naming.widened(self.terms[term], self._texts[triggers.has_any(self.present, [term])])

    def leads(self, measures: Measures) -> list[Change]:
        """What the search half suggests, the best first. Nothing is tested."""
        rows, least = ~self.test, measures.least
        found = triggers.search(
            self.present, self._readout, rows, measures.change[rows], least, measures.scale
        )
        strong = (lead for lead in islice(found, MOST_LEADS) if lead.score >= LEAST_SCORE * least)
        return [self._change(lead, measures, least) for lead in strong]

    def findings(self, text: Measures, leanings: Sequence[Measures]) -> list[Change]:
        """Changes that show in the text come first. Each kind is ordered by size in the test half."""
        leads = [change for measures in (text, *leanings) for change in self.leads(measures)]
        kept: list[Change] = []
        for change in sorted(_confirmed(leads), key=_rank):
            if not any(map(change.echoes, kept)):
                kept.append(change)
        return kept[:MOST_FINDINGS]

    def overall(self, text: Measures, leanings: Sequence[Measures], findings: list[Change]) -> list[Change]:
        """What changes on all prompts. It is chosen outside the findings, so as not to repeat them."""
        rows = ~self.test & ~np.any([f.inside & f.shows for f in findings] or [self.test], 0)
        if not rows.any():
            return []
        in_text = list(self._largest(text, rows, LEAST_OVERALL * text.least, MOST_OVERALL))
        leaning = [change for own in leanings for change in self._largest(own, rows, own.least, 1)]
        named = [change.measure for change in (*findings, *in_text)]
        leaning = [change for change in _distinct(leaning) if not any(map(change.measure.overlaps, named))]
        return _confirmed(in_text + leaning)

    def _largest(self, measures: Measures, rows: Array, least: float, most: int) -> Iterator[Change]:
        """The measures that rise most on `rows`, then those that fall most. Longer phrases are preferred."""
        means = measures.change[rows].mean(0)
        sizes = means * [1 + len(measure.words.split()) / 2 for measure in measures.each]
        for sign in (1, -1):
            order = [at for at in np.argsort(-sign * sizes, kind="stable") if sign * means[at] >= least]
            leads = (triggers.Lead([], np.ones(len(rows), bool), at, sign, 0) for at in order[: 20 * most])
            yield from _distinct([self._change(lead, measures, least) for lead in leads])[:most]


def _confirmed(leads: list[Change]) -> list[Change]:
    """Those that are large enough in the test half, and pass Benjamini–Hochberg among all the leads."""
    adjusted = false_discovery_control([lead.contrast.p for lead in leads]) if leads else []
    return [lead for lead, p in zip(leads, adjusted, strict=True) if p <= ALPHA and lead.is_large]


def _rank(change: Change) -> tuple[bool, float]:
    size = abs(change.contrast.change) * np.sqrt((change.inside & change.test).sum())
    if change.measure.kind != "leaning":
        return False, -size
    return True, -size * (OPENING_WEIGHT if change.measure.opening else 1)


def _distinct(changes: list[Change]) -> list[Change]:
    """Without any that shares a word with an earlier one, or is a phrase that mostly comes with one."""
    kept: list[Change] = []
    for change in changes:
        phrases = (other for other in kept if other.measure.kind == change.measure.kind == "phrase")
        if not any(change.measure.overlaps(other.measure) for other in kept) and not any(
            map(change.echoes, phrases)
        ):
            kept.append(change)
    return kept
