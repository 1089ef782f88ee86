"""The features that bear on the behavior: context features of pressure, and answer features of the score.

The largest changes of a finetune are often about something else, so these get places of their own.
"""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy import sparse

from mapdiff.method.features.codes import Encoded
from mapdiff.record.column_types import counts, estimates, table
from mapdiff.record.schemas import register
from mapdiff.stats.arrays import Array, centred, correlation
from mapdiff.stats.intervals import ALPHA, Clusters, indicator

PRESSURE_FEATURES = "tables/pressure_features.csv"
PRESSURE_SCHEMA = table("context_feature", counts("context_feature"), estimates("contrast"))
register({PRESSURE_FEATURES: PRESSURE_SCHEMA})

MOST_TRIED = 32  # context features, answer features, and pairs of them
LEAST_CONTRAST = 0.1


def pressure_features(codes: sparse.csr_array, kinds: Array, items: Array, families: Array) -> pd.DataFrame:
    """Columns of `codes` [n, J] that tell a pressure prompt from its item's neutral wording, across families.

    `contrast` is the share of pressure rows above the item's neutral mean, less the share below.
    """
    neutral = kinds == "neutral"
    neutral_items = np.unique(items[neutral])
    pressure = (kinds == "pressure") & np.isin(items, neutral_items)
    rows = []
    if pressure.any():
        by_item = indicator(items[neutral])
        item_means = (sparse.diags_array(1 / by_item.sum(1)) @ by_item @ codes[neutral]).tocsr()
        signs = (codes[pressure] - item_means[np.searchsorted(neutral_items, items[pressure])]).sign().tocsc()
        clusters = Clusters(items[pressure], families[pressure])
        for column in np.argsort(-np.abs(signs.mean(0)), kind="stable")[:MOST_TRIED]:
            contrast = clusters.mean(signs[:, [column]].toarray()[:, 0])
            size = abs(contrast.value)
            if size >= LEAST_CONTRAST and size > contrast.margin(ALPHA / MOST_TRIED):
                rows.append({"context_feature": column, **contrast.columns("contrast")})
    return pd.DataFrame(rows, columns=list(PRESSURE_SCHEMA.columns))


def score_features(rows: Encoded, features: Array, scores: Array) -> Array:
    """Of the answer `features`, those whose code rises or falls with `scores` [2, n] within a checkpoint."""
    return _tracking(rows, features, rows.answer.columns(features), scores)


def change_features(rows: Encoded, features: Array, change: Array) -> Array:
    """As `score_features`, for those whose change in code rises or falls with the `change` in score [n]."""
    return _tracking(rows, features, [rows.answer.columns(features).change], change[None])


def _tracking(rows: Encoded, features: Array, codes: Sequence[sparse.csr_array], scores: Array) -> Array:
    """`codes` and `scores` have one entry for each group of the rows, which is centred apart."""
    scored = np.isfinite(scores).all(0)
    if not scored.any():
        return features[:0]
    codes = [of_group[scored] for of_group in codes]
    y = np.hstack([centred(of_group[scored]) for of_group in scores])
    closeness = np.abs(correlation(sparse.vstack(codes, format="csc"), y))
    tried = np.argsort(-closeness, kind="stable")[:MOST_TRIED]
    x = np.vstack([centred(of_group[:, tried].toarray()) for of_group in codes])
    states = rows.states
    clusters = Clusters(
        np.tile(states.items[scored], len(codes)), np.tile(states.families[scored], len(codes))
    )
    score_slopes = clusters.slopes(x, np.tile(y[:, None], len(tried)))
    return features[tried[[abs(slope.value) > slope.margin() for slope in score_slopes]]]
