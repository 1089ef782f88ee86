"""The relationship test and the gated check.

`measure` turns states into a few numbers a row, and `assess` decides from those alone, so a verdict
can be recomputed without the states. Slopes are in sds of the answer feature's preactivation per sd
of the context feature, with the sds that the screen recorded.
"""

from typing import Any

import numpy as np
import pandas as pd

from mapdiff.maths.arrays import Array, centred
from mapdiff.maths.features import Encoded
from mapdiff.maths.intervals import ALPHA, Clusters, holm
from mapdiff.maths.maps import MapPair
from mapdiff.maths.shared_map import SharedMap

PAIR = ["context_feature", "answer_feature"]
MOST_COACTIVE = 10
# Features rarer than this cannot carry a neighbour's slope far enough to matter.
COACTIVE_FLOOR = 0.005

Evidence = dict[str, Array]  # each [n, R], for R relationships

ASSESSED = [
    *(f"{name}{end}" for name in ("raw", "adjusted", "gated") for end in ("", "_low", "_high")),
    *("g_star", "fires", "p", "p_holm", "p_gated", "passes_alone", "passes", "replicated"),
]


def measure(pairs: pd.DataFrame, rows: Encoded, shared: SharedMap) -> Evidence:
    states, k = rows.states, pairs.answer_feature.to_numpy()
    answer_sd = pairs.answer_sd.to_numpy()
    readers = rows.saes.answer.encoder[k] / answer_sd[:, None]
    activation = rows.context.mean(pairs.context_feature.to_numpy()) / pairs.context_sd.to_numpy()
    raw = states.answer_change @ readers.T
    x = centred(activation)
    moves = x.T @ states.context_change / np.maximum((x**2).sum(0), 1e-12)[:, None]
    return {
        "activation": activation,
        "raw": raw,
        "adjusted": raw - states.context_change @ (readers @ shared.weight).T,
        "gated": rows.answer.change(k) / answer_sd,
        "shared_variance": np.tile(shared.variance(readers, moves), (len(states), 1)),
    }


def assess(pairs: pd.DataFrame, evidence: Evidence, clusters: Clusters, delta: float) -> pd.DataFrame:
    """One row a relationship, with slopes in their own sign. Holm's correction runs over all of `pairs`."""
    records: list[dict[str, Any]] = []
    for r, sign in enumerate(np.sign(pairs.sensitivity)):
        x = evidence["activation"][:, r]
        raw, adjusted, gated = (clusters.slope(x, evidence[y][:, r]) for y in ("raw", "adjusted", "gated"))
        adjusted = adjusted.plus_variance(evidence["shared_variance"][:, r].max(initial=0))
        records.append(
            {
                **raw.columns("raw"),
                **adjusted.columns("adjusted"),
                **gated.columns("gated"),
                "g_star": raw.degrees + 1,
                "fires": int((x > 0).sum()),
                # Doubled, so that it agrees with the two-sided intervals.
                "p": min(1.0, 2 * max(raw.times(sign).p_positive(), adjusted.times(sign).p_positive())),
                "p_gated": gated.times(sign).p_positive(),
            }
        )
    table = pd.DataFrame(records, index=pairs.index, columns=ASSESSED, dtype=float)
    sign = np.sign(pairs.sensitivity)
    large = (table.raw * sign >= delta) & (table.adjusted * sign >= delta)
    table["fires"] = table.fires.astype(int)
    table["p_holm"] = holm(table.p.to_numpy())
    table["passes_alone"] = large & (table.p < ALPHA) & (table.p_gated < ALPHA)
    table["passes"] = large & (table.p_holm < ALPHA)
    table["replicated"] = table.passes & (table.p_gated < ALPHA)
    return table


def describe(pairs: pd.DataFrame, rows: Encoded, maps: MapPair, evidence: Evidence) -> pd.DataFrame:
    """Figures that decide nothing: each checkpoint's slope, the slope beside co-active features, and
    how well the maps predict the answer feature's actual change."""
    states, sae, k = rows.states, rows.saes.answer, pairs.answer_feature.to_numpy()
    pre, post = (
        sae.preactivations(a, k) / pairs.answer_sd.to_numpy() for a in (states.answer_pre, states.answer_post)
    )
    predicted = sae.codes(maps.post(states.context_post), k) - sae.codes(maps.pre(states.context_pre), k)
    live = rows.context.live_on_either(COACTIVE_FLOOR)
    neighbours = rows.context.mean(live)
    records = []
    for r, feature in enumerate(pairs.context_feature):
        x, others = evidence["activation"][:, r], neighbours[:, live != feature]
        fixed = others[:, np.argsort(-np.abs(correlation(others, x)), kind="stable")[:MOST_COACTIVE]]
        x_alone, raw_alone, gated_alone = _residuals(
            fixed, np.column_stack([x, evidence["raw"][:, r], evidence["gated"][:, r]])
        ).T
        records.append(
            {
                **states.clusters.slope(x, pre[:, r]).columns("pre"),
                **states.clusters.slope(x, post[:, r]).columns("post"),
                **states.clusters.slope(x_alone, raw_alone).columns("raw_alone"),
                **states.clusters.slope(x_alone, gated_alone).columns("gated_alone"),
                "code_correlation": correlation(predicted[:, [r]], evidence["gated"][:, r])[0],
            }
        )
    slopes = [
        f"{n}{end}" for n in ("pre", "post", "raw_alone", "gated_alone") for end in ("", "_low", "_high")
    ]
    return pd.DataFrame(records, index=pairs.index, columns=[*slopes, "code_correlation"], dtype=float)


def correlation(x: Array, y: Array) -> Array:
    """Of each column of x [n, m] with y [n]; 0 where either is constant."""
    x, y = centred(x), centred(y)
    norms = np.linalg.norm(x, axis=0) * np.linalg.norm(y)
    return np.divide(y @ x, norms, out=np.zeros(x.shape[1]), where=norms > 1e-12)


def _residuals(x: Array, y: Array) -> Array:
    x, y = centred(x), centred(y)
    return y - x @ np.linalg.lstsq(x, y)[0]
