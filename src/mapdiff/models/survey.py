"""Reading several blocks in one pass, and the probability that a checkpoint gives each word."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mapdiff.models.checkpoint import Checkpoint, Reached, Trace
from mapdiff.models.edit import BatchEdit
from mapdiff.models.plain import PlainCheckpoint
from mapdiff.models.steering import states_of
from mapdiff.stats.arrays import Array
from mapdiff.stats.leanings import END, quantised

HEAD_ROWS = 16  # answers whose logits are held at once


class Words:
    """The vocabulary, with tokens merged that differ only in case or spaces. All stop tokens are `END`."""

    def __init__(self, texts: Sequence[str], stop: frozenset[int]) -> None:
        spelt = [END if token in stop else text.strip().casefold() for token, text in enumerate(texts)]
        self.names = sorted({word for word in spelt if word and word.isprintable() and "\ufffd" not in word})
        number = {word: at for at, word in enumerate(self.names)}
        self._of_token = torch.tensor([number.get(word, len(number)) for word in spelt])

    def chances(self, log_probabilities: Tensor) -> Array:
        """From one answer's [t, vocabulary] to [2, words]: as the first word, and summed over positions."""
        probabilities = log_probabilities.exp()[:, : len(self._of_token)]
        both = torch.stack([probabilities[0], probabilities.sum(0)]).cpu()
        merged = torch.zeros(2, len(self.names) + 1).index_add(1, self._of_token[: both.shape[1]], both)
        return quantised(merged[:, :-1].numpy())


class Survey(Checkpoint):
    """A token's state is the outputs of `layers` side by side. The head's input is recorded after them."""

    def __init__(self, model: Any, layers: Sequence[int]) -> None:
        super().__init__(model, model.config.get_text_config().num_hidden_layers - 1)
        self.layers = layers
        self._state = slice(2, 2 + len(layers))  # after the two recordings of `Checkpoint._tap`
        self._head = model.get_output_embeddings()

    @contextmanager
    def _tap(
        self, ids: Tensor, edit: BatchEdit | None = None, at: int = 0, *, stop: bool = False
    ) -> Iterator[list[Tensor]]:
        surveyed: list[Tensor] = []

        def block(_block: Any, _inputs: Any, output: Any) -> None:
            surveyed.append(states_of(output).float())

        def head(_head: Any, inputs: tuple[Tensor, ...]) -> None:
            surveyed.append(inputs[0].float())
            if stop:
                raise Reached

        with ExitStack() as hooks:
            for layer in self.layers:
                hooks.enter_context(self.blocks[layer].register_forward_hook(block))
            hooks.enter_context(self._head.register_forward_pre_hook(head))
            seen = hooks.enter_context(super()._tap(ids, edit, at))
            yield seen
        seen += surveyed

    @torch.inference_mode()
    def chances(self, trace: Trace, starts: Sequence[int], words: Words) -> Array:
        """`Words.chances` [n, 2, words] along each reply, which begins at its token in `starts`."""
        head_inputs = [row[start:, -1] for row, start in zip(trace.recorded, starts, strict=True)]
        chances: list[Array] = []
        for first in range(0, len(head_inputs), HEAD_ROWS):
            rows = head_inputs[first : first + HEAD_ROWS]
            logits = self._logits(torch.as_tensor(np.concatenate(rows), device=self.device))
            chances += map(words.chances, logits.log_softmax(1).split([len(row) for row in rows]))
        return np.stack(chances)

    def _logits(self, states: Tensor) -> Tensor:
        """Through the model's own forward pass, which may scale or cap what its head returns."""
        with self._head.register_forward_pre_hook(lambda _head, given: (states[None].to(given[0].dtype),)):
            ids = torch.zeros(1, 1, dtype=torch.long, device=self.device)
            return self.model(input_ids=ids, use_cache=False).logits[0].float()


class PlainSurvey(Survey, PlainCheckpoint):
    """`Survey` without the speed-ups."""
