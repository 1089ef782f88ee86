from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from worlds import world

from mapdiff.maths import edits
from mapdiff.maths.features import Encoded, Saes, matched_controls
from mapdiff.maths.maps import fit_maps
from mapdiff.maths.predictors import CEILING, COMBINED, RIVALS, fit_predictors
from mapdiff.maths.readouts import crossed_folds, fit_readout
from mapdiff.maths.relationships import slopes
from mapdiff.maths.screen import Screen
from mapdiff.maths.verdicts import verdict

seeds = st.integers(0, 2**32 - 1)


class Frozen:
    """The screen's top two pairs, with their predictors."""

    def __init__(self, made, alter=lambda pairs: pairs):
        splits = tuple(made.encoded(split) for split in ("fit", "tune", "discovery"))
        self.made, self.heldout = made, made.encoded("heldout")
        self.maps, _ = fit_maps(splits[0].states, splits[1].states)
        self.pairs = alter(Screen(splits[2], 0.02).top(self.maps.operator_change, 2))
        self.j = self.pairs.context_feature.to_numpy()
        controls = matched_controls(splits[2].context, self.j, 1, np.random.default_rng(0))
        self.predictors, self.errors = fit_predictors(
            self.pairs,
            controls,
            self.maps,
            splits,
            made.behavior_change("discovery"),
            firing_floor=0.02,
            seed=0,
        )
        self.predicted = self.predictors.behavior(self.heldout, self.maps)

    def gain(self, name, over="constant"):
        actual = self.made.behavior_change("heldout")
        new, old, constant = ((self.predicted[n] - actual) ** 2 for n in (name, over, "constant"))
        return self.heldout.states.clusters.ratio(old - new, constant)


@pytest.fixture(scope="module")
def planted():
    return Frozen(world(0, planted=2, answer_width=12, movement=0))


def test_relationships_predict_behavior_only_where_they_drive_it(planted):
    assert verdict(planted.gain("relationships"), 0.02) == "supported"
    assert planted.gain("random_features_1").value < 0.05
    idle = Frozen(world(0, planted=2, drives_scores=False))
    assert idle.gain("relationships").value < 0.02
    assert verdict(idle.gain(COMBINED, idle.predictors.best_baseline), 0.01) != "supported"


def test_relationships_add_nothing_to_a_baseline_that_reads_the_same_features(planted):
    assert_array_equal(planted.predictors.features["picked_features"], np.sort(planted.j))
    assert set(planted.errors) == set(RIVALS) and CEILING not in planted.errors
    assert abs(planted.gain(COMBINED, planted.predictors.best_baseline).value) < 0.01


def test_the_readout_has_one_scale_so_a_wrong_sensitivity_is_not_absorbed(planted):
    form = planted.predictors.answer_weights * planted.pairs.sensitivity.to_numpy()
    scales = planted.predictors.of_behavior["relationships"].weight[0] / form
    assert scales[0] == pytest.approx(scales[1])
    wrong = Frozen(planted.made, lambda pairs: pairs.assign(sensitivity=pairs.sensitivity * [1, -1]))
    assert wrong.gain("relationships").value < 0.2 < 0.5 < planted.gain("relationships").value


def test_only_the_ceiling_sees_the_answers(planted):
    states = planted.heldout.states
    blind = Encoded(replace(states, answer_post=states.answer_pre), planted.made.saes)
    for predict in (planted.predictors.behavior, planted.predictors.states):
        seen, unseen = (dict(predict(rows, planted.maps)) for rows in (planted.heldout, blind))
        assert [name for name in seen if not np.array_equal(seen[name], unseen[name])] == [CEILING]


def test_the_relationships_predict_the_change_in_the_answer_states(planted):
    actual = planted.heldout.states.answer_change
    predicted = dict(planted.predictors.states(planted.heldout, planted.maps))
    error = {name: np.mean((guess - actual) ** 2) for name, guess in predicted.items()}
    assert error["relationships"] == pytest.approx(error["two_maps"], rel=0.1)
    assert error["relationships"] < 0.6 * min(error["constant"], error["random_features_1"])


def test_without_scores_only_the_states_are_predicted():
    made = world(0, planted=2)
    frozen = Frozen(replace(made, scores={c: s * np.nan for c, s in made.scores.items()}))
    assert (frozen.predicted, frozen.errors, frozen.predictors.best_baseline) == ({}, {}, None)
    assert np.isfinite(dict(frozen.predictors.states(frozen.heldout, frozen.maps))["relationships"]).all()


@pytest.mark.filterwarnings("error")
def test_scores_that_never_change_support_nothing():
    made = world(0, planted=2)
    frozen = Frozen(replace(made, scores=dict.fromkeys(made.scores, made.scores["pre"])))
    assert verdict(frozen.gain("relationships"), 0.02) == "inconclusive"


@pytest.mark.filterwarnings("error")
def test_without_live_features_the_baselines_still_run():
    made = world(0, planted=2)
    frozen = Frozen(replace(made, saes=Saes(*(replace(s, threshold=np.full(16, 1e9)) for s in made.saes))))
    assert "relationships" not in frozen.predicted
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


@pytest.mark.parametrize("listed", [[0, 1], [0, 1, 0, 0]], ids=["distinct", "one listed three times"])
def test_joint_undo_removes_each_slope_once(planted, listed):
    pairs, rows = planted.pairs.iloc[listed], planted.heldout
    sae, k = rows.saes.answer, pairs.answer_feature.to_numpy()
    z = rows.context.mean(pairs.context_feature.to_numpy())

    def raw(change):
        return np.array([slope.value for slope in slopes(rows.states.clusters, z, change @ sae.encoder[k].T)])

    before = raw(rows.states.answer_change)
    dose = edits.doses(pairs.assign(raw=before * pairs.context_sd / pairs.answer_sd), z, sae)
    assert_allclose(before, 1.5, atol=0.12)
    assert_allclose(dose * np.bincount(listed)[listed], before)
    assert_allclose(raw(rows.states.answer_change - edits.contribution(z, dose, k, sae)), 0, atol=1e-9)
    weights = planted.predictors.answer_weights[listed]
    assert [edits.undo_direction(z, dose, w) for w in (weights, -weights)] == [-1, 1]


def test_a_feature_that_barely_fires_in_one_fold_does_not_spoil_a_readout():
    rng, items = np.random.default_rng(0), np.arange(160) // 4
    x = np.column_stack(
        [rng.normal(size=160), (items[:, None] == np.arange(8)) + 1e-4 * rng.normal(size=(160, 8))]
    )
    y = x[:, 0] + 0.3 * rng.normal(size=160)
    fitted = fit_readout(x, y, crossed_folds(items, np.arange(160) % 4, rng))
    assert np.mean((fitted.out_of_fold - y) ** 2) < 0.15


def test_a_control_edit_has_the_real_edits_norm():
    vectors, real = np.array([[3.0, 4], [1, 0], [0, 0]]), np.array([[0.0, 10], [0, 0], [1, 1]])
    assert_allclose(edits.with_norms_of(vectors, real), [[6, 8], [0, 0], [0, 0]])
