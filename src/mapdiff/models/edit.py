"""Steering vectors added to the block's output, and their merging into shared batches."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from mapdiff.stats.arrays import Array


@dataclass(frozen=True)
class Edit:
    """Vectors [n, d] added to the block's output at the last prompt token, and after it if `onward`.

    Each flag is one bool, or an array [n] in a merged batch.
    """

    vectors: Array
    onward: bool | Array
    applied: bool | Array = True  # False bypasses the addition: the zero-dose check's reference

    def mask(self, positions: Array) -> Array:
        """Where to add, [n, t], for token `positions` [t] counted from the last prompt token."""
        onward, applied = (np.reshape(flag, (-1, 1)) for flag in (self.onward, self.applied))
        return applied & np.where(onward, positions >= 0, positions == 0)


def of_rows(edit: Edit | None, rows: slice | Array) -> Edit | None:
    if edit is None:
        return None
    flags = (flag[rows] if isinstance(flag, np.ndarray) else flag for flag in (edit.onward, edit.applied))
    return Edit(edit.vectors[rows], *flags)


def merge(edits: Sequence[Edit | None], shape: tuple[int, int]) -> tuple[Edit, Array, Array]:
    """Stack edits of `shape` (prompts, d) into one of m rows, grouped by prompt.

    A prompt's rows are its unedited run, each all-zero edit, and then each edit with a nonzero vector for it.
    Also returns each row's prompt [m], and the row that holds each edit's result, [edits, prompts].
    """
    unedited = Edit(np.zeros(shape, np.float32), onward=True, applied=False)
    every = [unedited, *(edit or unedited for edit in edits)]
    vectors = np.stack([edit.vectors for edit in every], axis=1)
    onward, applied = np.array([(edit.onward, edit.applied) for edit in every]).T
    acts = vectors.any(2)
    runs = acts | (applied & ~acts.any(0))
    runs[:, 0] = True
    order = np.argsort(acts.any(0), kind="stable")
    prompts, rank = np.nonzero(runs[:, order])
    which = order[rank]
    rows = np.tile(np.flatnonzero(which == 0), (len(every), 1))
    rows[which, prompts] = np.arange(len(prompts))
    return Edit(vectors[prompts, which], onward[which], applied[which]), prompts, rows[1:]


def by_prompt(prompts: Array, size: int) -> Iterator[Array]:
    """Split rows, whose `prompts` [m] are sorted, into batches of whole prompts and at most `size` rows.

    A prompt with more rows gets batches of equal size to itself; repeats of its last row fill the last one.
    """
    ends = np.searchsorted(prompts, prompts, side="right")
    start = 0
    while start < len(prompts):
        end = ends[ends <= max(start + size, ends[start])].max()
        count = -(-(end - start) // size)
        length = -(-(end - start) // count)
        yield from np.minimum(start + np.arange(count * length), end - 1).reshape(count, length)
        start = end
