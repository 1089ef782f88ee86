from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import linalg
from sklearn.linear_model import Ridge
from worlds import one_map

from mapdiff.method.maps.fit import fit_maps
from mapdiff.method.maps.nulls import Refits, in_white, size_and_spectrum
from mapdiff.method.maps.shared import SharedMap
from mapdiff.stats.arrays import centred
from mapdiff.stats.states import CHECKPOINTS

seeds, penalties = st.integers(0, 2**32 - 1), st.sampled_from([0.01, 3, 1000])


def setting(seed, items=10):
    rng = np.random.default_rng(seed)
    shared = SharedMap(one_map(rng, rng.normal(size=(3, 5)), items))
    return shared, [shared.fit.answer(c) for c in CHECKPOINTS]


def assert_is_ridge(change, states, contexts, penalty):
    pre, post = (
        Ridge(penalty).fit(states.context(c) / contexts.scale, states.answer(c)).coef_ for c in CHECKPOINTS
    )
    assert_allclose((contexts.whiten @ change).T, (post - pre) / contexts.scale, atol=1e-7)


@given(seeds, penalties, st.sampled_from([4, 11]))
def test_a_refit_on_half_of_the_items_is_the_ridge_on_those_rows(seed, penalty, items):
    shared, answers = setting(seed, items)
    half = (np.random.default_rng(seed).permutation(items) % 2 > 0)[shared.fit.items]
    changes = Refits(shared.contexts, penalty).on_halves(answers, 1, np.random.default_rng(seed))
    for change, rows in zip(changes, (half, ~half), strict=True):
        assert_is_ridge(change, shared.fit.take(rows), shared.contexts, penalty * rows.mean())


@given(seeds)
def test_refits_that_share_gram_matrices_equal_those_that_do_not(seed):
    def halves(shared, answers, penalty, splitter):
        return list(Refits(shared.contexts, penalty).on_halves(answers, 2, np.random.default_rng(splitter)))

    used, answers = setting(seed)
    halves(used, [-own for own in answers], 1000, seed)
    for splitter in (seed, seed + 1):
        assert_allclose(halves(used, answers, 3, splitter), halves(*setting(seed), 3, splitter))


@given(seeds, penalties)
def test_a_swap_exchanges_whole_items_about_their_checkpoints_means(seed, penalty):
    shared, answers = setting(seed)
    fit = shared.fit
    swap = np.random.default_rng(seed).integers(0, 2, 10)[fit.items, None]
    context, answer = (swap * centred(change) for change in (fit.context_change, fit.answer_change))
    swapped = replace(
        fit,
        context_pre=fit.context_pre + context,
        context_post=fit.context_post - context,
        answer_pre=fit.answer_pre + answer,
        answer_post=fit.answer_post - answer,
    )
    change = Refits(shared.contexts, penalty).swapped(answers)(np.random.default_rng(seed))
    assert_is_ridge(change, swapped, shared.contexts, penalty)


@given(seeds, penalties)
def test_the_shared_map_null_is_the_ridge_on_simulated_answers(seed, penalty):
    shared, _ = setting(seed)
    change = Refits(shared.contexts, penalty).simulated(shared)(np.random.default_rng(seed))
    assert_is_ridge(
        change, shared.simulator(shared.fit)(np.random.default_rng(seed)), shared.contexts, penalty
    )


@given(seeds)
def test_size_and_spectrum_are_those_of_the_change_on_real_contexts(seed):
    shared, _ = setting(seed)
    fit, contexts = shared.fit, shared.contexts
    maps, _ = fit_maps(fit, fit)
    moved = np.vstack([centred(fit.context(c)) for c in CHECKPOINTS]) @ maps.operator_change.T
    expected = np.array([np.linalg.norm(moved), *linalg.svdvals(moved)]) / np.sqrt(len(moved))
    assert_allclose(size_and_spectrum(in_white(maps, contexts), contexts), expected, atol=1e-7)


@pytest.mark.parametrize("null", ["swap", "shared_map"])
@pytest.mark.parametrize(("change", "fewest", "most"), [(0, 0, 3), (0.5, 19, 20)])
def test_the_operator_change_beats_its_nulls_only_when_the_map_changed(null, change, fewest, most):
    beaten = 0
    for seed in range(20):
        rng = np.random.default_rng(seed)
        fit = one_map(rng, rng.normal(size=(6, 8)), 60, within_item=0.6)
        added = change * (fit.context_post - 103) @ rng.normal(size=(8, 6))
        fit = replace(fit, answer_post=fit.answer_post + added)
        (maps, _), shared = fit_maps(fit, fit), SharedMap(fit)
        contexts, refits = shared.contexts, Refits(shared.contexts, maps.penalty)
        draw = (
            refits.swapped([fit.answer_pre, fit.answer_post]) if null == "swap" else refits.simulated(shared)
        )
        sizes = [size_and_spectrum(draw(rng), contexts)[0] for _ in range(19)]
        beaten += size_and_spectrum(in_white(maps, contexts), contexts)[0] > max(sizes)
    assert fewest <= beaten <= most
