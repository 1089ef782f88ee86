"""The two-way cluster jackknife over items and families, and the rule that gives a verdict."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import sparse, special

Array = NDArray[Any]

ALPHA = 0.05
# Below these degrees of freedom one cluster dominates, and no standard error can be estimated.
FEWEST_DEGREES = 0.5


@dataclass(frozen=True)
class Estimate:
    """A point estimate with its variance and t interval. What cannot be estimated is NaN."""

    value: float = np.nan
    variance: float = np.nan
    degrees: float = np.nan  # of freedom: G* − 1, where G* is the effective number of clusters
    n: int = 0
    least_margin: float = 0.0

    @property
    def margin(self) -> float:
        if not self.degrees >= FEWEST_DEGREES:
            return np.nan
        width = special.stdtrit(self.degrees, 1 - ALPHA / 2) * np.sqrt(self.variance)
        return float(np.maximum(width, self.least_margin))

    @property
    def low(self) -> float:
        return self.value - self.margin

    @property
    def high(self) -> float:
        return self.value + self.margin

    def columns(self, name: str) -> dict[str, float]:
        return {name: self.value, f"{name}_low": self.low, f"{name}_high": self.high}

    def times(self, sign: float) -> "Estimate":
        return replace(self, value=self.value * sign)

    def p_positive(self) -> float:
        """The one-sided p-value against a value of zero or less."""
        if not (self.degrees >= FEWEST_DEGREES and self.variance >= 0):
            return 1.0
        if self.variance == 0:
            return float(self.value <= 0)
        return float(special.stdtr(self.degrees, -self.value / np.sqrt(self.variance)))

    def plus_variance(self, variance: float, degrees: float) -> "Estimate":
        """Add an independent source of error, with Satterthwaite's degrees of freedom."""
        total = self.variance + variance
        if not (self.degrees >= FEWEST_DEGREES and total > 0):
            return replace(self, variance=total)
        spread = self.variance**2 / self.degrees + variance**2 / max(degrees, FEWEST_DEGREES)
        return replace(self, variance=total, degrees=float(total**2 / spread))

    def of_scores(self) -> "Estimate":
        """Floor the margin of a mean change in [0, 1] scores: n unchanged rows bound it only by this much."""
        return replace(self, least_margin=float(-np.log(ALPHA / 2) / max(self.n, 1)))

    def verdict(self, delta: float) -> str:
        """The verdict on a positive effect, given the smallest effect of interest."""
        if self.low > 0 and self.value >= delta:
            return "supported"
        return "no_effect" if self.high < delta else "inconclusive"


class Clusters:
    """Estimators over the rows of `prompts`, clustered two ways: by their `item` and by their `family`."""

    def __init__(self, prompts: pd.DataFrame) -> None:
        self.n = len(prompts)
        item = np.unique(prompts["item"].to_numpy(str), return_inverse=True)[1]
        self._family = np.unique(prompts["family"].to_numpy(str), return_inverse=True)[1]
        cell = np.unique(item * self.n + self._family, return_inverse=True)[1]
        self._groupings = (item, self._family, cell)

    def mean(self, values: Array) -> Estimate:
        return self.ratio(values, np.ones(self.n))

    def ratio(self, top: Array, bottom: Array) -> Estimate:
        """Σ top / Σ bottom."""
        return self._from_sums([top, bottom], np.divide, np.abs(bottom))

    def slope(self, x: Array, y: Array, instrument: Array) -> Estimate:
        """The instrumental-variable slope cov(g, y) / cov(g, x), for an instrument g that rises with x."""
        x, y, g = centred(x), centred(y), centred(instrument)
        # Leaving out a cluster that holds all of x's variance leaves only rounding error behind.
        rounding = 1e-10 * (g @ x) + 1e-24 * self.n

        def statistic(
            count: Array, sum_g: Array, sum_x: Array, sum_y: Array, sum_gx: Array, sum_gy: Array
        ) -> Array:
            spread = sum_gx - sum_g * sum_x / count
            return np.where(spread > rounding, (sum_gy - sum_g * sum_y / count) / spread, np.nan)

        return self._from_sums([np.ones(self.n), g, x, y, g * x, g * y], statistic, g * g)

    def mean_of_families(self, values: Array) -> Estimate:
        """The mean of the family means."""
        if not self.n:
            return Estimate()
        sums = np.bincount(self._family, values)
        counts = np.bincount(self._family)
        means = sums / counts

        def leaving_out(group: Array) -> Array:
            """Only the families that a group touches are updated."""
            cells, cell = np.unique(group * len(means) + self._family, return_inverse=True)
            cell_group, cell_family = np.divmod(cells, len(means))
            left = counts[cell_family] - np.bincount(cell)
            new_means = np.where(left > 0, (sums[cell_family] - np.bincount(cell, values)) / left, 0)
            total = means.sum() + np.bincount(cell_group, new_means - means[cell_family])
            remaining = len(means) - np.bincount(cell_group, left == 0)
            return np.where(remaining > 0, total / remaining, np.nan)

        return self._jackknife(means.mean(), leaving_out, 1 / counts[self._family])

    def _from_sums(self, terms: list[Array], statistic: Callable[..., Array], weights: Array) -> Estimate:
        """Jackknife a `statistic` of the sums of the per-row `terms`."""
        if not self.n:
            return Estimate()
        by_row = np.column_stack(terms).astype(float)
        total = by_row.sum(0)

        def leaving_out(group: Array) -> Array:
            members = sparse.csr_array((np.ones(self.n), (group, np.arange(self.n))))
            return statistic(*(total - members @ by_row).T)

        with np.errstate(divide="ignore", invalid="ignore"):
            return self._jackknife(float(statistic(*total)), leaving_out, weights)

    def _jackknife(self, value: float, leaving_out: Callable[[Array], Array], weights: Array) -> Estimate:
        """`leaving_out` gives the value without each group. The rows' `weights` give G*."""
        with np.errstate(divide="ignore", invalid="ignore"):
            by_item, by_family, by_cell = (
                (1 - 1 / (group.max() + 1)) * ((leaving_out(group) - value) ** 2).sum()
                for group in self._groupings
            )
            variance = np.max([by_item + by_family - by_cell, by_item, by_family])
            shares = (np.bincount(group, weights) for group in self._groupings[:2])
            g_star = np.min([share.sum() ** 2 / (share @ share) for share in shares])
        figures = np.array([value, variance, g_star - 1])
        value, variance, degrees = np.where(np.isfinite(figures), figures, np.nan).tolist()
        return Estimate(value, variance, degrees, self.n)


def centred(values: Array) -> Array:
    return values - values.sum() / max(len(values), 1)


def holm(p_values: Array) -> Array:
    order = np.argsort(p_values, kind="stable")
    adjusted = np.empty(len(order))
    adjusted[order] = np.maximum.accumulate(p_values[order] * np.arange(len(order), 0, -1))
    return np.minimum(adjusted, 1)
