"""Edits to the block's output, and batches of them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from mapdiff.maths.arrays import Array


@dataclass(frozen=True)
class Edit:
    """Vectors [n, d] added to the block's output at the last prompt token, and after it if `onward`."""

    vectors: Array
    onward: bool


def of_rows(edit: Edit | None, rows: slice | Array) -> Edit | None:
    return Edit(edit.vectors[rows], edit.onward) if edit else None


def in_batches(edits: Mapping[int, Edit], size: int) -> Iterator[tuple[Array, Array, Edit]]:
    """The edits' nonzero vectors, at most `size` at once: the key and the row of each, and all as one edit.

    Those of one row stay together, since they can share the blocks before the edit.
    """
    for onward in (True, False):
        keys = np.array([key for key, edit in edits.items() if edit.onward == onward])
        if len(keys):
            vectors = np.stack([edits[key].vectors for key in keys], axis=1)
            acting = np.argwhere(vectors.any(2))
            for start in range(0, len(acting), size):
                rows, which = acting[start : start + size].T
                yield keys[which], rows, Edit(vectors[rows, which], onward)
