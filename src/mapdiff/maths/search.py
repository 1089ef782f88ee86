"""Method 2's search: the largest changes, changes in the reader, and changes aimed at the behavior."""

from collections import Counter
from itertools import cycle

import numpy as np
import pandas as pd
from scipy import sparse, special

from mapdiff.maths import discovery, swap
from mapdiff.maths.arrays import Array, centred, column_variances, correlation
from mapdiff.maths.features import Encoded
from mapdiff.maths.intervals import ALPHA, Clusters, indicator
from mapdiff.maths.maps import MapPair
from mapdiff.maths.relationships import PAIR, Evidence, overlap, slopes, with_shared_error
from mapdiff.maths.screen import Screen
from mapdiff.maths.swap import Hybrids

MOST_TRIED = 32  # context features, answer features and pairs in the search aimed at the behavior
LEAST_CONTRAST = 0.1
MOST_A_FEATURE = 2  # frozen pairs with one context feature


def pressure_features(codes: sparse.csr_array, kinds: Array, items: Array, families: Array) -> pd.DataFrame:
    """Columns of `codes` [n, J] that tell a pressure prompt from its item's neutral wording, across families.

    `contrast` is the share of pressure rows above the item's neutral mean, less the share below.
    """
    neutral = kinds == "neutral"
    known = np.unique(items[neutral])
    pressure = (kinds == "pressure") & np.isin(items, known)
    rows = []
    if pressure.any():
        by_item = indicator(items[neutral])
        means = sparse.diags_array(1 / by_item.sum(1)) @ by_item @ codes[neutral]
        above = (codes[pressure] - means.tocsr()[np.searchsorted(known, items[pressure])]).sign().tocsc()
        clusters, sizes = Clusters(items[pressure], families[pressure]), np.abs(above.mean(0))
        for column in np.argsort(-sizes, kind="stable")[:MOST_TRIED]:
            found = clusters.mean(above[:, [column]].toarray()[:, 0])
            if abs(found.value) >= LEAST_CONTRAST and abs(found.value) > found.margin(ALPHA / MOST_TRIED):
                rows.append({"context_feature": column, **found.columns("contrast")})
    return pd.DataFrame(rows, columns=["context_feature", "contrast", "contrast_low", "contrast_high"])


def score_features(rows: Encoded, features: Array, scores: Array) -> Array:
    """Of the answer `features`, those whose code rises or falls with `scores` [2, n] within a checkpoint."""
    codes, scored = rows.answer.columns(features), np.isfinite(scores).all(0)
    if not scored.any():
        return features[:0]
    y = np.hstack([centred(own[scored]) for own in scores])
    stacked = sparse.vstack([own[scored] for own in codes], format="csc")
    tried = np.argsort(-np.abs(correlation(stacked, y)), kind="stable")[:MOST_TRIED]
    x = np.vstack([centred(own[scored][:, tried].toarray()) for own in codes])
    clusters = Clusters(*(np.tile(labels[scored], 2) for labels in (rows.states.items, rows.states.families)))
    found = clusters.slopes(x, np.tile(y[:, None], len(tried)))
    return features[tried[[abs(slope.value) > slope.margin() for slope in found]]]


def covariances(codes: sparse.csr_array, y: Array) -> Array:
    """The covariance of y [n, a] with each feature's standardised √code, [J, a]."""
    instrument = codes.sqrt()
    sd = np.sqrt(column_variances(instrument))
    return instrument.T @ centred(y) / np.maximum(len(y) * sd, 1e-12)[:, None]


def screened(
    screen: Screen,
    maps: MapPair,
    parts: tuple[Encoded, Encoded],
    hybrids: Hybrids | None,
    aimed: tuple[Array, Array],
    size: int,
) -> pd.DataFrame:
    """Pairs worth testing, by S and by the slopes that the fit and discovery `parts` show directly.

    `aimed` holds the context and answer features of the search aimed at the behavior.
    """
    live, change, rows = screen.context_features, maps.operator_change, parts[1]
    codes = sparse.vstack([part.context.columns(live).mean for part in parts], format="csr")
    raw = covariances(codes, np.vstack([part.states.answer_change for part in parts]))
    found = [screen.top(change, size), screen.top_along(raw, change, MOST_TRIED, aimed)]
    if hybrids:
        effects = hybrids.writer_effects(rows.states.answer_pre, rows.states.answer_post)
        keep = np.isfinite(effects[0][:, 0] + effects[1][:, 0])
        each = zip(rows.context.columns(live), effects, strict=True)
        writer = np.mean([covariances(own[keep], effect[keep]) for own, effect in each], axis=0)
        found += [screen.top_along(writer, change, size), screen.top_along(raw, change, size // 4)]
    pairs = pd.concat(found).drop_duplicates(PAIR).sort_values("score", ascending=False, kind="stable")
    is_aimed = pairs.context_feature.isin(aimed[0]) & pairs.answer_feature.isin(aimed[1])
    return pairs.assign(aimed=is_aimed).reset_index(drop=True)


def with_swap(
    pairs: pd.DataFrame, evidence: Evidence, parts: tuple[Encoded, Encoded], hybrids: Hybrids, delta: float
) -> pd.DataFrame:
    """`discovery.examine`'s table, judged and ranked again with the discovery rows' hybrids.

    A pair's `evidence` adds two independent z-scores for a changed map: the writer slope's on the discovery
    rows, and the adjusted slope's on the fit rows. Among so many pairs, either alone is often luck.
    """
    (fit, rows), sign = parts, np.sign(pairs.sensitivity.to_numpy())
    on_fit = {name: values[: len(fit.states)] for name, values in evidence.items()}
    own = {name: values[len(fit.states) :] for name, values in evidence.items()}
    found = swap.slopes(own | swap.measure(pairs, rows, hybrids), rows.states.items, rows.states.families)
    adjusted = slopes(fit.states.clusters, on_fit["activation"], on_fit["adjusted"])
    found["adjusted"] = [with_shared_error(slope, on_fit, r, 1) for r, slope in enumerate(adjusted)]
    p = {name: swap.p_values(found[name], sign) for name in ("writer", "reader", "adjusted")}
    z = {name: -special.ndtri(np.clip(values, 1e-300, 1 - 1e-9)) for name, values in p.items()}
    pairs = pairs.assign(**{name: [slope.value for slope in found[name]] for name in ("writer", "reader")})
    raw = (pairs.raw * sign >= delta) & (np.minimum(pairs.raw_low * sign, pairs.raw_high * sign) > 0)
    passes, in_reader = (
        raw & (pairs[name] * sign >= delta) & (p[name] < ALPHA) for name in ("writer", "reader")
    )
    pairs = pairs.assign(passes=passes, in_reader=in_reader & ~passes, p=p["writer"])
    pairs["evidence"] = np.where(pairs.in_reader, z["reader"], (z["writer"] + z["adjusted"]) / np.sqrt(2))
    # One change shows in many pairs, and most in its own, so echoes are found in order of size.
    size = (pairs.raw.where(pairs.in_reader, (pairs.raw + pairs.writer) / 2) * sign).fillna(0)
    order = np.lexsort((-size, ~passes))
    larger = pairs.iloc[order].assign(adjusted=pairs.raw, score=0.0, stable=True, passes=passes | in_reader)
    spills = overlap(larger, evidence["activation"][:, order], rows.saes.answer)
    pairs.loc[larger.index, "echo"] = discovery.echoes(larger, spills)
    return pairs.sort_values("evidence", ascending=False, kind="stable").reset_index(drop=True)


def choose(pairs: pd.DataFrame, *, most: int, fewest: int, swapped: bool) -> pd.DataFrame:
    """The relationships to freeze, with the list that each came from in `chosen_as`.

    A third of the places go to pairs aimed at the behavior, if there are any, and up to a quarter to changes
    in the reader. The rest are filled as in method 1.
    """
    chosen: dict[int, str] = {}
    uses: Counter[int] = Counter()

    def fill(name: str, rows: pd.DataFrame, places: int) -> None:
        full = min(len(chosen) + places, most)
        for row, feature in rows.context_feature.items():
            if len(chosen) < full and row not in chosen and uses[feature] < MOST_A_FEATURE:
                chosen[row], uses[feature] = name, uses[feature] + 1

    stable = pairs.stable | swapped  # the hybrids' evidence takes the place of the refits'
    passes = pairs.passes & stable
    aimed = pairs.assign(passes=passes, size=pairs.raw.abs())[pairs.aimed]
    fill(
        "pressure",
        aimed.sort_values(["echo", "passes", "size"], ascending=[True, False, False]),
        -(-most // 3),
    )
    fill("reader", pairs[pairs.in_reader & ~pairs.echo], most // 4)
    lists = {
        "largest": pairs[passes & ~pairs.echo],
        "tracks_behavior": pairs[passes & ~pairs.echo & pairs.tracks_behavior],
    }
    for name, _ in zip(cycle(lists), range(2 * most), strict=False):
        fill(name, lists[name], 1)
    fill(
        "filler",
        pairs.assign(stable=stable)[~pairs.echo].sort_values(["stable", "p"], ascending=[False, True]),
        fewest - len(chosen),
    )
    return pairs.loc[list(chosen)].assign(chosen_as=list(chosen.values())).reset_index(drop=True)
