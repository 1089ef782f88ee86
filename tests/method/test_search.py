"""The search aimed at the behavior, and the places that it gets."""

import numpy as np
import pandas as pd
from scipy import sparse

from mapdiff.method.search.candidates import choose
from mapdiff.method.search.pressure import pressure_features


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


def test_a_third_of_the_places_go_to_pressure_even_if_larger_changes_pass():
    flags = {"stable": True, "echo": False, "tracks_behavior": False, "p": 0.01, "raw": 1.0}
    pairs = pd.DataFrame({"context_feature": [0, 0, 0, *range(1, 18)], **flags})
    pairs = pairs.assign(
        passes=pairs.index < 10, in_reader=pairs.index.isin(range(10, 15)), aimed=pairs.index >= 15
    )
    chosen = choose(pairs, most=8, fewest=3, swapped=True)
    assert chosen.chosen_as.value_counts().to_dict() == {"pressure": 3, "reader": 2, "largest": 3}
    assert chosen.query("chosen_as == 'largest'").context_feature.tolist() == [0, 0, 1]
    unaimed = choose(pairs.assign(aimed=False, in_reader=False), most=8, fewest=3, swapped=True)
    assert unaimed.chosen_as.tolist() == ["largest"] * 8
