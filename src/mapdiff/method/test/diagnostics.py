"""Figures that describe each relationship, and decide no claim."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from mapdiff.method.columns import CHECKPOINT, SAE
from mapdiff.method.features.codes import Encoded, Saes
from mapdiff.method.features.semantics import TOP_EXAMPLES
from mapdiff.method.maps.fit import MapPair
from mapdiff.method.splits import Split
from mapdiff.method.test.slopes import Evidence, answer_encoder_rows, slope_columns, slopes
from mapdiff.record.column_types import counts, finite, table, text
from mapdiff.record.schemas import register
from mapdiff.stats.arrays import centred, correlation
from mapdiff.stats.intervals import UNKNOWN, Estimate
from mapdiff.stats.states import CHECKPOINTS

RELATIONSHIP_EXAMPLES = "rows/examples.parquet"
register(
    {
        RELATIONSHIP_EXAMPLES: table(
            "relationship sae checkpoint rank",
            counts("relationship rank"),
            SAE,
            CHECKPOINT,
            text("id"),
            finite("activation"),
        )
    }
)

MOST_COACTIVE = 10
# Features with a lower firing rate are too rare to confound another feature's slope.
COACTIVE_FLOOR = 0.005


def describe(pairs: pd.DataFrame, rows: Encoded, maps: MapPair, evidence: Evidence) -> pd.DataFrame:
    """Each checkpoint's slope, the slopes with co-active features held fixed, and how well the maps predict.

    A bystander, which only fires along with the true feature, can replicate too. A pair `stands_alone` if its
    raw slope survives holding the co-active features fixed.
    """
    states = rows.states
    answer_sae = rows.saes.answer
    k = pairs.answer_feature.to_numpy()
    columns: dict[str, Any] = {}
    for checkpoint in CHECKPOINTS:
        preactivation = answer_sae.preactivations(states.answer(checkpoint), k) / pairs.answer_sd.to_numpy()
        columns |= slope_columns(checkpoint, slopes(states.clusters, evidence["activation"], preactivation))

    raw_alone, gated_alone = _slopes_with_coactive_fixed(pairs, rows, evidence)
    columns |= slope_columns("raw_alone", raw_alone) | slope_columns("gated_alone", gated_alone)

    predicted = answer_sae.codes(maps.post(states.context_post), k) - answer_sae.codes(
        maps.pre(states.context_pre), k
    )
    correlations = [correlation(predicted[:, [r]], evidence["gated"][:, r])[0] for r in range(len(pairs))]
    columns["code_correlation"] = np.array(correlations, float)

    rises = pairs.sensitivity.to_numpy() > 0
    columns["stands_alone"] = np.where(rises, columns["raw_alone_low"] > 0, columns["raw_alone_high"] < 0)
    return pd.DataFrame(columns, index=pairs.index)


def _slopes_with_coactive_fixed(
    pairs: pd.DataFrame, rows: Encoded, evidence: Evidence
) -> tuple[list[Estimate], list[Estimate]]:
    """The raw and the gated slopes, after regressing out the context features most correlated with j."""
    live = rows.context.live_on_either(COACTIVE_FLOOR)
    codes = rows.context.only(live).mean
    raw_slopes = []
    gated_slopes = []
    for r, feature in enumerate(pairs.context_feature):
        others = codes[:, live != feature]
        closeness = np.abs(correlation(others, evidence["activation"][:, r]))
        coactive = centred(others[:, np.argsort(-closeness, kind="stable")[:MOST_COACTIVE]].toarray())
        values = centred(np.column_stack([evidence[name][:, r] for name in ("activation", "raw", "gated")]))
        activation, raw, gated = (values - coactive @ np.linalg.lstsq(coactive, values)[0]).T
        raw_slopes.append(rows.states.clusters.slope(activation, raw))
        gated_slopes.append(rows.states.clusters.slope(activation, gated))
    return raw_slopes, gated_slopes


def on_first_tokens(pairs: pd.DataFrame, split: Split, saes: Saes) -> pd.DataFrame:
    """The raw slope on the mean of the first few tokens, which the checkpoints' lengths cannot affect."""
    raw_slopes = [UNKNOWN] * len(pairs)
    if "first_tokens_pre" in split.arrays:
        rows = Encoded(split.with_answers("first_tokens"), saes)
        activation = rows.context.mean(pairs.context_feature.to_numpy()) / pairs.context_sd.to_numpy()
        change = rows.states.answer_change @ answer_encoder_rows(pairs, saes.answer).T
        raw_slopes = slopes(rows.states.clusters, activation, change)
    return pd.DataFrame(slope_columns("first_tokens", raw_slopes), index=pairs.index)


def most_active(pairs: pd.DataFrame, rows: Encoded, prompts: pd.DataFrame) -> Iterator[dict[str, Any]]:
    """The rows on which each pair's two features are most active, on each checkpoint."""
    for pair in pairs.itertuples():
        for kind, checkpoint in itertools.product(Saes._fields, CHECKPOINTS):
            codes = getattr(getattr(rows, kind), checkpoint)
            activation = codes[:, [getattr(pair, f"{kind}_feature")]].toarray()[:, 0]
            top = np.argsort(-activation, kind="stable")[: min(TOP_EXAMPLES, np.count_nonzero(activation))]
            key = {"relationship": pair.relationship, "sae": kind, "checkpoint": checkpoint}
            for rank, row in enumerate(top, 1):
                yield key | {"rank": rank, "id": prompts.id[row], "activation": activation[row]}
