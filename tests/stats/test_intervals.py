import numpy as np
import pytest
import statsmodels.api as sm
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import stats
from statsmodels.stats.multitest import multipletests

from mapdiff.stats.intervals import Clusters, Estimate, holm, of_scores
from mapdiff.stats.verdicts import verdict

seeds = st.integers(0, 2**32 - 1)
ITEMS, FAMILIES = np.divmod(np.arange(600), 20)


def left_out(statistic, groups):
    whole, names = statistic(np.ones(len(groups), bool)), np.unique(groups)
    return (1 - 1 / len(names)) * sum((statistic(groups != name) - whole) ** 2 for name in names)


@given(seeds, st.sampled_from(["mean", "ratio", "slope", "mean_of_families"]))
def test_the_jackknife_equals_leaving_each_cluster_out_by_hand(seed, name):
    rng = np.random.default_rng(seed)
    items, families = rng.integers(9, size=40), rng.integers(6, size=40)
    x, y = 100 + rng.normal(size=(2, 40))
    arguments, statistic = {
        "mean": ([y], lambda rows: y[rows].mean()),
        "ratio": ([y, x], lambda rows: y[rows].sum() / x[rows].sum()),
        "slope": ([x, y], lambda rows: stats.linregress(x[rows], y[rows]).slope),
        "mean_of_families": (
            [y],
            lambda rows: np.mean([y[rows & (families == f)].mean() for f in set(families[rows])]),
        ),
    }[name]
    by_item, by_family, by_cell = (left_out(statistic, g) for g in (items, families, items * 6 + families))
    estimate = getattr(Clusters(items, families), name)(*arguments)
    assert estimate.value == pytest.approx(statistic(np.ones(40, bool)))
    assert estimate.variance == pytest.approx(max(by_item + by_family - by_cell, by_item, by_family))


@given(seeds)
def test_independent_rows_give_the_textbook_intervals(seed):
    x, y = np.random.default_rng(seed).normal(size=(2, 25))
    clusters = Clusters(np.arange(25), np.arange(25))
    mean, slope = clusters.mean(y), clusters.slope(x, y)
    test = stats.ttest_1samp(y, 0)
    assert_allclose([mean.low, mean.high], test.confidence_interval())
    assert mean.p_positive() == pytest.approx(stats.ttest_1samp(y, 0, alternative="greater").pvalue)
    fitted = sm.OLS(y, sm.add_constant(x)).fit(cov_type="HC3")
    assert_allclose([slope.value, slope.variance], [fitted.params[1], fitted.bse[1] ** 2 * 24 / 25])


def test_g_star_counts_the_clusters_that_carry_the_regressor():
    clusters, y = Clusters(ITEMS, FAMILIES), np.random.default_rng(0).normal(size=600)
    assert clusters.mean(y).degrees + 1 == pytest.approx(20)
    assert clusters.slope((FAMILIES < 3) * (-1.0) ** ITEMS, y).degrees + 1 == pytest.approx(3)
    assert clusters.slope((ITEMS < 4) * (-1.0) ** FAMILIES, y).degrees + 1 == pytest.approx(4)


def test_the_interval_covers_a_slope_that_lives_in_few_families():
    rng, clusters, covered = np.random.default_rng(0), Clusters(ITEMS, FAMILIES), []
    for _ in range(400):
        x = (FAMILIES < 4) * rng.exponential(size=600)
        slopes = 1 + rng.normal(size=20)[FAMILIES] + rng.normal(size=30)[ITEMS]
        estimate = clusters.slope(x, slopes * x + rng.normal(size=600))
        covered.append(estimate.low < 1 < estimate.high)
    assert 0.93 <= np.mean(covered) < 1


@pytest.mark.parametrize(
    "x",
    [np.zeros(600), np.full(600, 1e4 / 3), FAMILIES == 0, ITEMS == 0],
    ids=["silent", "constant", "one family", "one item"],
)
def test_a_slope_without_independent_evidence_excludes_nothing(x):
    estimate = Clusters(ITEMS, FAMILIES).slope(x, 5.0 * x)
    assert np.isnan(estimate.low) and estimate.p_positive() == 1
    assert verdict(estimate, 0.05) == "inconclusive"


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("rows", [0, 1, 30])
def test_no_rows_or_one_family_are_inconclusive(rows):
    clusters, x = Clusters(np.arange(rows), np.zeros(rows)), np.linspace(1, 2, rows)
    estimates = [clusters.mean(x), clusters.slope(x, x), of_scores(clusters.mean_of_families(x))]
    assert [(verdict(e, 0.05), e.n) for e in estimates] == [("inconclusive", rows)] * 3


@given(st.lists(st.floats(0, 1), min_size=1, max_size=8))
def test_holm_agrees_with_statsmodels(p_values):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("gc.collect", lambda: 0)  # statsmodels collects garbage on every call
        assert_allclose(holm(np.array(p_values)), multipletests(p_values, method="holm")[1])


@pytest.mark.parametrize(
    ("value", "margin", "one_sided", "two_sided"),
    [
        (0.3, 0.1, "supported", "supported"),
        (0.1, 0.05, "supported", "supported"),
        (0.3, 0.4, "inconclusive", "inconclusive"),
        (0.08, 0.05, "inconclusive", "inconclusive"),
        (0.05, 0.01, "no_effect", "no_effect"),
        (-0.05, 0.1, "no_effect", "inconclusive"),
        (-0.3, 0.1, "no_effect", "supported"),
        (np.nan, 0.1, "inconclusive", "inconclusive"),
    ],
)
def test_the_verdict_rule(value, margin, one_sided, two_sided):
    estimate = Estimate(value, 0, 19, 100, least_margin=margin)
    assert (verdict(estimate, 0.1), verdict(estimate, 0.1, two_sided=True)) == (one_sided, two_sided)


@pytest.mark.parametrize(("rows", "expected"), [(40, "inconclusive"), (600, "no_effect")])
def test_scores_that_never_move_rule_an_effect_out_only_in_numbers(rows, expected):
    estimate = of_scores(Clusters(ITEMS[:rows], FAMILIES[:rows]).mean(np.zeros(rows)))
    assert verdict(estimate, 0.05) == expected
    assert estimate.high >= stats.binomtest(0, rows).proportion_ci().high


@given(st.integers(0, 2**32 - 1))
def test_a_slope_with_an_instrument_is_two_stage_least_squares(seed):
    from statsmodels.sandbox.regression.gmm import IV2SLS

    rng = np.random.default_rng(seed)
    x, y = rng.exponential(size=(2, 60, 3))
    found = Clusters(np.arange(60) // 3, np.arange(60) % 7).slopes(x, y, np.sqrt(x))
    for column, slope in enumerate(found):
        regressor, instrument = (np.column_stack([np.ones(60), v[:, column]]) for v in (x, np.sqrt(x)))
        assert slope.value == pytest.approx(IV2SLS(y[:, column], regressor, instrument).fit().params[1])


def test_added_variance_gets_satterthwaites_degrees():
    both = Estimate(0, variance=1, degrees=4, n=5).plus_variance(3, degrees=9)
    assert (both.variance, both.degrees) == (4, pytest.approx(16 / (1 / 4 + 9 / 9)))
    assert np.isnan(Estimate(0, variance=1, degrees=0.1, n=5).plus_variance(3, degrees=9).low)
