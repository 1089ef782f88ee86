"""Array types, and column statistics that densify only one block of rows at a time.

Shapes use fixed letters: n rows, c context width, a answer width, d either width,
J context features, K answer features, F either number of features, R relationships.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

Array = NDArray[Any]
Matrix = Any  # an Array, or a sparse array of codes

BLOCK_ENTRIES = 2**24


def dense(x: Matrix) -> Array:
    return x.toarray() if sparse.issparse(x) else x


def blocks(rows: int, width: int) -> Iterator[slice]:
    """Row slices of about `BLOCK_ENTRIES` entries each. Yields one slice even if there are no rows."""
    step = max(BLOCK_ENTRIES // max(width, 1), 1)
    return (slice(start, start + step) for start in range(0, max(rows, 1), step))


def column_means(x: Matrix) -> Array:
    """Column means [d] of x [n, d], in float64. Zero if there are no rows."""
    return (x.astype(float) if sparse.issparse(x) else x).sum(0, dtype=float) / max(x.shape[0], 1)


def column_variances(x: Matrix) -> Array:
    mean = column_means(x)
    total = np.zeros(x.shape[1])
    for rows in blocks(*x.shape):
        spread = dense(x[rows]) - mean
        total += np.einsum("nd,nd->d", spread, spread)
    return total / max(x.shape[0], 1)


def less(x: Array, mean: Array, dtype: Any) -> Array:
    """`x − mean`, cast to `dtype` after subtracting, since states lie far from the origin."""
    return np.subtract(x, mean, out=np.empty(x.shape, dtype), casting="same_kind")


def centred(x: Array, dtype: Any = float) -> Array:
    return less(x, column_means(x), dtype)


def distinct_rows(rows: Iterable[Array]) -> tuple[Array, Array]:
    """The position of each distinct row's first copy, and which of those each row equals, bit for bit."""
    group_of: dict[bytes, int] = {}
    groups = np.array([group_of.setdefault(row.tobytes(), len(group_of)) for row in rows], int)
    return np.unique(groups, return_index=True)[1], groups


def correlation(x: Matrix, y: Array) -> Array:
    """Pearson correlation of each column of x [n, m] with y [n]; 0 where either is constant."""
    y = centred(y)
    norms = np.sqrt(column_variances(x) * len(y)) * np.linalg.norm(y)
    together = y @ x - y.sum() * column_means(x)
    return np.divide(together, norms, out=np.zeros(x.shape[1]), where=norms > 1e-12)
