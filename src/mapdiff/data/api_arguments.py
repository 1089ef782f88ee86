"""Validation and conversion of the Python API's arguments: arrays, labels and SAEs."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from mapdiff.errors import Refusal
from mapdiff.stats.arrays import Array
from mapdiff.stats.sae import Sae


def as_numbers(name: str, values: ArrayLike, dimensions: int, *, missing: bool = False) -> Array:
    try:
        array = np.asarray(values)
        if array.dtype.kind not in "biufO":
            raise TypeError(f"its type is {array.dtype}")
        # Sums of squares overflow in float16.
        array = array.astype(np.float32 if array.dtype in (np.float16, np.float32) else float, copy=False)
    except (TypeError, ValueError, RuntimeError) as error:
        raise Refusal(
            f"{name} is not an array of numbers ({error}). Give rows of one length; for a tensor, "
            "give tensor.detach().float().cpu()."
        ) from None
    if array.ndim != dimensions or not array.size:
        raise Refusal(f"{name} has the shape {array.shape}. Give a {dimensions}-D array that is not empty.")
    bad = np.isinf(array) if missing else ~np.isfinite(array)
    if bad.any():
        raise Refusal(
            f"{name} is NaN or infinite at index {np.argwhere(bad)[0].tolist()}. Compute it again (float16 "
            "overflows, and an empty answer has no mean), or leave such rows out."
        )
    return array


def as_labels(name: str, values: ArrayLike) -> Array:
    labels = np.asarray(values, dtype=object)
    if labels.ndim != 1 or pd.isna(labels).any():
        raise Refusal(f"{name} must hold one label for each row, with none missing.")
    # 7 and 7.0 are one label, or a change of dtype would hide a leak between splits.
    return np.array(
        [int(x) if isinstance(x, float) and x.is_integer() else x for x in labels], object
    ).astype(str)


def same_width(name: str, width: int, other: str, expected: int) -> None:
    if width != expected:
        raise Refusal(
            f"{name} has the width {width}, and {other} has {expected}. Use one layer of one model."
        )


def as_sae(name: str, sae: Any, width: int) -> Sae:
    if not isinstance(sae, Sae):
        raise Refusal(f"{name} is a {type(sae).__name__}. Give a mapdiff.Sae, such as load_sae returns.")
    count = len(as_numbers(f"{name}.bias", sae.bias, 1))
    shapes = {"encoder": (count, width), "bias": (count,), "threshold": (count,)}
    shapes |= {"decoder": (count, width), "decoder_bias": (width,)}
    arrays = {
        key: as_numbers(f"{name}.{key}", getattr(sae, key), len(shape)) for key, shape in shapes.items()
    }
    for key, shape in shapes.items():
        if arrays[key].shape != shape:
            raise Refusal(
                f"{name}.{key} has the shape {arrays[key].shape}. For {count} features on states of "
                f"width {width}, it must be {shape}."
            )
    if (arrays["threshold"] < 0).any() or (sae.top_k is not None and sae.top_k < 1):
        raise Refusal(f"{name} needs thresholds of at least 0, and a top_k of at least 1 or None.")
    return Sae(**arrays, top_k=sae.top_k)


def as_behavior_change(values: ArrayLike | None, rows: int) -> Array:
    if values is None:
        return np.full(rows, np.nan)
    change = as_numbers("behavior_change", values, 1, missing=True)
    if len(change) != rows:
        raise Refusal(
            f"behavior_change has {len(change)} values. Give one for each of {rows} discovery rows."
        )
    return change
