"""Ridge regression: minimise ‖Y − X Mᵀ − b‖² + penalty · ‖M diag(scale)‖², with X [n, c] and Y [n, a]."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import linalg

from mapdiff.maths.arrays import Array

# Penalties apply to the unnormalised Gram matrix of scaled inputs. They are 10 ** (step / 2).
FIRST_STEP, LAST_STEP = -4, 18
MOST_WIDENINGS = 12


@dataclass(frozen=True)
class AffineMap:
    """x ↦ M x + b, in raw coordinates."""

    weight: Array  # M, [a, c]
    bias: Array  # b, [a]

    def __call__(self, x: Array) -> Array:
        return x @ self.weight.T + self.bias


def input_scale(*inputs: Array) -> Array:
    """Each column's sd, pooled within the given [n, c] arrays; 1 for a constant column."""
    sd = np.sqrt(np.mean([x.var(0, dtype=float) for x in inputs], axis=0))
    size = np.max([np.abs(x).max(0) for x in inputs], axis=0)
    return np.where(sd > 1e-12 * size, sd, 1.0)


class _Centred:
    def __init__(self, x: Array, y: Array, scale: Array) -> None:
        self.scale = scale
        self.x_mean, self.y_mean = x.mean(0, dtype=float), y.mean(0, dtype=float)

    def inputs(self, x: Array) -> Array:
        return (x - self.x_mean) / self.scale

    def raw(self, coefficients: Array) -> AffineMap:
        weight = coefficients.T / self.scale
        return AffineMap(weight, self.y_mean - weight @ self.x_mean)


def ridge(x: Array, y: Array, scale: Array, penalty: float) -> AffineMap:
    """One penalty, by a Cholesky solve."""
    centred = _Centred(x, y, scale)
    z = centred.inputs(x)
    gram = z.T @ z
    gram[np.diag_indices_from(gram)] += penalty
    return centred.raw(linalg.cho_solve(linalg.cho_factor(gram), z.T @ (y - centred.y_mean)))


class RidgePath(_Centred):
    """Every penalty, from one decomposition."""

    def __init__(self, x: Array, y: Array, scale: Array) -> None:
        super().__init__(x, y, scale)
        z = self.inputs(x)
        if z.shape[0] < z.shape[1]:
            _, singular, rows = np.linalg.svd(z, full_matrices=False)
            self._eigenvalues, self._basis = singular**2, rows.T
        else:
            eigenvalues, self._basis = np.linalg.eigh(z.T @ z)
            self._eigenvalues = np.maximum(eigenvalues, 0)
        self._projected = self._basis.T @ (z.T @ (y - self.y_mean))

    def at(self, penalty: float) -> AffineMap:
        return self.raw(self._basis @ (self._projected / (self._eigenvalues + penalty)[:, None]))

    def predictor(self, x: Array) -> Callable[[float], Array]:
        """The predictions for `x` as a function of the penalty."""
        rotated = self.inputs(x) @ self._basis
        return lambda penalty: (rotated / (self._eigenvalues + penalty)) @ self._projected + self.y_mean


def tune_penalty(loss: Callable[[float], float]) -> tuple[float, dict[float, float]]:
    """The best penalty and the loss of each one tried. The grid widens while its edge wins."""
    losses = {step: loss(10 ** (step / 2)) for step in range(FIRST_STEP, LAST_STEP + 1)}
    for _ in range(MOST_WIDENINGS):
        best = min(losses, key=losses.__getitem__)
        if min(losses) < best < max(losses) or losses[best] == max(losses.values()):
            break
        step = best + 1 if best == max(losses) else best - 1
        losses[step] = loss(10 ** (step / 2))
    curve = {10 ** (step / 2): losses[step] for step in sorted(losses)}
    return min(curve, key=curve.__getitem__), curve


def tuned_ridge(x: Array, y: Array, x_tune: Array, y_tune: Array) -> AffineMap:
    path = RidgePath(x, y, input_scale(x))
    predict = path.predictor(x_tune)
    return path.at(tune_penalty(lambda penalty: float(((predict(penalty) - y_tune) ** 2).sum()))[0])
