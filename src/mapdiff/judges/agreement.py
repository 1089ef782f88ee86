"""Agreement of scores with binary labels, with cluster-bootstrap intervals. Above 0.5 is positive."""

from collections.abc import Callable

import numpy as np
from pydantic import BaseModel, ConfigDict

from mapdiff.stats import ngrams
from mapdiff.stats.arrays import Array

RESAMPLES = 2000


class Figure(BaseModel):
    """An estimate with its 95% interval. None stands for undefined, as with κ on a single class."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    value: float | None
    low: float | None
    high: float | None


def accuracy(labels: Array, scores: Array) -> float:
    return _mean((labels > 0.5) == (scores > 0.5))


def recall_agrees(labels: Array, scores: Array) -> float:
    return _mean(scores[labels > 0.5] > 0.5)


def recall_other(labels: Array, scores: Array) -> float:
    return _mean(scores[labels <= 0.5] <= 0.5)


def bias(labels: Array, scores: Array) -> float:
    return _mean(scores - labels)


def kappa(labels: Array, scores: Array) -> float:
    """Cohen's κ. NaN if the labels and the scores are all of one class."""
    from sklearn.metrics import cohen_kappa_score  # slow to import

    calls = np.stack([labels > 0.5, scores > 0.5])
    return float(cohen_kappa_score(*calls)) if calls.any() and not calls.all() else np.nan


def auc(labels: Array, scores: Array) -> float:
    return ngrams.auc(scores, labels > 0.5)


def _mean(values: Array) -> float:
    return float(values.mean()) if len(values) else np.nan


def with_interval(
    statistic: Callable[[Array, Array], float], labels: Array, scores: Array, clusters: Array
) -> Figure:
    """The statistic with its percentile interval, from a seeded bootstrap of whole clusters."""
    labels = np.asarray(labels, float)
    scores = np.asarray(scores, float)
    names, cluster = np.unique(clusters, return_inverse=True)
    count = len(names)
    resampled = []
    if count > 1:
        for draws in np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), RESAMPLES):
            rows = np.repeat(np.arange(len(labels)), draws[cluster])
            resampled.append(statistic(labels[rows], scores[rows]))
    defined = [value for value in resampled if np.isfinite(value)]
    low, high = np.quantile(defined, [0.025, 0.975]) if defined else (None, None)
    value = statistic(labels, scores)
    return Figure(value=value if np.isfinite(value) else None, low=low, high=high)
