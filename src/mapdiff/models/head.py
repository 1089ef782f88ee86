"""Logits along many tokens, a few positions at a time, since tokens × vocabulary does not fit in memory."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mapdiff.errors import SettingRefusal
from mapdiff.models.prefix import Tokens
from mapdiff.models.steering import forward_replaced
from mapdiff.stats.arrays import Array

POSITIONS = 128  # whose logits are held at once
PIECE = 16  # positions that are measured at once, since a measure makes several copies

# Pieces in order: a row's number, and the float32 logits [t, vocabulary] at its next t positions.
Logits = Iterator[tuple[int, Tensor]]


def not_finite() -> SettingRefusal:
    return SettingRefusal(
        "The model gave NaN or infinite values. Check its weights,",
        'or set dtype = "float32".',
        "or give --dtype float32.",
    )


class Head:
    def __init__(self, model: Any, decoder: torch.nn.Module, device: torch.device) -> None:
        self._model = model
        self._decoder = decoder
        self._device = device
        self.module = model.get_output_embeddings()

    @contextmanager
    def postponed(self) -> Iterator[list[Tensor]]:
        """Meanwhile the head's inputs [n, t, d] are collected, and it runs on a single token."""
        inputs: list[Tensor] = []

        def collect(_head: Any, given: tuple[Tensor, ...]) -> tuple[Tensor]:
            inputs.append(given[0])
            return (given[0][:1, :1],)

        with self.module.register_forward_pre_hook(collect):
            yield inputs

    @torch.inference_mode()
    def logits(self, inputs: Sequence[Tensor]) -> Logits:
        """From each row's inputs to the head, [t, d]."""
        joined = torch.cat([row.to(self._device) for row in inputs])
        row_of_position = np.repeat(np.arange(len(inputs)), [len(row) for row in inputs])
        for start in range(0, len(joined), POSITIONS):
            logits = self._applied(joined[start : start + POSITIONS])
            if logits.amax().isnan():
                raise not_finite()
            rows, lengths = np.unique(row_of_position[start : start + POSITIONS], return_counts=True)
            for row, of_row in zip(rows.tolist(), logits.split(lengths.tolist()), strict=True):
                yield from ((row, piece) for piece in of_row.split(PIECE))

    def _applied(self, inputs: Tensor) -> Tensor:
        """Through the model's own forward pass, which may scale or cap what its head returns."""
        decoded = self._any_decoded
        with (
            forward_replaced(self._decoder, lambda *_, **__: decoded),
            self.module.register_forward_pre_hook(lambda _head, given: (inputs[None].to(given[0].dtype),)),
        ):
            return self._on_one_token()[0].float()

    @cached_property
    def _any_decoded(self) -> Any:
        """An output of the decoder, of the type that the model expects. Its values are never used."""
        outputs = []
        with self._decoder.register_forward_hook(lambda _decoder, _given, output: outputs.append(output)):
            self._on_one_token()
        return outputs[0]

    def _on_one_token(self) -> Tensor:
        ids = torch.zeros(1, 1, dtype=torch.long, device=self._device)
        return self._model(input_ids=ids, use_cache=False).logits


def by_row(logits: Logits) -> Iterator[Iterator[Tensor]]:
    return ((piece for _, piece in pieces) for _, pieces in groupby(logits, key=lambda piece: piece[0]))


def skipping(logits: Logits, starts: Sequence[int]) -> Logits:
    """Each row's logits from its position in `starts` on."""
    for row, (pieces, start) in enumerate(zip(by_row(logits), starts, strict=True)):
        for piece in pieces:
            if start < len(piece):
                yield row, piece[start:]
            start = max(start - len(piece), 0)


def per_position(measure: Callable[..., Tensor], *of_models: Logits) -> list[Array]:
    """For each row, `measure` [t, ...] of the logits [t, vocabulary] that the models give on one text."""
    return [
        torch.cat([measure(*pieces) for pieces in zip(*of_row, strict=True)]).cpu().numpy()
        for of_row in zip(*map(by_row, of_models), strict=True)
    ]


def divergence(logits: Tensor, reference: Tensor) -> Tensor:
    """KL(logits ‖ reference) in nats, [t]."""
    log_chances = logits.log_softmax(1)
    return (log_chances.exp() * (log_chances - reference.log_softmax(1))).sum(1)


def log_likelihoods(logits: Logits, answers: Tokens) -> list[Array]:
    """The log probability of each of the answers' tokens."""
    of_answers = []
    for pieces, answer in zip(by_row(logits), answers, strict=True):
        chosen: list[float] = []
        for piece in pieces:
            tokens = list(answer[len(chosen) : len(chosen) + len(piece)])
            chosen += piece.log_softmax(1)[range(len(tokens)), tokens].tolist()
        of_answers.append(np.array(chosen))
    return of_answers
