"""Cluster-robust confidence intervals: a two-way cluster jackknife over items and families."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np
from scipy import sparse, special

from mapdiff.stats.arrays import Array, centred

ALPHA = 0.05
# Below these degrees of freedom one cluster dominates, and no standard error can be estimated.
FEWEST_DEGREES = 0.5


@dataclass(frozen=True)
class Estimate:
    """A point estimate with its variance and t interval. What cannot be estimated is NaN."""

    value: float
    variance: float
    degrees: float  # of freedom: G* − 1, where G* is the effective number of clusters
    n: int
    least_margin: float = 0.0
    # The jackknife's variances by item, by family and by cell, then G* by item and by family.
    parts: tuple[float, ...] = field(default=(np.nan,) * 5, compare=False, repr=False)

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
        """The estimate with its value multiplied by `sign` (±1)."""
        return replace(self, value=self.value * sign)

    def plus_variance(self, variance: float, degrees: float) -> "Estimate":
        """Add an independent source of error, with Satterthwaite's degrees of freedom."""
        total = self.variance + variance
        if not (self.degrees >= FEWEST_DEGREES and total > 0):
            return replace(self, variance=total)
        spread = self.variance**2 / self.degrees + variance**2 / max(degrees, FEWEST_DEGREES)
        return replace(self, variance=total, degrees=float(total**2 / spread))

    def columns(self, name: str) -> dict[str, float]:
        return {name: self.value, f"{name}_low": self.low, f"{name}_high": self.high}


UNKNOWN = Estimate(np.nan, np.nan, np.nan, 0)


def indicator(labels: Array) -> sparse.csr_array:
    """Sparse group-membership matrix [groups, n] of the labels [n]."""
    groups, index = np.unique(labels, return_inverse=True)
    rows = np.arange(len(index))
    return sparse.csr_array((np.ones(len(index)), (index, rows)), shape=(len(groups), len(index)))


class Clusters:
    """Estimators with standard errors clustered two ways, by item and by family."""

    def __init__(self, items: Array, families: Array) -> None:
        _, item = np.unique(items, return_inverse=True)
        _, family = np.unique(families, return_inverse=True)
        self.n = len(item)
        self.items = indicator(item)
        self.families = indicator(family)
        self._groupings = self.items, self.families, indicator(item * self.families.shape[0] + family)

    def mean(self, values: Array) -> Estimate:
        return self.ratio(values, np.ones(self.n))

    def ratio(self, top: Array, bottom: Array) -> Estimate:
        """Σ top / Σ bottom."""
        moments = np.column_stack([top, bottom])[:, :, None]
        return self._jackknife(moments, lambda sums: sums[:, 0] / sums[:, 1], np.abs(moments[:, 1]))[0]

    def explained(self, error: Array, spread: Array) -> Estimate:
        """R² = 1 − Σ error / Σ spread, from each row's residual and total sum of squares."""
        return self.ratio(spread - error, spread)

    def mean_of_families(self, values: Array) -> Estimate:
        """The mean of the family means."""
        if not self.n:
            return UNKNOWN
        sums = self.families @ values
        counts = self.families.sum(1)
        means = sums / counts
        family = self.families.T.tocsr().indices  # of each row

        def without(groups: sparse.csr_array) -> Array:
            """Leave-one-group-out estimates [groups, 1], updating only the families that a group touches."""
            cells, cell = np.unique(
                groups.T.tocsr().indices.astype(int) * len(means) + family, return_inverse=True
            )
            group, touched = np.divmod(cells, len(means))
            left = counts[touched] - np.bincount(cell)
            moved = np.where(left > 0, (sums[touched] - np.bincount(cell, values)) / left, 0) - means[touched]
            remaining = len(means) - np.bincount(group, left == 0)
            total = means.sum() + np.bincount(group, moved)
            return np.where(remaining > 0, total / remaining, np.nan)[:, None]

        return self._estimates(means.mean(keepdims=True), without, 1 / counts[family, None])[0]

    def slope(self, x: Array, y: Array) -> Estimate:
        """The least-squares slope of y on x, with an intercept."""
        return self.slopes(x[:, None], y[:, None])[0]

    def slopes(self, x: Array, y: Array, instrument: Array | None = None) -> list[Estimate]:
        """Instrumental-variable slopes cov(g, y) / cov(g, x) of each column of y [n, R] on that column of x.

        The instrument g must increase with x. By default it is x, which gives least squares.
        """
        x = centred(x)
        y = centred(y)
        g = x if instrument is None else centred(instrument)
        # Leaving out a cluster that holds all of x's variance leaves only rounding error behind.
        nothing = 1e-10 * (g * x).sum(0) + 1e-24 * self.n

        def statistic(sums: Array) -> Array:
            count, sg, sx, sy, sgx, sgy = sums.swapaxes(0, 1)
            spread = sgx - sg * sx / count
            return np.where(spread > nothing, (sgy - sg * sy / count) / spread, np.nan)

        return self._jackknife(np.stack([np.ones_like(x), g, x, y, g * x, g * y], axis=1), statistic, g * g)

    def variance_of_sum(self, parts: Array) -> Array:
        """Two-way cluster-robust variance [R] of the column sums of zero-mean terms [n, R]."""
        return _two_way(*(((groups @ parts) ** 2).sum(0) for groups in self._groupings))

    def _jackknife(
        self, moments: Array, statistic: Callable[[Array], Array], weights: Array
    ) -> list[Estimate]:
        """Jackknife R estimates from sufficient statistics `moments` [n, k, R]. `statistic` maps their sums
        [m, k, R] to [m, R]. `weights` [n, R] give the effective number of clusters."""
        if not moments.size:
            return [UNKNOWN] * moments.shape[2]
        flat = moments.reshape(self.n, -1).astype(float, copy=False)
        total = flat.sum(0, keepdims=True)

        def at(sums: Array) -> Array:
            return statistic(sums.reshape(-1, *moments.shape[1:]))

        with np.errstate(divide="ignore", invalid="ignore"):
            return self._estimates(at(total)[0], lambda groups: at(total - groups @ flat), weights)

    def _estimates(
        self, value: Array, without: Callable[[sparse.csr_array], Array], weights: Array
    ) -> list[Estimate]:
        """Estimates from the full-sample `value` [R] and its leave-one-cluster-out values [groups, R]."""
        with np.errstate(divide="ignore", invalid="ignore"):
            variances = [
                (1 - 1 / groups.shape[0]) * ((without(groups) - value) ** 2).sum(0)
                for groups in self._groupings
            ]
            shares = (groups @ weights for groups in (self.items, self.families))
            effective = [w.sum(0) ** 2 / (w * w).sum(0) for w in shares]
            figures = np.column_stack(
                [value, _two_way(*variances), np.min(effective, 0) - 1, *variances, *effective]
            )
        rows = np.where(np.isfinite(figures), figures, np.nan).tolist()
        return [Estimate(row[0], row[1], row[2], self.n, parts=tuple(row[3:])) for row in rows]


def _two_way(by_item: Array, by_family: Array, by_cell: Array) -> Array:
    return np.max([by_item + by_family - by_cell, by_item, by_family], axis=0)


def of_scores(estimate: Estimate, divisor: float | None = None) -> Estimate:
    """Floor the margin of a mean change in [0, 1] scores at −ln(α/2) / n, or over another `divisor`.

    If no score changes the jackknife variance is zero, yet n rows bound the flip rate only by that much.
    """
    return replace(estimate, least_margin=float(-np.log(ALPHA / 2) / (divisor or max(estimate.n, 1))))


def holm(p_values: Array) -> Array:
    """Holm's step-down adjustment, which bounds the chance of any false positive among the tests."""
    order = np.argsort(p_values, kind="stable")
    adjusted = np.empty(len(order))
    adjusted[order] = np.maximum.accumulate(p_values[order] * np.arange(len(order), 0, -1))
    return np.minimum(adjusted, 1)
