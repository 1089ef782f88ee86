"""The independent baseline for generation: batched `transformers.generate`, at its best batch size."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from transformers import StoppingCriteria

from mapdiff.models.decoding import Stop
from mapdiff.models.edit import Edit
from mapdiff.models.pair import Pair
from mapdiff.models.prefix import Tokens
from mapdiff.runtime import hub
from mapdiff.runtime.pretrained import language_model
from mapdiff.stats.arrays import Array
from validation.benchmarks.figures import timed

GENERATING_SIZES = (32, 64, 128)
FORWARD_SIZE = 16


def by_length(texts: Tokens, size: int) -> list[Array]:
    return np.split(np.argsort([len(text) for text in texts], kind="stable"), range(size, len(texts), size))


def best_size(peer: "Plain", prompts: Tokens) -> int:
    """The batch size at which one batch of prompts of median length takes least time a row."""
    ordered = sorted(prompts, key=len)
    peer.generate(ordered[:1], 1)  # the first call pages the weights in

    def seconds_a_row(size: int) -> float:
        return timed(lambda: peer.generate(ordered[(len(ordered) - size) // 2 :][:size], size))[1] / size

    return min({min(size, len(ordered)) for size in GENERATING_SIZES}, key=seconds_a_row)


class _Ending(StoppingCriteria):
    """The pair's rule for where an answer ends. It keeps the answers."""

    def __init__(self, stop: Stop, rows: int) -> None:
        self._stop = stop
        self._ended = [False] * rows
        self.answers: list[list[int]] = [[] for _ in range(rows)]

    def __call__(self, input_ids: Any, scores: Any, **_: Any) -> Any:
        rows = zip(self._ended, self.answers, input_ids[:, -1].tolist(), strict=True)
        self._ended = [ended or not self._stop.extends(answer, token) for ended, answer, token in rows]
        return torch.tensor(self._ended, device=input_ids.device)


class Plain:
    """One of the pair's checkpoints, with the same weights, device, dtype and stop tokens."""

    def __init__(self, pair: Pair, checkpoint: str) -> None:
        source = getattr(pair.settings, checkpoint)
        self._device = pair.checkpoints[checkpoint].device
        self._model = language_model(hub.fetch(source, pair.base), source, pair.settings.dtype)
        self._model.to(self._device).eval()
        self._layer = pair.settings.layer
        self._generation = pair.generation
        self._stop = Stop(pair.prompter.stop_tokens(), pair._turn_end)

    @torch.inference_mode()
    def generate(self, prompts: Tokens, size: int, edit: Edit | None = None) -> list[list[int]]:
        most = self._generation.max_tokens
        answers = {}
        for batch in by_length(prompts, size):
            inputs = self._padded([prompts[i] for i in batch], "left")
            ending = _Ending(self._stop, len(batch))
            with self._hooked(edit and edit.of_rows(batch)):
                self._model.generate(
                    **inputs, max_new_tokens=most, do_sample=False, stopping_criteria=[ending], pad_token_id=0
                )
            for row, answer in zip(batch, ending.answers, strict=True):
                answers[row] = answer[: self._stop.kept(answer, most)[0]]
        return [answers[row] for row in range(len(prompts))]

    def _hooked(self, edit: Edit | None) -> Any:
        if edit is None:
            return nullcontext()
        vectors = torch.as_tensor(edit.vectors, device=self._device)

        def hook(_block: Any, _inputs: Any, output: torch.Tensor) -> None:
            if output.shape[1] > 1:  # the pass over the prompts
                output[:, -1] += vectors

        return self._model.base_model.layers[self._layer].register_forward_hook(hook)

    @torch.inference_mode()
    def states(self, prompts: Tokens, answers: Tokens, size: int) -> tuple[Array, Array]:
        """The context states and the answer states, from a forward pass that computes no logits."""
        texts = [[*prompt, *answer] for prompt, answer in zip(prompts, answers, strict=True)]
        contexts, means = torch.empty(2, len(texts), self._model.config.hidden_size)
        for batch in by_length(texts, size):
            inputs = self._padded([texts[i] for i in batch], "right")
            output = self._model.base_model(**inputs, output_hidden_states=True, use_cache=False)
            for row, states in zip(batch, output.hidden_states[self._layer + 1].float().cpu(), strict=True):
                start, end, norms = len(prompts[row]), len(texts[row]), states.norm(dim=1)
                usual = norms[start:end] <= self._generation.sink_ratio.value * norms[: start - 1].median()
                contexts[row], means[row] = states[start - 1], states[start:end][usual].mean(0)
        return contexts.numpy(), means.numpy()

    def _padded(self, texts: Sequence[Sequence[int]], side: str) -> dict[str, torch.Tensor]:
        ids = [torch.tensor(text, device=self._device) for text in texts]
        padded = torch.nn.utils.rnn.pad_sequence(ids, batch_first=True, padding_value=-1, padding_side=side)
        return {"input_ids": padded.clamp(min=0), "attention_mask": (padded >= 0).long()}
