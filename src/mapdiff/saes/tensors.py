"""Helpers for every SAE format: reading files, validating tensors, and building an `Sae` from them."""

import pickle
import warnings
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from mapdiff.errors import Refusal
from mapdiff.stats.arrays import Array
from mapdiff.stats.sae import Sae

STRIP = 16
COPY_AGAIN = "Download or copy the SAE again."
SUPPORTED = "Use a ReLU, TopK, JumpReLU or BatchTopK SAE, or let mapdiff train one."


def read_state_dict(path: Path) -> dict[str, Array]:
    import torch

    remedy = "Save `sae.state_dict()` with `torch.save`, not the SAE itself."
    try:
        with warnings.catch_warnings(action="ignore"):
            state = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise Refusal(
            f"{path} is damaged, or is a pickle of more than tensors, which could run code. "
            f"{remedy} If it was saved so, download or copy it again."
        ) from error
    except Exception as error:  # torch reports damage with whichever error its parser runs into
        raise Refusal(f"{path} is not a complete PyTorch file. {COPY_AGAIN}") from error
    if not isinstance(state, dict) or not all(isinstance(value, torch.Tensor) for value in state.values()):
        raise Refusal(f"{path} is not a state dict. {remedy}")
    return {str(name): tensor.detach().float().numpy() for name, tensor in state.items()}


def read_safetensors(path: Path) -> dict[str, Array]:
    """Every tensor, as float32."""
    try:
        with safe_open(path, framework="numpy") as file:
            dtypes = {name: file.get_slice(name).get_dtype() for name in file.keys()}  # noqa: SIM118
            if other := set(dtypes.values()) - {"F16", "BF16", "F32", "F64"}:
                raise Refusal(f"{path} holds {min(other)} tensors. Save the SAE unquantised, in float32.")
            if "BF16" not in dtypes.values():
                return {name: file.get_tensor(name).astype(np.float32, copy=False) for name in dtypes}
        # NumPy has no bfloat16.
        with safe_open(path, framework="pt") as file:
            return {name: file.get_tensor(name).float().numpy() for name in dtypes}
    except (OSError, SafetensorError) as error:
        raise Refusal(f"{path} is not a complete safetensors file ({error}). {COPY_AGAIN}") from error


def check_tensors(
    path: Path, tensors: dict[str, Array], layout: dict[str, str], sizes: dict[str, Any] | None = None
) -> None:
    """Refuse unless `tensors` have exactly the names and shapes of `layout`, and are finite.

    `layout` gives a letter for each axis of each tensor, or "" for a scalar.
    `sizes` maps letters to the sizes in the config, with None where it gives none.
    """
    if missing := sorted(layout.keys() - tensors.keys()):
        raise Refusal(f"{path} lacks {_listed(missing)}, which its architecture needs. {COPY_AGAIN}")
    # An ignored tensor could be part of the encoder, and the codes would be wrong without any sign.
    if extra := sorted(tensors.keys() - layout.keys()):
        raise Refusal(f"{path} holds {_listed(extra)}, which its architecture does not have. {SUPPORTED}")
    known = {axis: size for axis, size in (sizes or {}).items() if size is not None}
    for name, axes in layout.items():
        tensor = tensors[name]
        if tensor.ndim == len(axes):
            known = dict(zip(axes, tensor.shape, strict=True)) | known
        expected = [known.get(axis, axis) for axis in axes]
        if not (tensor.size and list(tensor.shape) == expected if axes else tensor.size == 1):
            raise Refusal(
                f"{path}: {name} has shape {list(tensor.shape)}, but the configuration and the other "
                f"tensors call for {expected}. Take the configuration and the weights from the same SAE."
            )
        if not np.isfinite(tensor).all():
            raise Refusal(f"{path}: {name} holds NaN or infinite values. Use an SAE that did not diverge.")


def check_k(path: Path, k: Any, width: int) -> int:
    if not isinstance(k, int | float) or not 1 <= k <= width or k != int(k):
        raise Refusal(f"{path}: k is {k!r}. A TopK SAE needs a whole k from 1 to its width, {width}.")
    return int(k)


def unit_decoder(encoder: Array, bias: Array, decoder: Array) -> tuple[Array, Array, Array]:
    """Normalise the decoder rows to unit norm, and scale the encoder and bias by the norms to compensate."""
    norms = np.linalg.norm(decoder, axis=1).clip(min=1e-8)
    return encoder * norms[:, None], bias * norms, decoder / norms[:, None]


def fold(
    encoder: Array,
    bias: Array,
    decoder: Array,
    decoder_bias: Array,
    *,
    centre: Array | None,
    threshold: Array | float = 0.0,
    top_k: int | None = None,
) -> Sae:
    """Build the `Sae` whose preactivation is `encoder (x − centre) + bias`. Matrices are [F, d]."""
    encoder = in_rows(encoder)
    if centre is not None:
        # A large centre makes this a sum of large terms that cancel. einsum widens without a full copy.
        bias = bias - np.einsum("fd,d->f", encoder, centre, dtype=np.float64)
    return Sae(
        encoder=encoder,
        bias=bias.astype(np.float32),
        # Every supported architecture applies a ReLU, so a negative threshold acts as zero.
        threshold=np.full(len(bias), np.maximum(np.ravel(threshold), 0), dtype=np.float32),
        decoder=in_rows(decoder),
        decoder_bias=decoder_bias.astype(np.float32),
        top_k=top_k,
    )


def in_rows(tensor: Array) -> Array:
    """As a C-contiguous float32 array. Copying in cache-sized strips transposes several times faster."""
    if tensor.flags.c_contiguous or tensor.ndim != 2:
        return np.ascontiguousarray(tensor, np.float32)
    copy = np.empty(tensor.shape, np.float32)
    for start in range(0, tensor.shape[1], STRIP):
        copy[:, start : start + STRIP] = tensor[:, start : start + STRIP].astype(np.float32, order="K")
    return copy


def _listed(names: Collection[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)
