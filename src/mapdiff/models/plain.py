"""The reference runner: each sequence alone and unpadded, through the model's ordinary forward pass."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mapdiff.models.checkpoint import Checkpoint, Prefix, Stop, Tokens, finite_states, next_tokens
from mapdiff.models.edit import BatchEdit, of_rows
from mapdiff.runtime.memory import fitting
from mapdiff.stats.arrays import Array


class PlainCheckpoint(Checkpoint):
    """`Checkpoint` with no batching, prefix sharing, preallocated KV cache or early exit."""

    @torch.inference_mode()
    def prefill(self, prompts: Tokens) -> Prefix:
        norms = []
        for prompt in prompts:
            recorded, _, _ = self._run(prompt[:-1], at=1 - len(prompt))
            states = torch.as_tensor(recorded[:, self._state]).flatten(1)
            norms.append(states.norm(dim=1).median().item())
        return Prefix(prompts, np.array(norms, np.float32))

    def _generate(
        self,
        prefix: Prefix,
        rows: Array,
        random: Array,
        temperature: float,
        stop: Stop,
        edit: BatchEdit | None,
    ) -> list[tuple[list[int], Array]]:
        generated = []
        for i, row in enumerate(rows):
            prompt = prefix.prompts[row]
            row_edit = of_rows(edit, slice(i, i + 1))
            block, logits, cache = self._run(prompt, row_edit, at=1 - len(prompt))
            answer: list[int] = []
            states = [block[-1]]
            for uniform in random[i]:
                token = int(next_tokens(logits[-1:], uniform[None], temperature))
                if not stop.extends(answer, token):
                    break
                block, logits, cache = self._run([token], row_edit, len(answer), cache)
                states.append(block[-1])
            generated.append((answer, np.stack(states)))
        return generated

    def _force(
        self, prefix: Prefix, rows: Array, answers: Tokens, edit: BatchEdit | None, *, logits: bool
    ) -> list[Array]:
        forced = []
        for i, (row, answer) in enumerate(zip(rows, answers, strict=True)):
            prompt = prefix.prompts[row]
            row_edit = of_rows(edit, slice(i, i + 1))
            block, scores, cache = self._run(prompt, row_edit, at=1 - len(prompt))
            states = [block[-1]]
            next_scores = [scores[-1]]
            for at, token in enumerate(answer, 1):  # as in generation, which a hybrid needs
                block, scores, cache = self._run([token], row_edit, at, cache)
                states.append(block[-1])
                next_scores.append(scores[-1])
            forced.append(
                torch.stack(next_scores).log_softmax(1).cpu().numpy() if logits else np.stack(states)
            )
        return forced

    def _run(
        self, tokens: Sequence[int], edit: BatchEdit | None = None, at: int = 0, cache: Any = None
    ) -> tuple[Array, Tensor, Any]:
        """One pass: the block's states [t, 2, d], logits [t, vocabulary] and transformers' KV cache."""
        ids = torch.tensor([tokens], device=self.device)
        with self._tap(ids, edit, at) as seen:
            output = fitting(lambda: self.model(ids, past_key_values=cache, use_cache=True), "One prompt")
        return finite_states(seen, output.logits)[0], output.logits[0].float(), output.past_key_values
