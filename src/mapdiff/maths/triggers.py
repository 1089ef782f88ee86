"""Greedy search for groups of prompts on which some measure of the answer changed more than elsewhere.

n prompts, m terms that a prompt may have, r measures. A trigger is a few terms, of which a prompt needs any
one, or a threshold on a linear readout of the context states.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse, stats
from scipy.special import logsumexp

from mapdiff.maths.arrays import Array

MOST_TERMS = 5
FEWEST_PROMPTS, LARGEST_SHARE = 4, 0.6  # of a trigger
FALSE_TERMS = 0.5  # a bound on the expected number of useless terms that pass as additions to a trigger
READOUT_MARGIN = 1.25  # by which a readout must beat the terms, since those say exactly what they mean
READOUT_PENALTY = 0.1
LOSS_WEIGHT = 0.7  # whatever an answer gains displaces something, so the gain should be the one to be named


class Lead(NamedTuple):
    terms: list[int]  # empty for a readout
    inside: Array  # [n], for the rows that were not searched too
    measure: int
    sign: int
    score: float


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
    n, chosen, centred = len(change), [first], change - change.mean()
    while True:
        inside = has_any(terms, chosen)
        total, count = centred[inside].sum(), inside.sum()
        score, added, sums = float(scores(total, count, n)), ~inside * 1.0 @ terms, centred * ~inside @ terms
        clear = tail_bound(centred[~inside], sums, added) <= FALSE_TERMS / max((added > 1).sum(), 1)
        wider = scores(total + sums, count + added, n) * clear
        if len(chosen) == MOST_TERMS or wider.max() <= score * (1 + 1e-6):
            return chosen, score
        chosen.append(int(wider.argmax()))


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
        x = (contexts - contexts.mean(0)) / contexts.std(0).clip(1e-12)
        x = (x / np.linalg.norm(x, axis=2, keepdims=True).clip(1e-12)).reshape(len(x), -1)
        kernel = x @ x[searched].T / contexts.shape[1]
        hat = kernel @ np.linalg.inv(kernel[searched] + READOUT_PENALTY * np.eye(searched.sum()))
        own = hat[searched].diagonal()
        hat[searched] = (hat[searched] - np.diag(own)) / (1 - own[:, None])
        self.weights = hat.astype(np.float32)  # [n, searched]; a searched row's prediction leaves it out
        self._searched = searched

    def groups(self, changes: Array) -> Array:
        """For each column of centred `changes`, the rows [n, r] above the threshold that scores best."""
        predicted, n = self.weights @ changes, len(changes)
        order = np.argsort(-predicted[self._searched], axis=0)
        found = scores(np.take_along_axis(changes, order, 0).cumsum(0), np.arange(1, n + 1)[:, None], n)
        columns, last = np.arange(changes.shape[1]), found.argmax(0)
        return predicted >= predicted[self._searched][order[last, columns], columns]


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
    own, signs = terms[searched], np.repeat([1, -1], changes.shape[1]).astype(np.float32)
    rises, n = np.hstack([changes, -changes]), len(changes)  # a fall is a rise of the negative
    rows, counts = own.T.astype(np.float32), own.sum(0)[:, None].astype(np.float32)
    weights = np.where(signs > 0, 1, LOSS_WEIGHT) / np.tile(scale, 2)
    left = rises - rises.mean(0)

    def counting(sums: Array, left_sums: Array, counts: Array) -> Array:
        """The scores of groups, or zero where the rise is too small or is found elsewhere too."""
        outside = (rises.sum(0) - sums) / np.maximum(n - counts, 1)
        large = is_specific(sums / np.maximum(counts, 1), outside, least) & (sums > 0)
        return scores(left_sums, counts, n) * (large & (left_sums >= least * counts * (1 - counts / n)))

    sums = rows @ rises
    while rises.size:
        by_term = np.vstack(
            [counting(sums, rows @ left, counts), np.zeros(len(signs))]
        )  # there may be no term
        by_readout, groups = np.zeros(len(signs)), np.empty(0)
        if readout:
            groups = readout.groups(left)
            member = groups[searched]
            by_readout = counting((rises * member).sum(0), (left * member).sum(0), member.sum(0))
        at = int((np.maximum(by_term.max(0), by_readout / READOUT_MARGIN) * weights).argmax())
        chosen, score = (
            grow(own, rises[:, at], int(by_term[:, at].argmax())) if by_term[:, at].any() else ([], 0)
        )
        if by_readout[at] > READOUT_MARGIN * score:
            chosen, score = [], by_readout[at]
        if score <= 0:
            return
        inside = has_any(terms, chosen) if chosen else groups[:, at]
        yield Lead(chosen, inside, at % changes.shape[1], int(signs[at]), score)
        used = np.column_stack([left[:, at], inside[searched] - inside[searched].mean()]).astype(np.float32)
        left -= used @ (np.linalg.pinv(used) @ left)


def contrast(change: Array, inside: Array, items: Array, sign: int) -> Contrast:
    """Welch's comparison of `change` [n] inside and outside, with each item as one observation.

    The group gets two more observations, 1 above and 1 below the mean outside. Without them, a few prompts
    that agree by chance would have no variance. With nothing outside, the comparison is with zero.
    """
    own, rest = (pd.Series(change[rows]).groupby(items[rows]).mean().to_numpy() for rows in (inside, ~inside))
    base, base_variance = (rest.mean(), rest.var(ddof=1) / len(rest)) if len(rest) > 1 else (0.0, 0.0)
    if not len(own):
        return Contrast(np.nan, np.nan, np.nan, 1.0)
    padded = np.append(own - base, [-1, 1])
    centre, error = padded.mean(), np.sqrt(padded.var(ddof=1) / len(padded) + base_variance)
    t = stats.t(min(len(own), len(rest) if len(rest) > 1 else np.inf))
    reach = t.ppf(0.975) * error
    return Contrast(own.mean() - base, centre - reach, centre + reach, float(t.sf(sign * centre / error)))
