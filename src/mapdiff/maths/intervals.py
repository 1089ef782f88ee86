"""Every interval in the package: the two-way cluster jackknife over items and families."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse, special

from mapdiff.maths.arrays import Array, centred

ALPHA = 0.05
# Below this, one cluster holds nearly all the information and no spread can be estimated.
FEWEST_DEGREES = 0.5


@dataclass(frozen=True)
class Estimate:
    """A value with a t interval. Whatever cannot be estimated is NaN, and then excludes nothing."""

    value: float
    variance: float
    degrees: float  # G* − 1
    n: int
    least_margin: float = 0.0

    def margin(self, alpha: float = ALPHA) -> float:
        if not self.degrees >= FEWEST_DEGREES:
            return np.nan
        width = special.stdtrit(self.degrees, 1 - alpha / 2) * np.sqrt(self.variance)
        return float(np.maximum(width, self.least_margin))

    @property
    def low(self) -> float:
        return self.value - self.margin()

    @property
    def high(self) -> float:
        return self.value + self.margin()

    def p_positive(self) -> float:
        """The one-sided p-value against a value of zero or less."""
        if not (self.degrees >= FEWEST_DEGREES and self.variance >= 0):
            return 1.0
        if self.variance == 0:
            return float(self.value <= 0)
        return float(special.stdtr(self.degrees, -self.value / np.sqrt(self.variance)))

    def times(self, sign: float) -> "Estimate":
        """The same estimate, read in the direction of `sign`."""
        return replace(self, value=self.value * sign)

    def plus_variance(self, variance: float, degrees: float = np.inf) -> "Estimate":
        """Add an independent source of error. Satterthwaite's rule may only lower the degrees."""
        total = self.variance + variance
        spread = self.variance**2 / max(self.degrees, FEWEST_DEGREES) + variance**2 / degrees
        pooled = total**2 / spread if spread > 0 else self.degrees
        return replace(self, variance=total, degrees=float(np.minimum(self.degrees, pooled)))

    def columns(self, name: str) -> dict[str, float]:
        return {name: self.value, f"{name}_low": self.low, f"{name}_high": self.high}


def indicator(labels: Array) -> sparse.csr_array:
    """[groups, n], with a one where a row belongs to a group."""
    groups, index = np.unique(labels, return_inverse=True)
    rows = np.arange(len(index))
    return sparse.csr_array((np.ones(len(index)), (index, rows)), shape=(len(groups), len(index)))


class Clusters:
    """Estimates over rows that are dependent when they share an item or a family."""

    def __init__(self, items: Array, families: Array) -> None:
        item, family = (np.unique(labels, return_inverse=True)[1] for labels in (items, families))
        self.n = len(item)
        self.items, self.families = indicator(item), indicator(family)
        self._cells = indicator(item * self.families.shape[0] + family)

    def mean(self, values: Array) -> Estimate:
        return self.ratio(values, np.ones(self.n))

    def ratio(self, top: Array, bottom: Array) -> Estimate:
        """Σ top / Σ bottom."""
        moments = np.column_stack([top, bottom])
        return self._jackknife(moments, lambda sums: sums[:, 0] / sums[:, 1], np.abs(bottom))

    def explained(self, error: Array, spread: Array) -> Estimate:
        """1 − Σ error / Σ spread, the form of every R²."""
        return self.ratio(spread - error, spread)

    def mean_of_families(self, values: Array) -> Estimate:
        """The mean of the family means."""
        member = self.families.T.toarray()
        count = member.shape[1]

        def statistic(sums: Array) -> Array:
            present = sums[:, count:] > 0.5
            means = np.where(present, sums[:, :count] / sums[:, count:], 0)
            return means.sum(1) / present.sum(1)

        moments = np.hstack([member * values[:, None], member])
        return self._jackknife(moments, statistic, member @ (1 / member.sum(0)))

    def slope(self, x: Array, y: Array) -> Estimate:
        """The least-squares slope of y on x, with an intercept."""
        x, y = centred(x), centred(y)
        # Leaving out a cluster that holds all of x's variance leaves only rounding error behind.
        nothing = 1e-10 * float(x @ x) + 1e-24 * self.n

        def statistic(sums: Array) -> Array:
            count, sx, sy, sxx, sxy = sums.T
            spread = sxx - sx**2 / count
            return np.where(spread > nothing, (sxy - sx * sy / count) / spread, np.nan)

        return self._jackknife(np.column_stack([np.ones(self.n), x, y, x * x, x * y]), statistic, x * x)

    def _jackknife(self, moments: Array, statistic: Callable[[Array], Array], weights: Array) -> Estimate:
        """`statistic` maps column sums [m, k] to m values; `weights` is each row's share of information."""
        if self.n == 0:
            return Estimate(np.nan, np.nan, np.nan, 0)
        moments = moments.astype(float)
        total = moments.sum(0, keepdims=True)
        with np.errstate(divide="ignore", invalid="ignore"):
            value = statistic(total)[0]

            def variance(groups: sparse.csr_array) -> float:
                moved = statistic(total - groups @ moments) - value
                return float((1 - 1 / len(moved)) * (moved @ moved))

            by_item, by_family, by_cell = map(variance, (self.items, self.families, self._cells))
            both = np.max([by_item + by_family - by_cell, by_item, by_family])
            shares = (groups @ weights for groups in (self.items, self.families))
            effective = np.min([w.sum() ** 2 / (w @ w) for w in shares])
        value, both = (float(v) if np.isfinite(v) else np.nan for v in (value, both))
        return Estimate(value, both, float(effective - 1), self.n)


def of_scores(estimate: Estimate) -> Estimate:
    """Widen a mean change of scores in [0, 1] to what rare, unseen flips could hide.

    If no score moves the jackknife's variance is zero, yet n rows only bound the flip rate by −ln(α/2) / n.
    """
    return replace(estimate, least_margin=float(-np.log(ALPHA / 2) / max(estimate.n, 1)))


def holm(p_values: Array) -> Array:
    order = np.argsort(p_values, kind="stable")
    adjusted = np.empty(len(order))
    adjusted[order] = np.maximum.accumulate(p_values[order] * np.arange(len(order), 0, -1))
    return np.minimum(adjusted, 1)
