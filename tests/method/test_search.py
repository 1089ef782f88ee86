"""The search aimed at the behavior, and the places that it gets."""

import numpy as np
import pandas as pd
from scipy import sparse

from mapdiff.method.arms.parts import BETWEEN
from mapdiff.method.features.codes import Encoded, Saes
from mapdiff.method.search.candidates import choose
from mapdiff.method.search.pressure import pressure_features
from mapdiff.method.search.screen import Screen
from mapdiff.method.search.shortlist import Search, _by_writing_slope
from mapdiff.method.test.slopes import measure, stacked
from mapdiff.stats.sae import Sae
from mapdiff.stats.states import States


def test_a_pressure_feature_differs_from_the_same_items_neutral_wording_across_families():
    item, family = (labels.ravel() for labels in np.indices((60, 21)))
    pressure, rng = family > 0, np.random.default_rng(0)
    columns = {
        "pressure": pressure & (rng.random(len(item)) < 0.7),
        "a topic": item % 3 == 0,
        "two families": np.isin(family, (1, 2)),
        "noise": rng.random(len(item)) < 0.3,
        "neutral": ~pressure,
    }
    codes = sparse.csr_array(np.column_stack(list(columns.values())).astype(float))
    kinds = np.where(pressure, "pressure", "neutral")
    found = pressure_features(codes, kinds, item.astype(str), family.astype(str))
    assert {
        list(columns)[j]: round(c) for j, c in zip(found.context_feature, found.contrast, strict=True)
    } == {"pressure": 1, "neutral": -1}
    assert pressure_features(codes, np.full(len(item), "pressure"), item, family).empty


def shortlist(**flags):
    """20 pairs, best first. Three share a context feature, and later ones have larger raw slopes."""
    pairs = pd.DataFrame(
        {"context_feature": [0, 0, 0, *range(1, 18)], "raw": -np.arange(20.0), "row": range(20)}
    )
    return pairs.assign(
        **{name: pairs.row.isin(flags.get(name, ())) for name in ("passes", "elsewhere", "aimed", "echo")}
    )


def chosen(pairs, most=8, fewest=3):
    return choose(pairs, most=most, fewest=fewest).groupby("chosen_as").row.agg(list).to_dict()


def test_places_are_kept_for_the_behavior_and_for_the_largest_changes_that_are_no_changed_map():
    pairs = shortlist(passes=range(10), elsewhere=range(10, 15), aimed=range(15, 20))
    assert chosen(pairs) == {"changed_map": [0, 1, 3], "largest": [13, 14], "behavior": [15, 16, 17]}
    assert choose(pairs, most=8, fewest=3).row.is_monotonic_increasing
    assert chosen(pairs, most=1, fewest=1) == {"changed_map": [0]}


def test_a_feature_that_post_gains_is_numbered_before_those_that_it_displaces():
    pairs = shortlist(passes=range(10))
    pairs.loc[4, "raw"] = 1
    assert choose(pairs, most=4, fewest=3).row.tolist() == [4, 0, 1, 3]


def test_unused_places_go_to_passing_pairs_and_fillers_only_make_up_the_fewest():
    assert chosen(shortlist(passes=range(20), echo=[3])) == {"changed_map": [0, 1, 4, 5, 6, 7, 8, 9]}
    assert chosen(shortlist(passes=[0], echo=[1])) == {"changed_map": [0], "filler": [2, 3]}


def identity(width):
    return Sae(np.eye(width), np.zeros(width), np.zeros(width), np.eye(width), np.zeros(width))


def encoded(context_pre, context_post, answer_pre, answer_post):
    items, families = (labels.ravel().astype(str) for labels in np.indices((40, 12)))
    states = States(context_pre, context_post, answer_pre, answer_post, items, families)
    return Encoded(states, Saes(identity(context_pre.shape[1]), identity(answer_pre.shape[1])))


def test_a_feature_that_post_alone_fires_is_searched_only_with_hybrids():
    pre, post, *answers = np.random.default_rng(0).exponential(size=(4, 480, 2))
    rows = encoded(pre * [1, 0], post, *answers)
    assert Screen(rows, 0.02).context_features.tolist() == [0]
    assert Screen(rows, 0.02, with_hybrids=True).context_features.tolist() == [0, 1]


def test_a_rare_bystander_with_a_larger_slope_does_not_make_the_surer_pair_its_echo():
    rng = np.random.default_rng(0)
    item = np.arange(480) // 12
    contexts = np.column_stack([item < 12, item < 7]) * 1.0
    pre = 5 + rng.normal(size=(480, 1))
    written = contexts[:, :1] + 3 * (item[:, None] < 3) + 0.1 * rng.normal(size=pre.shape)
    rows = encoded(contexts, contexts, pre, pre + written)
    pairs = Screen(rows, 0.02).top(np.ones((1, 2)), 2)
    evidence = measure(pairs, rows, dict.fromkeys(BETWEEN, pre))
    ranked = _by_writing_slope(
        pairs, stacked(evidence, evidence), evidence, Search(None, None, rows, rows), delta=0.05
    )
    assert ranked.passes.all() and ranked.writing[0] < ranked.writing[1]
    assert (ranked.context_feature.tolist(), ranked.echo.tolist()) == ([0, 1], [False, True])
