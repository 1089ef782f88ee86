from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from worlds import world

from mapdiff.method.features.codes import Encoded, Saes, matched_controls
from mapdiff.method.maps.fit import fit_maps
from mapdiff.method.predict.account import ACCOUNT, WITHOUT_MAPS
from mapdiff.method.predict.predictors import (
    BASELINE_NAMES,
    CEILING,
    COMBINED,
    NGRAMS,
    TWIN,
    WITH_TWIN,
    PredictorInputs,
    Predictors,
    Terms,
    fit_predictors,
    predictors_as_arrays,
    predictors_from_arrays,
)
from mapdiff.method.search.screen import Screen
from mapdiff.stats.cross_validation import crossed_folds, fit_readout
from mapdiff.stats.ridge import tuned_ridge
from mapdiff.stats.verdicts import verdict

seeds = st.integers(0, 2**32 - 1)


class Frozen:
    """The screen's top two pairs, which also serve as the account, with their predictors."""

    def __init__(self, made, alter=lambda pairs: pairs, twin_share=None):
        """The twin has post's score on `twin_share` of the prompts, and pre's on the others."""
        self.made, self.twin_share = made, twin_share
        self.maps, _ = fit_maps(made.split("fit"), made.split("tune"))
        fit, tune, discovery, self.inputs = map(self.inputs_of, ("fit", "tune", "discovery", "heldout"))
        self.heldout = self.inputs.rows
        self.pairs = alter(Screen(discovery.rows, 0.02).top(self.maps.operator_change, 2))
        self.j = self.pairs.context_feature.to_numpy()
        sets = matched_controls(discovery.rows.context, self.j, 1, np.random.default_rng(0))
        controls = [self.pairs.assign(context_feature=features) for features in sets]
        self.predictors, self.errors = fit_predictors(
            Terms(
                relationships=self.pairs, account=self.pairs, without_maps=self.pairs[:0], controls=controls
            ),
            fit,
            tune,
            discovery,
            made.behavior_change("discovery"),
            firing_floor=0.02,
            seed=0,
        )
        self.predicted = self.predictors.behavior(self.inputs)

    def inputs_of(self, split):
        """Each of the three topics has an n-gram, and the first has two more that always come with it."""
        topics = self.made.prompts.topic[self.made.rows(split)].to_numpy(str)
        presence = topics[:, None] == np.array([f"topic {number}" for number in (0, 1, 0, 2, 0)])
        change = np.nan_to_num(self.made.behavior_change(split))
        twin = (
            None if self.twin_share is None else change * (np.arange(len(change)) % 10 < 10 * self.twin_share)
        )
        return PredictorInputs(
            self.made.encoded(split), self.maps, sparse.csr_array(presence.astype(float)), twin
        )

    def gain(self, name, over="constant"):
        actual = self.made.behavior_change("heldout")
        new, old, constant = ((self.predicted[n] - actual) ** 2 for n in (name, over, "constant"))
        return self.heldout.states.clusters.ratio(old - new, constant)


@pytest.fixture(scope="module")
def planted():
    return Frozen(world(0, planted=2, answer_width=12, movement=0))


def test_relationships_predict_behavior_only_where_they_drive_it(planted):
    assert verdict(planted.gain(ACCOUNT), 0.02) == "supported"
    assert planted.gain("random_features_1").value < 0.05
    idle = Frozen(world(0, planted=2, drives_scores=False))
    assert idle.gain(ACCOUNT).value < 0.02
    assert verdict(idle.gain(COMBINED, idle.predictors.best_baseline), 0.01) != "supported"


def test_relationships_add_nothing_to_a_baseline_that_reads_the_same_features(planted):
    assert_array_equal(planted.predictors.features["picked_features"], np.sort(planted.j))
    assert set(planted.errors) == set(BASELINE_NAMES) - {WITHOUT_MAPS, TWIN} and CEILING not in planted.errors
    assert abs(planted.gain(COMBINED, planted.predictors.best_baseline).value) < 0.01


@pytest.mark.parametrize(("twin_share", "expected"), [(1, "no_effect"), (0.2, "supported")])
def test_the_account_adds_to_the_twin_only_if_the_twin_misses_the_change(planted, twin_share, expected):
    frozen = Frozen(planted.made, twin_share=twin_share)
    assert verdict(frozen.gain(ACCOUNT), 0.02) == "supported"
    assert verdict(frozen.gain(WITH_TWIN, TWIN), 0.02) == expected


def test_the_readout_has_one_scale_so_a_wrong_sensitivity_is_not_absorbed(planted):
    wrong = Frozen(planted.made, lambda pairs: pairs.assign(sensitivity=pairs.sensitivity * [1, -1]))
    assert wrong.gain(ACCOUNT).value < 0.2 < 0.5 < planted.gain(ACCOUNT).value


def test_a_control_has_the_accounts_one_scale(planted):
    account, control = (
        planted.predictors.of_behavior[name].weight[0] for name in (ACCOUNT, "random_features_1")
    )
    assert sorted(np.abs(control) / np.abs(control).sum()) == pytest.approx(
        sorted(np.abs(account) / np.abs(account).sum())
    )


def test_only_the_ceiling_sees_the_answers(planted):
    states = planted.heldout.states
    blind = Encoded(replace(states, answer_post=states.answer_pre), planted.made.saes)
    for predict in (planted.predictors.behavior, planted.predictors.states):
        seen, unseen = (
            dict(predict(replace(planted.inputs, rows=rows))) for rows in (planted.heldout, blind)
        )
        assert [name for name in seen if not np.array_equal(seen[name], unseen[name])] == [CEILING]


def test_the_relationships_predict_the_change_in_the_answer_states(planted):
    actual = planted.heldout.states.answer_change
    predicted = dict(planted.predictors.states(planted.inputs))
    error = {name: np.mean((guess - actual) ** 2) for name, guess in predicted.items()}
    assert error["relationships"] == pytest.approx(error["two_maps"], rel=0.1)
    assert error["relationships"] < 0.6 * min(error["constant"], error["random_features_1"])


def test_without_scores_only_the_states_are_predicted():
    made = world(0, planted=2)
    frozen = Frozen(replace(made, scores={c: s * np.nan for c, s in made.scores.items()}))
    assert (frozen.predicted, frozen.errors, frozen.predictors.best_baseline) == ({}, {}, None)
    assert np.isfinite(dict(frozen.predictors.states(frozen.inputs))["relationships"]).all()


@pytest.mark.filterwarnings("error")
def test_scores_that_never_change_support_nothing():
    made = world(0, planted=2)
    frozen = Frozen(replace(made, scores=dict.fromkeys(made.scores, made.scores["pre"])))
    assert verdict(frozen.gain(ACCOUNT), 0.02) == "inconclusive"


@pytest.mark.filterwarnings("error")
def test_without_live_features_the_baselines_still_run():
    made = world(0, planted=2)
    frozen = Frozen(replace(made, saes=Saes(*(replace(s, threshold=np.full(16, 1e9)) for s in made.saes))))
    assert ACCOUNT not in frozen.predicted
    assert_allclose(frozen.predicted["picked_features"], frozen.predicted["constant"])
    assert frozen.gain("direct").low > 0


@given(seeds)
def test_each_row_is_tested_once_on_a_new_item_and_a_new_family(seed):
    rng = np.random.default_rng(seed)
    items, families = rng.integers(12, size=80), rng.integers(7, size=80)
    folds = crossed_folds(items, families, rng)
    assert (np.sum([test for _, test in folds], axis=0) == 1).all()
    for train, test in folds:
        assert not set(items[train]) & set(items[test]) and not set(families[train]) & set(families[test])


@pytest.mark.parametrize(("signal", "least", "most"), [(0, -0.2, 0.03), (2, 0.6, 0.9)])
def test_picking_columns_from_noise_earns_no_out_of_fold_credit(signal, least, most):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(80, 500))
    y = signal * x[:, 7] + rng.normal(size=80)
    fitted = fit_readout(x, y, crossed_folds(np.arange(80) // 8, np.arange(80) % 8, rng), pick=3)
    assert least < 1 - np.mean((fitted.out_of_fold - y) ** 2) / y.var() < most


def test_a_feature_that_barely_fires_in_one_fold_does_not_spoil_a_readout():
    rng, items = np.random.default_rng(0), np.arange(160) // 4
    x = np.column_stack(
        [rng.normal(size=160), (items[:, None] == np.arange(8)) + 1e-4 * rng.normal(size=(160, 8))]
    )
    y = x[:, 0] + 0.3 * rng.normal(size=160)
    fitted = fit_readout(x, y, crossed_folds(items, np.arange(160) % 4, rng))
    assert np.mean((fitted.out_of_fold - y) ** 2) < 0.15


def test_stored_predictors_are_float32_hold_equal_weights_once_and_predict_alike(planted):
    arrays = predictors_as_arrays(planted.predictors)
    assert {array.dtype.name for array in arrays.values() if array.dtype.kind == "f"} == {"float32"}
    assert arrays[f"states/{NGRAMS}/weight"].shape == (12, 3)
    stored = predictors_from_arrays(arrays, planted.predictors.best_baseline)
    for predict in (Predictors.states, Predictors.behavior):
        expected = dict(predict(planted.predictors, planted.inputs))
        predicted = dict(predict(stored, planted.inputs))
        assert set(predicted) == set(expected)
        for name in expected:
            assert_allclose(predicted[name], expected[name], atol=1e-4)


def test_tying_the_weights_of_ngrams_leaves_the_ridge_as_it_was(planted):
    fit, tune = map(planted.inputs_of, ("fit", "tune"))
    untied = tuned_ridge(
        fit.ngrams, fit.rows.states.answer_change, tune.ngrams, tune.rows.states.answer_change
    )
    assert_allclose(planted.predictors.of_states[NGRAMS].weight, untied.weight, atol=1e-4)  # its rounding
