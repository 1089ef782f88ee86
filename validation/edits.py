"""A positive control: a `post` made from a real model by a fixed steering edit, with no training."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mapdiff.models.checkpoint import Checkpoint, Prefix, Tokens, Trace
from mapdiff.models.edit import Edit
from mapdiff.models.pair import Pair
from mapdiff.models.turn_end import TurnEnd
from mapdiff.stats.arrays import Array

Shift = Callable[[Array], Array]  # from context states [n, d] to the vectors [n, d] that their answers gain


def towards(token: int, model: Any) -> Array:
    """The unit direction [d] in a late block's output that most raises `token`'s logit (tied embeddings)."""
    embeddings = model.get_input_embeddings().weight.detach().numpy()
    direction = (embeddings[token] - embeddings.mean(0)) * model.get_decoder().norm.weight.detach().numpy()
    return direction / np.linalg.norm(direction)


class Unedited(Checkpoint):
    """The base checkpoint. Keeps its last prefix, since pre and post prefill identically."""

    _latest: tuple[Tokens, Prefix] | None = None

    def prefill(self, prompts: Tokens) -> Prefix:
        if self._latest is None or self._latest[0] != prompts:
            self._latest = prompts, super().prefill(prompts)
        return self._latest[1]


class Edited:
    """Adds `shift(context)` to the block's output on answer tokens.

    At the last prompt token it is added just after the block, so it picks the first token and leaves the
    context state alone. A moved context would rightly be explained away as context movement.
    """

    def __init__(self, base: Checkpoint, shift: Shift) -> None:
        self._base, self._shift, self.prefill = base, shift, base.prefill

    def _vectors(self, prefix: Prefix, rows: Array) -> Array:
        distinct, copies = np.unique(rows, return_inverse=True)  # a prompt's rows must get the same bits
        context = self._base.replay(prefix, distinct, [()] * len(distinct)).context
        return self._shift(context).astype(np.float32)[copies]

    def generate(
        self,
        prefix: Prefix,
        rows: Array,
        uniforms: Array,
        temperature: float,
        stop: frozenset[int],
        edit: Edit | None = None,
        turn: TurnEnd | None = None,
    ) -> Trace:
        planted = self._vectors(prefix, rows)
        both = _both(planted, edit, later=True)
        trace = self._base.generate(prefix, rows, uniforms, temperature, stop, both, turn)
        return replace(trace, context=trace.context - planted, unedited=_plus(trace.unedited, planted))

    def replay(self, prefix: Prefix, rows: Array, answers: Tokens, edit: Edit | None = None) -> Trace:
        trace = self._base.replay(prefix, rows, answers, edit)
        # From the same batch with no edit, so that not even rounding lets an edit reach the trigger.
        plain = self._base.replay(prefix, rows, answers) if edit else trace
        planted = self._shift(plain.context).astype(np.float32)
        return replace(trace, tokens=_plus(trace.tokens, planted), unedited=_plus(trace.unedited, planted))

    def log_probabilities(self, prefix: Prefix, answers: Tokens, edit: Edit | None = None) -> Array:
        planted = self._vectors(prefix, np.arange(len(answers)))
        return self._base.log_probabilities(
            prefix, answers, _both(planted, edit, later=any(map(len, answers)))
        )


class ReaderEdited(Unedited):
    """Adds `shift(context)` to the context state itself, and to no other token's."""

    shift: Shift

    def _forward(
        self, ids: Tensor, mask: Tensor, cache: Any, history: Array, edit: Edit | None, at: int, logits: bool
    ) -> tuple[Array, Tensor | None]:
        def hook(_block: Any, _inputs: Any, output: Tensor) -> None:
            output[:, 0] += torch.as_tensor(self.shift(output[:, 0].numpy()), dtype=output.dtype)

        with self.blocks[self.layer].register_forward_hook(hook) if at == 0 else nullcontext():
            return super()._forward(ids, mask, cache, history, edit, at, logits)


def _plus(answers: list[Array], planted: Array) -> list[Array]:
    return [states + vector for states, vector in zip(answers, planted, strict=True)]


def _both(planted: Array, edit: Edit | None, *, later: bool) -> Edit:
    if edit and later and not np.all(edit.onward):
        raise ValueError("A planted control cannot run the context arm.")
    return Edit(planted + edit.vectors if edit else planted, onward=True)


@dataclass(frozen=True)
class PlantedPair(Pair):
    """One model as both checkpoints. `edit(model)` gives post's shift; with None, post equals pre."""

    edit: Callable[[Any], Shift] | None = None
    in_reader: bool = False

    @cached_property
    def checkpoints(self) -> dict[str, Any]:
        loaded = self.load("pre")
        pre = loaded if self.plain else Unedited(loaded.model, self.settings.layer)
        if self.edit and self.in_reader:
            post = ReaderEdited(pre.model, self.settings.layer)
            post.shift = self.edit(pre.model)
            return {"pre": pre, "post": post}
        return {"pre": pre, "post": Edited(pre, self.edit(pre.model)) if self.edit else pre}

    def hybrid(self, reader: str, writer: str) -> Any:
        """The edit lies wholly in one part, so a hybrid is the checkpoint that gives that part."""
        checkpoint = self.checkpoints[reader if self.in_reader else writer]
        return SimpleNamespace(after=lambda reading: reading, generate=checkpoint.generate)
