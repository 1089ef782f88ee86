"""Goodness of fit for predicted states: squared error and nearest-neighbour retrieval."""

import numpy as np
import pandas as pd

from mapdiff.maths.algebra import precision
from mapdiff.maths.arrays import Array, column_means, less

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


def pools(rows: int) -> int:
    """The number of retrieval pools, to which rows are assigned round-robin."""
    return -(-rows // LARGEST_POOL)


def chance(rows: int) -> float:
    """Top-1 retrieval accuracy of a random guess."""
    return pools(rows) / rows


def retrieval_ranks(predicted: Array, actual: Array, *, cosine: bool) -> Array:
    """Rank [n] of each true state in its pool, 1 being closest to the prediction. Ties get mid-ranks."""
    ranks, count = np.empty(len(actual)), pools(len(actual))
    for pool in (slice(first, None, count) for first in range(count)):
        ranks[pool] = _ranks(predicted[pool], actual[pool], cosine)
    return ranks


def _ranks(predicted: Array, actual: Array, cosine: bool) -> Array:
    # Equal states are scored once, so that rounding cannot break their tie. Adding zero makes −0 into 0.
    own, _ = pd.factorize(np.array([row.tobytes() for row in actual + 0.0], object))
    _, first, copies = np.unique(own, return_index=True, return_counts=True)
    pool, dtype = actual[first], precision(actual.shape[1])
    if cosine:
        norms = np.sqrt(np.einsum("na,na->n", pool, pool, dtype=float))
        pool = pool / np.maximum(norms, np.finfo(float).tiny)[:, None]
    # Centring limits rounding error, and changes neither the cosine ranking nor the distances.
    centre = column_means(pool)
    pool = less(pool, centre, dtype)
    closeness = (predicted.astype(dtype) if cosine else less(predicted, centre, dtype)) @ pool.T
    if not cosine:
        closeness -= np.einsum("na,na->n", pool, pool) / 2
    mine = np.take_along_axis(closeness, own[:, None], axis=1)
    ranks = (closeness > mine) @ copies + ((closeness == mine) @ copies + 1) / 2
    # NaN compares as false with everything, which would otherwise rank it first.
    return np.where(np.isfinite(mine[:, 0]), ranks, np.nan)
