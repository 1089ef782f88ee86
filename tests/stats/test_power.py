import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from statsmodels.stats.power import TTestPower

from mapdiff.stats import power
from mapdiff.stats.intervals import Clusters, Estimate
from mapdiff.stats.power import Design, design_of, gain_with, projected, reach
from mapdiff.stats.verdicts import verdict


def crossed(rng, items, families):
    """Every item in every family, with noise of which a fifth is the item's and a twentieth the family's."""
    item, family = np.divmod(np.arange(items * families), families)

    def noise():
        parts = (rng.normal(size=n)[at] for n, at in ((items, item), (families, family), (len(item), ...)))
        return sum(np.sqrt(share) * part for share, part in zip((0.2, 0.05, 0.75), parts, strict=True))

    return Clusters(item, family), design_of(item, family), noise


@given(st.integers(3, 500))
def test_the_reach_of_a_plain_mean_is_statsmodels(n):
    effect = reach(Estimate(0, 1 / n, n - 1, n))
    assert TTestPower().power(effect, n, 0.025, alternative="larger") == pytest.approx(0.8, abs=1e-6)


def test_a_projection_gives_the_variance_of_the_other_design():
    rng = np.random.default_rng(0)
    clusters, seen, noise = crossed(rng, 40, 10)
    variances = [projected(clusters.mean(noise()), seen, Design(2400, 60, 40)).variance for _ in range(300)]
    assert np.mean(variances) == pytest.approx(0.2 / 60 + 0.05 / 40 + 0.75 / 2400, rel=0.08)


@pytest.mark.parametrize("delta", [0.01, 0.5])
def test_a_mean_of_the_detectable_size_is_supported_four_times_in_five(delta):
    rng = np.random.default_rng(0)
    (pilot, seen, pilot_noise), (clusters, planned, noise) = crossed(rng, 30, 12), crossed(rng, 40, 20)
    pilots = [projected(pilot.mean(pilot_noise()), seen, planned) for _ in range(40)]
    effect = np.mean([power.Test(lambda *_, e=e: [e], delta).detectable() for e in pilots])
    found = [
        verdict(clusters.mean(effect * share + noise()), delta) for share in (1, 0.5) for _ in range(400)
    ]
    assert 0.73 < found[:400].count("supported") / 400 < 0.87 and found[400:].count("supported") / 400 < 0.35


def test_a_gain_of_the_detectable_size_is_supported_four_times_in_five():
    clusters, _, noise = crossed(np.random.default_rng(0), 40, 20)

    def detectable():
        errors = noise()
        gain = gain_with(errors, noise(), errors, clusters)
        return power.Test(lambda share, _: [gain(share)], 0.01, most=0.95).detectable()

    share, found = np.median([detectable() for _ in range(15)]), []
    for _ in range(300):
        signal, errors = noise() * np.sqrt(share / (1 - share)), noise()
        found.append(verdict(clusters.explained(errors**2, (signal + errors) ** 2), 0.01))
    assert 0.72 < found.count("supported") / 300 < 0.92


def test_the_needed_design_just_tells_delta_from_zero():
    clusters, seen, noise = crossed(np.random.default_rng(0), 30, 12)
    pilot = clusters.mean(noise())
    test = power.Test(lambda _, growth: [projected(pilot, seen, seen.times(growth))], 0.05)
    assert test.growth_needed() > 10
    assert reach(projected(pilot, seen, seen.times(test.growth_needed()))) == pytest.approx(0.05, rel=0.01)


def test_nothing_is_detectable_without_an_interval_or_beyond_the_scale():
    assert np.isnan(power.Test(lambda *_: [Estimate(0, np.nan, np.nan, 5)], 0.1).detectable())
    assert np.isnan(power.Test(lambda *_: [Estimate(0, 1, 20, 21)], 0.1, most=1).detectable())
