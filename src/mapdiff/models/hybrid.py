"""Hybrids: one checkpoint reads the prompt up to block L, and the other does all the rest.

The reader is the embedding and blocks 0..L, on the prompt's tokens. The writer is the later blocks on those
tokens, the head, and the whole model on the answer's tokens, which attend to the reader's keys and values.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache

from mapdiff.models.checkpoint import Checkpoint, Prefix, Reached, Tokens, droppable
from mapdiff.models.edit import BatchEdit
from mapdiff.models.plain import PlainCheckpoint
from mapdiff.models.steering import forward_replaced
from mapdiff.stats.arrays import Array


class Hybrid(Checkpoint):
    def __init__(self, reader: Checkpoint, writer: Checkpoint) -> None:
        super().__init__(writer.model, writer.layer)
        self._reader = reader
        self._already_read: list[Any] = []  # the reader's output, while `after` prefills
        # A limit on memory that one batch has met holds for the next batch's hybrid.
        self._generating = writer._generating
        self._replaying = writer._replaying
        self._every_part += reader._parts_before_edit
        self._parts_before_edit += reader._parts_before_edit

    def prefill(self, prompts: Tokens) -> Prefix:
        return self.after(self._reader.prefill(prompts))

    @torch.inference_mode()
    def after(self, reading: Prefix) -> Prefix:
        """This hybrid's prefix from its reader's own, at the cost of the blocks after L alone."""
        uncached = Prefix(reading.prompts, reading.typical_norm)
        if not reading.is_cached:
            return uncached
        reader_cache = reading.cache.layers[: self.layer + 1]
        self._already_read = [reading.read]
        try:
            prefix = droppable(self._prefill(reading.prompts))
        except torch.OutOfMemoryError:
            return uncached
        finally:
            self._already_read = []
        prefix.cache.layers[: self.layer + 1] = reader_cache
        return prefix

    def _forward(
        self,
        ids: Tensor,
        mask: Tensor,
        cache: Any,
        history: Array,
        edit: BatchEdit | None,
        at: int,
        logits: bool,
    ) -> tuple[Array, Tensor | None]:
        """Teacher forcing takes two passes, since the prompt's last token is the reader's."""
        if at > 0 or ids.shape[1] == 1:
            return super()._forward(ids, mask, cache, history, edit, at, logits)
        first = super()._forward(
            ids[:, :1], mask[:, : 1 - ids.shape[1]], cache, history[:, :1], edit, 0, True
        )
        rest = super()._forward(ids[:, 1:], mask, cache, history[:, 1:], edit, 1, True)
        scores: Any = first[1], rest[1]
        return np.concatenate([first[0], rest[0]], 1), torch.cat(scores, 1) if logits else None

    @contextmanager
    def _tap(
        self, ids: Tensor, edit: BatchEdit | None = None, at: int = 0, *, stop: bool = False
    ) -> Iterator[list[Tensor]]:
        with self._reading() if at <= 0 else nullcontext(), super()._tap(ids, edit, at, stop=stop) as seen:
            yield seen

    @contextmanager
    def _reading(self) -> Iterator[None]:
        """The writer's blocks 0..L return the output of the reader's block L, from the same arguments."""
        given: list[Any] = []
        read = [*self._already_read]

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
