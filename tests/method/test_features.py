from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.linear_model import Ridge
from sklearn.metrics import balanced_accuracy_score

from mapdiff.method.features import semantics
from mapdiff.method.features.codes import Codes, matched_controls
from mapdiff.method.features.fitness import reconstruction_figures
from mapdiff.stats.intervals import Clusters
from mapdiff.stats.sae import Sae

seeds = st.integers(0, 2**32 - 1)
CLUSTERS = Clusters(np.arange(200) // 4, np.arange(200) % 20)


def random_sae(rng, top_k=None):
    encoder, decoder = rng.normal(size=(2, 9, 4))
    return Sae(encoder, rng.normal(size=9), rng.uniform(size=9) * (not top_k), decoder, np.ones(4), top_k)


def relu(width):
    return Sae(np.eye(width), np.zeros(width), np.zeros(width), np.eye(width), np.zeros(width))


@given(seeds, st.sampled_from([None, 1, 3, 9]))
def test_a_code_follows_its_gate_and_ignores_other_rows(seed, top_k):
    rng = np.random.default_rng(seed)
    sae, states = random_sae(rng, top_k), rng.normal(size=(7, 4))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("mapdiff.stats.sae.BLOCK_ROWS", 3)
        codes = sae.encode(states).toarray()
    for state, code in zip(states, codes, strict=True):
        values = sae.encoder @ state + sae.bias
        assert_allclose(code, values * (values > sae.threshold) * (values >= np.sort(values)[-(top_k or 9)]))
    assert_allclose(sae.codes(states, np.array([5, 2])), codes[:, [5, 2]])
    assert_allclose(Codes(sae, states, -states).only(np.array([5, 2])).pre.toarray(), codes[:, [5, 2]])
    assert sae.encode(states[:0]).shape == (0, 9)


@given(seeds)
def test_a_unit_writer_adds_one_to_its_own_preactivation(seed):
    sae, features = random_sae(np.random.default_rng(seed)), np.arange(9)
    assert_allclose((sae.preactivations(sae.unit_writers(features)) - sae.bias).diagonal(), 1)


@pytest.mark.filterwarnings("error")
def test_a_feature_that_cannot_write_to_itself_gets_no_edit():
    assert not replace(relu(2), decoder=np.eye(2)[::-1]).unit_writers(np.arange(2)).any()


def test_states_are_encoded_before_they_are_subtracted():
    codes = Codes(relu(3), np.array([[-5.0, 2, -1]]), np.array([[-1.0, 1, 3]]))
    assert_array_equal(codes.change(np.arange(3)), [[0, -1, 3]])
    assert_array_equal(codes.mean(np.arange(3)), [[0, 1.5, 1.5]])
    assert (codes.live(0).tolist(), codes.live_on_either(0).tolist()) == ([1], [1, 2])


def test_controls_match_on_firing_rate_and_size():
    rng = np.random.default_rng(0)
    rates, sizes = np.repeat([0.1, 0.6, 0.1], 4), np.repeat([1, 1, 10], 4)
    codes = Codes(relu(12), *(rng.uniform(size=(2, 500, 12)) < rates) * sizes)
    controls = matched_controls(codes, np.array([8, 0, 8]), 3, rng)
    assert [set(column) for column in controls.T] == [{9, 10, 11}, {1, 2, 3}, {9, 10, 11}]
    assert_array_equal(controls[:, 0], controls[:, 2])
    assert matched_controls(codes, np.arange(12), 3, rng).shape == (0, 12)


@pytest.mark.parametrize("count", [3, 6, 9])
def test_a_set_of_controls_has_as_many_features_as_it_stands_for(count):
    """Features of one kind have the same neighbours, so their controls would coincide."""
    rng = np.random.default_rng(0)
    codes = Codes(relu(12), *(rng.uniform(size=(2, 500, 12)) < 0.3) * 1.0)
    for controls in matched_controls(codes, np.arange(count), 19, rng):
        assert len(set(controls)) == count and (controls >= count).sum() == min(count, 12 - count)


@pytest.mark.parametrize(("rows_in_common", "is_control"), [(450, False), (150, True)])
def test_a_near_copy_of_a_feature_is_not_its_control_although_it_matches_best(rows_in_common, is_control):
    rng = np.random.default_rng(0)
    states = (rng.uniform(size=(500, 6)) < [0.3, 0.3, 0.1, 0.1, 0.1, 0.1]) * 1.0
    states[:rows_in_common, 1] = states[:rows_in_common, 0]
    assert (1 in matched_controls(Codes(relu(6), states, states), np.array([0]), 3, rng)) == is_control


def test_an_offset_in_the_reconstruction_counts_as_error():
    pre, post = 1000 + np.random.default_rng(0).normal(size=(2, 200, 4))

    def figures(sae):
        return reconstruction_figures(Codes(sae, pre, post), CLUSTERS)[0]

    exact, shifted = figures(relu(4)), figures(replace(relu(4), decoder_bias=np.ones(4)))
    assert (exact["variance_explained"], exact["l0"], exact["dense"]) == (1, 4, 4)
    assert shifted["variance_explained"] == pytest.approx(0, abs=0.1)
    assert shifted["difference_kept"] == pytest.approx(1)
    mean = figures(replace(relu(4), threshold=np.full(4, 1e9), decoder_bias=pre.mean(0)))
    assert_allclose([mean["variance_explained"], mean["difference_kept"], mean["dead"]], [0, 0, 4], atol=1e-9)


@pytest.mark.parametrize("owner", ["item", "row"])
@pytest.mark.parametrize(("signal", "fewest", "most"), [(0, 0, 3), (2, 20, 20)])
def test_a_probe_passes_only_on_a_label_that_the_features_carry(owner, signal, fewest, most):
    items, passed = np.arange(120) // 4, 0
    for seed in range(20):
        rng = np.random.default_rng(seed)
        labels = rng.permutation(np.arange(120) % 3 == 0)[items if owner == "item" else slice(None)]
        x = rng.normal(size=(30, 6))[items] + 0.3 * rng.normal(size=(120, 6)) + signal * labels[:, None]
        passed += semantics.probe(x, labels, items, rng).passes
    assert fewest <= passed <= most


@given(seeds, st.sampled_from([np.asarray, sparse.csr_array]))
def test_a_probe_is_scikit_learns_ridge_on_unseen_items(seed, form):
    rng, items = np.random.default_rng(seed), np.arange(60) // 2
    labels = rng.permutation(60) % 3
    x = np.maximum(rng.normal(size=(60, 8)) + labels[:, None] * rng.normal(size=8), 0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("mapdiff.method.features.semantics.fold_of", lambda items, _: items % 4)
        found = semantics.probe(form(x), labels, items, rng).value
    guess, targets = np.empty(60, int), np.eye(3)[labels]
    for test in np.eye(4, dtype=bool)[:, items % 4]:
        predicted = Ridge(x.var(0).sum()).fit(x[~test], targets[~test]).predict(x[test])
        guess[test] = (predicted - targets[~test].mean(0)).argmax(1)
    assert found == pytest.approx(balanced_accuracy_score(labels, guess))


@pytest.mark.parametrize("signal", [0, 3])
def test_a_probe_on_many_rows_takes_a_sample_of_them(signal, monkeypatch):
    monkeypatch.setattr("mapdiff.method.features.semantics.PROBED_ROWS", 100)
    rng, labels = np.random.default_rng(0), np.arange(50_000) // 25_000
    x = rng.normal(size=(50_000, 3)) + signal * labels[:, None]
    assert semantics.probe(x, labels, np.arange(50_000), rng).passes == bool(signal)


@pytest.mark.parametrize("width", [0, 3])
def test_a_probe_on_no_features_fails(width):
    rows = np.arange(40)
    assert not semantics.probe(np.zeros((40, width)), rows % 2, rows // 4, np.random.default_rng(0)).passes


@pytest.mark.parametrize("formulaic", [0, 600])
@pytest.mark.parametrize("meaningful", [True, False])
def test_top_examples_are_alike_only_for_features_with_a_meaning(meaningful, formulaic):
    rng, topic = np.random.default_rng(0), np.arange(200) % 10
    # Sentence embeddings share a large common part, which must not pass for coherence.
    embeddings = 2 + rng.normal(size=(10, 12))[topic] + rng.normal(size=(200, 12))
    # Nor must many copies of one answer, on which no feature peaks, hide it.
    embeddings = np.vstack([embeddings, np.tile(embeddings.mean(0), (formulaic, 1))])
    embeddings /= np.linalg.norm(embeddings, axis=1, keepdims=True)
    tops = []
    for _ in range(2):
        fires = topic if meaningful else rng.permutation(topic)
        codes = sparse.csr_array((fires[:, None] == np.arange(11)) * rng.uniform(1, 2, (200, 1)))
        assert semantics.with_examples(codes).tolist() == list(range(10))
        tops.append(semantics.top_rows(codes, np.arange(10)))
    check = semantics.coherence(tops[0], embeddings, rng)
    cosines = [(embeddings[top] @ embeddings[top].T)[np.triu_indices(8, 1)] for top in tops[0]]
    assert check.value == pytest.approx(np.mean(cosines))
    assert check.passes == meaningful
    assert semantics.consistency(embeddings[tops[0]], embeddings[tops[1]], rng).passes == meaningful
