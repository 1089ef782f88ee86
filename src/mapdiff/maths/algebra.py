"""The heavy linear algebra: its precision, and its device.

Arrays come in and go out as NumPy's. Large work goes to a CUDA device if there is one with room.
"""

import warnings
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from scipy import linalg
from scipy.sparse.linalg import svds

from mapdiff.maths.arrays import Array

WIDE = 1024
WORTH_MOVING = 5e9  # multiplications; less is done before it could be copied


def precision(width: int) -> type:
    """For products of centred or whitened states. float32 halves time and memory where they matter."""
    return np.float32 if width > WIDE else np.float64


def product(left: Array, right: Array) -> Array:
    """Of two matrices."""
    left, right = (x.astype(np.result_type(left, right), copy=False) for x in (left, right))
    found = _on_device(left.size * right.shape[1], lambda _, a, b: [a @ b], left, right)
    return found[0] if found else left @ right


def gram(x: Array) -> Array:
    """xᵀ x."""
    found = _on_device(x.size * x.shape[1], lambda _, a: [a.T @ a], x)
    return found[0] if found else x.T @ x


def eigh(square: Array) -> tuple[Array, Array]:
    """Rising eigenvalues, none negative, and the eigenvectors of a Gram matrix."""
    found: Any = _on_device(len(square) ** 3, lambda torch, a: torch.linalg.eigh(a), square)
    if not found:  # NumPy would widen float32
        found = np.linalg.eigh(square) if square.dtype == float else linalg.eigh(square, driver="evd")
    return np.maximum(found[0], 0).astype(float), found[1]


def solve(square: Array, diagonal: Array | float, right: Array) -> Array:
    """(square + diag(diagonal))⁻¹ right, by Cholesky."""
    square = square.copy()
    square[np.diag_indices_from(square)] += diagonal
    right = right.astype(square.dtype, copy=False)
    found = _on_device(
        square.size * right.shape[1],
        lambda torch, a, b: [torch.cholesky_solve(b, torch.linalg.cholesky(a))],
        square,
        right,
    )
    if found or not right.size:
        return found[0] if found else right
    # Solved from the right, on transposes, which LAPACK reads without reordering them.
    factor, _ = linalg.cho_factor(square.T, overwrite_a=True, check_finite=False)
    divide = linalg.get_blas_funcs("trsm", (factor,))
    return divide(1, factor, divide(1, factor, right.T, side=1), side=1, trans_a=1, overwrite_b=1).T


def top_singular_values(x: Array, count: int) -> Array:
    """Falling, and filled up with zeros."""
    if min(x.shape) > max(WIDE, count) and x.any():
        start = np.random.default_rng(0).normal(size=min(x.shape)).astype(x.dtype)
        values = svds(x, count, tol=0.03, v0=start, return_singular_vectors=False)
    else:
        values = np.sqrt(np.maximum(np.linalg.eigvalsh(gram(x)), 0))
    return np.sort(np.append(values, np.zeros(count)))[: -count - 1 : -1]


def cuda_error() -> str | None:
    """What goes wrong on CUDA. `is_available` alone is true for a card that the build has no code for."""
    import torch

    with warnings.catch_warnings(action="ignore"):  # the caller says it, with a remedy
        if not torch.cuda.is_available():
            return "it finds no device"
        try:
            torch.ones(1, device="cuda").add(1).item()
        except RuntimeError as error:
            return str(error).strip().partition("\n")[0]
    return None


@cache
def _device() -> str | None:
    return None if cuda_error() else "cuda"


def _on_device(multiplications: int, work: Callable[..., Any], *arrays: Array) -> list[Array]:
    """The results of `work(torch, *tensors)`, or none if the CPU has to do it."""
    if multiplications < WORTH_MOVING or not (device := _device()):
        return []
    import torch

    try:
        return [x.cpu().numpy() for x in work(torch, *(torch.tensor(a, device=device) for a in arrays))]
    except torch.OutOfMemoryError:  # the checkpoints may fill the device
        return []
    finally:
        torch.cuda.empty_cache()  # Ray's workers share the device, from other processes
