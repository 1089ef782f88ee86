"""How well states are predicted: squared error, and retrieval."""

import numpy as np
import pandas as pd

from mapdiff.maths.algebra import precision
from mapdiff.maths.arrays import Array, column_means, less

# Retrieval among all rows would cost their square.
LARGEST_POOL = 1024


def squared_error(predicted: Array, actual: Array) -> Array:
    """[n, a] to [n]."""
    error = predicted - actual
    return np.einsum("na,na->n", error, error, dtype=float)


def fit_by_row(predicted: Array, actual: Array) -> dict[str, Array]:
    """Each row's part in R² (about these rows' own mean) and its rank in retrieval."""
    return {
        "error": squared_error(predicted, actual),
        "spread": squared_error(column_means(actual), actual),
        "rank": retrieval_ranks(predicted, actual, cosine=False),
        "cosine_rank": retrieval_ranks(predicted, actual, cosine=True),
    }


def pools(rows: int) -> int:
    """The rows are dealt in turn into this many pools."""
    return -(-rows // LARGEST_POOL)


def chance(rows: int) -> float:
    """The share of rows that a guess would retrieve."""
    return pools(rows) / rows


def retrieval_ranks(predicted: Array, actual: Array, *, cosine: bool) -> Array:
    """The rank, from 1, of each row's own state among those of its pool. Ties get their mid-rank."""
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
    # Moving the pool changes no order by cosine, and moving both changes no distance.
    centre = column_means(pool)
    pool = less(pool, centre, dtype)
    closeness = (predicted.astype(dtype) if cosine else less(predicted, centre, dtype)) @ pool.T
    if not cosine:
        closeness -= np.einsum("na,na->n", pool, pool) / 2
    mine = np.take_along_axis(closeness, own[:, None], axis=1)
    ranks = (closeness > mine) @ copies + ((closeness == mine) @ copies + 1) / 2
    # NaN compares as false with everything, which would otherwise rank it first.
    return np.where(np.isfinite(mine[:, 0]), ranks, np.nan)
