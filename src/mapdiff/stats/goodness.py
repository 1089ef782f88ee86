"""Goodness of fit for predicted states: squared error and nearest-neighbour retrieval."""

import math
from typing import Any

import numpy as np

from mapdiff.stats.algebra import precision
from mapdiff.stats.arrays import Array, column_means, distinct_rows, less
from mapdiff.stats.intervals import Clusters

# Retrieval among all rows would take quadratic time.
LARGEST_POOL = 1024


def squared_error(predicted: Array, actual: Array) -> Array:
    """Squared Euclidean error of each row, [n, a] to [n]."""
    error = predicted - actual
    return np.einsum("na,na->n", error, error, dtype=float)


def fit_by_row(predicted: Array, actual: Array) -> dict[str, Array]:
    """Per-row terms [n] of R² (residual and total sum of squares), and Euclidean and cosine ranks."""
    return {
        "error": squared_error(predicted, actual),
        "spread": squared_error(column_means(actual), actual),
        "rank": retrieval_ranks(predicted, actual, cosine=False),
        "cosine_rank": retrieval_ranks(predicted, actual, cosine=True),
    }


def fit_figures(by_row: dict[str, Array], clusters: Clusters) -> dict[str, Any]:
    """R² and retrieval, with their intervals, from the per-row terms of `fit_by_row`."""
    rank = by_row["rank"]
    cosine_rank = by_row["cosine_rank"]
    return {
        **clusters.explained(by_row["error"], by_row["spread"]).columns("r2"),
        **clusters.mean(rank <= 1).columns("top1"),
        "top10": np.mean(rank <= 10),
        "mrr": np.mean(1 / rank),
        "cosine_top1": np.mean(cosine_rank <= 1),
        "cosine_top10": np.mean(cosine_rank <= 10),
        "cosine_mrr": np.mean(1 / cosine_rank),
        "pool": math.ceil(len(rank) / pools(len(rank))),
        "chance": chance(len(rank)),
    }


def pools(rows: int) -> int:
    """The number of retrieval pools, to which rows are assigned round-robin."""
    return math.ceil(rows / LARGEST_POOL)


def chance(rows: int) -> float:
    """Top-1 retrieval accuracy of a random guess."""
    return pools(rows) / rows


def retrieval_ranks(predicted: Array, actual: Array, *, cosine: bool) -> Array:
    """Rank [n] of each true state in its pool, 1 being closest to the prediction. Ties get mid-ranks."""
    ranks = np.empty(len(actual))
    count = pools(len(actual))
    for pool in (slice(first, None, count) for first in range(count)):
        ranks[pool] = _ranks(predicted[pool], actual[pool], cosine)
    return ranks


def _ranks(predicted: Array, actual: Array, cosine: bool) -> Array:
    # Equal states are scored once, so that rounding cannot break their tie. Adding zero makes −0 into 0.
    first, distinct = distinct_rows(actual + 0.0)
    copies = np.bincount(distinct)
    pool = actual[first]
    dtype = precision(actual.shape[1])
    if cosine:
        norms = np.sqrt(np.einsum("na,na->n", pool, pool, dtype=float))
        pool = pool / np.maximum(norms, np.finfo(float).tiny)[:, None]
    # Centring limits rounding error, and changes neither the cosine ranking nor the distances.
    centre = column_means(pool)
    pool = less(pool, centre, dtype)
    closeness = (predicted.astype(dtype) if cosine else less(predicted, centre, dtype)) @ pool.T
    if not cosine:
        closeness -= np.einsum("na,na->n", pool, pool) / 2
    to_truth = np.take_along_axis(closeness, distinct[:, None], axis=1)
    ranks = (closeness > to_truth) @ copies + ((closeness == to_truth) @ copies + 1) / 2
    # NaN compares as false with everything, which would otherwise rank it first.
    return np.where(np.isfinite(to_truth[:, 0]), ranks, np.nan)
