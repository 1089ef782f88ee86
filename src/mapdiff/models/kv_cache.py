"""Keys and values for a batch of answers, written in place after a copy of their prompts'.

transformers' own cache copies everything whenever a token is added or a row is dropped.
Sliding-window blocks keep every token too, and their masks do the rest.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicLayer

from mapdiff.maths.arrays import Array


class AnswerCache(Cache):
    def __init__(self, prompts: Cache, rows: Tensor, room: int) -> None:
        """For the `rows` of `prompts`, which is left as it is, and `room` more tokens."""
        super().__init__(layers=[_Block(layer, rows, room) for layer in prompts.layers])

    def keep(self, going: Array) -> Array:
        """Drop the rows that are not `going`, by moving the last rows into their places.

        Returns where each remaining row was.
        """
        order = np.arange(going.sum())
        gaps = np.flatnonzero(~going[order])
        order[gaps] = len(order) + np.flatnonzero(going[len(order) :])
        blocks: list[Any] = self.layers
        into, origin = (torch.as_tensor(at, device=blocks[0].rows.device) for at in (gaps, order[gaps]))
        for block in blocks:
            for held in block.held:
                held[into, :, : block.length] = held[origin, :, : block.length]
            block.held = [held[: len(order)] for held in block.held]
        return order


class _Block(DynamicLayer):
    """Copies nothing until its block runs, so a pass that ends early pays for no later block."""

    def __init__(self, prompts: Any, rows: Tensor, room: int) -> None:
        super().__init__()
        self._prompts, self.rows, self.length = prompts, rows, prompts.get_seq_length()
        self._most = self.length + room
        self.held: list[Tensor] = []  # keys and values, each [n, heads, most, width]

    def get_seq_length(self) -> int:
        return self.length

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        keys, values = self.held or (self._copy(self._prompts.keys), self._copy(self._prompts.values))
        start, self.length = self.length, self.length + key_states.shape[2]
        keys[:, :, start : self.length], values[:, :, start : self.length] = key_states, value_states
        self.held = [keys, values] if self.length < self._most else []  # once full, it is never read again
        return keys[:, :, : self.length], values[:, :, : self.length]

    def _copy(self, prompts: Tensor) -> Tensor:
        held = prompts.new_empty(len(self.rows), prompts.shape[1], self._most, prompts.shape[3])
        held[:, :, : self.length] = prompts.index_select(0, self.rows)
        return held
