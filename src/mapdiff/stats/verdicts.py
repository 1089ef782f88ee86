"""The rule that turns an estimate into a verdict."""

from mapdiff.stats.intervals import Estimate


def verdict(estimate: Estimate, delta: float, *, two_sided: bool = False) -> str:
    """`supported`, `no_effect` or `inconclusive`, given the smallest effect size of interest `delta`."""
    if two_sided and estimate.value < 0:
        estimate = estimate.times(-1)
    if estimate.low > 0 and estimate.value >= delta:
        return "supported"
    return "no_effect" if estimate.high < delta else "inconclusive"
