"""Hybrids: one checkpoint reads the prompt up to block L, and the other does all the rest.

The reader is the embedding and blocks 0..L, on the prompt's tokens. The writer is the later blocks on those
tokens, the head, and the whole model on the answer's tokens, which attend to the reader's keys and values.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from typing import Any, Self

import torch
from torch import Tensor
from transformers import DynamicCache

from mapdiff.models.checkpoint import Checkpoint
from mapdiff.models.edit import DeviceEdit
from mapdiff.models.kv_cache import Reached
from mapdiff.models.plain import PlainCheckpoint
from mapdiff.models.prefix import Prefix, Tokens
from mapdiff.models.steering import forward_replaced
from mapdiff.stats.arrays import Array


class Hybrid(Checkpoint):
    def __init__(self, reader: Checkpoint, writer: Checkpoint) -> None:
        super().__init__(writer.model, writer.layer, writer.differing)
        self._reader = reader
        self._writer = writer
        # A limit on memory that one batch has met holds for the next batch's hybrid.
        self._generating = writer._generating
        self._replaying = writer._replaying
        self._every_part += reader._parts_before_edit
        self._parts_before_edit += reader._parts_before_edit

    def steered(self, constants: Array) -> Self:
        other = super().steered(constants)
        other._writer = self._writer.steered(constants)
        return other

    def prefill(self, prompts: Tokens, *, for_replay: bool = False) -> Prefix:
        return self.prefill_after(self._reader.prefill(prompts))

    def prefill_after(self, other: Prefix) -> Prefix:
        """This hybrid's prefix from its reader's own, at the cost of the blocks after L alone."""
        if self._constants is None and self.differing.stop <= self.layer + 1:
            return other  # those blocks are the reader's too
        return self._writer._resumed(other, self.layer + 1) or other.uncached()

    def _forward(
        self,
        ids: Tensor,
        mask: Tensor,
        cache: Any,
        history: Array,
        edit: DeviceEdit | None,
        at: int,
        logits: bool,
    ) -> tuple[Tensor, Any]:
        """Teacher forcing takes two passes, since the prompt's last token is the reader's."""
        if at > 0 or ids.shape[1] == 1:
            return super()._forward(ids, mask, cache, history, edit, at, logits)
        first = super()._forward(
            ids[:, :1], mask[:, : 1 - ids.shape[1]], cache, history[:, :1], edit, 0, True
        )
        rest = super()._forward(ids[:, 1:], mask, cache, history[:, 1:], edit, 1, True)
        return torch.cat([first[0], rest[0]], 1), torch.cat([first[1], rest[1]], 1) if logits else None

    @contextmanager
    def _tap(
        self, ids: Tensor, edit: DeviceEdit | None = None, at: int = 0, *, stop: bool = False
    ) -> Iterator[list[Tensor]]:
        with self._reading() if at <= 0 else nullcontext(), super()._tap(ids, edit, at, stop=stop) as seen:
            yield seen

    @contextmanager
    def _reading(self) -> Iterator[None]:
        """The writer's blocks 0..L return the output of the reader's block L, from the same arguments."""
        given: list[Any] = []
        read: list[Any] = []

        def remember(_decoder: Any, arguments: Any, named: dict[str, Any]) -> Any:
            if named.get("past_key_values") is None:  # or each model would make its own
                named["past_key_values"] = DynamicCache(config=self.model.config)
            given[:] = arguments, named
            return arguments, named

        def keep(_block: Any, _inputs: Any, output: Any) -> None:
            read.append(output)
            raise Reached

        def in_place_of_block(*_: Any, **__: Any) -> Any:
            # Only now, since the writer sizes its masks from the cache before its first block.
            if not read:
                with self._reader.blocks[self.layer].register_forward_hook(keep), suppress(Reached):
                    self._reader.decoder(*given[0], **given[1])
            return read[0]

        with ExitStack() as stack:
            stack.enter_context(self.decoder.register_forward_pre_hook(remember, with_kwargs=True))
            for block in self.blocks[: self.layer + 1]:
                stack.enter_context(forward_replaced(block, in_place_of_block))
            yield


class PlainHybrid(Hybrid, PlainCheckpoint):
    """`Hybrid` without the speed-ups."""
