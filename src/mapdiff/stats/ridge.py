"""Ridge regression: minimise ‖Y − X Mᵀ − b‖² + penalty · ‖M diag(scale)‖², with X [n, c] and Y [n, a]."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, reduce
from operator import iadd
from typing import Any

import numpy as np

from mapdiff.stats.algebra import eigh, gram, mapped, precision, product, solve
from mapdiff.stats.arrays import Array, Matrix, blocks, column_means, column_variances, dense, less

# Penalties apply to the unnormalised Gram matrix of scaled inputs. They are 10 ** (step / 2).
FIRST_STEP = -4
LAST_STEP = 18
MOST_WIDENINGS = 12


@dataclass(frozen=True)
class AffineMap:
    """x ↦ M x + b, on unstandardised inputs."""

    weight: Array  # M, [a, c]
    bias: Array  # b, [a]

    def __call__(self, x: Matrix) -> Array:
        rows = isinstance(x, np.ndarray) and x.ndim == 2
        return (mapped(x, self.weight) if rows else x @ self.weight.T) + self.bias


def input_scale(*inputs: Matrix) -> Array:
    """Each column's sd, pooled within the given [n, c] arrays; 1 for a constant column."""
    sd = np.sqrt(np.mean([column_variances(x) for x in inputs], axis=0))
    size = np.max([np.abs(column_means(x)) for x in inputs], axis=0)
    return np.where(sd > 1e-12 * size, sd, 1.0)


class Inputs:
    """Standardised inputs Z [n, c] with a cached eigendecomposition, shared by all targets and penalties.

    It decomposes Zᵀ Z, or Z Zᵀ (the dual form) if there are fewer rows than columns.
    """

    def __init__(self, x: Matrix, scale: Array, dtype: Any = None) -> None:
        self.x = x
        self.scale = scale
        self.mean = column_means(x)
        self._dtype = dtype or precision(x.shape[1])
        self._dual = x.shape[0] < x.shape[1]

    def scaled(self, x: Matrix, dtype: Any) -> Array:
        z = less(dense(x), self.mean, dtype)
        z /= self.scale.astype(dtype)
        return z

    @cached_property
    def gram(self) -> Array:
        return _total(gram(self.scaled(self.x[rows], self._dtype)) for rows in blocks(*self.x.shape))

    def cross(self, y: Array, mean: Array) -> Array:
        """Zᵀ (Y − mean), [c, a]."""
        width = max(self.x.shape[1], y.shape[1])
        return _total(
            product(self.scaled(self.x[rows], precision(width)).T, less(y[rows], mean, precision(width)))
            for rows in blocks(len(y), width)
        )

    @cached_property
    def _z(self) -> Array:
        return self.scaled(self.x, self._dtype)

    @cached_property
    def _spectrum(self) -> tuple[Array, Array]:
        eigenvalues, basis = eigh(gram(self._z.T) if self._dual else self.gram)
        return eigenvalues, basis.astype(precision(self.x.shape[1]), copy=False)

    @property
    def eigenvalues(self) -> Array:
        return self._spectrum[0]

    def project(self, y: Array, mean: Array) -> Array:
        """P, such that `rotate(x) / (eigenvalues + penalty) @ P` is the centred prediction for x."""
        basis = self._spectrum[1]
        return product(basis.T, less(y, mean, basis.dtype) if self._dual else self.cross(y, mean))

    def rotate(self, x: Matrix) -> Array:
        basis = self._spectrum[1]
        z = self.scaled(x, basis.dtype)
        return product(product(z, self._z.T) if self._dual else z, basis)

    def coefficients(self, projected: Array, penalty: float) -> Array:
        eigenvalues, basis = self._spectrum
        solution = product(basis, projected / (eigenvalues + penalty).astype(projected.dtype)[:, None])
        return product(self._z.T, solution) if self._dual else solution

    def raw(self, coefficients: Array, y_mean: Array) -> AffineMap:
        weight = coefficients.T / self.scale
        return AffineMap(weight, y_mean - weight @ self.mean)


def _total(parts: Iterator[Array]) -> Array:
    return reduce(iadd, parts)


def ridge(x: Array, y: Array, scale: Array, penalty: float) -> AffineMap:
    """Ridge regression at one penalty, by a Cholesky solve."""
    inputs = Inputs(x, scale, float)
    mean = column_means(y)
    return inputs.raw(solve(inputs.gram, penalty, inputs.cross(y, mean)), mean)


class RidgePath:
    """Ridge solutions of y [n, a] for any penalty, from one eigendecomposition."""

    def __init__(self, inputs: Inputs, y: Array) -> None:
        self._inputs = inputs
        self._mean = column_means(y)
        self._projected = inputs.project(y, self._mean)

    def at(self, penalty: float) -> AffineMap:
        return self._inputs.raw(self._inputs.coefficients(self._projected, penalty), self._mean)

    def predictor(self, x: Matrix) -> Callable[[float], Array]:
        """Predictions [n, a] for `x` as a function of the penalty. It keeps no reference to the inputs."""
        rotated = self._inputs.rotate(x)
        projected = self._projected
        mean = self._mean
        eigenvalues = self._inputs.eigenvalues
        return lambda penalty: rotated @ (projected / (eigenvalues + penalty)[:, None]) + mean

    def error(self, x: Matrix, y: Array) -> Callable[[float], float]:
        """The mean squared error on these rows as a function of the penalty.

        It is a quadratic form in the shrinkage factors, so no penalty costs a matrix product.
        """
        projected = self._projected
        eigenvalues = self._inputs.eigenvalues
        rotated = self._inputs.rotate(x)
        y = less(y, self._mean, projected.dtype)
        square = np.multiply(gram(rotated), gram(projected.T), dtype=float)
        linear = np.einsum("ma,ma->m", product(rotated.T, y), projected, dtype=float)
        constant = np.einsum("na,na->", y, y, dtype=float)
        rows = len(y)

        def at(penalty: float) -> float:
            shrink = 1 / (eigenvalues + penalty)
            return max(float(constant + shrink @ (square @ shrink - 2 * linear)), 0) / rows

        return at


def tune_penalty(loss: Callable[[float], float]) -> tuple[float, dict[float, float]]:
    """Grid search: the best penalty and each one's loss. The grid grows while the best is at its edge."""
    losses = {step: loss(10 ** (step / 2)) for step in range(FIRST_STEP, LAST_STEP + 1)}
    for _ in range(MOST_WIDENINGS):
        best = min(losses, key=losses.__getitem__)
        if min(losses) < best < max(losses) or losses[best] == max(losses.values()):
            break
        step = best + 1 if best == max(losses) else best - 1
        losses[step] = loss(10 ** (step / 2))
    curve = {10 ** (step / 2): losses[step] for step in sorted(losses)}
    return min(curve, key=curve.__getitem__), curve


def tuned_ridge(x: Matrix, y: Array, x_tune: Matrix, y_tune: Array) -> AffineMap:
    """Ridge regression of y on x, at the penalty with the least error on the tune rows."""
    path = RidgePath(Inputs(x, input_scale(x)), y)
    return path.at(tune_penalty(path.error(x_tune, y_tune))[0])
