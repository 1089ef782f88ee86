"""The shortlist: the pairs worth testing, each examined on the fit and discovery rows."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import sparse, special

from mapdiff.method.arms.hybrids import Hybrids, load_hybrids
from mapdiff.method.behavior import behavior_change, scores
from mapdiff.method.columns import FEATURE_PAIR
from mapdiff.method.features.codes import Encoded, FeatureSets
from mapdiff.method.features.saes import load_saes
from mapdiff.method.instrument import JUDGMENTS
from mapdiff.method.maps.fit import MapPair, load_maps
from mapdiff.method.maps.shared import SharedMap
from mapdiff.method.search.pressure import MOST_TRIED, PRESSURE_FEATURES, pressure_features, score_features
from mapdiff.method.search.screen import Screen
from mapdiff.method.splits import labels, load_split
from mapdiff.method.test import adjusted, writer
from mapdiff.method.test.slopes import PAIR, Evidence, overlap, p_values, slopes
from mapdiff.plan.analysis import Relationships
from mapdiff.record.column_types import counts, estimates, finite, flags, numbers, table
from mapdiff.record.run import Run
from mapdiff.record.schemas import register
from mapdiff.runner.stage_run import StageRun
from mapdiff.stats.arrays import Array, centred, column_variances
from mapdiff.stats.intervals import ALPHA, Clusters
from mapdiff.stats.states import CHECKPOINTS

SHORTLIST = "tables/shortlist.csv"

SCREENED = (
    FEATURE_PAIR
    | finite("score context_sd answer_sd stability")
    | counts("searched")
    | flags("stable tracks_behavior passes echo")
    | estimates("raw")
    | numbers("adjusted gated p")
)
SEARCHED = flags("aimed in_reader") | numbers("writer reader evidence")
register({SHORTLIST: table("context_feature answer_feature", SCREENED, SEARCHED)})

DWARFED = 4  # the ratio of screen scores beyond which the smaller pair is an echo
NOTHING_AIMED = FeatureSets(context=np.empty(0, int), answer=np.empty(0, int))


@dataclass(frozen=True)
class Search:
    """All that the search may see."""

    maps: MapPair
    shared: SharedMap
    fit: Encoded
    discovery: Encoded
    behavior_change: Array | None = None  # [discovery rows], NaN where there is no score
    hybrids: Hybrids | None = None  # their answer states on the discovery rows
    aimed: FeatureSets = NOTHING_AIMED  # the features that bear on the behavior


def screen(run: StageRun) -> None:
    """Find the features that bear on the behavior, and then the shortlist."""
    settings = run.plan.relationships
    floor = settings.firing_floor.value
    saes = load_saes(run)
    fit = load_split(run, "fit")
    discovery = load_split(run, "discovery")
    rows = discovery.encoded(saes)

    prompts = pd.concat([fit.prompts, discovery.prompts])
    live = rows.context.live(floor)
    codes = _stacked_codes([fit.encoded(saes), rows], live)
    of_pressure = pressure_features(codes, prompts.kind.to_numpy(str), *labels(prompts))
    of_pressure["context_feature"] = live[of_pressure.context_feature.to_numpy(int)]
    run.write_table(PRESSURE_FEATURES, of_pressure)

    scored = scores(run.table(JUDGMENTS.format("development")), discovery.prompts)
    pressure_scores = scored[list(CHECKPOINTS)].where(scored.kind == "pressure").to_numpy(float).T
    of_score = score_features(rows, rows.answer.live_on_either(floor), pressure_scores)

    change = behavior_change(run, discovery.prompts, "development")
    search = Search(
        maps=load_maps(run),
        shared=fit.shared,
        fit=fit.encoded(saes),
        discovery=rows,
        behavior_change=change if np.isfinite(change).any() else None,
        hybrids=load_hybrids(run, "development"),
        aimed=FeatureSets(context=of_pressure.context_feature.to_numpy(), answer=of_score),
    )
    delta = run.plan.claims.relationships_replicate.value
    run.write_table(SHORTLIST, shortlist(search, settings, delta, run.plan.seed))


def shortlist(search: Search, settings: Relationships, delta: float, seed: int) -> pd.DataFrame:
    """The pairs worth testing, best first, with their stability and their test so far."""
    ranking = Screen(search.discovery, settings.firing_floor.value)
    pairs = _gathered(ranking, search, settings.shortlist)
    rng = np.random.default_rng(seed)
    pairs["stability"] = ranking.stability(
        pairs, search.shared, search.maps.penalty, settings.half_splits, settings.stable_rank, rng
    )
    pairs["stable"] = pairs.stability >= settings.stable_share.value

    # This test only chooses, so it may reuse the fit rows, which hold most of a sparse feature's firings.
    # The gated slope is slow, and affects the choice only through the scores.
    has_scores = search.behavior_change is not None
    evidence = adjusted.measure(
        pairs, search.shared, search.fit, search.fit, search.discovery, gated=has_scores
    )
    pairs = _by_adjusted_slope(pairs, evidence, search, delta)
    if search.hybrids and len(pairs):
        return _by_writer_slope(pairs, evidence, search, delta)
    return pairs.assign(writer=np.nan, reader=np.nan, evidence=np.nan, in_reader=False)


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
    if search.hybrids:
        effects = search.hybrids.writer_effects(rows.states.answer_pre, rows.states.answer_post)
        answered = np.isfinite(effects[0][:, 0] + effects[1][:, 0])
        by_reader = zip(rows.context.columns(live), effects, strict=True)
        with_writer_effect = np.mean(
            [_covariances(codes[answered], effect[answered]) for codes, effect in by_reader], axis=0
        )
        lists.append(ranking.top_along(with_writer_effect, operator_change, size))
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


def _by_adjusted_slope(pairs: pd.DataFrame, evidence: Evidence, search: Search, delta: float) -> pd.DataFrame:
    """Add each pair's test on the fit and discovery rows, and whether it tracks behavior or is an echo."""
    fit = search.fit.states
    discovery = search.discovery.states
    clusters = Clusters(
        np.hstack([fit.items, discovery.items]), np.hstack([fit.families, discovery.families])
    )
    test = adjusted.assess(pairs, evidence, clusters, delta)
    pairs = pairs.assign(tracks_behavior=_tracks_behavior(evidence["gated"][len(fit) :], search))
    pairs = pairs.join(test[["raw", "raw_low", "raw_high", "adjusted", "gated", "p"]])
    pairs["passes"] = test.passes_without_holm
    pairs["echo"] = _echoes(
        slope=pairs.adjusted.to_numpy(),
        overlaps=overlap(pairs, evidence["activation"], search.discovery.saes.answer),
        is_real=(pairs.stable & pairs.passes).to_numpy(),
        dwarfed_by=_dwarfed_by(pairs),
    )
    return pairs


def _by_writer_slope(pairs: pd.DataFrame, evidence: Evidence, search: Search, delta: float) -> pd.DataFrame:
    """Judge and rank the pairs again, with the discovery rows' hybrids.

    A pair's `evidence` adds two independent z-scores for a changed map: the writer slope's on the discovery
    rows, and the adjusted slope's on the fit rows. Among so many pairs, either alone is often luck.
    """
    fit = search.fit.states
    rows = search.discovery
    sign = np.sign(pairs.sensitivity.to_numpy())
    on_fit = {name: values[: len(fit)] for name, values in evidence.items()}
    on_discovery = {name: values[len(fit) :] for name, values in evidence.items()}
    on_discovery |= writer.measure(pairs, rows, search.hybrids)

    slopes_of = writer.swap_slopes(on_discovery, rows.states.items, rows.states.families)
    slopes_of["adjusted"] = [
        adjusted.with_shared_error(slope, on_fit, r, 1)
        for r, slope in enumerate(slopes(fit.clusters, on_fit["activation"], on_fit["adjusted"]))
    ]
    p = {name: p_values(slopes_of[name], sign) for name in ("writer", "reader", "adjusted")}
    z = {name: -special.ndtri(np.clip(values, 1e-300, 1 - 1e-9)) for name, values in p.items()}
    pairs = pairs.assign(
        **{name: [slope.value for slope in slopes_of[name]] for name in ("writer", "reader")}
    )

    raw_passes = (pairs.raw * sign >= delta) & (np.minimum(pairs.raw_low * sign, pairs.raw_high * sign) > 0)
    writer_passes = raw_passes & (pairs.writer * sign >= delta) & (p["writer"] < ALPHA)
    reader_passes = raw_passes & (pairs.reader * sign >= delta) & (p["reader"] < ALPHA)
    pairs = pairs.assign(passes=writer_passes, in_reader=reader_passes & ~writer_passes, p=p["writer"])
    pairs["evidence"] = np.where(pairs.in_reader, z["reader"], (z["writer"] + z["adjusted"]) / np.sqrt(2))

    # One change shows in many pairs, and most in its own, so echoes are found in order of size.
    size = (pairs.raw.where(pairs.in_reader, (pairs.raw + pairs.writer) / 2) * sign).fillna(0)
    order = np.lexsort((-size, ~writer_passes))
    by_size = pairs.iloc[order]
    pairs.loc[by_size.index, "echo"] = _echoes(
        slope=by_size.raw.to_numpy(),
        overlaps=overlap(by_size, evidence["activation"][:, order], rows.saes.answer),
        is_real=(by_size.passes | by_size.in_reader).to_numpy(),
    )
    return pairs.sort_values("evidence", ascending=False, kind="stable").reset_index(drop=True)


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


def _tracks_behavior(code_change: Array, search: Search) -> Array:
    """Mask [R]: whether the change in the answer feature's code predicts the change in score."""
    change = search.behavior_change
    count = code_change.shape[1]
    if change is None or np.isnan(change).all():
        return np.zeros(count, bool)
    scored = ~np.isnan(change)
    states = search.discovery.states
    clusters = Clusters(states.items[scored], states.families[scored])
    score_slopes = clusters.slopes(code_change[scored], np.tile(change[scored, None], count))
    return np.array([abs(slope.value) > slope.margin(ALPHA) for slope in score_slopes], bool)


def aimed_features(run: Run) -> FeatureSets:
    """The features of the run's shortlisted pairs that bear on the behavior."""
    pairs = run.table(SHORTLIST).query("aimed")
    return FeatureSets(context=pairs.context_feature.to_numpy(), answer=pairs.answer_feature.to_numpy())
