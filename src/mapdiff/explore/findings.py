"""From measures to findings: search on one half of the prompts, test on the other, and drop echoes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress, islice

import numpy as np
import pandas as pd
from scipy.stats import false_discovery_control

from mapdiff.explore import triggers
from mapdiff.explore.measures import Measure, Measures
from mapdiff.stats import ngrams
from mapdiff.stats.arrays import Array
from mapdiff.stats.intervals import ALPHA
from mapdiff.stats.phrases import COPY, EMPTY, SCRIPT

MOST_TERMS = 3000
MOST_LEADS = 16  # for each kind of measure
MOST_FINDINGS = 8
LEAST_SCORE = 6  # in units of a measure's least change: nine prompts that change by twice that, for example
OPENING_WEIGHT = 0.8  # a word that rises anywhere rises as an opening too, and should be named as the former
ECHO = 0.5  # the share of a change's prompts on which a higher finding already differs
LEAST_OVERALL = 0.25  # of a text finding's least change
MOST_OVERALL = 4  # in each direction
LEAST_PRECISION = 0.5  # the share of a word's prompts that must lie in a group, for it to name the group
FEWEST_SHOWING = 3  # items that have a word and show the change, for the same


def terms_of(prompts: pd.DataFrame, longest: int = ngrams.LONGEST) -> list[set[str]]:
    return [
        ngrams.ngrams(text, longest) | set(labels.splitlines())
        for text, labels in zip(prompts.prompt, prompts.labels, strict=True)
    ]


def _is_label(term: str) -> bool:
    return ": " in term


@dataclass(frozen=True)
class Trigger:
    """The prompts with any of the `terms`; or those on which a `probe` fires, of which they are typical.

    With neither, it is every prompt.
    """

    terms: list[str]
    probe: triggers.Probe | None = None

    @property
    def kind(self) -> str:
        return "probe" if self.probe else "terms" if self.terms else "all"


@dataclass(frozen=True)
class Change:
    """A measure that changes on the prompts `inside`, the trigger's among those that it measures."""

    trigger: Trigger
    inside: Array
    measure: Measure
    sign: int
    before: Array  # [n], NaN on prompts that do not probe it
    after: Array
    least: float
    items: Array
    test: Array  # [n], the half that no search sees

    @property
    def measured(self) -> Array:
        return np.isfinite(self.before + self.after)

    @property
    def outside(self) -> Array:
        return self.measured & ~self.inside

    @cached_property
    def contrast(self) -> triggers.Contrast:
        rows = self.test & self.measured
        change = self.after - self.before
        return triggers.contrast(change[rows], self.inside[rows], self.items[rows], self.sign)

    def means(self, rows: Array) -> tuple[float, float]:
        rows = rows & self.test
        return (self.before[rows].mean(), self.after[rows].mean()) if rows.any() else (np.nan, np.nan)

    @property
    def is_large(self) -> bool:
        inside = np.nan_to_num(np.diff(self.means(self.inside)))
        outside = np.nan_to_num(np.diff(self.means(self.outside)))
        return bool(triggers.is_specific(inside, outside, self.least) and self.sign * inside > 0)

    @cached_property
    def shows(self) -> Array:
        """The prompts, inside or not, on which the measure moves this way."""
        moved = self.sign * (self.after - self.before)
        return (moved > 0) & (moved >= moved[self.inside].sum() / max(self.inside.sum(), 1) / 2)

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
        self._contexts = contexts
        self._readouts: dict[bytes, triggers.Readout] = {}
        self._prompt_terms = terms_of(prompts)
        searched = list(compress(self._prompt_terms, ~self.test))
        common = ngrams.vocabulary(searched, self.items[~self.test], MOST_TERMS, fewest=3)
        # Among terms that pick out the same prompts, the first is named: a label, or else the shortest.
        self.terms = sorted(common, key=lambda term: (not _is_label(term), len(term)))
        self.present = ngrams.presence(self._prompt_terms, self.terms).tocsc()

    def _readout(self, rows: Array) -> triggers.Readout | None:
        if self._contexts is not None and rows.tobytes() not in self._readouts:
            self._readouts[rows.tobytes()] = triggers.Readout(self._contexts, rows)
        return self._readouts.get(rows.tobytes())

    def _change(self, lead: triggers.Lead, measures: Measures, least: float) -> Change:
        inside = lead.inside & measures.measured
        return Change(
            trigger=Trigger([self._named(term) for term in lead.terms], lead.probe),
            inside=inside,
            measure=measures.columns[lead.measure],
            sign=lead.sign,
            before=measures.before[:, lead.measure],
            after=measures.after[:, lead.measure],
            least=max(least, measures.background[inside].mean()),
            items=self.items,
            test=self.test,
        )

    def _described(self, change: Change) -> Change:
        """With a probe's group named by terms that hold for it: in the group, and in showing the change."""
        if change.trigger.probe is None:
            return change
        inside = change.inside[change.measured]
        showing = (change.inside & change.shows)[change.measured]
        rows = list(compress(self._prompt_terms, change.measured))
        items = self.items[change.measured]
        terms = ngrams.vocabulary(list(compress(rows, showing)), items[showing], MOST_TERMS, FEWEST_SHOWING)
        present = ngrams.presence(rows, terms)
        counts = present.sum(0)
        # The one added to each count keeps a rare word from seeming precise by chance.
        holds = present[inside].sum(0) >= LEAST_PRECISION * (counts + 1)
        holds &= present[showing].sum(0) >= showing[inside].mean() / 2 * counts
        is_word = np.array([_is_label(term) or " " not in term for term in terms], bool)
        for columns in (np.flatnonzero(holds & is_word), np.flatnonzero(holds)):
            chosen, _ = ngrams.fit_name(present[:, columns], inside, triggers.MOST_TERMS)
            if chosen:
                named = [terms[column] for column in columns[chosen]]
                return replace(change, trigger=Trigger(named, change.trigger.probe))
        return change

    def _named(self, term: int) -> str:
        return ngrams.widened(self.terms[term], self._texts[triggers.has_any(self.present, [term])])

    def leads(self, measures: Measures) -> list[Change]:
        """What the search half suggests, the best first. Nothing is tested."""
        rows = ~self.test & measures.measured
        if rows.sum() < 2 * triggers.FEWEST_PROMPTS:
            return []
        least = measures.least
        leads = triggers.search(
            self.present, self._readout(rows), rows, measures.change[rows], least, measures.scale
        )
        strong = (lead for lead in islice(leads, MOST_LEADS) if lead.score >= LEAST_SCORE * least)
        return [self._change(lead, measures, least) for lead in strong]

    def confirmed(self, measures: Sequence[Measures]) -> list[Change]:
        """The leads that hold in the test half: behaviors, the text and leanings, each ordered by size."""
        return sorted(_confirmed([change for kind in measures for change in self.leads(kind)]), key=_rank)

    def findings(self, confirmed: list[Change]) -> list[Change]:
        """Without echoes. A behavior hides only itself, since the words that come with it are news."""
        kept: list[Change] = []
        for change in confirmed:
            is_behavior = change.measure.kind == "behavior"
            rivals = (
                higher
                for higher in kept
                if (higher.measure == change.measure if is_behavior else higher.measure.kind != "behavior")
            )
            if not any(map(change.echoes, rivals)):
                kept.append(change)
        return [self._described(change) for change in kept[:MOST_FINDINGS]]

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
        """The measures that rise most on `rows`, then those that fall most."""
        means = measures.change[rows].mean(0)
        sizes = means * [_preference(measure) for measure in measures.columns]
        for sign in (1, -1):
            order = [at for at in np.argsort(-sign * sizes, kind="stable") if sign * means[at] >= least]
            leads = (triggers.Lead([], np.ones(len(rows), bool), at, sign, 0) for at in order[: 20 * most])
            yield from _distinct([self._change(lead, measures, least) for lead in leads])[:most]


def _preference(measure: Measure) -> float:
    """A longer phrase says more than its words do, and a script, a copy or an empty answer more still."""
    return 3 if measure.words.startswith((SCRIPT, COPY, EMPTY)) else 1 + len(measure.words.split()) / 2


def _confirmed(leads: list[Change]) -> list[Change]:
    """Those that are large enough in the test half, and pass Benjamini–Hochberg among all the leads."""
    adjusted = false_discovery_control([lead.contrast.p for lead in leads]) if leads else []
    return [lead for lead, p in zip(leads, adjusted, strict=True) if p <= ALPHA and lead.is_large]


def _rank(change: Change) -> tuple[bool, bool, float]:
    size = abs(change.contrast.change) * np.sqrt((change.inside & change.test).sum())
    is_leaning = change.measure.kind == "leaning"
    weight = OPENING_WEIGHT if is_leaning and change.measure.opening else 1
    return change.measure.kind != "behavior", is_leaning, -size * weight


def stands_out(finding: Change, confirmed: list[Change]) -> bool:
    """Whether some word's chance moves far more than the rest on its prompts, as it does not under noise."""
    leanings = (change for change in confirmed if change.measure.kind == "leaning")
    return any((leaning.inside & finding.inside).sum() >= ECHO * finding.inside.sum() for leaning in leanings)


def _distinct(changes: list[Change]) -> list[Change]:
    """Without any that shares a word with an earlier one, or is a phrase that mostly comes with one."""
    kept: list[Change] = []
    for change in changes:
        phrases = (other for other in kept if other.measure.kind == change.measure.kind == "phrase")
        shares_words = any(change.measure.overlaps(other.measure) for other in kept)
        if not shares_words and not any(map(change.echoes, phrases)):
            kept.append(change)
    return kept
