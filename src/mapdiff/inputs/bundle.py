"""A bundle: states that were captured elsewhere, with their prompts."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open

from mapdiff.errors import Refusal
from mapdiff.inputs import limits
from mapdiff.inputs.refusals import listing, quoted, suggestion
from mapdiff.inputs.tables import SUFFIXES, table_file

STATES = "states.safetensors"
REQUIRED = ("context_pre", "context_post", "answer_pre", "answer_post")
REPLAYS = ("answer_pre_on_post_text", "answer_post_on_pre_text")
# NumPy has no bfloat16, so those are read as bits and widened in `_float32`.
DTYPES = {"F16": "<f2", "BF16": "<u2", "F32": "<f4", "F64": "<f8"}
CHUNK_VALUES = 2**22
SAVE = f"safetensors.torch.save_file(tensors, '{STATES}')"


def prompts_file(folder: Path) -> Path:
    path = table_file(folder, "prompts")
    if path is None:
        raise Refusal(f"{folder} has no prompts. Add one file named prompts with {', '.join(SUFFIXES)}.")
    return path


def check_states(folder: Path, ids: Sequence[str]) -> dict[str, tuple[int, int]]:
    """Each tensor's shape, once every row of every tensor has been found usable."""
    path, tensors = folder / STATES, _open(folder)
    for name, tensor in tensors.items():
        if len(tensor) != len(ids):
            raise Refusal(
                f"{path}: {name} has {len(tensor):,} rows, and there are {len(ids):,} prompts. "
                "Store one row for each prompt, in the prompts' order."
            )
    for name, tensor in tensors.items():
        finite = np.concatenate([np.isfinite(_float32(tensor[at])).all(axis=1) for at in _chunks(tensor)])
        if not finite.all():
            names, bad = list(ids), np.flatnonzero(~finite)
            raise Refusal(
                f"{path}: {name} is NaN, infinite or too large for float32 at "
                f"{listing(f'id {quoted(names[row])} (index {row})' for row in bad)}. Capture those states "
                "again (float16 overflows, and an empty answer has no mean), or remove those prompts."
            )
    return {name: (tensor.shape[0], tensor.shape[1]) for name, tensor in tensors.items()}


def read_states(folder: Path, rows: np.ndarray) -> dict[str, np.ndarray]:
    """The given rows (positions, or a mask) of every tensor, as float32. No other row is read."""
    states = {}
    for name, tensor in _open(folder).items():
        positions = np.arange(len(tensor))[rows if len(rows) else slice(0)]
        states[name] = np.empty((len(positions), tensor.shape[1]), dtype=np.float32)
        for at in _chunks(states[name]):
            states[name][at] = _float32(tensor[positions[at]])
    return states


def _chunks(array: np.ndarray) -> Iterator[slice]:
    step = max(1, CHUNK_VALUES // array.shape[1])
    return (slice(start, start + step) for start in range(0, len(array), step))


def _float32(values: np.ndarray) -> np.ndarray:
    if values.dtype.kind == "u":  # bfloat16 is the upper half of a float32
        return (values.astype(np.uint32) << 16).view(np.float32)
    with np.errstate(over="ignore"):
        return values.astype(np.float32, copy=False)


def _open(folder: Path) -> dict[str, np.ndarray]:
    """The tensors, mapped and not yet read, after every check that the header allows."""
    path = folder / STATES
    if not path.is_file():
        others = sorted(other.name for other in folder.glob("states.*"))
        found = f" It has {listing(others)}, but other formats are not opened: pickles can run code."
        raise Refusal(f"{folder} has no {STATES}.{found if others else ''} Write it with {SAVE}.")
    limits.enforce(path, path.stat().st_size, limits.STATES_BYTES, "bytes", "Use fewer rows, or bfloat16.")
    try:
        # The library checks the header against the file. Its NumPy reader lacks bfloat16 and row picks.
        with safe_open(path, framework="numpy"), path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            start = file.tell()
    except (SafetensorError, OSError) as error:
        raise Refusal(
            f"{path} cannot be read as safetensors ({error}). If it was cut short, copy it again. "
            f"If it came from torch.save, write it with {SAVE}."
        ) from None
    header.pop("__metadata__", None)
    _check_names(path, list(header))
    names = [name for name in REQUIRED + REPLAYS if name in header]
    for name in names:
        _check_tensor(path, name, header)
    return {
        name: np.memmap(
            path,
            dtype=DTYPES[header[name]["dtype"]],
            mode="r",
            offset=start + header[name]["data_offsets"][0],
            shape=tuple(header[name]["shape"]),
        )
        for name in names
    }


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


def _check_tensor(path: Path, name: str, header: dict[str, dict]) -> None:
    dtype, shape = header[name]["dtype"], header[name]["shape"]
    if dtype not in DTYPES:
        raise Refusal(f"{path}: {name} has the type {dtype}. Store it as one of {', '.join(DTYPES)}.")
    if len(shape) != 2 or 0 in shape:
        raise Refusal(f"{path}: {name} has the shape {shape}. Store one layer, as [rows, width].")
    limits.enforce(f"{path}, {name}", shape[0], limits.PROMPTS, "rows", "Use a sample of the prompts.")
    limits.enforce(
        f"{path}, {name}", shape[1], limits.STATE_WIDTH, "columns", "Store one layer, as [rows, width]."
    )
    twin = "context_pre" if name.startswith("context") else "answer_pre"
    if shape[1] != header[twin]["shape"][1]:
        raise Refusal(
            f"{path}: {name} has the width {shape[1]:,}, and {twin} has {header[twin]['shape'][1]:,}. "
            "Capture both at the same layer of the same architecture."
        )
