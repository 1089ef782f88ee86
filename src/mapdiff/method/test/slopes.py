"""The estimator of every slope, and the per-row values that it takes."""

import numpy as np
import pandas as pd

from mapdiff.method.features.codes import Encoded
from mapdiff.record.column_types import counts, finite, numbers, table, text
from mapdiff.stats.arrays import Array, centred
from mapdiff.stats.intervals import Clusters, Estimate
from mapdiff.stats.sae import Sae

PAIR = ["context_feature", "answer_feature"]
EVIDENCE_KEY = ["relationship", "id"]

Evidence = dict[str, Array]  # each [n, R], for R relationships

EVIDENCE_SCHEMA = table(
    "relationship id",
    counts("relationship"),
    text("id"),
    finite("activation raw adjusted gated shared_variance shared_degrees activation_pre activation_post"),
    numbers("writer_pre writer_post"),
)


def slopes(clusters: Clusters, activation: Array, y: Array) -> list[Estimate]:
    """Cluster-robust slopes of y [n, R] on z̄ [n, R], with √z̄ as the instrumental variable.

    Under least squares a sparse feature's few strongest rows dominate, which leaves hardly any degrees of
    freedom. Where y is linear in z̄, both estimate the same slope.
    """
    return clusters.slopes(activation, y, np.sqrt(activation))


def p_values(estimates: list[Estimate], signs: Array) -> Array:
    """One-sided, each in the direction of its sign."""
    return np.array(
        [slope.times(sign).p_positive() for slope, sign in zip(estimates, signs, strict=True)], float
    )


def slope_columns(name: str, estimates: list[Estimate]) -> dict[str, Array]:
    """The values and the ends of their intervals, as three columns of a table."""
    return {
        name: np.array([slope.value for slope in estimates], float),
        f"{name}_low": np.array([slope.low for slope in estimates], float),
        f"{name}_high": np.array([slope.high for slope in estimates], float),
    }


def context_codes(pairs: pd.DataFrame, rows: Encoded) -> Array:
    """Each pair's context code on pre and on post, [2, n, R], in standard deviations."""
    return rows.context.only(pairs.context_feature.to_numpy()).stacked() / pairs.context_sd.to_numpy()


def answer_encoder_rows(pairs: pd.DataFrame, answer_sae: Sae) -> Array:
    """E_k for each pair, [R, a], scaled to read its preactivation in standard deviations."""
    return answer_sae.encoder[pairs.answer_feature.to_numpy()] / pairs.answer_sd.to_numpy()[:, None]


def overlap(pairs: pd.DataFrame, activation: Array, answer_sae: Sae) -> Array:
    """[R, R]: the slope that pair r would show if pair s alone were real, with a slope of 1.

    Context features fire together and answer features overlap, so one change shows in many pairs.
    """
    k = pairs.answer_feature.to_numpy()
    answer_sd = pairs.answer_sd.to_numpy()
    covariance = centred(np.sqrt(activation)).T @ activation
    context_overlap = covariance / np.maximum(np.diag(covariance), 1e-12)[:, None]
    answer_overlap = answer_sae.encoder[k] @ answer_sae.unit_writers(k).T
    return context_overlap * answer_overlap * answer_sd / answer_sd[:, None]


def evidence_table(evidence: Evidence, pairs: pd.DataFrame, prompts: pd.DataFrame) -> pd.DataFrame:
    index = pd.MultiIndex.from_product([pairs.relationship, prompts.id], names=EVIDENCE_KEY)
    return pd.DataFrame({name: values.T.ravel() for name, values in evidence.items()}, index).reset_index()


def evidence_from(
    by_row: pd.DataFrame, pairs: pd.DataFrame, prompts: pd.DataFrame
) -> tuple[Evidence, pd.DataFrame]:
    """The inverse of `evidence_table`: arrays [rows, pairs], and the prompts of those rows."""
    row, ids = pd.factorize(by_row.id)
    position = ids.get_indexer(prompts.id)
    column = pd.Index(pairs.relationship).get_indexer(by_row.relationship)
    evidence = {}
    for name in by_row.columns.drop(EVIDENCE_KEY):
        values = np.full((len(ids), len(pairs)), np.nan)
        values[row, column] = by_row[name]
        evidence[name] = values[position[position >= 0]]
    return evidence, prompts[position >= 0]
