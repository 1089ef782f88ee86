"""The per-row values of the test, the estimator of every slope, and the rule that decides."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from mapdiff.method.arms.parts import BETWEEN, ByArm
from mapdiff.method.features.codes import Encoded
from mapdiff.record.column_types import counts, finite, numbers, table, text
from mapdiff.stats.algebra import product
from mapdiff.stats.arrays import Array, centred
from mapdiff.stats.intervals import ALPHA, Clusters, Estimate, holm
from mapdiff.stats.sae import Sae

PAIR = ["context_feature", "answer_feature"]
EVIDENCE_KEY = ["relationship", "id"]

Evidence = dict[str, Array]  # each [n, R], for R relationships
Slopes = dict[str, list[Estimate]]  # each [R]

EVIDENCE_SCHEMA = table(
    "relationship id",
    counts("relationship"),
    text("id"),
    finite("activation raw adjusted gated shared_variance shared_degrees"),
    numbers(" ".join(BETWEEN)),
)


def measure(pairs: pd.DataFrame, rows: Encoded, between: ByArm, *, gated: bool = True) -> Evidence:
    """z̄_j as `activation`, and feature k's change from pre: `raw` and `gated` in post, and in each arm.

    The arms that `between` lacks are NaN, and so is `gated` if it is not wanted, since it is slow.
    """
    encoder_rows = answer_encoder_rows(pairs, rows.saes.answer)
    raw = product(rows.states.answer_change, encoder_rows.T)
    evidence = dict.fromkeys(("gated", *BETWEEN), np.full(raw.shape, np.nan))
    for arm, states in between.items():
        evidence[arm] = product(states - rows.states.answer_pre, encoder_rows.T)
    if gated:
        evidence["gated"] = rows.answer.change(pairs.answer_feature.to_numpy()) / pairs.answer_sd.to_numpy()
    return evidence | {"activation": context_codes(pairs, rows).mean(0), "raw": raw}


def stacked(*parts: Evidence) -> Evidence:
    return {name: np.vstack([part[name] for part in parts]) for name in parts[0]}


def decide(
    pairs: pd.DataFrame, evidence: Evidence, slopes_of: Slopes, deciding: Sequence[str], delta: float
) -> pd.DataFrame:
    """All slopes with their intervals, and the verdicts, one row a pair.

    A pair `passes` if every `deciding` slope has the sign of S, reaches δ, and has a one-sided p below α
    after Holm's correction over `pairs`. `passes_gate` is the uncorrected test of the gated slope.
    `replicated` is both.
    """
    sign = np.sign(pairs.sensitivity.to_numpy())
    test = pd.DataFrame(index=pairs.index)
    for name, estimates in slopes_of.items():
        test = test.assign(**slope_columns(name, estimates))
    test["g_star"] = np.array([slope.degrees + 1 for slope in slopes_of["raw"]], float)
    test["fires"] = (evidence["activation"] > 0).sum(0)
    test["p"] = np.max([p_values(slopes_of[name], sign) for name in deciding], axis=0)
    test["p_holm"] = holm(test.p.to_numpy())
    test["p_gated"] = p_values(slopes_of["gated"], sign)
    test["passes"] = (weakest(test, deciding, sign) >= delta) & (test.p_holm < ALPHA)
    test["passes_gate"] = (test.gated * sign >= delta) & (test.p_gated < ALPHA)
    test["replicated"] = test.passes & test.passes_gate
    return test


def weakest(test: pd.DataFrame, names: Sequence[str], sign: Array) -> Array:
    """The least of each pair's slopes `names`, in the direction of its sign. NaN if any is unknown."""
    return (test[list(names)].to_numpy(float) * sign[:, None]).min(1)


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
