"""A preallocated KV cache for a batch of answers, started from a copy of their prompts' cache.

transformers' own cache is copied whole when a token is added or a row dropped; this one is written in place.
Sliding-window blocks keep every token too, and their attention masks apply the window.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer

from mapdiff.stats.arrays import Array


class Reached(Exception):
    """Early exit from a forward pass, of which nothing further is needed."""


class PromptCache(DynamicCache):
    """Ends the pass as soon as it has the keys and values of block `last`."""

    def __init__(self, last: int) -> None:
        super().__init__()
        self._last = last

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *more: Any, **named: Any
    ) -> Any:
        updated = super().update(key_states, value_states, layer_idx, *more, **named)
        if layer_idx == self._last:
            raise Reached
        return updated


class AnswerCache(Cache):
    def __init__(self, prompts: Cache, rows: Tensor, room: int) -> None:
        """Start from `rows` of the prompts' cache, which is not modified, with `room` more tokens."""
        super().__init__(layers=[_Block(layer, rows, room) for layer in prompts.layers])

    @staticmethod
    def joined(caches: Sequence["AnswerCache"]) -> "AnswerCache":
        """One cache of all their rows, after a pass through every block. They are used up."""
        blocks: Any
        for blocks in zip(*(cache.layers for cache in caches), strict=True):
            blocks[0].append(blocks[1:])
        return caches[0]

    def keep(self, going: Array) -> tuple[Array, Tensor]:
        """Keep the rows that are `going` [n], whose order may change.

        Returns their former indices, on the host and on the device.
        """
        order = np.arange(going.sum())
        gaps = np.flatnonzero(~going[order])
        order[gaps] = len(order) + np.flatnonzero(going[len(order) :])
        blocks: list[Any] = self.layers
        indices = torch.as_tensor(np.concatenate([order, gaps, order[gaps]]), device=blocks[0].rows.device)
        kept, into, origin = indices.split([len(order), len(gaps), len(gaps)])
        for block in blocks:
            for held in block.held if len(gaps) else ():
                held[into, :, : block.length] = held[origin, :, : block.length]
            block.held = [held[: len(order)] for held in block.held]
        return order, kept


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

    def append(self, others: Sequence["_Block"]) -> None:
        """Take over the rows of `others`, which have as much room. Shorter rows are padded on the left."""
        blocks = [self, *others]
        length = max(block.length for block in blocks)
        most = max(block._most for block in blocks)
        joined = []
        for parts in zip(*(block.held for block in blocks), strict=True):
            _, heads, _, width = parts[0].shape
            sizes = [len(part) for part in parts]
            joined.append(parts[0].new_empty(sum(sizes), heads, most, width))
            for rows, part, block in zip(joined[-1].split(sizes), parts, blocks, strict=True):
                rows[:, :, : length - block.length] = 0
                rows[:, :, length - block.length : length] = part[:, :, : block.length]
        for block in others:
            block.held = []
        self.held = joined
        self.length = length
        self._most = most

    def _copy(self, prompts: Tensor) -> Tensor:
        held = prompts.new_empty(len(self.rows), prompts.shape[1], self._most, prompts.shape[3])
        held[:, :, : self.length] = prompts.index_select(0, self.rows)
        return held
