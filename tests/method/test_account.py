"""The sparse account of Δa."""

import numpy as np
import pytest

from mapdiff.method.features.codes import Encoded, FeatureSets
from mapdiff.method.maps.fit import fit_maps
from mapdiff.method.predict.account import _matching_pursuit, fit_account, sensitivities
from validation.worlds import FEATURES, WIDTH, Recipe, simulate


def fitted(planted, with_maps=True):
    world = simulate(Recipe(planted=planted, effect=1.0), 0)
    fit, tune, heldout = (
        world.states.take((world.prompts.split == s).to_numpy()) for s in ("fit", "tune", "heldout")
    )
    change = fit_maps(fit, tune)[0].operator_change if with_maps else None
    live = FeatureSets(np.arange(FEATURES), np.arange(FEATURES))
    account = fit_account(Encoded(fit, world.saes), live, change, (5, 2), np.random.default_rng(0))
    actual = heldout.answer_change
    error = np.square(account.predict(Encoded(heldout, world.saes)) - actual).sum()
    return world, account, 1 - error / np.square(actual - actual.mean(0)).sum()


@pytest.mark.parametrize("with_maps", [True, False])
def test_planted_relationships_come_first_and_predict_new_families(with_maps):
    world, account, r2 = fitted(3, with_maps)
    first = {
        (j, k)
        for j, k in zip(account.context, account.answer, strict=True)
        if j in list(dict.fromkeys(account.context))[:3]
    }
    assert set(zip(world.truth.context_feature, world.truth.answer_feature, strict=True)) <= first
    assert r2 > 0.05 and len(set(account.context)) <= 5 and np.bincount(account.context).max() <= 2
    assert np.count_nonzero(account.weights[0]) == (account.context == account.context[0]).sum()


def test_a_terms_sensitivity_is_its_entry_of_s():
    world, account, _ = fitted(3)
    saes, change = world.saes, np.random.default_rng(0).normal(size=(WIDTH, WIDTH))
    whole = saes.answer.encoder @ change @ saes.context.decoder.T
    found = sensitivities(account.terms(Encoded(world.states, saes)), change, saes)
    np.testing.assert_allclose(found, whole[account.answer, account.context])


def test_with_no_change_the_account_predicts_nothing():
    assert fitted(0)[2] < 0.005


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("size", [1e-12, 1, 1e6])
def test_matching_pursuit_takes_only_the_atoms_that_it_needs_at_any_scale(size):
    rng = np.random.default_rng(0)
    directions = rng.normal(size=(30, 200))
    target = size * np.array([1, -3, 2]) @ directions[[4, 9, 17]]
    atoms = directions * 10 ** rng.uniform(-2, 2, (30, 1))
    assert _matching_pursuit(target, atoms, 8).tolist() == [9, 17, 4]
    assert _matching_pursuit(target, atoms[[9]], 8).tolist() == [0]
    assert not len(_matching_pursuit(0 * target, atoms, 8)) and not len(
        _matching_pursuit(target, atoms[:0], 8)
    )
