"""Activation patching: post runs beside pre on the same tokens, and takes part of pre's state at block L."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy import linalg
from torch import Tensor

from mapdiff.models.checkpoint import Checkpoint
from mapdiff.models.dose import added
from mapdiff.models.edit import UNEDITED, Patch
from mapdiff.models.plain import PlainCheckpoint
from mapdiff.models.prefix import Prefix, Tokens
from mapdiff.stats.arrays import Array


@dataclass(frozen=True)
class Projections:
    """The patches of a batch's n rows."""

    bases: Tensor  # orthonormal rows, padded with zeros, [n, r, d]
    complete: Tensor  # [n]
    source: Any = None  # pre's states [n, t, d] on the tokens of the pass that is running

    def of_rows(self, rows: slice | Array | Tensor) -> "Projections":
        return Projections(self.bases[rows], self.complete[rows])

    def on(self, device: torch.device) -> "Projections":
        return Projections(self.bases.to(device), self.complete.to(device))

    def applied_to(self, states: Tensor, at: int) -> Tensor:
        start = max(-at, 0)
        gap = self.source[:, start:].float() - states[:, start:].float()
        moves = torch.where(self.complete[:, None, None], gap, gap @ self.bases.mT @ self.bases)
        return torch.cat([states[:, :start], added(states[:, start:], moves)], 1)


def projections(patches: Sequence[Patch | None], prompts: Array, numbers: Array, width: int) -> Projections:
    """Row i gets the patch `patches[numbers[i]]` of the prompt `prompts[i]`."""
    bases = []
    complete = []
    for prompt, number in zip(prompts, numbers, strict=True):
        patch = None if number == UNEDITED else patches[number]
        basis = np.empty((0, width))
        if patch and patch.directions is not None and patch.acts[prompt]:
            basis = linalg.orth(patch.directions[patch.chosen[prompt]].T).T
        bases.append(torch.tensor(basis, dtype=torch.float32))
        complete.append(bool(patch and patch.directions is None and patch.acts[prompt]))
    padded = torch.nn.utils.rnn.pad_sequence(bases, batch_first=True)
    return Projections(padded, torch.tensor(complete))


class _Caches(NamedTuple):
    patched: Any
    source: Any

    def keep(self, going: Array) -> tuple[Array, Tensor]:
        self.source.keep(going)
        return self.patched.keep(going)


class Patched(Checkpoint):
    """A checkpoint whose edits are `Projections`. `source` runs beside it, as far as block L."""

    def __init__(self, patched: Checkpoint, source: Checkpoint) -> None:
        super().__init__(patched.model, patched.layer)
        self._unpatched = patched
        self._source = source
        # A limit on memory that one batch has met holds for the next.
        self._generating = patched._generating
        self._replaying = patched._replaying

    def prefill(self, prompts: Tokens, *, for_replay: bool = False) -> Prefix:
        source = self._source.prefill(prompts, for_replay=True)
        return self.joined(self._unpatched.prefill_after(source), source)

    @staticmethod
    def joined(patched: Prefix, source: Prefix) -> Prefix:
        return replace(patched, parts=[source])

    def _select(self, prefix: Prefix, rows: Array, room: int) -> tuple[Any, Tensor, Tensor]:
        [source] = prefix.parts
        if not (prefix.is_cached and source.is_cached):  # both are read again, to be padded alike
            prefix = source = prefix.uncached()
        cache, mask, last = self._unpatched._select(prefix, rows, room)
        source_cache, _, _ = self._source._select(source, rows, room)
        return _Caches(cache, source_cache), mask, last

    def _forward(
        self, ids: Tensor, mask: Tensor, cache: Any, history: Array, edit: Any, at: int, logits: bool
    ) -> tuple[Tensor, Any]:
        source, _ = self._source._forward(ids, mask, cache.source, history, None, at, logits=False)
        patches = replace(edit, source=source[:, :, 0])
        return self._unpatched._forward(ids, mask, cache.patched, history, patches, at, logits)


class PlainPatched(Patched, PlainCheckpoint):
    """`Patched` without the speed-ups."""

    _source: PlainCheckpoint

    def _run(
        self, tokens: Sequence[int], edit: Any = None, at: int = 0, cache: Any = None
    ) -> tuple[Tensor, Tensor, Any]:
        cache = cache or _Caches(None, None)
        source, _, source_cache = self._source._run(tokens, None, at, cache.source)
        patches = replace(edit, source=source[None, :, 0])
        states, logits, patched_cache = super()._run(tokens, patches, at, cache.patched)
        return states, logits, _Caches(patched_cache, source_cache)
