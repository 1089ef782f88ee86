"""Heavy linear algebra on NumPy arrays. Large operations run on a CUDA device if one has room."""

import sys
import warnings
from collections.abc import Callable
from functools import cache
from importlib.metadata import version
from typing import Any

import numpy as np
from scipy import linalg
from scipy.sparse.linalg import svds

from mapdiff.stats.arrays import Array, column_means, less

WIDE = 1024
WORTH_MOVING = 5e9  # multiplications; below this, copying to the GPU costs more than it saves


def precision(width: int) -> type:
    """The dtype for products of centred or whitened states: float32 if they are wide, else float64."""
    return np.float32 if width > WIDE else np.float64


def product(left: Array, right: Array) -> Array:
    """The matrix product `left @ right`."""
    dtype = np.result_type(left, right)
    left = left.astype(dtype, copy=False)
    right = right.astype(dtype, copy=False)
    on_device = _on_device(left.size * right.shape[1], lambda _, a, b: [a @ b], left, right)
    return on_device[0] if on_device else left @ right


def mapped(states: Array, weight: Array) -> Array:
    """`states @ weight.T` in float64. Wide states are multiplied in float32, about their mean."""
    if precision(states.shape[1]) is np.float64:
        return product(states, weight.T)
    mean = column_means(states)
    return product(less(states, mean, np.float32), weight.T.astype(np.float32)) + weight @ mean


def gram(x: Array) -> Array:
    """The Gram matrix xᵀ x, [d, d], of x [n, d]."""
    on_device = _on_device(x.size * x.shape[1], lambda _, a: [a.T @ a], x)
    return on_device[0] if on_device else x.T @ x


def eigh(square: Array) -> tuple[Array, Array]:
    """Eigenvalues (ascending, clipped at zero) and eigenvectors of a Gram matrix."""
    if on_device := _on_device(len(square) ** 3, lambda torch, a: torch.linalg.eigh(a), square):
        eigenvalues, eigenvectors = on_device
    elif square.dtype == float:
        eigenvalues, eigenvectors = np.linalg.eigh(square)
    else:  # NumPy would widen float32
        eigenvalues, eigenvectors = linalg.eigh(square, driver="evd")
    return np.maximum(eigenvalues, 0).astype(float), eigenvectors


def solve(square: Array, diagonal: Array | float, right: Array) -> Array:
    """(square + diag(diagonal))⁻¹ right, by Cholesky."""
    square = square.copy()
    square[np.diag_indices_from(square)] += diagonal
    right = right.astype(square.dtype, copy=False)
    on_device = _on_device(
        square.size * right.shape[1],
        lambda torch, a, b: [torch.cholesky_solve(b, torch.linalg.cholesky(a))],
        square,
        right,
    )
    if on_device:
        return on_device[0]
    if not right.size:
        return right
    # Solved from the right, on transposes, which LAPACK reads without reordering them.
    factor, _ = linalg.cho_factor(square.T, overwrite_a=True, check_finite=False)
    divide = linalg.get_blas_funcs("trsm", (factor,))
    return divide(1, factor, divide(1, factor, right.T, side=1), side=1, trans_a=1, overwrite_b=1).T


def top_singular_values(x: Array, count: int) -> Array:
    """The `count` largest singular values, descending and zero-padded. Approximate for a large `x`."""
    if min(x.shape) > max(WIDE, count) and x.any():
        start = np.random.default_rng(0).normal(size=min(x.shape)).astype(x.dtype)
        values = svds(x, count, tol=0.03, v0=start, return_singular_vectors=False)
    else:
        values = np.sqrt(np.maximum(np.linalg.eigvalsh(gram(x)), 0))
    return np.sort(np.append(values, np.zeros(count)))[: -count - 1 : -1]


def cuda_error() -> str | None:
    """Why CUDA is unusable, or None. Runs a kernel, since `is_available` accepts unsupported cards."""
    if "torch" not in sys.modules and version("torch").endswith("+cpu"):  # saves seconds
        return "it is built without CUDA"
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
    """Run `work(torch, *tensors)` on the GPU. Returns [] if it is small, or no GPU has room."""
    if multiplications < WORTH_MOVING or not (device := _device()):
        return []
    import torch

    try:
        return [x.cpu().numpy() for x in work(torch, *(torch.tensor(a, device=device) for a in arrays))]
    except torch.OutOfMemoryError:  # the checkpoints may fill the device
        return []
    finally:
        torch.cuda.empty_cache()  # Ray's workers share the device, from other processes
