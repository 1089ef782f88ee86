"""The rule that turns an estimate into a verdict."""

import numpy as np

from mapdiff.stats.arrays import Array
from mapdiff.stats.intervals import Clusters, Estimate, of_scores


def verdict(estimate: Estimate, delta: float, *, two_sided: bool = False) -> str:
    """`supported`, `no_effect` or `inconclusive`, given the smallest effect size of interest `delta`."""
    if two_sided and estimate.value < 0:
        estimate = estimate.times(-1)
    if estimate.low > 0 and estimate.value >= delta:
        return "supported"
    return "no_effect" if estimate.high < delta else "inconclusive"


def against_controls(edited: Array, controls: Array, clusters: Clusters) -> Estimate:
    """The mean score under the edit (`edited` [n]) minus the mean score under the `controls` [n, sets].

    The variance adds s² (1 + 1 / sets) for the spread s² between control sets, as in a prediction interval.
    """
    estimate = of_scores(clusters.mean(edited - controls.mean(1)))
    sets = controls.shape[1]
    if not estimate.n:
        return estimate
    return estimate.plus_variance(float(np.var(controls.mean(0), ddof=1)) * (1 + 1 / sets), sets - 1)
