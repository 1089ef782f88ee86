"""Fitting the constants that steer pre toward post, in closed form and in one pass.

Post's answers are teacher-forced through both models. At each attention's output and each block's, in turn,
the constant for a kind of position is post's mean minus the steered model's. It is added, and the pass goes
on. A mean needs every row, so all batches reach one site before any goes on to the next.
"""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache

from mapdiff.errors import AmendmentAdvised
from mapdiff.models.checkpoint import Checkpoint, model_inputs, padded
from mapdiff.models.kv_cache import Reached
from mapdiff.models.plain import PlainCheckpoint
from mapdiff.models.prefix import Tokens
from mapdiff.models.prefix_sharing import histories, once_each, tokenwise
from mapdiff.models.steering import (
    AFTER_ATTENTION,
    AFTER_BLOCK,
    KINDS,
    attention_of,
    forward_replaced,
    kinds_of,
    shifted,
    states_of,
    with_states,
)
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

    def sums(self, outputs: Tensor, states: Tensor, sink_ratio: float) -> Tensor:
        """For each kind of position, the sum of `outputs` and the count of their tokens, [kinds, d + 1].

        It leaves out a prompt's first token and the other sinks in the residual `states`, which would swamp a
        mean.
        """
        length = self.ids.shape[1]
        norms = states.float().norm(dim=2).masked_fill(self.mask[:, -length:] == 0, torch.nan)
        usual = norms <= sink_ratio * norms.nanmedian(1, keepdim=True).values
        usual &= self.mask.cumsum(1)[:, -length:] > 1
        with_count = torch.cat([outputs.float(), torch.ones_like(norms[..., None])], 2)
        by_position = torch.where(usual[..., None], with_count, 0).sum(0).double()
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
    """The constants [blocks, sites, kinds, d] of the twin, and with `hybrid` of the steered hybrid.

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
    means = _means(target).nan_to_num().cpu().numpy()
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
    """`_Text.sums` at each of post's sites, [blocks, sites, kinds, d + 1]. `batch` keeps the reading."""
    cache = DynamicCache(config=post.model.config)
    on_prompts = _recorded(post, batch.prompts, cache)
    batch.reader_cache = deepcopy(cache.layers[: post.layer + 1])
    batch.read = on_prompts[post.layer][-1].clone()
    sums = _sums_at_sites(batch.prompts, on_prompts, sink_ratio)

    if not (length := batch.answers.ids.shape[1]):
        return sums
    step = 1 if isinstance(post, PlainCheckpoint) else length  # as in generation, which some adapters need
    passes = [
        _recorded(post, batch.answers.part(start, start + step), cache) for start in range(0, length, step)
    ]
    on_answers = (
        [torch.cat(parts, 1) for parts in zip(*of_block, strict=True)]
        for of_block in zip(*passes, strict=True)
    )
    return sums + _sums_at_sites(batch.answers, on_answers, sink_ratio)


def _recorded(checkpoint: Checkpoint, text: _Text, cache: Any) -> list[list[Tensor]]:
    """For each block: its input, its attention's output and its own, each [n, t, d]."""
    recorded: list[list[Tensor]] = []

    def at_input(_block: Any, given: tuple[Tensor, ...], named: dict[str, Any]) -> None:
        states = given[0] if given else named["hidden_states"]
        recorded.append([states] * 3)

    def at_output(_module: Any, _given: Any, output: Any, place: int) -> None:
        recorded[-1][place] = states_of(output)

    with ExitStack() as hooks:
        for block in checkpoint.blocks:
            hooks.enter_context(block.register_forward_pre_hook(at_input, with_kwargs=True))
            for place, module in enumerate((attention_of(block), block), 1):
                if module is not None:
                    hooks.enter_context(module.register_forward_hook(partial(at_output, place=place)))
        hooks.enter_context(once_each(tokenwise(checkpoint.blocks), text.history, checkpoint.device))
        checkpoint.model.base_model(**model_inputs(text.ids, text.mask), past_key_values=cache)
    return recorded


def _sums_at_sites(text: _Text, recorded: Iterable[list[Tensor]], sink_ratio: float) -> Tensor:
    return torch.stack(
        [
            torch.stack([text.sums(attended, given, sink_ratio), text.sums(output, output, sink_ratio)])
            for given, attended, output in recorded
        ]
    )


def _matched(
    pre: Checkpoint, batches: list[_Batch], target: Tensor, sink_ratio: float, reader_blocks: int
) -> Array:
    """Pre's constants, when post reads the prompts in the first `reader_blocks` blocks."""
    constants = torch.zeros_like(target[..., :-1], dtype=torch.float32)

    def close_gap(block: int, site: int, sums_by_batch: list[Tensor]) -> None:
        gap = _means(target[block, site]) - _means(torch.stack(sums_by_batch).sum(0))
        constants[block, site] += gap.nan_to_num().float()  # NaN for the kinds that these texts lack

    def match(passes: list[_BlockwisePass], first_block: int) -> None:
        for block in range(first_block, len(pre.blocks)) if passes else ():
            if attention_of(pre.blocks[block]) is not None:
                sums = [one.text.sums(one.attend(block), one.states, sink_ratio) for one in passes]
                close_gap(block, AFTER_ATTENTION, sums)
            for one in passes:
                one.finish(block, constants[block, AFTER_ATTENTION, one.text.kinds])
            close_gap(
                block, AFTER_BLOCK, [one.text.sums(one.states, one.states, sink_ratio) for one in passes]
            )
            for one in passes:
                one.states = shifted(one.states, constants[block, AFTER_BLOCK, one.text.kinds])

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


def _means(sums: Tensor) -> Tensor:
    return sums[..., :-1] / sums[..., -1:]


class _BlockwisePass:
    """A forward pass that can wait at any site. The model itself prepares the blocks' masks and positions."""

    def __init__(self, checkpoint: Checkpoint, text: _Text, cache: Any) -> None:
        self.text = text
        self._blocks = checkpoint.blocks
        self._arguments: list[tuple[tuple[Any, ...], dict[str, Any]]] = []
        self._attended: Any = None
        with ExitStack() as stack, suppress(Reached):
            for block in self._blocks:
                stack.enter_context(forward_replaced(block, self._note))
            checkpoint.model.base_model(**model_inputs(text.ids, text.mask), past_key_values=cache)

    def _note(self, hidden_states: Tensor, *arguments: Any, **named: Any) -> Tensor:
        if not self._arguments:
            self.states = hidden_states
        self._arguments.append((arguments, named))
        if len(self._arguments) == len(self._blocks):
            raise Reached
        return self.states

    def attend(self, block: int) -> Tensor:
        """Run the block as far as its attention's output."""

        def keep(_attention: Any, _given: Any, output: Any) -> None:
            self._attended = output
            raise Reached

        attention = attention_of(self._blocks[block])
        assert attention is not None
        with attention.register_forward_hook(keep), suppress(Reached):
            self._run(block)
        return states_of(self._attended)

    def finish(self, block: int, after_attention: Tensor) -> None:
        """Run the rest of the block. Its attention must not run again, since it has filled the KV cache."""
        with ExitStack() as stack:
            if (attention := attention_of(self._blocks[block])) is not None:
                steered = with_states(self._attended, partial(shifted, constants=after_attention))
                stack.enter_context(forward_replaced(attention, lambda *_, **__: steered))
            self.states = self._run(block)

    def _run(self, block: int) -> Tensor:
        arguments, named = self._arguments[block]
        module = self._blocks[block]
        with once_each(tokenwise([module]), self.text.history, self.states.device):
            return states_of(module(self.states, *arguments, **named))
