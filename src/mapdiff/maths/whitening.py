"""Cached Gram matrices and eigendecomposition of the fit contexts, shared by every ridge fit."""

from functools import cached_property
from typing import Any

import numpy as np

from mapdiff.maths.algebra import eigh, gram, precision, product
from mapdiff.maths.arrays import Array, blocks
from mapdiff.maths.ridge import Inputs, input_scale
from mapdiff.maths.states import CHECKPOINTS, States


class WhitenedContexts:
    """The fit contexts, centred by checkpoint and whitened by their pooled Gram matrix.

    Raw contexts are so ill-conditioned that their Gram matrices need float64. Whitened ones do not.
    """

    def __init__(self, fit: States) -> None:
        self.clusters, self.scale = fit.clusters, input_scale(fit.context_pre, fit.context_post)
        self.inputs = {c: Inputs(fit.context(c), self.scale, float) for c in CHECKPOINTS}
        self._grams: dict[tuple[Any, bytes], list[Array]] = {}

    @cached_property
    def _pooled(self) -> tuple[Array, Array]:
        eigenvalues, basis = eigh(self.inputs["pre"].gram + self.inputs["post"].gram)
        seen = eigenvalues > 1e-11 * eigenvalues[-1]
        return eigenvalues[seen], basis[:, seen] / np.sqrt(eigenvalues[seen]) / self.scale[:, None]

    @property
    def eigenvalues(self) -> Array:
        """Non-zero eigenvalues [rank] of the pooled Gram matrix of the standardised contexts."""
        return self._pooled[0]

    @property
    def whiten(self) -> Array:
        """The whitening matrix [c, rank], which applies to centred raw contexts."""
        return self._pooled[1]

    @cached_property
    def with_intercept(self) -> Array:
        """Design matrices [2, n, rank + 1] of pre and post: whitened contexts and a constant column."""
        n, rank = self.clusters.n, len(self.eigenvalues)
        rows: Array = np.full((2, n, rank + 1), (2 * n) ** -0.5, precision(len(self.scale)))
        for own, inputs in zip(rows, self.inputs.values(), strict=True):
            for block in blocks(n, len(self.scale)):
                own[block, :-1] = product(inputs.x[block] - inputs.mean, self.whiten)
        return rows

    def grams(self, rows: Array, dtype: Any) -> list[Array]:
        """Pre's and post's XᵀX on the mask `rows`. It is kept, since every control study asks again."""
        if (key := (dtype, rows.tobytes())) not in self._grams:
            self._grams[key] = [gram(x[rows].astype(dtype, copy=False)) for x in self.with_intercept]
        return self._grams[key]

    @property
    def white(self) -> Array:
        """Whitened contexts [2n, rank], pre's rows first. The columns are orthonormal."""
        return self.with_intercept.reshape(2 * self.clusters.n, -1)[:, :-1]

    def project(self, y: Array) -> Array:
        """Least-squares coefficients [rank, m] of y [2n, m] on the whitened contexts."""
        return product(self.white.T, y.astype(self.white.dtype, copy=False))

    def expand(self, coefficients: Array) -> Array:
        """Fitted values [2n, m] for the coefficients [rank, m]."""
        return product(self.white, coefficients.astype(self.white.dtype, copy=False))

    def unshrink(self, residuals: Array) -> Array:
        """CR2 leverage correction: residuals [2n, m] times (I − H)^−½ within each item."""
        stretched = np.empty_like(residuals)
        for rows, basis, stretch in self._leverages:
            own = residuals[rows]
            stretched[rows] = own + (basis * (stretch - 1)) @ (basis.swapaxes(1, 2) @ own)
        return stretched

    @cached_property
    def _leverages(self) -> list[tuple[Array, Array, Array]]:
        """Per batch of equal-sized items: rows, hat-matrix eigenvectors and (1 − eigenvalue)^−½."""
        by_item, found = self.clusters.items, []
        sizes = np.diff(by_item.indptr)
        for size in np.unique(sizes):
            rows = by_item.indices[by_item.indptr[:-1][sizes == size, None] + np.arange(size)]
            rows = np.hstack([rows, rows + self.clusters.n])
            for batch in blocks(len(rows), 2 * size * len(self.scale)):
                basis, singular, _ = np.linalg.svd(self.white[rows[batch]], full_matrices=False)
                found.append((rows[batch], basis, np.maximum(1 - singular**2, 1e-6)[:, None] ** -0.5))
        return found
