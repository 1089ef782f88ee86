"""Reading several blocks in one pass, and the probability that a checkpoint gives each word."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mapdiff.models.checkpoint import Checkpoint
from mapdiff.models.edit import DeviceEdit
from mapdiff.models.head import Logits, by_row
from mapdiff.models.kv_cache import Reached
from mapdiff.models.plain import PlainCheckpoint
from mapdiff.models.steering import states_of
from mapdiff.models.trace import Trace
from mapdiff.stats.arrays import Array
from mapdiff.stats.leanings import END, quantised


class Words:
    """The vocabulary, with tokens merged that differ only in case or spaces. All stop tokens are `END`."""

    def __init__(self, texts: Sequence[str], stop: frozenset[int]) -> None:
        spelt = [END if token in stop else text.strip().casefold() for token, text in enumerate(texts)]
        self.names = sorted({word for word in spelt if word and word.isprintable() and "\ufffd" not in word})
        number = {word: at for at, word in enumerate(self.names)}
        self._of_token = torch.tensor([number.get(word, len(number)) for word in spelt])

    def chances(self, logits: Logits) -> Array:
        """Each row's chances of the words, as its first and summed over its positions: [n, 2, words]."""
        return np.stack([self._of_row(pieces) for pieces in by_row(logits)])

    def _of_row(self, pieces: Iterable[Tensor]) -> Array:
        probabilities = (piece.softmax(1)[:, : len(self._of_token)] for piece in pieces)
        opening = next(probabilities)
        total = sum((later.sum(0) for later in probabilities), start=opening.sum(0))
        both = torch.stack([opening[0], total]).cpu()
        merged = torch.zeros(2, len(self.names) + 1).index_add(1, self._of_token[: both.shape[1]], both)
        return quantised(merged[:, :-1].numpy())


class Survey(Checkpoint):
    """A token's state is the outputs of `layers` side by side. The head's input is recorded after them."""

    def __init__(self, model: Any, layers: Sequence[int], differing: range | None = None) -> None:
        super().__init__(model, model.config.get_text_config().num_hidden_layers - 1, differing)
        self.layers = layers

    @contextmanager
    def _tap(
        self, ids: Tensor, edit: DeviceEdit | None = None, at: int = 0, *, stop: bool = False
    ) -> Iterator[list[Tensor]]:
        surveyed: list[Tensor] = []

        def block(_block: Any, _inputs: Any, output: Any) -> None:
            surveyed.append(states_of(output))

        def head(_head: Any, inputs: tuple[Tensor, ...]) -> None:
            surveyed.append(inputs[0])
            if stop:
                raise Reached

        with ExitStack() as hooks:
            for layer in self.layers:
                hooks.enter_context(self.blocks[layer].register_forward_hook(block))
            hooks.enter_context(self.head.module.register_forward_pre_hook(head, prepend=True))
            hooks.enter_context(super()._tap(ids, edit, at))
            yield surveyed

    def logits_along(self, trace: Trace, starts: Sequence[int]) -> Logits:
        """The logits along each reply, which begins at its token in `starts`. No block runs again."""
        return self.head.logits(
            [row[start:, -1] for row, start in zip(trace.recordings, starts, strict=True)]
        )


class PlainSurvey(Survey, PlainCheckpoint):
    """`Survey` without the speed-ups."""
