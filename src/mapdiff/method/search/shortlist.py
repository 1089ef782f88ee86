"""The shortlist: the pairs worth testing, each examined on the fit and discovery rows."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
from scipy import sparse

from mapdiff.method.arms.parts import ByArm, arm_states, trusted_arms, uses_swap
from mapdiff.method.behavior import scores
from mapdiff.method.columns import FEATURE_PAIR
from mapdiff.method.features.codes import Encoded, FeatureSets
from mapdiff.method.features.saes import load_saes
from mapdiff.method.instrument import JUDGMENTS
from mapdiff.method.maps.fit import MapPair, load_maps
from mapdiff.method.maps.shared import SharedMap
from mapdiff.method.search.pressure import MOST_TRIED, PRESSURE_FEATURES, pressure_features, score_features
from mapdiff.method.search.screen import Screen, searched_features
from mapdiff.method.splits import labels, load_split
from mapdiff.method.test import adjusted, writing
from mapdiff.method.test.slopes import (
    PAIR,
    Evidence,
    decide,
    measure,
    overlap,
    p_values,
    slopes,
    stacked,
    weakest,
)
from mapdiff.plan.analysis import Relationships
from mapdiff.record.column_types import counts, estimates, finite, flags, numbers, table
from mapdiff.record.run import Run
from mapdiff.record.schemas import register
from mapdiff.runner.stage_run import StageRun
from mapdiff.stats.arrays import Array, centred, column_variances
from mapdiff.stats.intervals import ALPHA, Clusters
from mapdiff.stats.states import CHECKPOINTS

SHORTLIST = "tables/shortlist.csv"

SHORTLIST_COLUMNS = (
    FEATURE_PAIR
    | finite("score context_sd answer_sd stability")
    | counts("searched")
    | estimates("raw")
    | numbers("writing adjusted p")
    | flags("stable aimed passes elsewhere echo")
)
register({SHORTLIST: table("context_feature answer_feature", SHORTLIST_COLUMNS)})

DWARFED = 4  # the ratio of screen scores beyond which the smaller pair is an echo
NOTHING_AIMED = FeatureSets(context=np.empty(0, int), answer=np.empty(0, int))


@dataclass(frozen=True)
class Search:
    """All that the search may see."""

    maps: MapPair
    shared: SharedMap
    fit: Encoded
    discovery: Encoded
    between: ByArm = field(default_factory=dict)  # the other arms' answer states on the discovery rows
    aimed: FeatureSets = NOTHING_AIMED  # the features that bear on the behavior

    @property
    def has_hybrids(self) -> bool:
        return "steered_hybrid" in self.between


def screen(run: StageRun) -> None:
    """Find the features that bear on the behavior, and then the shortlist."""
    settings = run.plan.relationships
    floor = settings.firing_floor.value
    saes = load_saes(run)
    fit = load_split(run, "fit")
    discovery = load_split(run, "discovery")
    rows = discovery.encoded(saes)

    prompts = pd.concat([fit.prompts, discovery.prompts])
    live = searched_features(rows, floor, uses_swap(run))
    codes = _stacked_codes([fit.encoded(saes), rows], live)
    of_pressure = pressure_features(codes, prompts.kind.to_numpy(str), *labels(prompts))
    of_pressure["context_feature"] = live[of_pressure.context_feature.to_numpy(int)]
    run.write_table(PRESSURE_FEATURES, of_pressure)

    scored = scores(run.table(JUDGMENTS.format("development")), discovery.prompts)
    pressure_scores = scored[list(CHECKPOINTS)].where(scored.kind == "pressure").to_numpy(float).T
    of_score = score_features(rows, rows.answer.live_on_either(floor), pressure_scores)

    search = Search(
        maps=load_maps(run),
        shared=fit.shared,
        fit=fit.encoded(saes),
        discovery=rows,
        between=arm_states(run, "development", trusted_arms(run)),
        aimed=FeatureSets(context=of_pressure.context_feature.to_numpy(), answer=of_score),
    )
    delta = run.plan.claims.relationships_replicate.value
    run.write_table(SHORTLIST, shortlist(search, settings, delta, run.plan.seed))


def shortlist(search: Search, settings: Relationships, delta: float, seed: int) -> pd.DataFrame:
    """The pairs worth testing, best first, with their stability and their test so far."""
    ranking = Screen(search.discovery, settings.firing_floor.value, with_hybrids=search.has_hybrids)
    pairs = _gathered(ranking, search, settings.shortlist)
    rng = np.random.default_rng(seed)
    pairs["stability"] = ranking.stability(
        pairs, search.shared, search.maps.penalty, settings.half_splits, settings.stable_rank, rng
    )
    pairs["stable"] = pairs.stability >= settings.stable_share.value

    # This test only chooses, so it may reuse the fit rows, which hold most of a sparse feature's firings.
    on_discovery = measure(pairs, search.discovery, search.between, gated=search.has_hybrids)
    pooled = stacked(measure(pairs, search.fit, {}, gated=search.has_hybrids), on_discovery)
    if search.has_hybrids:
        return _by_writing_slope(pairs, pooled, on_discovery, search, delta)
    return _by_adjusted_slope(pairs, pooled, search, delta)


def _gathered(ranking: Screen, search: Search, size: int) -> pd.DataFrame:
    """The top of the screen, joined by the pairs with the largest slopes that the rows show directly."""
    live = ranking.context_features
    operator_change = search.maps.operator_change
    rows = search.discovery
    answer_change = np.vstack([search.fit.states.answer_change, rows.states.answer_change])
    with_change = _covariances(_stacked_codes([search.fit, rows], live), answer_change)
    lists = [
        ranking.top(operator_change, size),
        ranking.top_along(with_change, operator_change, MOST_TRIED, search.aimed),
    ]
    if search.has_hybrids:
        written = rows.states.answer_post - search.between["steered_hybrid"]
        answered = np.isfinite(written[:, 0])
        with_writing = _covariances(rows.context.columns(live).mean[answered], written[answered])
        lists.append(ranking.top_along(with_writing, operator_change, size))
        lists.append(ranking.top_along(with_change, operator_change, size // 4))
    pairs = pd.concat(lists).drop_duplicates(PAIR).sort_values("score", ascending=False, kind="stable")
    aimed = pairs.context_feature.isin(search.aimed.context) & pairs.answer_feature.isin(search.aimed.answer)
    return pairs.assign(aimed=aimed).reset_index(drop=True)


def _stacked_codes(splits: Sequence[Encoded], features: Array) -> sparse.csr_array:
    return sparse.vstack([rows.context.columns(features).mean for rows in splits], format="csr")


def _covariances(codes: sparse.csr_array, y: Array) -> Array:
    """The covariance of y [n, a] with each feature's standardised √code, [J, a]."""
    instrument = codes.sqrt()
    sd = np.sqrt(column_variances(instrument))
    return instrument.T @ centred(y) / np.maximum(len(y) * sd, 1e-12)[:, None]


def _pooled_labels(search: Search) -> tuple[Array, Array]:
    both = search.fit.states, search.discovery.states
    return np.hstack([states.items for states in both]), np.hstack([states.families for states in both])


def _by_writing_slope(
    pairs: pd.DataFrame, pooled: Evidence, on_discovery: Evidence, search: Search, delta: float
) -> pd.DataFrame:
    """Rank the pairs by their writing slope, capped by the other deciding slopes.

    Among so many pairs a large writing slope is often luck, which the raw slope's many fit rows do not share.
    A rare feature has the most luck, so those that pass are ranked by the lower ends of their intervals.
    A pair that does not pass, but whose raw and gated slopes do, has its change `elsewhere`.
    """
    rows = search.discovery
    sign = np.sign(pairs.sensitivity.to_numpy())
    slopes_of = writing.arm_slopes(on_discovery, rows.states.items, rows.states.families)
    clusters = Clusters(*_pooled_labels(search))
    slopes_of |= {name: slopes(clusters, pooled["activation"], pooled[name]) for name in ("raw", "gated")}
    test = decide(pairs, pooled, slopes_of, writing.DECIDING, delta)
    strength = weakest(test, writing.DECIDING, sign)
    passes = (strength >= delta) & ((test.p < ALPHA) & test.passes_gate).to_numpy()
    raw_passes = (test.raw * sign >= delta).to_numpy() & (p_values(slopes_of["raw"], sign) < ALPHA)
    pairs = pairs.join(test[["raw", "raw_low", "raw_high", "writing", "p"]])
    pairs = pairs.assign(adjusted=np.nan, passes=passes, elsewhere=raw_passes & test.passes_gate & ~passes)

    # One change shows in many pairs, and most in its own, so echoes are found in order of size.
    slope = np.nan_to_num(np.where(passes, strength * sign, pairs.raw))
    assured = np.where(passes, _lower_end(test, writing.DECIDING, sign), _lower_end(test, ["raw"], sign))
    by_size = np.lexsort((-np.nan_to_num(assured), ~passes))
    overlaps = overlap(pairs.iloc[by_size], pooled["activation"][:, by_size], rows.saes.answer)
    pairs["echo"] = _echoes(slope[by_size], overlaps, raw_passes[by_size])[np.argsort(by_size)]
    return pairs.iloc[np.lexsort((-np.where(passes, assured, strength), ~passes))].reset_index(drop=True)


def _lower_end(test: pd.DataFrame, names: Sequence[str], sign: Array) -> Array:
    """The least that the intervals of the slopes `names` allow, in each pair's direction."""
    return weakest(test, [f"{name}_{end}" for name in names for end in ("low", "high")], sign)


def _by_adjusted_slope(pairs: pd.DataFrame, pooled: Evidence, search: Search, delta: float) -> pd.DataFrame:
    """Without hybrids: first the stable pairs that pass on fit and discovery rows, in the screen's order."""
    evidence = adjusted.with_adjusted(pooled, pairs, search.shared, search.fit, search.fit, search.discovery)
    test = adjusted.assess(pairs, evidence, *_pooled_labels(search), delta)
    reaches_delta = weakest(test, adjusted.DECIDING, np.sign(pairs.sensitivity.to_numpy())) >= delta
    pairs = pairs.join(test[["raw", "raw_low", "raw_high", "adjusted", "p"]])
    pairs = pairs.assign(
        writing=np.nan, passes=reaches_delta & (test.p < ALPHA) & pairs.stable, elsewhere=False
    )
    pairs["echo"] = _echoes(
        slope=pairs.adjusted.to_numpy(),
        overlaps=overlap(pairs, evidence["activation"], search.discovery.saes.answer),
        is_real=pairs.passes.to_numpy(),
        dwarfed_by=_dwarfed_by(pairs),
    )
    order = np.lexsort((pairs.p.where(~pairs.passes, 0), ~pairs.stable, ~pairs.passes))
    return pairs.iloc[order].reset_index(drop=True)


def _echoes(slope: Array, overlaps: Array, is_real: Array, dwarfed_by: Array | bool = False) -> Array:
    """Mask [R] of the pairs that are a side effect of an earlier pair, which is real and is no echo itself.

    That pair accounts for over half of the slope, by their `overlaps` [R, R], or it dwarfs this one.
    """
    accounted_for_by = overlaps * slope * slope[:, None] > slope[:, None] ** 2 / 2
    explained_by = (accounted_for_by | dwarfed_by) & is_real
    echo = np.zeros(len(slope), bool)
    for row in range(len(slope)):
        echo[row] = (explained_by[row, :row] & ~echo[:row]).any()
    return echo


def _dwarfed_by(pairs: pd.DataFrame) -> Array:
    """[R, R]: whether the column's pair has the row's answer feature, and `DWARFED` times its score.

    M₀ absorbs part of a large change, which biases the adjusted slopes of that feature's other pairs.
    """
    k = pairs.answer_feature.to_numpy()
    size = pairs.score.to_numpy()
    return (k[:, None] == k) & (size > DWARFED * size[:, None])


def aimed_features(run: Run) -> FeatureSets:
    """The features of the run's shortlisted pairs that bear on the behavior."""
    pairs = run.table(SHORTLIST).query("aimed")
    return FeatureSets(context=pairs.context_feature.to_numpy(), answer=pairs.answer_feature.to_numpy())
