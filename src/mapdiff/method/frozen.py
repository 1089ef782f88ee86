"""How fitted arrays are stored at the freeze: in float32, so that they are small enough to commit.

Every later stage computes from the stored values, so a study finishes alike on any machine that has them.
"""

import numpy as np

from mapdiff.stats.arrays import Array


def narrowed(arrays: dict[str, Array]) -> dict[str, Array]:
    """The arrays as they are stored. Those of integers stay as they are."""
    return _with_floats_as(arrays, np.float32)


def widened(arrays: dict[str, Array]) -> dict[str, Array]:
    """Stored arrays in float64, to compute with."""
    return _with_floats_as(arrays, np.float64)


def _with_floats_as(arrays: dict[str, Array], dtype: type) -> dict[str, Array]:
    return {name: array.astype(dtype) if array.dtype.kind == "f" else array for name, array in arrays.items()}
