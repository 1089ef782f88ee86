"""The test on the adjusted slope, which needs no model.

The adjusted slope is that of E_k (Δa − M₀ Δc) − β Δz_j: the change in the answer feature, less what the
shared map makes of the moved context. A replication shows that the best linear maps differ.

M₀ has no penalty, since shrinkage would leave context movement to be read as a changed map. It is fitted
beside z_j, with a coefficient for each checkpoint, or it would absorb a real change; β is pre's. Its
variance, from CR2 residuals, is added to the slope's. A pair picked for M₀'s error keeps that error on new
rows, so its standard error is widened by z(0.05 / N) / z(0.05 / R), for N pairs screened and R frozen.

A large change biases M₀, so the search also sets a pair aside as an echo if another with its answer feature
has four times its score.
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
    decide,
    slopes,
)
from mapdiff.stats.arrays import Array, centred
from mapdiff.stats.intervals import ALPHA, Clusters, Estimate
from mapdiff.stats.states import States

DECIDING = ("raw", "adjusted")


def with_adjusted(
    evidence: Evidence, pairs: pd.DataFrame, shared: SharedMap, fit: Encoded, *splits: Encoded
) -> Evidence:
    """`evidence` on the rows of all `splits`, with the `adjusted` change and the error of M₀ in its slope."""
    codes = {rows: context_codes(pairs, rows) for rows in {fit, *splits}}
    activation = evidence["activation"]
    instrument = centred(np.sqrt(activation))
    slope_weights = instrument / np.maximum((instrument * activation).sum(0), 1e-12)  # slope = Σ weight · y
    explained, variance = shared.explain(
        answer_encoder_rows(pairs, fit.saes.answer),
        codes[fit],
        np.vstack([rows.states.context_change for rows in splits], dtype=float),
        np.hstack([codes[rows] for rows in splits]),
        slope_weights,
    )
    return evidence | {
        "adjusted": evidence["raw"] - explained,
        "shared_variance": np.tile(variance, (len(activation), 1)),
        "shared_degrees": np.full(activation.shape, shared.degrees),
    }


def adjusted_slopes(pairs: pd.DataFrame, evidence: Evidence, clusters: Clusters) -> list[Estimate]:
    return [
        with_shared_error(slope, evidence, r, widening(pairs.searched.iloc[r], len(pairs)))
        for r, slope in enumerate(slopes(clusters, evidence["activation"], evidence["adjusted"]))
    ]


def assess(
    pairs: pd.DataFrame, evidence: Evidence, items: Array, families: Array, delta: float
) -> pd.DataFrame:
    """The test, one row a pair. If the twin answered, the slope of post − twin must pass too."""
    clusters = Clusters(items, families)
    activation = evidence["activation"]
    slopes_of = {name: slopes(clusters, activation, evidence[name]) for name in ("raw", "gated")}
    slopes_of["adjusted"] = adjusted_slopes(pairs, evidence, clusters)
    answered = np.isfinite(evidence["twin"]).all(1)
    if not (len(pairs) and answered.any()):
        return decide(pairs, evidence, slopes_of, DECIDING, delta)
    with_twin = Clusters(items[answered], families[answered])
    for name, change in {
        "steering": evidence["twin"],
        "beyond_twin": evidence["raw"] - evidence["twin"],
    }.items():
        slopes_of[name] = slopes(with_twin, activation[answered], change[answered])
    return decide(pairs, evidence, slopes_of, (*DECIDING, "beyond_twin"), delta)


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
