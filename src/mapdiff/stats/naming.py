"""Names by contrast: a few terms that tell the rows that have a feature from those that lack it.

The terms are chosen on two thirds of the items, and every figure about them comes from the other third.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import compress

import numpy as np
from scipy import sparse

from mapdiff.stats import ngrams
from mapdiff.stats.arrays import Array
from mapdiff.stats.intervals import indicator
from mapdiff.stats.phrases import LENGTH

CHECKED_EVERY = 3  # items
# A term must be this much commoner with the feature than without. Others only correct for a better term.
LEAST_GAP = 0.1
AS_WELL = 0.9  # of the best term's gap


@dataclass(frozen=True)
class Contrast:
    """Terms, the best first, with their figures on the checked items. NaN means too few of those."""

    terms: list[str]
    weights: Array  # [terms]
    auc: float
    share_with: Array  # [terms]: the share of texts with the term, among the rows that have the feature
    share_without: Array  # and among those that lack it

    def score(self, terms: Collection[str]) -> float:
        """How well a text with these terms fits the name."""
        return float(self.weights @ np.array([term in terms for term in self.terms], float))


class Corpus:
    """The terms of n rows. A row may have several texts, as when its state averages several draws."""

    def __init__(self, terms: Sequence[Collection[str]], items: Array, rows: Array | None = None) -> None:
        """`terms` and `items` are each text's. `rows` numbers its row from 0; by default each has its own."""
        rows = np.arange(len(terms)) if rows is None else rows
        self.items = items[np.unique(rows, return_index=True)[1]]
        self.vocabulary = ngrams.vocabulary(terms, items, ngrams.MOST_TERMS)
        texts_of = indicator(rows)
        presence = ngrams.presence(terms, self.vocabulary)
        self._shares = sparse.csr_array(sparse.diags_array(1 / texts_of.sum(1)) @ texts_of @ presence)
        self._is_length = np.array([term.startswith(LENGTH) for term in self.vocabulary], bool)

        distinct, item = np.unique(self.items, return_inverse=True)
        self._checked = np.random.default_rng(0).permutation(len(distinct))[item] % CHECKED_EVERY == 0

    def contrast(self, has: Array, most: int, among: Array | None = None) -> Contrast:
        """At most `most` terms that mark the rows that `has` [n] picks, within `among` [n] or all rows."""
        among = np.ones(len(has), bool) if among is None else among
        fitted = among & ~self._checked
        columns, weights = self._choose(self._shares[fitted], has[fitted], most)
        terms = [self.vocabulary[column] for column in columns]

        checked = among & self._checked
        classes = checked & has, checked & ~has
        if min(len(set(self.items[rows])) for rows in classes) < ngrams.FEWEST_ITEMS:
            unknown = np.full(len(terms), np.nan)
            return Contrast(terms, weights, np.nan, unknown, unknown)
        shares = self._shares[:, columns].toarray()
        auc = ngrams.auc(shares[checked] @ weights, has[checked])
        share_with, share_without = (shares[rows].mean(0) for rows in classes)
        # A term that fails the check would mislead. It is dropped after the AUC, which so gains nothing.
        holds = share_with - share_without >= LEAST_GAP
        return Contrast(
            list(compress(terms, holds)), weights[holds], auc, share_with[holds], share_without[holds]
        )

    def companions(self, terms: Sequence[str], has: Array, among: Array, most: int) -> list[str]:
        """`terms`, and up to `most` in all with other words that mark the same rows about as well.

        A selection needs one word of a stock answer, where a reader needs the others too.
        """
        listed = list(terms)
        gap = _gap(self._shares[among], has[among]) * ~self._is_length
        best = max((gap[self.vocabulary.index(term)] for term in terms), default=0)
        for column in np.argsort(-gap.round(9), kind="stable"):
            if len(listed) >= most or gap[column] < max(AS_WELL * best, 1 / 2) or not terms:
                break
            if {*self.vocabulary[column].split()}.isdisjoint(" ".join(listed).split()):
                listed.append(self.vocabulary[column])
        return listed

    def _choose(self, shares: sparse.csr_array, has: Array, most: int) -> tuple[Array, Array]:
        """The chosen columns and their weights."""
        gap = _gap(shares, has)
        eligible = gap >= LEAST_GAP
        # One length at most, since "at most 3 words, at most 6 words" says no more to a reader.
        lengths = np.flatnonzero(self._is_length)
        eligible[lengths[np.argsort(-gap[lengths], kind="stable")[1:]]] = False
        columns = np.flatnonzero(eligible)
        chosen, weights = ngrams.fit_name(shares[:, columns], has, most)
        return columns[chosen], weights


def _gap(shares: sparse.csr_array, has: Array) -> Array:
    """How much commoner each term is among the rows that `has` picks than among the others."""
    return (has / max(has.sum(), 1) - ~has / max((~has).sum(), 1)) @ shares
