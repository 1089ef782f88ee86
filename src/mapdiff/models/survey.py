"""Reading several blocks in one pass, and the probability that a checkpoint gives each word."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mapdiff.maths.arrays import Array
from mapdiff.maths.leanings import END, quantised
from mapdiff.models.checkpoint import Checkpoint, Reached, Trace
from mapdiff.models.edit import Edit
from mapdiff.models.plain import PlainCheckpoint
from mapdiff.models.pooling import pool

HEAD_ROWS = 16  # answers whose logits are held at once


class Words:
    """The vocabulary, with tokens merged that differ only in case or spaces. All stop tokens are `END`."""

    def __init__(self, tokenizer: Any, stop: frozenset[int]) -> None:
        texts = tokenizer.batch_decode([[token] for token in range(len(tokenizer))])
        spelt = [END if token in stop else text.strip().casefold() for token, text in enumerate(texts)]
        self.names = sorted({word for word in spelt if word and word.isprintable() and "\ufffd" not in word})
        number = {word: at for at, word in enumerate(self.names)}
        self._of_token = torch.tensor([number.get(word, len(number)) for word in spelt])

    def chances(self, log_probabilities: Tensor) -> Array:
        """From one answer's [t, vocabulary] to [2, words]: as the first word, and summed over positions."""
        each = log_probabilities.exp()[:, : len(self._of_token)]
        both = torch.stack([each[0], each.sum(0)]).cpu()
        merged = torch.zeros(2, len(self.names) + 1).index_add(1, self._of_token[: both.shape[1]], both)
        return quantised(merged[:, :-1].numpy())


class Survey(Checkpoint):
    """Also records the outputs of the blocks `layers` and the head's input, in `Trace.recorded`."""

    def __init__(self, model: Any, layers: Sequence[int]) -> None:
        super().__init__(model, model.config.get_text_config().num_hidden_layers - 1)
        self.layers, self._head = layers, model.get_output_embeddings()

    @contextmanager
    def _tap(
        self, ids: Tensor, edit: Edit | None = None, at: int = 0, *, stop: bool = False
    ) -> Iterator[list[Tensor]]:
        more: list[Tensor] = []

        def block(_block: Any, _inputs: Any, output: Any) -> None:
            more.append((output[0] if isinstance(output, tuple) else output).float())

        def head(_head: Any, inputs: tuple[Tensor, ...]) -> None:
            more.append(inputs[0].float())
            if stop:
                raise Reached

        with ExitStack() as hooks:
            for layer in self.layers:
                hooks.enter_context(self.blocks[layer].register_forward_hook(block))
            hooks.enter_context(self._head.register_forward_pre_hook(head))
            seen = hooks.enter_context(super()._tap(ids, edit, at))
            yield seen
        seen += more

    def states(self, trace: Trace, starts: Sequence[int], sink_ratio: float) -> tuple[Array, Array]:
        """Context and answer states, each [n, layers, d], for replies that begin at the tokens `starts`."""
        contexts = np.stack([row[0, 2:-1] for row in trace.recorded])
        limits = sink_ratio * np.linalg.norm(contexts, axis=2)
        replies = [row[1 + start :] for row, start in zip(trace.recorded, starts, strict=True)]
        each = ([row[:, 2 + at] for row in replies] for at in range(len(self.layers)))
        return contexts, np.stack([pool(own, limit)[0] for own, limit in zip(each, limits.T, strict=True)], 1)

    @torch.inference_mode()
    def chances(self, trace: Trace, starts: Sequence[int], words: Words) -> Array:
        """`Words.chances` along each reply, [n, 2, words]."""
        found, replies = (
            list[Array](),
            [row[start:, -1] for row, start in zip(trace.recorded, starts, strict=True)],
        )
        for first in range(0, len(replies), HEAD_ROWS):
            rows = replies[first : first + HEAD_ROWS]
            logits = self._logits(torch.as_tensor(np.concatenate(rows), device=self.device))
            found += map(words.chances, logits.log_softmax(1).split([len(row) for row in rows]))
        return np.stack(found)

    def _logits(self, states: Tensor) -> Tensor:
        """Through the model's own forward pass, which may scale or cap what its head returns."""
        with self._head.register_forward_pre_hook(lambda _head, given: (states[None].to(given[0].dtype),)):
            ids = torch.zeros(1, 1, dtype=torch.long, device=self.device)
            return self.model(input_ids=ids, use_cache=False).logits[0].float()


class PlainSurvey(Survey, PlainCheckpoint):
    """`Survey` without the speed-ups."""
