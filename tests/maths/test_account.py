"""The sparse account of Δa."""

import numpy as np
import pytest
from sklearn.linear_model import orthogonal_mp

from mapdiff.maths.account import _matching_pursuit, fit_account, sensitivities
from mapdiff.maths.features import Encoded
from mapdiff.maths.maps import fit_maps
from validation.worlds import FEATURES, WIDTH, Recipe, simulate


def fitted(planted, with_maps=True):
    world = simulate(Recipe(planted=planted, effect=1.0), 0)
    fit, tune, heldout = (
        world.states.take((world.prompts.split == s).to_numpy()) for s in ("fit", "tune", "heldout")
    )
    change, live = fit_maps(fit, tune)[0].operator_change if with_maps else None, (np.arange(FEATURES),) * 2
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


def test_matching_pursuit_finds_the_support_that_scikit_learn_does():
    atoms = np.random.default_rng(0).normal(size=(30, 200))
    atoms /= np.linalg.norm(atoms, axis=1, keepdims=True)
    target = np.array([3, -2, 1]) @ atoms[[4, 9, 17]]
    wanted = np.flatnonzero(orthogonal_mp(atoms.T, target, n_nonzero_coefs=3))
    assert sorted(_matching_pursuit(target, atoms, 8)) == wanted.tolist() == [4, 9, 17]
