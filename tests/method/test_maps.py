from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from pandas.testing import assert_frame_equal
from scipy import sparse
from scipy.spatial.distance import cdist
from scipy.stats import rankdata
from sklearn.linear_model import Ridge
from sklearn.metrics import r2_score
from worlds import world

from mapdiff.method.maps.fit import fit_maps, maps_as_arrays, maps_from_arrays
from mapdiff.method.maps.terms import five_terms
from mapdiff.stats.decomposition import summarise, weights_and_text
from mapdiff.stats.goodness import fit_by_row, fit_figures, retrieval_ranks
from mapdiff.stats.intervals import Clusters
from mapdiff.stats.ridge import Inputs, RidgePath, input_scale, ridge, tune_penalty
from mapdiff.stats.states import States

seeds, widths = st.integers(0, 2**32 - 1), st.integers(1, 12)


def random_states(rng, rows, context_width, answer_width):
    """Far from the origin, on scales that differ by column."""
    contexts = 1000 + rng.normal(size=(2, rows, context_width)) * np.geomspace(0.1, 10, context_width)
    answers = contexts @ rng.normal(size=(2, context_width, answer_width))
    answers += rng.normal(size=answers.shape)
    return States(*contexts, *answers, np.arange(rows) // 2, np.arange(rows) % 5)


@given(seeds, st.integers(3, 30), widths, widths, st.sampled_from([0.01, 1, 1000]))
def test_both_ridge_solvers_agree_with_scikit_learn(seed, rows, context_width, answer_width, penalty):
    states = random_states(np.random.default_rng(seed), rows, context_width, answer_width)
    x, y = states.context_pre, states.answer_pre
    scale, new = input_scale(x), states.context_post
    reference = Ridge(penalty, solver="svd").fit(x / scale, y)
    expected, path = reference.predict(new / scale).reshape(y.shape), RidgePath(Inputs(x, scale), y)
    for fitted in (ridge(x, y, scale, penalty), path.at(penalty)):
        assert fitted.weight.shape == (answer_width, context_width)
        assert_allclose(fitted.weight, np.atleast_2d(reference.coef_) / scale, atol=1e-6)
        assert_allclose(fitted(new), expected, atol=1e-6)
    assert_allclose(path.predictor(new)(penalty), expected, atol=1e-6)
    assert path.error(new, y)(penalty) == pytest.approx(((expected - y) ** 2).sum(1).mean())


@given(seeds, st.integers(3, 30), widths)
def test_sparse_inputs_in_blocks_give_the_dense_ridge(seed, rows, width):
    rng = np.random.default_rng(seed)
    x, y = np.maximum(rng.normal(size=(rows, width)) - 0.5, 0), rng.normal(size=(rows, 2))
    expected = RidgePath(Inputs(x, input_scale(x)), y).at(1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("mapdiff.stats.arrays.BLOCK_ENTRIES", 20)
        codes = sparse.csr_array(x)
        assert_allclose(RidgePath(Inputs(codes, input_scale(codes)), y).at(1)(codes), expected(x), atol=1e-9)


def test_a_constant_input_gets_no_weight():
    x = np.column_stack([np.arange(30.0), np.full(30, 0.1)])
    assert_allclose(ridge(x, 2 * x[:, :1], input_scale(x), 1e-8).weight, [[2, 0]], atol=1e-6)


@pytest.mark.parametrize("best", [1e-5, 10, 1e12])
def test_the_grid_widens_until_the_best_penalty_is_inside_it(best):
    penalty, curve = tune_penalty(lambda penalty: abs(np.log(penalty / best)))
    assert penalty == pytest.approx(best)
    assert min(curve) < penalty < max(curve)


def test_on_identical_contexts_the_operator_change_is_the_ridge_of_the_difference():
    """This needs one scale and one penalty for both checkpoints."""
    made = world(0, planted=1, movement=0, answer_width=9)
    fit = made.split("fit")
    maps, _ = fit_maps(fit, made.split("tune"))
    direct = ridge(fit.context_pre, fit.answer_change, maps.scale, maps.penalty)
    assert_allclose(maps.operator_change, direct.weight, atol=1e-10)


@pytest.mark.parametrize("cause", ["context", "intercept", "operator"])
def test_each_cause_of_change_lands_in_its_own_term(cause):
    rng = np.random.default_rng(0)
    context, (weight, other) = 50 + rng.normal(size=(200, 4)), rng.normal(size=(2, 4, 3))
    moved = context + (cause == "context") * rng.normal(size=context.shape)
    post = moved @ weight + (cause == "intercept") + (cause == "operator") * (moved - moved.mean(0)) @ other
    states = States(context, moved, context @ weight, post, np.arange(200), np.arange(200) % 20)
    table = summarise(five_terms(fit_maps(states, states)[0], states), states.clusters).set_index("term")
    assert table.share[cause] == pytest.approx(1)
    assert table.norm.drop(cause).max() < 1e-6


def test_identical_checkpoints_have_no_change_to_share_out():
    states = random_states(np.random.default_rng(0), 40, 4, 3)
    same = replace(states, context_post=states.context_pre, answer_post=states.answer_pre)
    table = summarise(five_terms(fit_maps(same, same)[0], same), same.clusters)
    assert table.norm.max() < 1e-9
    assert table[["share", "mean_share"]].isna().all(axis=None)


@pytest.mark.filterwarnings("error")
def test_no_rows_give_a_summary_of_nan():
    nothing = np.empty((0, 3))
    table = summarise(weights_and_text(*[nothing] * 4), Clusters(np.empty(0), np.empty(0)))
    assert table.term.tolist() == ["weights", "text", "interaction"]
    assert table.drop(columns="term").isna().all(axis=None)
    assert {len(figure) for figure in fit_by_row(nothing, nothing).values()} == {0}


@given(seeds)
def test_weights_and_text_recover_a_two_by_two_design(seed):
    pre, weights, text, both = np.random.default_rng(seed).normal(size=(4, 6, 3))
    terms = weights_and_text(pre, pre + weights + text + both, pre + text, pre + weights)
    for name, expected in {"weights": weights, "text": text, "interaction": both}.items():
        assert_allclose(terms[name], expected, atol=1e-12)


@given(seeds)
def test_r2_is_about_the_evaluated_rows_own_mean(seed):
    rng = np.random.default_rng(seed)
    actual = 1000 + rng.normal(size=(30, 4)) * [1, 2, 3, 4]
    clusters = Clusters(np.arange(30), np.arange(30) % 5)

    def r2(predicted):
        rows = fit_by_row(predicted, actual)
        return clusters.explained(rows["error"], rows["spread"]).value

    assert r2(np.tile(actual.mean(0), (30, 1))) == pytest.approx(0, abs=1e-9)
    noisy = actual + rng.normal(size=actual.shape)
    assert r2(noisy) == pytest.approx(r2_score(actual, noisy, multioutput="variance_weighted"))


@given(seeds, st.booleans())
def test_retrieval_gives_mid_ranks_to_repeated_states(seed, cosine):
    rng = np.random.default_rng(seed)
    actual = (5 + rng.normal(size=(8, 3)))[rng.integers(8, size=20)]
    predicted = actual + rng.normal(size=actual.shape)
    distances = cdist(predicted, actual, "cosine" if cosine else "euclidean")
    assert_array_equal(
        retrieval_ranks(predicted, actual, cosine=cosine), rankdata(distances, axis=1).diagonal()
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("mapdiff.stats.goodness.LARGEST_POOL", 7)
        ranks = retrieval_ranks(predicted, actual, cosine=cosine)
    assert_array_equal(ranks[1::3], rankdata(distances[1::3, 1::3], axis=1).diagonal())


def test_the_chance_level_is_that_of_the_pools():
    actual = np.random.default_rng(0).normal(size=(2500, 3))
    clusters = Clusters(np.arange(2500), np.arange(2500) % 20)
    blind, exact = (fit_figures(fit_by_row(p, actual), clusters) for p in (np.ones((2500, 3)), actual))
    assert (blind["pool"], exact["top1"]) == (834, 1)
    assert blind["top1"] == pytest.approx(blind["chance"]) == 3 / 2500


@given(seeds)
def test_sparse_terms_are_summarised_as_dense_ones_are(seed):
    cells = np.maximum(np.random.default_rng(seed).normal(size=(4, 30, 6)), 0)
    clusters = Clusters(np.arange(30) // 2, np.arange(30) % 5)
    expected = summarise(weights_and_text(*cells), clusters)
    assert_frame_equal(summarise(weights_and_text(*map(sparse.csr_array, cells)), clusters), expected)


@pytest.mark.parametrize("cosine", [False, True])
def test_an_uninformed_prediction_retrieves_at_chance_at_best(cosine):
    actual = np.random.default_rng(0).normal(size=(9, 3))
    assert (retrieval_ranks(actual, actual, cosine=cosine) == 1).all()
    assert sorted(retrieval_ranks(np.ones((9, 3)), actual, cosine=cosine)) == list(range(1, 10))
    assert (retrieval_ranks(actual, np.ones((9, 3)), cosine=cosine) == 5).all()
    assert np.isnan(retrieval_ranks(actual * np.nan, actual, cosine=cosine)).all()


@given(seeds, widths, widths)
def test_the_four_terms_of_the_maps_sum_to_their_predicted_change(seed, context_width, answer_width):
    rng = np.random.default_rng(seed)
    fit, tune, new = (random_states(rng, 20, context_width, answer_width) for _ in range(3))
    maps, _ = fit_maps(fit, tune)
    terms = five_terms(maps, new)
    explained = terms["context"] + terms["intercept"] + terms["operator"] + terms["interaction"]
    assert_allclose(explained, maps.post(new.context_post) - maps.pre(new.context_pre), atol=1e-6)


def test_stored_maps_are_float32_and_predict_alike():
    made = world(0, planted=2)
    maps, _ = fit_maps(made.split("fit"), made.split("tune"))
    arrays = maps_as_arrays(maps)
    assert {array.dtype.name for name, array in arrays.items() if name != "penalty"} == {"float32"}
    stored = maps_from_arrays(arrays)
    heldout = made.split("heldout")
    assert stored.penalty == maps.penalty
    assert_allclose(stored.predict_change(heldout), maps.predict_change(heldout), atol=1e-5)
