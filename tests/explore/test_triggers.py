from itertools import islice

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse, stats
from sklearn.kernel_ridge import KernelRidge
from sklearn.model_selection import LeaveOneOut, cross_val_predict
from sklearn.preprocessing import normalize, scale

from mapdiff.explore import triggers
from mapdiff.stats.leanings import LEAST, STEP, log_chances, quantised

seeds = st.integers(0, 10_000)


def world(seed, n=300, m=200, r=30):
    rng = np.random.default_rng(seed)
    return rng, sparse.csc_array((rng.random((n, m)) < 0.04) * 1.0), 0.1 * rng.normal(size=(n, r))


@given(seeds)
def test_a_score_is_the_root_of_the_sum_of_squares_that_the_group_explains(seed):
    rng = np.random.default_rng(seed)
    y, inside = rng.normal(size=40), np.arange(40) < rng.integers(4, 24)
    explained = stats.linregress(inside * 1.0, y).rvalue ** 2 * 40 * y.var()
    assert triggers.scores((y - y.mean())[inside].sum(), inside.sum(), 40) ** 2 == pytest.approx(explained)


@given(st.integers(1, 30), st.integers(0, 30), st.integers(1, 50))
def test_the_tail_bound_is_above_the_binomial_tail_and_near_it(count, hits, percent):
    hits, values = min(hits, count), (np.arange(100) < percent) * 1.0
    bound = triggers.tail_bound(values, np.array([hits]), np.array([count]))[0]
    exact = stats.binom.sf(hits - 1, count, percent / 100)
    assert exact <= bound * (1 + 1e-9) <= 30 * exact


@given(seeds)
def test_two_planted_rules_are_found_once_each_with_all_their_terms(seed):
    rng, terms, changes = world(seed)
    first, second = triggers.has_any(terms, [3, 7, 11]), triggers.has_any(terms, [20])
    changes[:, :4] += np.outer(first, [3, 2, 1.5, -1])  # one rule, with three echoes
    changes[:, 9] -= 2 * second
    leads = list(islice(triggers.search(terms, None, np.ones(300, bool), changes, 0.5, np.ones(30)), 5))
    assert [(set(lead.terms), lead.measure, lead.sign) for lead in leads] == [
        ({3, 7, 11}, 0, 1),
        ({20}, 9, -1),
    ]


@given(seeds)
def test_a_change_on_every_prompt_gives_no_lead(seed):
    _, terms, changes = world(seed)
    changes[:, 0] += 5 + triggers.has_any(terms, [3])
    assert not list(triggers.search(terms, None, np.ones(300, bool), changes, 0.5, np.ones(30)))


def test_a_readout_is_kernel_ridge_and_leaves_each_searched_row_out():
    rng, searched = np.random.default_rng(0), np.arange(30) < 20
    contexts, y = rng.normal(size=(30, 1, 8)), rng.normal(size=20)
    x = normalize(scale(contexts[:, 0]))
    model = KernelRidge(alpha=triggers.READOUT_PENALTY)
    wanted = [*cross_val_predict(model, x[:20], y, cv=LeaveOneOut()), *model.fit(x[:20], y).predict(x[20:])]
    np.testing.assert_allclose(triggers.Readout(contexts, searched).weights @ y, wanted, atol=1e-4)


@given(seeds)
def test_a_group_with_no_term_in_common_is_found_from_its_contexts(seed):
    rng, terms, changes = world(seed)
    group, searched = np.arange(300) % 9 == 0, np.arange(300) < 150
    contexts = rng.normal(size=(300, 2, 60)) + group[:, None, None]
    changes[:, 5] += 2 * group
    readout = triggers.Readout(contexts, searched)
    lead = next(triggers.search(terms, readout, searched, changes[searched], 0.5, np.ones(30)))
    assert (lead.terms, lead.measure) == ([], 5)
    assert (lead.inside & group)[~searched].sum() >= max(8, 0.9 * lead.inside[~searched].sum())


def test_the_contrast_holds_its_error_rate_where_only_the_group_varies_and_finds_a_planted_change():
    rng, inside, items = np.random.default_rng(0), np.arange(200) < 12, np.arange(200)
    flips = [inside * rng.choice([-1, 0, 1], 200) for _ in range(400)]
    assert np.mean([triggers.contrast(own, inside, items, 1).p < 0.05 for own in flips]) <= 0.06
    assert np.mean([triggers.contrast(np.abs(own), inside, items, 1).p < 0.05 for own in flips]) >= 0.9


def test_the_contrast_counts_an_item_once_and_nears_welchs():
    rng, inside, items = np.random.default_rng(0), np.arange(900) < 300, np.arange(900)
    change = rng.normal(size=900) + 0.2 * inside
    once = triggers.contrast(change, inside, items, 1)
    assert triggers.contrast(*(np.tile(own, 5) for own in (change, inside, items)), 1) == pytest.approx(once)
    welch = stats.ttest_ind(change[inside], change[~inside], equal_var=False).confidence_interval()
    assert (once.low, once.high) == pytest.approx(welch, abs=0.005)


@given(st.floats(LEAST, 1))
def test_a_stored_chance_is_within_half_a_step(chance):
    assert abs(log_chances(quantised(np.array([chance])))[0] - np.log(chance)) <= STEP / 2 + 1e-5
