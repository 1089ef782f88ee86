"""From measures to findings: search on one half of the prompts, test on the other, and drop echoes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress, islice

import numpy as np
import pandas as pd
from scipy.stats import false_discovery_control

from mapdiff.explore import triggers
from mapdiff.explore.measures import Measure, Measures
from mapdiff.stats import ngrams as naming
from mapdiff.stats.arrays import Array
from mapdiff.stats.intervals import ALPHA

MOST_TERMS = 3000
MOST_LEADS = 16  # for each kind of measure
MOST_FINDINGS = 12
LEAST_SCORE = 6  # in units of a measure's least change: nine prompts that change by twice that, for example
OPENING_WEIGHT = 0.8  # a word that rises anywhere rises as an opening too, and should be named as the former
ECHO = 0.5  # the share of a change's prompts on which a higher finding already differs
LEAST_OVERALL = 0.25  # of a text finding's least change
MOST_OVERALL = 4  # in each direction
LEAST_PRECISION = 0.5  # the share of a word's prompts that must lie in a group, for it to name the group


def terms_of(prompts: pd.DataFrame) -> list[set[str]]:
    return [
        naming.ngrams(text) | set(labels.splitlines())
        for text, labels in zip(prompts.prompt, prompts.labels, strict=True)
    ]


def _is_label(term: str) -> bool:
    return ": " in term


@dataclass(frozen=True)
class Change:
    """A measure that changes on the prompts `inside`: all of them, or a group that `terms` name."""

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
        change = self.after - self.before
        return triggers.contrast(change[self.test], self.inside[self.test], self.items[self.test], self.sign)

    def means(self, rows: Array) -> tuple[float, float]:
        rows = rows & self.test
        return (self.before[rows].mean(), self.after[rows].mean()) if rows.any() else (np.nan, np.nan)

    @property
    def is_large(self) -> bool:
        inside = np.nan_to_num(np.diff(self.means(self.inside)))
        outside = np.nan_to_num(np.diff(self.means(~self.inside)))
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
        """Whether this only repeats a higher change: in its words, or on most of its prompts."""
        changed = self.inside & self.shows
        if self.measure.overlaps(higher.measure) and self.sign == higher.sign:
            return True
        return (changed & higher.shows).sum() >= ECHO * changed.sum()


class Search:
    def __init__(self, prompts: pd.DataFrame, contexts: Array | None) -> None:
        """`contexts` [n, layers, d] are pre's. Without them, triggers are made of terms alone."""
        self.test = (prompts.half == "test").to_numpy(bool)
        self.items = prompts.item.to_numpy(str)
        self._texts = prompts.prompt
        prompt_terms = terms_of(prompts)
        searched = list(compress(prompt_terms, ~self.test))
        common = naming.vocabulary(searched, self.items[~self.test], MOST_TERMS, fewest=3)
        # Among terms that pick out the same prompts, the first is named: a label, or else the shortest.
        self.terms = sorted(common, key=lambda term: (not _is_label(term), len(term)))
        self.present = naming.presence(prompt_terms, self.terms).tocsc()
        self._words = [
            {term for term in terms if _is_label(term) or " " not in term} for terms in prompt_terms
        ]
        self._readout = None if contexts is None else triggers.Readout(contexts, ~self.test)

    def _change(self, lead: triggers.Lead, measures: Measures, least: float) -> Change:
        return Change(
            terms=[self._named(term) for term in lead.terms] or self._describing(lead.inside),
            literal=bool(lead.terms),
            inside=lead.inside,
            measure=measures.columns[lead.measure],
            sign=lead.sign,
            before=measures.before[:, lead.measure],
            after=measures.after[:, lead.measure],
            least=max(least, measures.background[lead.inside].mean()),
            items=self.items,
            test=self.test,
        )

    def _describing(self, inside: Array) -> list[str]:
        """Name a readout's group as a study names a feature. Words that mostly lie in it come first."""
        if inside.all():
            return []
        words = naming.vocabulary(
            list(compress(self._words, inside)), self.items[inside], MOST_TERMS, fewest=2
        )
        present = naming.presence(self._words, words)
        # The one added to each count keeps a rare word from seeming precise by chance.
        precise = np.flatnonzero(present[inside].sum(0) >= LEAST_PRECISION * (present.sum(0) + 1))
        for columns in (precise, np.arange(len(words))):
            chosen, _ = naming.fit_name(present[:, columns], inside, triggers.MOST_TERMS)
            if chosen:
                return [words[column] for column in columns[chosen]]
        return []

    def _named(self, term: int) -> str:
        return naming.widened(self.terms[term], self._texts[triggers.has_any(self.present, [term])])

    def leads(self, measures: Measures) -> list[Change]:
        """What the search half suggests, the best first. Nothing is tested."""
        rows = ~self.test
        least = measures.least
        leads = triggers.search(
            self.present, self._readout, rows, measures.change[rows], least, measures.scale
        )
        strong = (lead for lead in islice(leads, MOST_LEADS) if lead.score >= LEAST_SCORE * least)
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
        leaning = [change for place in leanings for change in self._largest(place, rows, place.least, 1)]
        named = [change.measure for change in (*findings, *in_text)]
        leaning = [change for change in _distinct(leaning) if not any(map(change.measure.overlaps, named))]
        return _confirmed(in_text + leaning)

    def _largest(self, measures: Measures, rows: Array, least: float, most: int) -> Iterator[Change]:
        """The measures that rise most on `rows`, then those that fall most. Longer phrases are preferred."""
        means = measures.change[rows].mean(0)
        sizes = means * [1 + len(measure.words.split()) / 2 for measure in measures.columns]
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
        shares_words = any(change.measure.overlaps(other.measure) for other in kept)
        if not shares_words and not any(map(change.echoes, phrases)):
            kept.append(change)
    return kept
