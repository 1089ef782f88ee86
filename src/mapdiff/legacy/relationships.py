"""The test of the frozen relationships, from its stored per-row values.

Each needs three slopes on its sealed side: the raw one, the gated one, and one that rules out a mere movement
of the contexts. That is the writer slope where the freeze sealed the swap, and otherwise the adjusted slope.
"""

from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from mapdiff.legacy.estimators import ALPHA, Clusters, Estimate, centred, holm
from mapdiff.legacy.run import OldRun

ROWS = "rows/relationships.parquet"
FROZEN_COLUMNS = ["relationship", "context_feature", "answer_feature", "sensitivity", "chosen_as"]
SWAP_SLOPES = ("writer", "reader", "writer_under_pre", "writer_under_post")


def uses_swap(run: OldRun) -> bool:
    return run.method == 2 and run.json("frozen/test.json")["slope"] == "writer"


def enough_fit_rows(run: OldRun) -> bool:
    """Only the adjusted slope needs them, since it rests on a fitted shared map."""
    needed = run.threshold("relationships", "rows_per_dimension")
    return uses_swap(run) or run.json("frozen/fit_size.json")["rows_per_dimension"] >= needed


def tested(run: OldRun) -> pd.DataFrame:
    """The slopes, p-values and outcome of each frozen relationship."""
    pairs = run.table("frozen/candidates.csv")
    if pairs.empty:
        return pd.DataFrame()
    swapped = uses_swap(run)
    evidence = run.heldout[["id", "item", "family"]].merge(run.table(ROWS), on="id")
    records = []
    for pair in pairs.itertuples():
        rows = evidence[evidence.relationship == pair.relationship]
        slopes = _slopes(rows, pair.searched, len(pairs))
        if run.method == 2:
            slopes |= _swap_slopes(rows) if swapped else dict.fromkeys(SWAP_SLOPES, Estimate())
        record: dict[str, Any] = {"g_star": slopes["raw"].degrees + 1, "fires": (rows.activation > 0).sum()}
        for name, slope in slopes.items():
            record |= slope.columns(name) | {f"p_{name}": slope.times(np.sign(pair.sensitivity)).p_positive()}
        records.append(record)
    table = pairs[FROZEN_COLUMNS].join(pd.DataFrame(records))

    delta = run.threshold("claims", "relationships_replicate")
    large = table[list(slopes)].mul(np.sign(table.sensitivity), axis=0) >= delta
    deciding = "writer" if swapped else "adjusted"
    table["p"] = np.maximum(table.p_raw, table[f"p_{deciding}"])
    table["p_holm"] = holm(table.p.to_numpy())
    table["passes"] = large.raw & large[deciding] & (table.p_holm < ALPHA)
    table["passes_gate"] = large.gated & (table.p_gated < ALPHA)
    table["replicated"] = table.passes & table.passes_gate & enough_fit_rows(run)
    if swapped:
        writer = large.writer & (holm(table.p_writer.to_numpy()) < ALPHA)
        reader = large.reader & (holm(table.p_reader.to_numpy()) < ALPHA)
        table["site"] = np.select([writer & reader, writer, reader], ["both", "writer", "reader"], "unclear")
    elif run.method == 2:
        table["site"] = None
    return table.drop(columns=[f"p_{name}" for name in slopes if name != "gated"])


def _slope(clusters: Clusters, activation: pd.Series, change: pd.Series) -> Estimate:
    """With √activation as the instrument, so that a sparse feature's few strongest rows do not dominate."""
    return clusters.slope(activation.to_numpy(), change.to_numpy(), np.sqrt(activation.to_numpy()))


def _slopes(rows: pd.DataFrame, searched: int, frozen: int) -> dict[str, Estimate]:
    clusters = Clusters(rows)
    slopes = {name: _slope(clusters, rows.activation, rows[name]) for name in ("raw", "adjusted", "gated")}
    # Held-out rows reuse the fitted shared map, so its error is widened for all the pairs that were searched.
    widening = special.ndtri(ALPHA / max(searched, frozen)) / special.ndtri(ALPHA / frozen)
    slopes["adjusted"] = slopes["adjusted"].plus_variance(
        widening**2 * rows.shared_variance.to_numpy().max(initial=0),
        rows.shared_degrees.to_numpy().max(initial=0),
    )
    return slopes


def _swap_slopes(rows: pd.DataFrame) -> dict[str, Estimate]:
    """On the rows where both hybrids have an answer state."""
    rows = rows[np.isfinite(rows.writer_pre + rows.writer_post)]
    clusters = Clusters(rows)
    activations = rows[["activation_pre", "activation_post"]].to_numpy().T
    writer_effects = rows[["writer_pre", "writer_post"]].to_numpy().T
    # Centred under each reader, or a writer effect that differs between the readers would pass for a slope.
    x, y, instrument = (
        np.concatenate([centred(under_pre), centred(under_post)])
        for under_pre, under_post in (activations, writer_effects, np.sqrt(activations))
    )
    mean_activation = (rows.activation_pre + rows.activation_post) / 2
    return {
        "writer": Clusters(pd.concat([rows, rows])).slope(x, y, instrument),
        "reader": _slope(clusters, mean_activation, rows.raw - (rows.writer_pre + rows.writer_post) / 2),
        "writer_under_pre": _slope(clusters, rows.activation_pre, rows.writer_pre),
        "writer_under_post": _slope(clusters, rows.activation_post, rows.writer_post),
    }
