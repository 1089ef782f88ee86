"""Agreement of scores with binary labels (accuracy, Cohen's κ, AUC), with cluster-bootstrap intervals.

All resamples are computed at once: scikit-learn, which the tests compare with, would take a call for each.
"""

import numpy as np
from pydantic import BaseModel, ConfigDict

from mapdiff.stats.arrays import Array

RESAMPLES = 2000


class Figure(BaseModel):
    """An estimate with its 95% interval. None stands for undefined, as with κ on a single class."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    value: float | None
    low: float | None
    high: float | None


def statistics(labels: Array, scores: Array, weights: Array) -> dict[str, Array]:
    """Each statistic [resamples] under bootstrap `weights` [resamples, n]. Above 0.5 is positive."""
    truth = labels > 0.5
    call = scores > 0.5
    total = weights.sum(axis=1)
    levels, level = np.unique(scores, return_inverse=True)
    yes, no = (
        weights @ ((level[:, None] == np.arange(len(levels))) & side[:, None]) for side in (truth, ~truth)
    )
    with np.errstate(invalid="ignore", divide="ignore"):
        accuracy = weights @ (truth == call) / total
        true_rate = weights @ truth / total
        call_rate = weights @ call / total
        chance = true_rate * call_rate + (1 - true_rate) * (1 - call_rate)
        return {
            "accuracy": accuracy,
            "kappa": (accuracy - chance) / (1 - chance),
            "recall_agrees": weights @ (truth & call) / (weights @ truth),
            "recall_other": weights @ (~truth & ~call) / (weights @ ~truth),
            # Mann-Whitney form: the share of (positive, negative) pairs ranked correctly, ties as half.
            "auc": (yes * (no.cumsum(axis=1) - no / 2)).sum(axis=1) / (yes.sum(axis=1) * no.sum(axis=1)),
            "bias": weights @ (scores - labels) / total,
        }


def agreement(labels: Array, scores: Array, clusters: Array) -> dict[str, Figure]:
    """The statistics with percentile intervals, from a seeded bootstrap of whole clusters."""
    names, cluster = np.unique(clusters, return_inverse=True)
    count = len(names)
    weights = np.ones((1, len(labels)))
    if count > 1:
        draws = np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), RESAMPLES)
        weights = np.vstack([weights, draws[:, cluster]])
    estimates = statistics(np.asarray(labels, float), np.asarray(scores, float), weights)
    return {name: _figure(values[0], values[1:]) for name, values in estimates.items()}


def _figure(value: float, resampled: Array) -> Figure:
    defined = resampled[np.isfinite(resampled)]
    low, high = np.quantile(defined, [0.025, 0.975]) if len(defined) else (None, None)
    return Figure(value=value if np.isfinite(value) else None, low=low, high=high)
