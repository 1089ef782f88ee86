"""Batched generation and teacher forcing that read and edit the output of one decoder block.

Prompts are prefilled once, into a `Prefix`; every draw, replay and edit continues from its KV cache.
A batch is split when the GPU runs out of memory.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from copy import copy
from functools import partial
from itertools import chain
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from mapdiff.errors import Refusal
from mapdiff.models.decoding import Stop, checked_tokens, next_tokens, regrouped
from mapdiff.models.edit import BatchEdit, DeviceEdit
from mapdiff.models.head import Head, Logits, not_finite, per_position
from mapdiff.models.kv_cache import AnswerCache, PromptCache, Reached
from mapdiff.models.prefix import Prefix, Tokens, drop_caches, droppable
from mapdiff.models.prefix_sharing import histories, once_each, tokenwise
from mapdiff.models.steering import forward_replaced, kinds_of, states_of, steering, with_states
from mapdiff.models.trace import Trace
from mapdiff.models.turn_end import TurnEnd
from mapdiff.runtime.memory import BackOff, trim_heap
from mapdiff.stats.arrays import Array

REPLAY_ROWS = 32  # replays run in chunks of similar length, to limit padding
TRIM_EVERY = 8  # steps; what a step keeps splits the hole that its logits leave, so the next cannot use it


class Begun(NamedTuple):
    """A batch after the pass over its prompts' last tokens."""

    cache: Any
    mask: Tensor
    history: Array  # equal for rows that compute the same in `_parts_before_edit`
    recording: Tensor
    logits: Any


class Checkpoint:
    """A causal language model, hooked at the output of block `layer`.

    The pair's other checkpoint computes the same as this one in all blocks but the `differing`.
    """

    def __init__(self, model: Any, layer: int, differing: range | None = None) -> None:
        self.model = model
        self.device = next(model.parameters()).device
        self.blocks = blocks_of(model)
        self.layer = layer
        self.layers: Sequence[int] = (layer,)  # whose outputs, side by side, are a token's state
        self.differing = differing or range(len(self.blocks))
        self.decoder = next(module for module in model.modules() if self.blocks in module.children())
        self.head = Head(model, self.decoder, self.device)
        # A GPU waits for the host in each step, so the hooks would cost more than the products they save.
        self.shares_while_decoding = self.device.type == "cpu"
        self._constants: Tensor | None = None  # see `steered`
        self._every_part = tokenwise(self.blocks)
        self._parts_before_edit = tokenwise(list(self.blocks)[: layer + 1])
        self._prefilling = BackOff("reading prompts", drop_caches)
        self._generating = BackOff("generation", drop_caches)
        self._replaying = BackOff("replay", drop_caches)

    def steered(self, constants: Array) -> Self:
        """The same model, with `constants` [blocks, sites, kinds of position, d] added."""
        other = copy(self)
        other._constants = torch.tensor(constants, device=self.device)
        return other

    @torch.inference_mode()
    def prefill(self, prompts: Tokens, *, for_replay: bool = False) -> Prefix:
        """Run the prompts once, for any number of continuations. A replay needs no block after `layer`."""

        def work(part: slice) -> Prefix:
            prefix = self._prefill(prompts[part], for_replay)
            return prefix if len(prefix.prompts) == len(prompts) else prefix.uncached()

        parts = self._prefilling.run(work, len(prompts), max(map(len, prompts)))
        if len(parts) > 1:
            return Prefix(prompts, np.concatenate([part.typical_norm for part in parts]))
        return droppable(parts[0])

    @property
    def common_blocks(self) -> int:
        """How many of the first blocks compute what those of both checkpoints do."""
        is_steered = self._constants is not None and self._constants[: self.differing.start].any()
        return 0 if is_steered else self.differing.start

    def prefill_after(self, other: Prefix) -> Prefix:
        """As `prefill`, given either checkpoint's prefix, whose `common_blocks` need not run again."""
        common = self.common_blocks
        resumed = self._resumed(other, common) if common - 1 in other.outputs else None
        return resumed or self.prefill(other.prompts)

    @torch.inference_mode()
    def _resumed(self, other: Prefix, blocks: int) -> Prefix | None:
        """A prefix whose first `blocks` blocks are those of `other`, or None if memory is short."""
        if not other.is_cached:
            return None
        with ExitStack() as stack, suppress(torch.OutOfMemoryError):
            for number in range(blocks):
                output = other.outputs.get(number, other.outputs[blocks - 1])
                stack.enter_context(forward_replaced(self.blocks[number], partial(_given, output)))
            prefix = self._prefill(other.prompts)
            prefix.cache.layers[:blocks] = other.cache.layers[:blocks]
            return droppable(prefix)
        return None

    def _prefill(self, prompts: Tokens, for_replay: bool = False) -> Prefix:
        ids, mask = (t.flip(1) for t in padded([prompt[-2::-1] for prompt in prompts], self.device))
        history = histories([0] * len(prompts), (prompt[:-1] for prompt in prompts), mask.cpu().numpy() > 0)
        # Of the last block only the keys and values are needed, unless its output is the state.
        cache = PromptCache(self.layer + 1 if for_replay else max(len(self.blocks) - 1, self.layer + 1))
        common = range(self.differing.start)
        outputs: dict[int, Any] = {}
        with ExitStack() as stack:
            for number in {self.layer, *common[-1:], *(layer for layer in self.layers if layer in common)}:
                keep = partial(_keep, outputs, number)
                stack.enter_context(self.blocks[number].register_forward_hook(keep))
            stack.enter_context(once_each(self._every_part, history, self.device))
            with self._tap(ids, at=-ids.shape[1]) as seen, suppress(Reached):
                self.model.base_model(**model_inputs(ids, mask), past_key_values=cache)
        norms = torch.stack([states.float().norm(dim=2) for states in seen[: len(self.layers)]]).norm(dim=0)
        typical_norm = norms.masked_fill(mask == 0, torch.nan).nanmedian(1).values
        return Prefix(prompts, typical_norm.cpu().numpy(), cache, mask, outputs)

    @torch.inference_mode()
    def generate(
        self,
        prefix: Prefix,
        rows: Array,
        uniforms: Array,
        temperature: float,
        stop: frozenset[int],
        edit: BatchEdit | None = None,
        turn: TurnEnd | None = None,
    ) -> Trace:
        """Generate from the prompts at `rows` [n], recording the block's states. Stop tokens are dropped.

        `uniforms` [n, max_tokens] are the random numbers, so that sampling does not depend on the batch.
        """

        def work(part: slice) -> list[tuple[list[int], Tensor]]:
            random = torch.as_tensor(uniforms[part], device=self.device)
            edit_of_part = edit.of_rows(part).on(self.device) if edit else None
            answered = self._generate(prefix, rows[part], random, temperature, rule, edit_of_part)
            is_whole = len(answered) == len(rows)  # if not, memory is short
            return answered if is_whole else [(tokens, states.cpu()) for tokens, states in answered]

        rule = Stop(stop, turn)
        most = uniforms.shape[1]
        parts = self._generating.run(work, len(rows), max(map(len, prefix.prompts)) + most, groups=rows)
        answers = []
        recordings = []
        cut_off = []
        for tokens, recording in chain.from_iterable(parts):
            length, is_cut = rule.kept(tokens, most)
            answers.append(tokens[:length])
            recordings.append(recording[: 1 + length])
            cut_off.append(is_cut)
        return Trace(answers, recordings, slice(len(self.layers)), cut_off)

    def _generate(
        self,
        prefix: Prefix,
        rows: Array,
        random: Tensor,
        temperature: float,
        stop: Stop,
        edit: DeviceEdit | None,
    ) -> list[tuple[list[int], Tensor]]:
        """The host waits for the device once a step, for the tokens."""
        most = random.shape[1]
        cache, mask, history, recording, logits = self._begin(prefix, rows, most + 1, edit)
        alive = np.arange(len(rows))
        answers: list[list[int]] = [[] for _ in alive]
        steps = [(alive, recording[:, 0])]
        for at in range(1, most + 1):
            ids = next_tokens(logits[:, -1], random[:, at - 1], temperature)
            tokens = checked_tokens(ids, logits[:, -1])
            going = np.array(
                [stop.extends(answers[r], t) for r, t in zip(alive, tokens.tolist(), strict=True)]
            )
            if not going.any():
                break
            history = np.unique(history * logits.shape[2] + tokens, return_inverse=True)[1]
            if not going.all():
                kept, kept_on_device = cache.keep(going)
                alive = alive[kept]
                history = history[kept]
                mask = mask[kept_on_device]
                ids = ids[kept_on_device]
                random = random[kept_on_device]
                edit = edit and edit.of_rows(kept_on_device)
            mask = torch.nn.functional.pad(mask, (0, 1), value=1)
            recording, logits = self._forward(
                ids[:, None], mask, cache, history[:, None], edit, at, at < most
            )
            steps.append((alive, recording[:, 0]))
            if self.device.type == "cpu" and at % TRIM_EVERY == 0:
                trim_heap()
        del cache  # to make room
        return list(zip(answers, regrouped(steps), strict=True))

    def _begin(self, prefix: Prefix, rows: Array, room: int, edit: DeviceEdit | None) -> Begun:
        cache, mask, ids = self._select(prefix, rows, room)
        mask = torch.nn.functional.pad(mask, (0, 1), value=1)
        recording, logits = self._forward(ids[:, None], mask, cache, rows[:, None], edit, 0, True)
        return Begun(cache, mask, rows, recording, logits)

    def replay(self, prefix: Prefix, rows: Array, answers: Tokens, edit: BatchEdit | None = None) -> Trace:
        """Teacher forcing: the block's states when `answers` follow the prompts at `rows`."""
        recordings = self._force_in_parts(prefix, rows, answers, edit, to_head=False)
        return Trace([list(answer) for answer in answers], recordings, slice(len(self.layers)))

    def logits(self, prefix: Prefix, answers: Tokens, edit: BatchEdit | None = None) -> Logits:
        """Teacher forcing: each row's 1 + len(answer) logits, from the last prompt token on."""
        rows = np.arange(len(answers))
        return self.head.logits(self._force_in_parts(prefix, rows, answers, edit, to_head=True))

    def log_probabilities(self, prefix: Prefix, answers: Tokens, edit: BatchEdit | None = None) -> Array:
        """For a few tokens, all of `logits` normalised: [n, 1 + longest answer, vocabulary], zero-padded."""
        rows = per_position(lambda logits: logits.log_softmax(1), self.logits(prefix, answers, edit))
        return torch.nn.utils.rnn.pad_sequence(list(map(torch.as_tensor, rows)), batch_first=True).numpy()

    @torch.inference_mode()
    def _force_in_parts(
        self, prefix: Prefix, rows: Array, answers: Tokens, edit: BatchEdit | None, *, to_head: bool
    ) -> list[Tensor]:
        def work(chunk: Array, part: slice) -> list[Tensor]:
            chosen = chunk[part]
            edit_of_part = edit.of_rows(chosen).on(self.device) if edit else None
            forced = self._force(prefix, rows[chosen], [answers[i] for i in chosen], edit_of_part, to_head)
            return forced if len(chosen) == len(chunk) else [row.cpu() for row in forced]

        order = np.argsort([len(answer) for answer in answers], kind="stable")
        by_row: dict[int, Tensor] = {}
        for chunk in np.array_split(order, -(-len(order) // REPLAY_ROWS)):
            length = max(map(len, prefix.prompts)) + len(answers[chunk[-1]])
            parts = self._replaying.run(partial(work, chunk), len(chunk), length)
            by_row.update(zip(chunk, chain.from_iterable(parts), strict=True))
        return [by_row[row] for row in range(len(answers))]

    def _force(
        self, prefix: Prefix, rows: Array, answers: Tokens, edit: DeviceEdit | None, to_head: bool
    ) -> list[Tensor]:
        """Each row's recording [1 + len(answer), k, d], or with `to_head` its inputs to the head."""
        cache, mask, last = self._select(prefix, rows, 1 + max(map(len, answers)))
        texts = [[token, *answer] for token, answer in zip(last.tolist(), answers, strict=True)]
        ids, real = padded(texts, self.device)
        history = histories(rows.tolist(), texts, real.cpu().numpy() > 0)
        with self.head.postponed() as head_inputs:
            recording, _ = self._forward(ids, torch.cat([mask, real], 1), cache, history, edit, 0, to_head)
        forced = torch.cat(head_inputs, 1) if to_head else recording
        if not forced.isfinite().all():
            raise not_finite()
        return [row[: len(text)] for row, text in zip(forced, texts, strict=True)]

    def _forward(
        self,
        ids: Tensor,
        mask: Tensor,
        cache: Any,
        history: Array,
        edit: DeviceEdit | None,
        at: int,
        logits: bool,
    ) -> tuple[Tensor, Any]:
        """What `_tap` records, [n, t, k, d], and the logits if asked for."""
        parts = self._parts_before_edit if self.shares_while_decoding or ids.shape[1] > 1 else []
        scores = None
        with (
            once_each(parts, history, self.device),
            self._tap(ids, edit, at, stop=not logits) as seen,
            suppress(Reached),
        ):
            scores = self.model(**model_inputs(ids, mask), past_key_values=cache).logits.float()
        return torch.stack(seen, 2), scores

    @contextmanager
    def _tap(
        self, ids: Tensor, edit: DeviceEdit | None = None, at: int = 0, *, stop: bool = False
    ) -> Iterator[list[Tensor]]:
        """Hook that records the block's output [n, t, d], and with an `edit` then the unedited output too.

        `ids` [n, t] start `at` tokens after the last prompt token. transformers' `hidden_states` would not
        do: they can miss a hook's edit, and the last is normalised.
        """
        seen: list[Tensor] = []

        def hook(_module: Any, _inputs: Any, output: Any) -> Any:
            before = states_of(output)
            if before.shape[:-1] != ids.shape:
                raise Refusal(
                    f"The blocks of {type(self.model).__name__} give more than one state a token. "
                    "Capture the states you want yourself, and give them as a bundle."
                )
            seen.extend([edit.applied_to(before, at), before] if edit else [before])
            if stop:
                raise Reached
            return with_states(output, lambda _: seen[0])

        with ExitStack() as hooks:
            if self._constants is not None:
                kinds = kinds_of(at, ids.shape[1], self.device)
                hooks.enter_context(steering(self.blocks, self._constants, kinds))
            hooks.enter_context(self.blocks[self.layer].register_forward_hook(hook))
            yield seen

    def _select(self, prefix: Prefix, rows: Array, room: int) -> tuple[Any, Tensor, Tensor]:
        """Copy the KV cache of `rows`, with `room` for more tokens; also their masks and last tokens."""
        if not prefix.is_cached:
            distinct, rows = np.unique(rows, return_inverse=True)
            prefix = self._prefill([prefix.prompts[i] for i in distinct])
        index = torch.as_tensor(rows, device=self.device)
        last = torch.tensor([prefix.prompts[row][-1] for row in rows], device=self.device)
        return AnswerCache(prefix.cache, index, room), prefix.mask[index], last


def _given(output: Any, *_: Any, **__: Any) -> Any:
    return output


def _keep(outputs: dict[int, Any], number: int, _block: Any, _inputs: Any, output: Any) -> None:
    outputs[number] = output


def blocks_of(model: Any) -> torch.nn.ModuleList:
    count = model.config.get_text_config().num_hidden_layers
    for module in model.get_decoder().modules():  # a vision tower may have as many blocks
        if isinstance(module, torch.nn.ModuleList) and len(module) == count:
            return module
    raise Refusal(
        f"{type(model).__name__} has no list of {count} decoder blocks to read states from. "
        "Capture its states yourself, and give them as a bundle."
    )


def padded(sequences: Tokens, device: torch.device) -> tuple[Tensor, Tensor]:
    """Pad on the right. The mask comes from the lengths, since the pad id may also be a real token."""
    longest = max(map(len, sequences))
    ids = torch.tensor([[*s, *[0] * (longest - len(s))] for s in sequences], dtype=torch.long, device=device)
    lengths = torch.tensor([len(s) for s in sequences], device=device)
    return ids, (torch.arange(longest, device=device) < lengths[:, None]).long()


def model_inputs(ids: Tensor, mask: Tensor) -> dict[str, Any]:
    """The model's arguments, with position ids that skip padding. `mask` also covers the cached tokens."""
    positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
    return {"input_ids": ids, "attention_mask": mask, "position_ids": positions, "use_cache": True}
