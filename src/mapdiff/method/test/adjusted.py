"""The test on the adjusted slope, which needs no model.

The adjusted slope is that of E_k (Δa − M₀ Δc) − β Δz_j: the change in the answer feature, less what the
shared map makes of the moved context. A replication shows that the best linear maps differ.
"""

import numpy as np
import pandas as pd
from scipy import special

from mapdiff.method.features.codes import Encoded
from mapdiff.method.maps.shared import SharedMap
from mapdiff.method.test.slopes import (
    Evidence,
    answer_encoder_rows,
    context_codes,
    p_values,
    slope_columns,
    slopes,
)
from mapdiff.stats.algebra import product
from mapdiff.stats.arrays import Array, centred
from mapdiff.stats.intervals import ALPHA, Clusters, Estimate, holm
from mapdiff.stats.states import States


def measure(
    pairs: pd.DataFrame, shared: SharedMap, fit: Encoded, *splits: Encoded, gated: bool = True
) -> Evidence:
    """Per-row inputs [n, R] of the test, over the rows of all `splits`. `gated=False` leaves `gated` NaN."""
    codes = {rows: context_codes(pairs, rows) for rows in {fit, *splits}}
    tested_codes = np.hstack([codes[rows] for rows in splits])
    activation = tested_codes.mean(0)
    encoder_rows = answer_encoder_rows(pairs, fit.saes.answer)
    raw = np.vstack([product(rows.states.answer_change, encoder_rows.T) for rows in splits])

    instrument = centred(np.sqrt(activation))
    slope_weights = instrument / np.maximum(
        (instrument * activation).sum(0), 1e-12
    )  # a slope is Σ weight · y
    context_change = np.vstack([rows.states.context_change for rows in splits], dtype=float)
    explained, variance = shared.explain(
        encoder_rows, codes[fit], context_change, tested_codes, slope_weights
    )

    code_change: Array = np.full(raw.shape, np.nan)
    if gated:
        k = pairs.answer_feature.to_numpy()
        code_change = np.vstack([rows.answer.change(k) for rows in splits]) / pairs.answer_sd.to_numpy()
    return {
        "activation": activation,
        "raw": raw,
        "adjusted": raw - explained,
        "gated": code_change,
        "shared_variance": np.tile(variance, (len(raw), 1)),
        "shared_degrees": np.full(raw.shape, shared.degrees),
    }


def assess(pairs: pd.DataFrame, evidence: Evidence, clusters: Clusters, delta: float) -> pd.DataFrame:
    """Slopes, intervals, p-values and verdicts, one row a pair. Holm's correction spans all `pairs`.

    `passes` is the test of the raw and adjusted slopes, `passes_gate` that of the gated slope, and
    `replicated` is both.
    """
    sign = np.sign(pairs.sensitivity.to_numpy())
    activation = evidence["activation"]
    raw = slopes(clusters, activation, evidence["raw"])
    gated = slopes(clusters, activation, evidence["gated"])
    adjusted = [
        with_shared_error(slope, evidence, r, widening(pairs.searched.iloc[r], len(pairs)))
        for r, slope in enumerate(slopes(clusters, activation, evidence["adjusted"]))
    ]
    columns = slope_columns("raw", raw) | slope_columns("adjusted", adjusted) | slope_columns("gated", gated)
    test = pd.DataFrame(columns, index=pairs.index)
    test["g_star"] = np.array([slope.degrees + 1 for slope in raw], float)
    test["fires"] = (activation > 0).sum(0)
    test["p"] = np.maximum(p_values(raw, sign), p_values(adjusted, sign))
    test["p_holm"] = holm(test.p.to_numpy())
    test["p_gated"] = p_values(gated, sign)

    both_reach_delta = (test.raw * sign >= delta) & (test.adjusted * sign >= delta)
    test["passes_without_holm"] = both_reach_delta & (test.p < ALPHA)
    test["passes"] = both_reach_delta & (test.p_holm < ALPHA)
    test["passes_gate"] = (test.gated * sign >= delta) & (test.p_gated < ALPHA)
    test["replicated"] = test.passes & test.passes_gate
    return test


def with_shared_error(adjusted: Estimate, evidence: Evidence, r: int, factor: float) -> Estimate:
    """Add M₀'s estimation variance to pair r's adjusted slope, with that standard error times `factor`."""
    variance = evidence["shared_variance"][:, r].max(initial=0)
    degrees = evidence["shared_degrees"][:, r].max(initial=0)
    return adjusted.plus_variance(factor**2 * variance, degrees)


def widening(searched: int, tested: int) -> float:
    """Selection correction: the factor on M₀'s standard error for Bonferroni over all `searched` pairs.

    Held-out rows reuse the same M₀, so a pair that was selected for M₀'s estimation error keeps that error.
    """
    return float(special.ndtri(ALPHA / max(searched, tested)) / special.ndtri(ALPHA / tested))


def rows_per_dimension(fit: States) -> float:
    """Both checkpoints' fit rows for each context dimension. With too few, M₀ cannot be trusted."""
    return 2 * len(fit) / fit.context_pre.shape[1]
