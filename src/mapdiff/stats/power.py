"""Power analysis: minimum detectable effects and sample sizes, from variances on the discovery rows."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy import optimize, special

from mapdiff.stats.arrays import Array, centred
from mapdiff.stats.intervals import ALPHA, FEWEST_DEGREES, Clusters, Estimate

POWER = 0.8
# Designs from a hundredth to ten thousand times the planned one are tried.
LOG_GROWTH = -np.log(100), np.log(10_000)


class Design(NamedTuple):
    rows: float
    items: float
    families: float

    def times(self, factor: float) -> "Design":
        return Design(*(count * factor for count in self))


def design_of(items: Array, families: Array) -> Design:
    return Design(len(items), len(set(items)), len(set(families)))


def projected(estimate: Estimate, seen: Design, planned: Design) -> Estimate:
    """Rescale the estimate's variance and degrees of freedom from the `seen` to the `planned` sizes."""
    by_item, by_family, by_cell, items, families = estimate.parts
    variance = by_cell * seen.rows / planned.rows
    for by_cluster, have, want in (
        (by_item, seen.items, planned.items),
        (by_family, seen.families, planned.families),
    ):
        # Clustering adds σ² (1 / clusters − 1 / rows). The floor guards against clusters of about one row.
        shared = np.maximum(by_cluster - by_cell, 0) / max(1 / have - 1 / seen.rows, 0.25 / have)
        variance += shared * max(1 / want - 1 / planned.rows, 0)
    degrees = np.minimum(items * planned.items / seen.items, families * planned.families / seen.families) - 1
    return replace(estimate, variance=float(variance), degrees=degrees, n=round(planned.rows))


def reach(estimate: Estimate, level: float = ALPHA / 2) -> float:
    """The true effect at which a one-sided t test at `level` has 80% power."""
    if not estimate.degrees >= FEWEST_DEGREES:
        return np.inf
    critical = special.stdtrit(estimate.degrees, 1 - level)
    shift = special.nctdtrinc(estimate.degrees, 1 - POWER, critical)
    return float(np.maximum(shift * np.sqrt(estimate.variance), estimate.least_margin))


def gain_with(
    errors: Array, index: Array, constant: Array, clusters: Clusters
) -> Callable[[float], Estimate]:
    """A function from a true R² gain to its estimate, for adding the predictor `index` [n] to a baseline.

    `errors` [n] are the baseline's residuals, and `constant` [n] the intercept-only model's. A gain's
    variance grows with the gain, so the signal is planted in the real residuals.
    """
    x = centred(index) / index.std()
    errors = centred(errors) - x * (x @ errors) / len(x)
    constant = centred(constant) - x * (x @ constant) / len(x)

    def estimate(share: float) -> Estimate:
        signal = x * constant.std() * np.sqrt(share / (1 - share))
        return clusters.ratio((errors + signal) ** 2 - errors**2, (constant + signal) ** 2)

    return estimate


@dataclass(frozen=True)
class Test:
    """A claim's test. `estimates(true effect, sample-size factor)` gives the estimates that must all pass."""

    estimates: Callable[[float, float], list[Estimate]]
    delta: float
    level: float = ALPHA / 2
    most: float = 1e3  # no effect is larger

    def detectable(self) -> float:
        """The minimum detectable effect: the smallest that is supported with 80% power, or NaN."""

        def shortfall(effect: float) -> float:
            projections = self.estimates(effect, 1)
            # The estimate must reach δ too, which a true effect of δ does only half of the time.
            past_delta = self.delta + special.ndtri(POWER) * np.sqrt([e.variance for e in projections])
            return float(np.max([*(reach(e, self.level) for e in projections), *past_delta])) - effect

        return _root(shortfall, 1e-9, self.most)

    def growth_needed(self) -> float:
        """The factor on rows, items and families at which an effect of δ excludes zero with 80% power."""

        def shortfall(log_factor: float) -> float:
            projections = self.estimates(min(self.delta, self.most), np.exp(log_factor))
            return float(np.max([reach(e, self.level) for e in projections])) - self.delta

        return float(np.exp(_root(shortfall, *LOG_GROWTH)))


def _root(shortfall: Callable[[float], float], low: float, high: float) -> float:
    """The smallest value in [low, high] with `shortfall` ≤ 0, to a relative 10⁻³; NaN if there is none."""
    if not shortfall(high) <= 0:
        return np.nan
    if shortfall(low) <= 0:
        return low
    return optimize.brentq(lambda value: min(shortfall(value), 1e9), low, high, xtol=1e-5, rtol=1e-3)
