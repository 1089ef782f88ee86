"""The test on the writer slope: that of E_k (a(r, post) − a(r, pre)) on z_j, over both readers r."""

import numpy as np
import pandas as pd

from mapdiff.method.arms.hybrids import Hybrids
from mapdiff.method.features.codes import Encoded
from mapdiff.method.test import adjusted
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

SWAP_SLOPES = ("writer", "reader", "writer_under_pre", "writer_under_post")


def measure(pairs: pd.DataFrame, rows: Encoded, hybrids: Hybrids | None) -> Evidence:
    """Under each reader, z_j and the writer effect on preactivation k, [n, R]. NaN without `hybrids`."""
    activation_pre, activation_post = context_codes(pairs, rows)
    evidence = {"activation_pre": activation_pre, "activation_post": activation_post}
    if not hybrids:
        absent = np.full(activation_pre.shape, np.nan)
        return evidence | {"writer_pre": absent, "writer_post": absent}
    encoder_rows = answer_encoder_rows(pairs, rows.saes.answer)
    under_pre, under_post = hybrids.writer_effects(rows.states.answer_pre, rows.states.answer_post)
    return evidence | {
        "writer_pre": product(under_pre, encoder_rows.T),
        "writer_post": product(under_post, encoder_rows.T),
    }


def swap_slopes(evidence: Evidence, items: Array, families: Array) -> dict[str, list[Estimate]]:
    """Each of `SWAP_SLOPES` for each pair, on the rows where both hybrids have an answer state."""
    answered = np.isfinite(evidence["writer_pre"] + evidence["writer_post"]).all(1)
    z_pre = evidence["activation_pre"][answered]
    z_post = evidence["activation_post"][answered]
    under_pre = evidence["writer_pre"][answered]
    under_post = evidence["writer_post"][answered]
    reader_effect = evidence["raw"][answered] - (under_pre + under_post) / 2
    clusters = Clusters(items[answered], families[answered])
    stacked_clusters = Clusters(np.tile(items[answered], 2), np.tile(families[answered], 2))

    def stacked(pre: Array, post: Array) -> Array:
        # Centred under each reader, or a writer effect that differs between them would pass for a slope.
        return np.vstack([centred(pre), centred(post)])

    return {
        "writer": stacked_clusters.slopes(
            stacked(z_pre, z_post),
            stacked(under_pre, under_post),
            instrument=stacked(np.sqrt(z_pre), np.sqrt(z_post)),
        ),
        "reader": slopes(clusters, (z_pre + z_post) / 2, reader_effect),
        "writer_under_pre": slopes(clusters, z_pre, under_pre),
        "writer_under_post": slopes(clusters, z_post, under_post),
    }


def assess(
    pairs: pd.DataFrame, evidence: Evidence, items: Array, families: Array, delta: float
) -> pd.DataFrame:
    """`adjusted.assess` with the writer slope deciding in place of the adjusted one, and each pair's `site`.

    The raw slope must pass too, which keeps out a change in the reader that the writer undoes.
    """
    clusters = Clusters(items, families)
    sign = np.sign(pairs.sensitivity.to_numpy())
    test = adjusted.assess(pairs, evidence, clusters, delta)
    slopes_of = swap_slopes(evidence, items, families)
    for name in SWAP_SLOPES:
        test = test.assign(**slope_columns(name, slopes_of[name]))
    slopes_of["raw"] = slopes(clusters, evidence["activation"], evidence["raw"])

    p = {name: p_values(slopes_of[name], sign) for name in ("raw", "writer", "reader")}
    reaches_delta = {name: test[name] * sign >= delta for name in p}
    test["p"] = np.maximum(p["raw"], p["writer"])
    test["p_holm"] = holm(test.p.to_numpy())
    test["passes"] = reaches_delta["raw"] & reaches_delta["writer"] & (test.p_holm < ALPHA)
    test["replicated"] = test.passes & test.passes_gate

    in_writer = reaches_delta["writer"] & (holm(p["writer"]) < ALPHA)
    in_reader = reaches_delta["reader"] & (holm(p["reader"]) < ALPHA)
    site = np.select([in_writer & in_reader, in_writer, in_reader], ["both", "writer", "reader"], "unclear")
    return test.assign(site=site)
