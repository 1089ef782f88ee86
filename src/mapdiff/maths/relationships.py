"""The relationship test: slopes of an answer feature's change on a context feature's activation.

`measure` reduces states to per-row statistics and `assess` tests those, so a verdict can be recomputed
without the states. Slopes are standardised by the two features' sds on the discovery rows.
"""

from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from mapdiff.maths.algebra import product
from mapdiff.maths.arrays import Array, centred, correlation
from mapdiff.maths.features import Encoded
from mapdiff.maths.intervals import ALPHA, Clusters, Estimate, holm
from mapdiff.maths.maps import MapPair
from mapdiff.maths.sae import Sae
from mapdiff.maths.shared_map import SharedMap

PAIR = ["context_feature", "answer_feature"]
MOST_COACTIVE = 10
# Features with a lower firing rate are too rare to confound another feature's slope.
COACTIVE_FLOOR = 0.005

Evidence = dict[str, Array]  # each [n, R], for R relationships

ASSESSED = [
    *(f"{name}{end}" for name in ("raw", "adjusted", "gated") for end in ("", "_low", "_high")),
    *("g_star", "fires", "p", "p_holm", "p_gated", "passes_alone", "passes", "passes_gate", "replicated"),
]


def slopes(clusters: Clusters, activation: Array, y: Array) -> list[Estimate]:
    """Cluster-robust slopes of y [n, R] on z̄ [n, R], with √z̄ as the instrumental variable.

    Under least squares a sparse feature's few strongest rows dominate, which leaves hardly any degrees of
    freedom. Where y is linear in z̄, both estimate the same slope.
    """
    return clusters.slopes(activation, y, np.sqrt(activation))


def measure(
    pairs: pd.DataFrame, shared: SharedMap, fit: Encoded, *parts: Encoded, gated: bool = True
) -> Evidence:
    """Per-row inputs [n, R] of the test, over the concatenated `parts`. `gated=False` leaves `gated` NaN."""
    j, k, context_sd, answer_sd = (pairs[name].to_numpy() for name in (*PAIR, "context_sd", "answer_sd"))
    codes = {rows: rows.context.only(j).stacked() / context_sd for rows in {fit, *parts}}
    on_rows = np.hstack([codes[rows] for rows in parts])
    readers, activation = fit.saes.answer.encoder[k] / answer_sd[:, None], on_rows.mean(0)
    instrument = centred(np.sqrt(activation))
    weights = instrument / np.maximum((instrument * activation).sum(0), 1e-12)
    change = np.vstack([rows.states.context_change for rows in parts], dtype=float)
    explained, variance = shared.explain(readers, codes[fit], change, on_rows, weights)
    raw = np.vstack([product(rows.states.answer_change, readers.T) for rows in parts])
    return {
        "activation": activation,
        "raw": raw,
        "adjusted": raw - explained,
        "gated": np.vstack([rows.answer.change(k) for rows in parts]) / answer_sd if gated else raw * np.nan,
        "shared_variance": np.tile(variance, (len(raw), 1)),
        "shared_degrees": np.full(raw.shape, shared.degrees),
    }


def overlap(pairs: pd.DataFrame, activation: Array, sae: Sae) -> Array:
    """[R, R]: the slope that pair r would show if pair s alone were real, with a slope of 1.

    Context features fire together and answer features overlap, so one change shows in many pairs.
    """
    k, answer_sd = pairs.answer_feature.to_numpy(), pairs.answer_sd.to_numpy()
    together = centred(np.sqrt(activation)).T @ activation
    follows = together / np.maximum(np.diag(together), 1e-12)[:, None]
    return follows * (sae.encoder[k] @ sae.unit_writers(k).T) * answer_sd / answer_sd[:, None]


def widening(searched: int, tested: int) -> float:
    """Selection correction: the factor on M₀'s standard error for Bonferroni over all `searched` pairs.

    Held-out rows reuse the same M₀, so a pair that was selected for M₀'s estimation error keeps that error.
    """
    return float(special.ndtri(ALPHA / max(searched, tested)) / special.ndtri(ALPHA / tested))


def with_shared_error(adjusted: Estimate, evidence: Evidence, r: int, factor: float) -> Estimate:
    """Add M₀'s estimation variance to pair r's adjusted slope, with that standard error times `factor`."""
    variance, degrees = (evidence[f"shared_{name}"][:, r].max(initial=0) for name in ("variance", "degrees"))
    return adjusted.plus_variance(factor**2 * variance, degrees)


def assess(pairs: pd.DataFrame, evidence: Evidence, clusters: Clusters, delta: float) -> pd.DataFrame:
    """Slopes, intervals, p-values and verdicts, one row a pair. Holm's correction spans all `pairs`."""
    records: list[dict[str, Any]] = []
    found = (slopes(clusters, evidence["activation"], evidence[y]) for y in ("raw", "adjusted", "gated"))
    for r, (sign, raw, adjusted, gated) in enumerate(zip(np.sign(pairs.sensitivity), *found, strict=True)):
        x = evidence["activation"][:, r]
        adjusted = with_shared_error(adjusted, evidence, r, widening(pairs.searched.iloc[r], len(pairs)))
        records.append(
            {
                **raw.columns("raw"),
                **adjusted.columns("adjusted"),
                **gated.columns("gated"),
                "g_star": raw.degrees + 1,
                "fires": int((x > 0).sum()),
                "p": max(raw.times(sign).p_positive(), adjusted.times(sign).p_positive()),
                "p_gated": gated.times(sign).p_positive(),
            }
        )
    table = pd.DataFrame(records, index=pairs.index, columns=ASSESSED, dtype=float)
    sign = np.sign(pairs.sensitivity)
    large = (table.raw * sign >= delta) & (table.adjusted * sign >= delta)
    table["fires"] = table.fires.astype(int)
    table["p_holm"] = holm(table.p.to_numpy())
    table["passes_alone"] = large & (table.p < ALPHA)
    table["passes"] = large & (table.p_holm < ALPHA)
    table["passes_gate"] = (table.gated * sign >= delta) & (table.p_gated < ALPHA)
    table["replicated"] = table.passes & table.passes_gate
    return table


def describe(pairs: pd.DataFrame, rows: Encoded, maps: MapPair, evidence: Evidence) -> pd.DataFrame:
    """Diagnostics that affect no verdict: each checkpoint's slope, slopes controlling for co-active features
    (`stands_alone` if the raw one survives), and the correlation of predicted with actual code changes."""
    states, sae, k = rows.states, rows.saes.answer, pairs.answer_feature.to_numpy()
    pre, post = (
        sae.preactivations(a, k) / pairs.answer_sd.to_numpy() for a in (states.answer_pre, states.answer_post)
    )
    predicted = sae.codes(maps.post(states.context_post), k) - sae.codes(maps.pre(states.context_pre), k)
    each = [slopes(states.clusters, evidence["activation"], values) for values in (pre, post)]
    live = rows.context.live_on_either(COACTIVE_FLOOR)
    neighbours = rows.context.only(live).mean
    records = []
    for r, feature in enumerate(pairs.context_feature):
        x, others = evidence["activation"][:, r], neighbours[:, live != feature]
        fixed = others[
            :, np.argsort(-np.abs(correlation(others, x)), kind="stable")[:MOST_COACTIVE]
        ].toarray()
        x_alone, raw_alone, gated_alone = _residuals(
            fixed, np.column_stack([x, evidence["raw"][:, r], evidence["gated"][:, r]])
        ).T
        records.append(
            {
                **each[0][r].columns("pre"),
                **each[1][r].columns("post"),
                **states.clusters.slope(x_alone, raw_alone).columns("raw_alone"),
                **states.clusters.slope(x_alone, gated_alone).columns("gated_alone"),
                "code_correlation": correlation(predicted[:, [r]], evidence["gated"][:, r])[0],
            }
        )
    names = [
        f"{n}{end}" for n in ("pre", "post", "raw_alone", "gated_alone") for end in ("", "_low", "_high")
    ]
    table = pd.DataFrame(records, index=pairs.index, columns=[*names, "code_correlation"], dtype=float)
    rises = pairs.sensitivity > 0
    return table.assign(
        stands_alone=(rises & (table.raw_alone_low > 0)) | (~rises & (table.raw_alone_high < 0))
    )


def _residuals(x: Array, y: Array) -> Array:
    x, y = centred(x), centred(y)
    return y - x @ np.linalg.lstsq(x, y)[0]
