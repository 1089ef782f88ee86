"""Reading a bundle: a folder of prompts and of states that were captured elsewhere."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from mapdiff.data import limits
from mapdiff.data.refusals import listing, quoted, suggestion
from mapdiff.data.tables import SUFFIXES, table_file
from mapdiff.errors import Refusal

STATES = "states.safetensors"
REQUIRED = ("context_pre", "context_post", "answer_pre", "answer_post")
REPLAYS = ("answer_pre_on_post_text", "answer_post_on_pre_text")
DTYPES = ("F16", "BF16", "F32", "F64")
CHUNK_VALUES = 2**22
SAVE = f"safetensors.torch.save_file(tensors, '{STATES}')"


def prompts_file(folder: Path) -> Path:
    path = table_file(folder, "prompts")
    if path is None:
        raise Refusal(f"{folder} has no prompts. Add one file named prompts with {', '.join(SUFFIXES)}.")
    return path


def check_states(folder: Path, ids: Sequence[str], unused: int = 0) -> dict[str, tuple[int, int]]:
    """Each tensor's shape. Refuses states that exceed memory, are not finite or lack a row for each id."""
    path = folder / STATES
    shapes = _shapes(folder)
    # A lower bound: a study's peak memory is several times the size of the rows that it uses.
    need = 4 * sum((rows - unused) * width for rows, width in shapes.values())
    have = limits.memory_bytes()
    if need > have:
        raise Refusal(
            f"{path}: the states take {need / 1e9:,.1f} GB as float32, and this machine allows "
            f"{have / 1e9:,.1f} GB of memory. Use a sample of the rows, or a larger machine."
        )
    for name, (count, _) in shapes.items():
        if count != len(ids):
            raise Refusal(
                f"{path}: {name} has {count:,} rows, and there are {len(ids):,} prompts. "
                "Store one row for each prompt, in the prompts' order."
            )
        chunks = _chunks(path, name, np.arange(len(ids)))
        finite = np.concatenate([np.isfinite(chunk).all(axis=1) for _, chunk in chunks])
        if not finite.all():
            names = list(ids)
            bad = np.flatnonzero(~finite)
            raise Refusal(
                f"{path}: {name} is NaN, infinite or too large for float32 at "
                f"{listing(f'id {quoted(names[row])} (index {row})' for row in bad)}. Capture those states "
                "again (float16 overflows, and an empty answer has no mean), or remove those prompts."
            )
    return shapes


def read_states(folder: Path, rows: np.ndarray) -> dict[str, np.ndarray]:
    """The given rows (positions, or a mask) of every tensor, as float32. No other row is read."""
    states = {}
    for name, (count, width) in _shapes(folder).items():
        positions = np.arange(count)[rows if len(rows) else slice(0)]
        states[name] = np.empty((len(positions), width), dtype=np.float32)
        for destination, chunk in _chunks(folder / STATES, name, positions):
            states[name][destination] = chunk
    return states


def _chunks(path: Path, name: str, rows: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
    """Slices of `rows` with their float32 values. safetensors reads only runs of consecutive rows."""
    tensor = safe_open(path, framework="numpy").get_slice(name)
    step = max(1, CHUNK_VALUES // tensor.get_shape()[1])
    if bfloat16 := tensor.get_dtype() == "BF16":  # NumPy lacks it; torch's tensor is memory-mapped
        tensor = safe_open(path, framework="pt").get_tensor(name)
    starts = np.flatnonzero((np.diff(rows, prepend=-2) != 1) | (np.arange(len(rows)) % step == 0))
    for start, stop in pairwise([*starts, len(rows)]):
        chunk = tensor[int(rows[start]) : int(rows[stop - 1]) + 1]
        with np.errstate(over="ignore"):
            chunk = np.asarray(chunk.float() if bfloat16 else chunk, np.float32)
        yield slice(start, stop), chunk


def _shapes(folder: Path) -> dict[str, tuple[int, int]]:
    """Each tensor's shape, after checking the names, types and shapes in the header. No data is read."""
    path = folder / STATES
    if not path.is_file():
        others = sorted(other.name for other in folder.glob("states.*"))
        unopened = f" It has {listing(others)}, but other formats are not opened: pickles can run code."
        raise Refusal(f"{folder} has no {STATES}.{unopened if others else ''} Write it with {SAVE}.")
    try:
        file = safe_open(path, framework="numpy")
    except MemoryError:
        raise Refusal(
            f"{path} has {path.stat().st_size / 1e9:,.1f} GB, more memory than this process may map. "
            "Use a sample of the rows, or raise the limit."
        ) from None
    except (SafetensorError, OSError) as error:
        raise Refusal(
            f"{path} cannot be read as safetensors ({error}). If it was cut short, copy it again. "
            f"If it came from torch.save, write it with {SAVE}."
        ) from None
    _check_names(path, names := file.keys())
    tensors = {name: file.get_slice(name) for name in REQUIRED + REPLAYS if name in names}
    return {name: _checked_shape(path, name, tensors) for name in tensors}


def _check_names(path: Path, names: list[str]) -> None:
    absent = [name for name in REQUIRED + REPLAYS if name not in names]
    for name in names:
        if name not in REQUIRED + REPLAYS:
            raise Refusal(
                f"{path}: the tensor {quoted(name)} is unknown.{suggestion(name.lower(), absent)} "
                f"Rename or remove it; the names are {', '.join(REQUIRED + REPLAYS)}."
            )
    if missing := [name for name in REQUIRED if name in absent]:
        raise Refusal(f"{path} has no tensor {listing(missing)}. Add it, with the shape [rows, width].")
    if len(absent) == 1:
        raise Refusal(f"{path} has one replay tensor and lacks {absent[0]}. Give both or neither.")


def _checked_shape(path: Path, name: str, tensors: dict[str, Any]) -> tuple[int, int]:
    dtype = tensors[name].get_dtype()
    shape = tensors[name].get_shape()
    if dtype not in DTYPES:
        raise Refusal(f"{path}: {name} has the type {dtype}. Store it as one of {', '.join(DTYPES)}.")
    if len(shape) != 2 or 0 in shape:
        raise Refusal(f"{path}: {name} has the shape {shape}. Store one layer, as [rows, width].")
    limits.enforce(f"{path}, {name}", shape[0], limits.PROMPTS, "rows", "Use a sample of the prompts.")
    limits.enforce(
        f"{path}, {name}", shape[1], limits.STATE_WIDTH, "columns", "Store one layer, as [rows, width]."
    )
    twin = "context_pre" if name.startswith("context") else "answer_pre"
    if shape[1] != (width := tensors[twin].get_shape()[1]):
        raise Refusal(
            f"{path}: {name} has the width {shape[1]:,}, and {twin} has {width:,}. "
            "Capture both at the same layer of the same architecture."
        )
    return shape[0], width
