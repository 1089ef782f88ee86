"""The reference runner: each sequence alone and unpadded, through the model's ordinary forward pass."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mapdiff.models.checkpoint import Checkpoint
from mapdiff.models.decoding import Stop, next_tokens
from mapdiff.models.edit import BatchEdit, DeviceEdit
from mapdiff.models.head import Logits, not_finite
from mapdiff.models.prefix import Prefix, Tokens
from mapdiff.runtime.memory import fitting
from mapdiff.stats.arrays import Array


class PlainCheckpoint(Checkpoint):
    """`Checkpoint` with no batching, prefix sharing, preallocated KV cache or early exit."""

    @torch.inference_mode()
    def prefill(self, prompts: Tokens, *, for_replay: bool = False) -> Prefix:
        norms = []
        for prompt in prompts:
            recording, _, _ = self._run(prompt[:-1], at=1 - len(prompt))
            states = recording[:, : len(self.layers)].flatten(1).float()
            norms.append(states.norm(dim=1).median().item())
        return Prefix(prompts, np.array(norms, np.float32))

    def _generate(
        self,
        prefix: Prefix,
        rows: Array,
        random: Tensor,
        temperature: float,
        stop: Stop,
        edit: DeviceEdit | None,
    ) -> list[tuple[list[int], Tensor]]:
        generated = []
        for i, row in enumerate(rows):
            prompt = prefix.prompts[row]
            row_edit = edit and edit.of_rows(slice(i, i + 1))
            recording, logits, cache = self._run(prompt, row_edit, at=1 - len(prompt))
            answer: list[int] = []
            recordings = [recording[-1]]
            for uniform in random[i]:
                token = int(next_tokens(logits[-1:], uniform[None], temperature))
                if not stop.extends(answer, token):
                    break
                recording, logits, cache = self._run([token], row_edit, len(answer), cache)
                recordings.append(recording[-1])
            generated.append((answer, torch.stack(recordings)))
        return generated

    def logits(self, prefix: Prefix, answers: Tokens, edit: BatchEdit | None = None) -> Logits:
        for row, (prompt, answer) in enumerate(zip(prefix.prompts, answers, strict=True)):
            row_edit = edit.of_rows(slice(row, row + 1)).on(self.device) if edit else None
            for _, logits in self.along(prompt, answer, row_edit):
                yield row, logits[None]

    def _force(
        self, prefix: Prefix, rows: Array, answers: Tokens, edit: DeviceEdit | None, to_head: bool
    ) -> list[Tensor]:
        forced = []
        for i, (row, answer) in enumerate(zip(rows, answers, strict=True)):
            steps = self.along(prefix.prompts[row], answer, edit and edit.of_rows(slice(i, i + 1)))
            forced.append(torch.stack([recording for recording, _ in steps]))
        return forced

    @torch.inference_mode()
    def along(
        self, prompt: Sequence[int], answer: Sequence[int], edit: DeviceEdit | None
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """The recording [k, d] and the logits at each token, from the prompt's last on."""
        recording, logits, cache = self._run(prompt, edit, at=1 - len(prompt))
        yield recording[-1], logits[-1]
        for at, token in enumerate(answer, 1):  # as in generation, which a hybrid needs
            recording, logits, cache = self._run([token], edit, at, cache)
            yield recording[-1], logits[-1]

    def _run(
        self, tokens: Sequence[int], edit: DeviceEdit | None = None, at: int = 0, cache: Any = None
    ) -> tuple[Tensor, Tensor, Any]:
        """One pass: the recording [t, k, d], logits [t, vocabulary] and transformers' KV cache."""
        ids = torch.tensor([tokens], device=self.device)
        with self._tap(ids, edit, at) as seen:
            output = fitting(lambda: self.model(ids, past_key_values=cache, use_cache=True), "One prompt")
        recording = torch.stack(seen, 2)[0]
        if not recording.isfinite().all() or output.logits.amax().isnan():
            raise not_finite()
        return recording, output.logits[0].float(), output.past_key_values
