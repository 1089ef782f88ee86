"""A preallocated KV cache for a batch of answers, started from a copy of their prompts' cache.

transformers' own cache is copied whole when a token is added or a row dropped; this one is written in place.
Sliding-window blocks keep every token too, and their attention masks apply the window.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicLayer

from mapdiff.stats.arrays import Array


class AnswerCache(Cache):
    def __init__(self, prompts: Cache, rows: Tensor, room: int) -> None:
        """Start from `rows` of the prompts' cache, which is not modified, with `room` more tokens."""
        super().__init__(layers=[_Block(layer, rows, room) for layer in prompts.layers])

    def keep(self, going: Array) -> Array:
        """Keep the rows that are `going` [n], and return their former indices. Their order may change."""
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
    """One block's keys and values. Copied lazily, so an early exit skips the later blocks' copies."""

    def __init__(self, prompts: Any, rows: Tensor, room: int) -> None:
        super().__init__()
        self._prompts = prompts
        self.rows = rows
        self.length = prompts.get_seq_length()
        self._most = self.length + room
        self.held: list[Tensor] = []  # keys and values, each [n, heads, most, width]

    def get_seq_length(self) -> int:
        return self.length

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        keys, values = self.held or (self._copy(self._prompts.keys), self._copy(self._prompts.values))
        start = self.length
        self.length += key_states.shape[2]
        keys[:, :, start : self.length] = key_states
        values[:, :, start : self.length] = value_states
        self.held = [keys, values] if self.length < self._most else []  # once full, it is never read again
        return keys[:, :, : self.length], values[:, :, : self.length]

    def _copy(self, prompts: Tensor) -> Tensor:
        held = prompts.new_empty(len(self.rows), prompts.shape[1], self._most, prompts.shape[3])
        held[:, :, : self.length] = prompts.index_select(0, self.rows)
        return held
