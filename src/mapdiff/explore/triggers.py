"""Greedy search for groups of prompts on which some measure of the answer changed more than elsewhere.

n prompts, m terms that a prompt may have, r measures. A trigger is a few terms, of which a prompt needs any
one, or a threshold on a linear readout of the context states.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.special import logsumexp

from mapdiff.stats.arrays import Array
from mapdiff.stats.intervals import Clusters

MOST_TERMS = 5
FEWEST_PROMPTS = 4  # of a trigger
LARGEST_SHARE = 0.6  # of the prompts, for a trigger
FALSE_TERMS = 0.5  # a bound on the expected number of useless terms that pass as additions to a trigger
READOUT_MARGIN = 1.25  # by which a readout must beat the terms, since those say exactly what they mean
READOUT_PENALTY = 0.1
LOSS_WEIGHT = 0.7  # whatever an answer gains displaces something, so the gain should be the one to be named


class Probe(NamedTuple):
    """A threshold on a linear readout of context states. Each array but the threshold is [layers, d]."""

    mean: Array
    spread: Array
    weight: Array
    threshold: Array  # [1]

    def fires(self, contexts: Array) -> Array:
        return _unit_rows(contexts, self.mean, self.spread) @ self.weight.ravel() >= self.threshold


def _unit_rows(contexts: Array, mean: Array, spread: Array) -> Array:
    """Standardised contexts [n, layers, d], each layer at unit length, as [n, layers · d]."""
    x = (contexts - mean) / spread
    return (x / np.linalg.norm(x, axis=2, keepdims=True).clip(1e-12)).reshape(len(x), -1)


class Lead(NamedTuple):
    terms: list[int]  # empty for a readout
    inside: Array  # [n], for the rows that were not searched too
    measure: int
    sign: int
    score: float
    probe: Probe | None = None


class Contrast(NamedTuple):
    """The mean change inside a group minus that outside, its 95% interval, and a one-sided p."""

    change: float
    low: float
    high: float
    p: float


def scores(sums: Array, counts: Array, n: int) -> Array:
    """The root of the sum of squares that a group explains, signed, from its `sums` of centred changes."""
    allowed = (counts >= FEWEST_PROMPTS) & (counts <= LARGEST_SHARE * n)
    return sums * np.where(allowed, np.maximum(counts * (1 - counts / n), 1) ** -0.5, 0).astype(sums.dtype)


def is_specific(inside: Array, outside: Array, least: float) -> Array:
    """Whether mean changes in a group exceed those outside by `least`, and are twice as large."""
    excess = (inside - outside) * np.sign(inside)
    return (np.abs(inside) >= least) & (excess >= np.maximum(least, np.abs(inside) / 2))


def grow(terms: sparse.csc_array, change: Array, first: int) -> tuple[list[int], float]:
    """Add to the term `first` those that most raise the score for a rise in `change` [n]."""
    n = len(change)
    chosen = [first]
    centred = change - change.mean()
    while True:
        inside = has_any(terms, chosen)
        total = centred[inside].sum()
        score = float(scores(total, inside.sum(), n))
        # What each term would add to the trigger: its further prompts, and their changes.
        added_counts = ~inside * 1.0 @ terms
        added_sums = centred * ~inside @ terms
        candidates = max((added_counts > 1).sum(), 1)
        beyond_chance = tail_bound(centred[~inside], added_sums, added_counts) <= FALSE_TERMS / candidates
        wider_scores = scores(total + added_sums, inside.sum() + added_counts, n) * beyond_chance
        if len(chosen) == MOST_TERMS or wider_scores.max() <= score * (1 + 1e-6):
            return chosen, score
        chosen.append(int(wider_scores.argmax()))


def tail_bound(values: Array, sums: Array, counts: Array) -> Array:
    """Chernoff's bound on the chance that `counts` draws from `values` add up to `sums` or more.

    A z-score would not do: rare changes are so skewed that any three prompts that share one look decisive.
    """
    tilts = np.geomspace(0.01, 30, 40)[:, None] / max(values.std(), 1e-9)
    cumulants = logsumexp(tilts * values, axis=1, keepdims=True) - np.log(len(values))
    return np.exp((counts * cumulants - tilts * sums).min(0).clip(max=0))


def has_any(terms: sparse.csc_array, chosen: list[int]) -> Array:
    return terms[:, chosen].sum(1) > 0


class Readout:
    """Kernel ridge regression from context states [n, layers, d], fitted on the `searched` rows."""

    def __init__(self, contexts: Array, searched: Array) -> None:
        self._mean = contexts.mean(0)
        self._spread = contexts.std(0).clip(1e-12)
        x = _unit_rows(contexts, self._mean, self._spread)
        self._basis = x[searched].T / contexts.shape[1]
        kernel = x @ self._basis
        self._inverse = np.linalg.inv(kernel[searched] + READOUT_PENALTY * np.eye(searched.sum()))
        hat = kernel @ self._inverse
        leverage = hat[searched].diagonal()
        hat[searched] = (hat[searched] - np.diag(leverage)) / (1 - leverage[:, None])
        self.weights = hat.astype(np.float32)  # [n, searched]; a searched row's prediction leaves it out
        self._searched = searched

    def groups(self, changes: Array) -> Array:
        """For each column of centred `changes`, the rows [n, r] above the threshold that scores best."""
        n = len(changes)
        predicted = self.weights @ changes
        order = np.argsort(-predicted[self._searched], axis=0)
        top_sums = np.take_along_axis(changes, order, 0).cumsum(0)
        last_inside = scores(top_sums, np.arange(1, n + 1)[:, None], n).argmax(0)
        columns = np.arange(changes.shape[1])
        return predicted >= predicted[self._searched][order[last_inside, columns], columns]

    def probe(self, change: Array, inside: Array) -> Probe:
        """The readout of one column, whose group is `inside`, in a form that applies to any context."""
        weight = (self._basis @ (self._inverse @ change)).reshape(self._mean.shape)
        threshold = (self.weights @ change)[inside & self._searched].min(keepdims=True)
        return Probe(self._mean, self._spread, weight, threshold)


def search(
    terms: sparse.csc_array,
    readout: Readout | None,
    searched: Array,
    changes: Array,
    least: float,
    scale: Array,
) -> Iterator[Lead]:
    """Leads from `terms` [n, m] and the `searched` rows' `changes`, the best first.

    Each changes by `least` or more, and measures compete in units of `scale` [r]. A lead's trigger and
    measure are regressed out of every measure, so that its echoes are not found next.
    """
    n = len(changes)
    searched_terms = terms[searched]
    term_rows = searched_terms.T.astype(np.float32)
    term_counts = searched_terms.sum(0)[:, None].astype(np.float32)
    rises = np.hstack([changes, -changes])  # a fall is a rise of the negative
    signs = np.repeat([1, -1], changes.shape[1])
    weights = np.where(signs > 0, 1, LOSS_WEIGHT) / np.tile(scale, 2)
    residuals = rises - rises.mean(0)

    def eligible_scores(sums: Array, residual_sums: Array, counts: Array) -> Array:
        """The scores of groups, or zero where the rise is too small or happens elsewhere too."""
        outside = (rises.sum(0) - sums) / np.maximum(n - counts, 1)
        large = is_specific(sums / np.maximum(counts, 1), outside, least) & (sums > 0)
        unexplained = residual_sums >= least * counts * (1 - counts / n)
        return scores(residual_sums, counts, n) * (large & unexplained)

    term_sums = term_rows @ rises
    no_term = np.zeros(len(signs))
    while rises.size:
        by_term = np.vstack([eligible_scores(term_sums, term_rows @ residuals, term_counts), no_term])
        by_readout = np.zeros(len(signs))
        groups = np.empty(0)
        if readout:
            groups = readout.groups(residuals)
            member = groups[searched]
            by_readout = eligible_scores((rises * member).sum(0), (residuals * member).sum(0), member.sum(0))
        at = int((np.maximum(by_term.max(0), by_readout / READOUT_MARGIN) * weights).argmax())
        chosen: list[int] = []
        score = 0.0
        if by_term[:, at].any():
            chosen, score = grow(searched_terms, rises[:, at], int(by_term[:, at].argmax()))
        if by_readout[at] > READOUT_MARGIN * score:
            chosen = []
            score = by_readout[at]
        if score <= 0:
            return
        inside = has_any(terms, chosen) if chosen else groups[:, at]
        probe = readout.probe(residuals[:, at], inside) if readout and not chosen else None
        yield Lead(chosen, inside, at % changes.shape[1], int(signs[at]), score, probe)
        trigger = inside[searched] - inside[searched].mean()
        explained = np.column_stack([residuals[:, at], trigger]).astype(np.float32)
        residuals -= explained @ (np.linalg.pinv(explained) @ residuals)


def contrast(change: Array, inside: Array, items: Array, sign: int) -> Contrast:
    """The mean of `change` [n] inside minus that outside, clustered by item, with each item weighted equally.

    For the interval the group gets two more items, 1 above and 1 below the mean outside. Without them, a few
    prompts that agree by chance would have no variance. With nothing outside, the comparison is with zero.
    """
    item_numbers = np.unique(items, return_inverse=True)[1]
    in_group = pd.Series(change[inside], dtype=float).groupby(item_numbers[inside]).mean()
    others = pd.Series(change[~inside], dtype=float).groupby(item_numbers[~inside]).mean()
    if in_group.empty:
        return Contrast(np.nan, np.nan, np.nan, 1.0)
    baseline = others.mean() if len(others) > 1 else 0.0
    padded = pd.concat([in_group, pd.Series([baseline - 1, baseline + 1], index=[-1, -2])])
    if len(others) > 1:
        both = pd.concat([padded, others])
        clusters = Clusters(both.index.to_numpy(), both.index.to_numpy())
        estimate = clusters.slope(1.0 * (np.arange(len(both)) < len(padded)), both.to_numpy())
    else:
        estimate = Clusters(padded.index.to_numpy(), padded.index.to_numpy()).mean(padded.to_numpy())
    return Contrast(
        in_group.mean() - baseline, estimate.low, estimate.high, estimate.times(sign).p_positive()
    )
