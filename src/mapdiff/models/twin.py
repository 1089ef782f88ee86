"""Fitting the constants that steer pre toward post, in closed form and in one pass.

Post's answers are teacher-forced through both models. At each block in turn, the constant for a kind of
position is the mean of post's states minus the mean of the steered model's. It is added, and the next block
follows. A mean needs every row, so all batches pass one block before any passes the next.
"""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache

from mapdiff.errors import AmendmentAdvised
from mapdiff.models.checkpoint import Checkpoint, Reached, Tokens, model_inputs, padded
from mapdiff.models.plain import PlainCheckpoint
from mapdiff.models.prefix_sharing import histories, once_each, tokenwise
from mapdiff.models.steering import KINDS, kinds_of, shifted, states_of
from mapdiff.stats.arrays import Array

SELF_TOLERANCE = 0.02  # of the mean states, which allows for bfloat16


class _Text(NamedTuple):
    """A batch's prompts, padded on the left, or its answers, padded on the right."""

    ids: Tensor  # [n, t]
    mask: Tensor  # the attention mask of all tokens up to its last, [n, ≥ t]
    at: int  # its first position, counted from the last prompt token
    history: Array  # [n, t], so that common openings and padding are computed once

    @property
    def kinds(self) -> Tensor:
        return kinds_of(self.at, self.ids.shape[1], self.ids.device)

    def part(self, start: int, stop: int) -> "_Text":
        before = self.mask.shape[1] - self.ids.shape[1]
        return _Text(
            self.ids[:, start:stop],
            self.mask[:, : before + stop],
            self.at + start,
            self.history[:, start:stop],
        )

    def sums(self, states: Tensor, sink_ratio: float) -> Tensor:
        """For each kind of position, the sum of the usual tokens' states and their count, [kinds, d + 1].

        A prompt's first token and other attention sinks have norms that would swamp a mean.
        """
        length = self.ids.shape[1]
        real = self.mask[:, -length:] > 0
        norms = states.float().norm(dim=2).masked_fill(~real, torch.nan)
        usual = norms <= sink_ratio * norms.nanmedian(1, keepdim=True).values
        usual &= self.mask.cumsum(1)[:, -length:] > 1
        by_position = torch.cat([states.float(), torch.ones_like(norms[..., None])], 2)
        by_position = torch.where(usual[..., None], by_position, 0).sum(0).double()
        return by_position.new_zeros(len(KINDS), by_position.shape[1]).index_add(0, self.kinds, by_position)


@dataclass
class _Batch:
    prompts: _Text
    answers: _Text
    # Post's reader on the prompts: its KV cache, and block L's output.
    reader_cache: list[Any] = field(default_factory=list)
    read: Any = None


@torch.inference_mode()
def fit_steering(
    pre: Checkpoint,
    post: Checkpoint,
    texts: Sequence[tuple[Tokens, Tokens]],
    sink_ratio: float,
    hybrid: bool,
) -> dict[str, Array]:
    """The constants [blocks, kinds, d] of the twin, and with `hybrid` of the steered hybrid.

    `texts` are batches of prompts with post's answers to them.
    """
    first_prompts, first_answers = texts[0]
    _require_blockwise(pre, first_prompts[:1], first_answers[:1], sink_ratio)
    batches = [_batch(prompts, answers, pre.device) for prompts, answers in texts]
    target = torch.stack([_sums_of_post(post, batch, sink_ratio) for batch in batches]).sum(0)
    steering = {"twin": _matched(pre, batches, target, sink_ratio, reader_blocks=0)}
    if hybrid:
        steering["steered_hybrid"] = _matched(pre, batches, target, sink_ratio, reader_blocks=pre.layer + 1)
    return steering


def _require_blockwise(pre: Checkpoint, prompts: Tokens, answers: Tokens, sink_ratio: float) -> None:
    """Fitted to itself, pre needs no constants, unless its architecture does work between its blocks."""
    batch = _batch(prompts, answers, pre.device)
    target = _sums_of_post(pre, batch, sink_ratio)
    means = (target[..., :-1] / target[..., -1:]).nan_to_num().cpu().numpy()
    try:
        constants = _matched(pre, [batch], target, sink_ratio, reader_blocks=0)
    except (TypeError, IndexError, AttributeError, ValueError):
        constants = means
    if not np.linalg.norm(constants) <= SELF_TOLERANCE * np.linalg.norm(means):
        raise AmendmentAdvised(
            f"The twin cannot be fitted, since {type(pre.model).__name__} does not run a block at a time. "
            "Set twin.enabled = false.",
            "twin",
        )


def _batch(prompts: Tokens, answers: Tokens, device: torch.device) -> _Batch:
    prompt_ids, prompt_mask = (part.flip(1) for part in padded([prompt[::-1] for prompt in prompts], device))
    answer_ids, answer_mask = padded(answers, device)
    # A prompt's last token gets another constant than the same token does within a longer prompt.
    marked = ([*prompt[:-1], ~prompt[-1]] for prompt in prompts)
    prompt_history = histories([0] * len(prompts), marked, prompt_mask.cpu().numpy() > 0)
    answer_history = histories(range(len(answers)), answers, answer_mask.cpu().numpy() > 0)
    return _Batch(
        prompts=_Text(prompt_ids, prompt_mask, 1 - prompt_ids.shape[1], prompt_history),
        answers=_Text(answer_ids, torch.cat([prompt_mask, answer_mask], 1), 1, answer_history),
    )


def _sums_of_post(post: Checkpoint, batch: _Batch, sink_ratio: float) -> Tensor:
    """`_Text.sums` at each of post's blocks, [blocks, kinds, d + 1]. `batch` keeps the reader's work."""
    cache = DynamicCache(config=post.model.config)
    on_prompts = _outputs(post, batch.prompts, cache)
    batch.reader_cache = deepcopy(cache.layers[: post.layer + 1])
    batch.read = on_prompts[post.layer]
    sums = torch.stack([batch.prompts.sums(states, sink_ratio) for states in on_prompts])

    if not (length := batch.answers.ids.shape[1]):
        return sums
    step = 1 if isinstance(post, PlainCheckpoint) else length  # as in generation, which some adapters need
    passes = [
        _outputs(post, batch.answers.part(start, start + step), cache) for start in range(0, length, step)
    ]
    on_answers = (torch.cat(of_block, 1) for of_block in zip(*passes, strict=True))
    return sums + torch.stack([batch.answers.sums(states, sink_ratio) for states in on_answers])


def _outputs(checkpoint: Checkpoint, text: _Text, cache: Any) -> list[Tensor]:
    """Every block's output, each [n, t, d]."""
    outputs: list[Tensor] = []
    with ExitStack() as hooks:
        for block in checkpoint.blocks:
            hooks.enter_context(
                block.register_forward_hook(lambda _, __, out: outputs.append(states_of(out)))
            )
        hooks.enter_context(once_each(tokenwise(checkpoint.blocks), text.history, checkpoint.device))
        checkpoint.model.base_model(**model_inputs(text.ids, text.mask), past_key_values=cache)
    return outputs


def _matched(
    pre: Checkpoint, batches: list[_Batch], target: Tensor, sink_ratio: float, reader_blocks: int
) -> Array:
    """Pre's constants, when post reads the prompts in the first `reader_blocks` blocks."""
    constants = torch.zeros_like(target[..., :-1], dtype=torch.float32)

    def match(passes: list[_BlockwisePass], first_block: int) -> None:
        for block in range(first_block, len(pre.blocks)) if passes else ():
            for one in passes:
                one.run(block)
            sums = torch.stack([one.text.sums(one.states, sink_ratio) for one in passes]).sum(0)
            gap = target[block, :, :-1] / target[block, :, -1:] - sums[:, :-1] / sums[:, -1:]
            constants[block] += gap.nan_to_num().float()  # NaN for the kinds that these texts lack
            for one in passes:
                one.states = shifted(one.states, constants[block, one.text.kinds])

    caches = [DynamicCache(config=pre.model.config) for _ in batches]
    passes = [_BlockwisePass(pre, batch.prompts, cache) for batch, cache in zip(batches, caches, strict=True)]
    if reader_blocks:
        for batch, cache, one in zip(batches, caches, passes, strict=True):
            cache.layers[:reader_blocks] = batch.reader_cache
            one.states = batch.read
    match(passes, reader_blocks)
    with_answers = [pair for pair in zip(batches, caches, strict=True) if pair[0].answers.ids.shape[1]]
    match([_BlockwisePass(pre, batch.answers, cache) for batch, cache in with_answers], 0)
    return constants.cpu().numpy()


class _BlockwisePass:
    """A forward pass that runs a block at a time. The model itself prepares their masks and positions."""

    def __init__(self, checkpoint: Checkpoint, text: _Text, cache: Any) -> None:
        self.text = text
        self._blocks = checkpoint.blocks
        self._arguments: list[tuple[tuple[Any, ...], dict[str, Any]]] = []
        with ExitStack() as stack, suppress(Reached):
            for block in self._blocks:
                block.forward = self._note  # hides the class's method until it is deleted
                stack.callback(delattr, block, "forward")
            checkpoint.model.base_model(**model_inputs(text.ids, text.mask), past_key_values=cache)

    def _note(self, hidden_states: Tensor, *arguments: Any, **named: Any) -> Tensor:
        if not self._arguments:
            self.states = hidden_states
        self._arguments.append((arguments, named))
        if len(self._arguments) == len(self._blocks):
            raise Reached
        return self.states

    def run(self, block: int) -> None:
        arguments, named = self._arguments[block]
        module = self._blocks[block]
        with once_each(tokenwise([module]), self.text.history, self.states.device):
            self.states = states_of(module(self.states, *arguments, **named))
