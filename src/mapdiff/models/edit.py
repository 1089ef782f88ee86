"""The two kinds of edit to block L's output, and the rows of a batch that runs several of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol, Self

import numpy as np

from mapdiff.stats.arrays import Array

if TYPE_CHECKING:
    import torch
    from torch import Tensor

UNEDITED = -1  # in place of an edit's number


class DeviceEdit(Protocol):
    """A `BatchEdit` that a decoding step applies with no copy from the host."""

    def of_rows(self, rows: "slice | Tensor") -> Self: ...

    def applied_to(self, states: "Tensor", at: int) -> "Tensor":
        """`states` [n, t, d] start `at` tokens after the last prompt token."""


class BatchEdit(Protocol):
    """What a checkpoint does to each row of a batch."""

    def of_rows(self, rows: slice | Array) -> Self: ...

    def on(self, device: "torch.device") -> DeviceEdit: ...


@dataclass(frozen=True)
class Edit:
    """Vectors [n, d] that are added at the last prompt token, and after it if `onward`."""

    vectors: Array
    onward: bool | Array  # for all rows, or [n]

    @property
    def acts(self) -> Array:
        return np.asarray(self.vectors.any(1))

    def of_rows(self, rows: slice | Array) -> "Edit":
        return Edit(self.vectors[rows], np.broadcast_to(self.onward, len(self.vectors))[rows])

    def on(self, device: "torch.device") -> DeviceEdit:
        from mapdiff.models.dose import Additions

        return Additions.of(self.vectors, self.vectors * np.reshape(self.onward, (-1, 1)), device)


@dataclass(frozen=True)
class Patch:
    """h ← h − P (h − h_pre), from the last prompt token on.

    For each prompt, P projects on the `directions` [F, d] that are `chosen` [n, F]. Without `directions`, P
    is the identity.
    """

    directions: Array | None
    chosen: Array

    @classmethod
    def complete(cls, prompts: int) -> "Patch":
        return cls(None, np.ones((prompts, 1), bool))

    @property
    def acts(self) -> Array:
        return np.asarray(self.chosen.any(1))

    def of_rows(self, rows: slice | Array) -> "Patch":
        return Patch(self.directions, self.chosen[rows])


def merged_rows(acts: Array) -> tuple[Array, Array, Array]:
    """The m rows of a merged batch: each prompt unedited, and under each edit that `acts` on it.

    `acts` is [prompts, edits]. Returns each row's prompt [m] and edit [m], and the row that holds each edit's
    result, [edits, prompts].
    """
    prompts, column = np.nonzero(np.column_stack([np.ones(len(acts), bool), acts]))
    edits = column + UNEDITED
    edited = np.flatnonzero(edits != UNEDITED)
    result_rows = np.tile(np.flatnonzero(edits == UNEDITED), (acts.shape[1], 1))
    result_rows[edits[edited], prompts[edited]] = edited
    return prompts, edits, result_rows


def merged_edit(edits: Sequence[Edit | None], prompts: Array, numbers: Array, width: int) -> Edit:
    """One `Edit` whose row i is that of `edits[numbers[i]]` for the prompt `prompts[i]`."""
    vectors = np.zeros((len(prompts), width), np.float32)
    onward = np.zeros(len(prompts), bool)
    for number, edit in enumerate(edits):
        if edit:
            vectors[numbers == number] = edit.vectors[prompts[numbers == number]]
            onward[numbers == number] = edit.of_rows(prompts[numbers == number]).onward
    return Edit(vectors, onward)
