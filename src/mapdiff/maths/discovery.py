"""Candidate selection: shortlist and choose the relationships to freeze, without held-out rows."""

from itertools import cycle

import numpy as np
import pandas as pd

from mapdiff.maths.arrays import Array
from mapdiff.maths.features import Encoded
from mapdiff.maths.intervals import ALPHA, Clusters
from mapdiff.maths.maps import MapPair
from mapdiff.maths.relationships import Evidence, assess, measure, overlap
from mapdiff.maths.screen import Screen
from mapdiff.maths.shared_map import SharedMap
from mapdiff.maths.states import States

DWARFED = 4  # the ratio of screen scores beyond which the smaller pair is an echo


def shortlist(
    maps: MapPair,
    fit: Encoded,
    discovery: Encoded,
    shared: SharedMap,
    behavior_change: Array,
    *,
    firing_floor: float,
    size: int,
    half_splits: int,
    stable_rank: int,
    stable_share: float,
    delta: float,
    seed: int,
    gated: bool = True,
) -> pd.DataFrame:
    """The screen's top pairs, with their split-half stability and their test on the fit and discovery rows.

    `behavior_change` is [n] for the discovery rows, NaN where there is no score. `gated=False` skips
    the gated slopes, which affect the choice only when there are scores.
    """
    screen = Screen(discovery, firing_floor)
    pairs = screen.top(maps.operator_change, size)
    kept = screen.stability(
        pairs, shared, maps.penalty, half_splits, stable_rank, np.random.default_rng(seed)
    )
    pairs = pairs.assign(stability=kept, stable=kept >= stable_share)
    # This test only chooses, so it may reuse the fit rows, which hold most of a sparse feature's firings.
    evidence = measure(pairs, shared, fit, fit, discovery, gated=gated)
    return examine(pairs, evidence, fit, discovery, behavior_change, delta)


def examine(
    pairs: pd.DataFrame,
    evidence: Evidence,
    fit: Encoded,
    discovery: Encoded,
    behavior_change: Array,
    delta: float,
) -> pd.DataFrame:
    """Add each pair's test on the fit and discovery rows, and whether it tracks behavior or is an echo."""
    both = fit.states, discovery.states
    clusters = Clusters(np.hstack([s.items for s in both]), np.hstack([s.families for s in both]))
    test = assess(pairs, evidence, clusters, delta)
    pairs["tracks_behavior"] = _tracks_behavior(
        evidence["gated"][len(fit.states) :], behavior_change, discovery.states
    )
    pairs = pairs.join(test[["raw", "raw_low", "raw_high", "adjusted", "gated", "p"]])
    pairs["passes"] = test.passes_alone
    return pairs.assign(echo=echoes(pairs, overlap(pairs, evidence["activation"], discovery.saes.answer)))


def echoes(pairs: pd.DataFrame, spills: Array) -> Array:
    """Mask [R] of pairs that are a side effect of a larger pair which is stable, passes and is no echo.

    That pair accounts for over half of the slope, or has the same answer feature and `DWARFED` times the
    score: M₀ absorbs part of a large change, which biases the adjusted slopes of that feature's other pairs.
    """
    slope, score, k = (pairs[name].to_numpy() for name in ("adjusted", "score", "answer_feature"))
    accounts = spills * slope * slope[:, None] > slope[:, None] ** 2 / 2
    dwarfs = (k[:, None] == k) & (score > DWARFED * score[:, None])
    explains = (accounts | dwarfs) & (pairs.stable & pairs.passes).to_numpy()
    echo = np.zeros(len(pairs), bool)
    for row in range(len(pairs)):
        echo[row] = (explains[row, :row] & ~echo[:row]).any()
    return echo


def _tracks_behavior(code_change: Array, behavior_change: Array, states: States) -> Array:
    scored = ~np.isnan(behavior_change)
    if not scored.any():
        return np.zeros(code_change.shape[1], bool)
    clusters = Clusters(states.items[scored], states.families[scored])
    slopes = clusters.slopes(
        code_change[scored], np.tile(behavior_change[scored, None], code_change.shape[1])
    )
    return np.array([abs(slope.value) > slope.margin(ALPHA) for slope in slopes], bool)


def choose(pairs: pd.DataFrame, *, most: int, fewest: int) -> pd.DataFrame:
    """The relationships to freeze, with the reason for each in `chosen_as`. Echoes are left out.

    Stable, passing pairs are taken alternately from the largest overall and the largest that track
    behavior, up to `most`. The best of the other pairs ("fillers") bring the set up to `fewest`.
    """
    pairs = pairs[~pairs.echo]
    passing = pairs[pairs.stable & pairs.passes]
    chosen: dict[int, str] = {}
    lists = {"largest": passing.index, "tracks_behavior": passing.index[passing.tracks_behavior]}
    for name in cycle(lists):
        if len(chosen) >= min(most, len(passing)):
            break
        unchosen = [row for row in lists[name] if row not in chosen]
        chosen.update(dict.fromkeys(unchosen[:1], name))
    rest = pairs.drop(index=list(chosen)).sort_values(["stable", "p"], ascending=[False, True], kind="stable")
    chosen.update(dict.fromkeys(rest.index[: max(fewest - len(chosen), 0)], "filler"))
    return pairs.loc[list(chosen)].assign(chosen_as=list(chosen.values())).reset_index(drop=True)
