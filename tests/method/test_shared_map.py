from dataclasses import replace

import numpy as np
import pytest
import statsmodels.api as sm
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import linalg
from worlds import one_map

from mapdiff.method.maps.shared import SharedMap

seeds = st.integers(0, 2**32 - 1)


def design(states):
    return np.hstack([np.vstack([states.context_pre, states.context_post]), np.eye(2).repeat(len(states), 0)])


@given(seeds)
def test_the_shared_map_is_least_squares_with_two_intercepts(seed):
    rng = np.random.default_rng(seed)
    fit = one_map(rng, rng.normal(size=(3, 5)), 8)
    reference = sm.OLS(np.vstack([fit.answer_pre, fit.answer_post]), design(fit)).fit()
    assert_allclose(SharedMap(fit).weight, reference.params[:5].T, atol=1e-8)


def variance(shared, readers, moves):
    """Of readers[r] · M₀ · moves[r], with no feature of its own in the fit."""
    count = len(readers)
    silent = np.zeros((2, len(shared.fit), count)), np.zeros((2, count, count))
    return shared.explain(readers, silent[0], moves, silent[1], np.eye(count))[1]


def gated(states):
    """[2, n, 1]: a feature that is not linear in the contexts."""
    return np.maximum(np.stack([states.context_pre[:, :1] - 100.5, states.context_post[:, :1] - 103.5]), 0)


def with_feature(states):
    return np.hstack([design(states), linalg.block_diag(*gated(states))])


@given(seeds)
def test_the_adjustment_is_least_squares_with_the_features_code_on_each_checkpoint(seed):
    rng = np.random.default_rng(seed)
    fit, rows = (one_map(rng, np.ones((3, 5)), 12) for _ in range(2))
    reader = rng.normal(size=3)
    fitted = sm.OLS(np.vstack([fit.answer_pre, fit.answer_post]) @ reader, with_feature(fit)).fit().params
    expected = rows.context_change @ fitted[:5] + np.diff(gated(rows), axis=0)[0, :, 0] * fitted[7]
    explained, _ = SharedMap(fit).explain(
        reader[None], gated(fit), rows.context_change, gated(rows), np.ones((48, 1))
    )
    assert_allclose(explained[:, 0], expected, atol=1e-5)


def test_with_many_items_its_variance_is_the_usual_clustered_one():
    rng = np.random.default_rng(0)
    fit, rows = (one_map(rng, np.ones((3, 5)), items, within_item=0.6) for items in (500, 5))
    fit, reader, weights = replace(fit, families=fit.items), rng.normal(size=3), rng.normal(size=(20, 1))
    model = sm.OLS(np.vstack([fit.answer_pre, fit.answer_post]) @ reader, with_feature(fit))
    covariance = model.fit(cov_type="cluster", cov_kwds={"groups": np.tile(fit.items, 2)}).cov_params()
    move = np.r_[weights[:, 0] @ rows.context_change, 0, 0, np.vdot(weights, np.diff(gated(rows), axis=0)), 0]
    _, found = SharedMap(fit).explain(reader[None], gated(fit), rows.context_change, gated(rows), weights)
    assert found[0] == pytest.approx(move @ covariance @ move, rel=0.02)


def test_its_variance_matches_its_error_at_five_rows_a_dimension():
    rng, errors, variances = np.random.default_rng(0), [], []
    for _ in range(60):
        weight, moves = rng.normal(size=(2, 40, 40))
        fit = one_map(rng, weight, 25)
        shared = SharedMap(replace(fit, families=fit.items))
        errors.append(((shared.weight - weight) * moves).sum(1))
        variances.append(variance(shared, np.eye(40), moves))
    assert np.mean(variances) / np.mean(np.square(errors)) == pytest.approx(1, abs=0.1)


def test_its_variance_counts_dependence_within_families():
    rng = np.random.default_rng(0)
    fit = one_map(rng, np.ones((1, 1)), 200)
    context, answer = rng.normal(size=(2, 10, 1))[:, fit.families]
    fit = replace(fit, context_pre=fit.context_pre + context, answer_pre=fit.answer_pre + context + answer)
    counted, ignored = (
        variance(SharedMap(f), np.eye(1), np.eye(1)) for f in (fit, replace(fit, families=fit.items))
    )
    assert counted > 5 * ignored


def test_repeated_and_constant_dimensions_change_no_prediction():
    rng = np.random.default_rng(0)
    fit = one_map(rng, rng.normal(size=(3, 5)), 20)
    pre, post = (np.hstack([c, c[:, :1], np.ones((80, 1))]) for c in (fit.context_pre, fit.context_post))
    padded = SharedMap(replace(fit, context_pre=pre, context_post=post))
    assert_allclose((post - pre) @ padded.weight.T, fit.context_change @ SharedMap(fit).weight.T, atol=1e-8)


@pytest.mark.parametrize("items", [3, 50])
def test_simulated_answers_keep_the_real_contexts_whatever_their_number(items):
    rng = np.random.default_rng(0)
    weight = 10 * rng.normal(size=(3, 5))
    shared, real = SharedMap(one_map(rng, weight, 20)), one_map(rng, weight, items)
    simulated = shared.simulator(replace(real, answer_post=real.answer_post * 0))(rng)
    assert_array_equal(simulated.context_post, real.context_post)
    assert 0.5 < np.sqrt(np.mean((simulated.answer_post - real.answer_post) ** 2)) < 2
