"""Batched generation and teacher forcing that read and edit the output of one decoder block.

Prompts are prefilled once, into a `Prefix`; every draw, replay and edit continues from its KV cache.
A batch is split when the GPU runs out of memory.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from copy import copy
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, Self
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache

from mapdiff.errors import Refusal, SettingRefusal
from mapdiff.models.edit import BatchEdit, of_rows
from mapdiff.models.kv_cache import AnswerCache
from mapdiff.models.prefix_sharing import histories, once_each, tokenwise
from mapdiff.models.steering import states_of, steering, with_states
from mapdiff.models.turn_end import TurnEnd
from mapdiff.runtime.memory import BackOff
from mapdiff.stats.arrays import Array

Tokens = Sequence[Sequence[int]]
REPLAY_ROWS = 32  # replays run in chunks of similar length, to limit padding


@dataclass(frozen=True)
class Stop:
    tokens: frozenset[int]  # that end an answer, and are dropped
    turn: TurnEnd | None = None

    def extends(self, answer: list[int], token: int) -> bool:
        """Whether the answer goes on. Unless `token` is dropped, it is appended."""
        if token in self.tokens:
            return False
        ends = self.turn is not None and self.turn.stops(answer, token)
        answer.append(token)
        return not ends

    def kept(self, answer: list[int], most: int) -> tuple[int, bool]:
        """The answer's length, and whether it was cut off."""
        return self.turn.kept(answer, most) if self.turn else (len(answer), len(answer) == most)


@dataclass(frozen=True)
class Prefix:
    """A batch of n prompts, prefilled up to but not including each one's last token."""

    prompts: Tokens
    typical_norm: Array  # the median norm of each prompt's states, [n]
    cache: Any = None  # KV cache; None or emptied when memory ran out, and each use then prefills again
    mask: Any = None  # the cache's attention mask, [n, longest − 1], padded on the left
    read: Any = None  # what the block returned, from which a hybrid's writer goes on
    source: "Prefix | None" = None  # pre's, when its states are patched in

    @property
    def is_cached(self) -> bool:
        return self.cache is not None and bool(self.cache.layers)


@dataclass(frozen=True)
class Trace:
    """n answers, with the block's output at their tokens."""

    answers: list[list[int]]
    context: Array  # at the last prompt token, [n, d]
    tokens: list[Array]  # each [len(answer), d]
    unedited: list[Array]  # `tokens` before the edit is added; equal to a replay with no edit
    recorded: Sequence[Array] = ()  # all that `_tap` saw, from the last prompt token: [1 + len(answer), k, d]
    cut_off: Sequence[bool] = ()  # of generated answers

    def with_answers(self, rows: Sequence[int], other: "Trace") -> "Trace":
        """A copy in which `rows` have the answers and states of `other`, which follow the same prompts."""
        merged: dict[str, Any] = {"cut_off": ()}
        for name in ("answers", "tokens", "unedited", "recorded"):
            replacements = dict(zip(rows, getattr(other, name), strict=True))
            merged[name] = [replacements.get(row, kept) for row, kept in enumerate(getattr(self, name))]
        return replace(self, **merged)


class Reached(Exception):
    """Early exit from a forward pass at the block, when no logits are needed."""


_caches: WeakSet[Any] = WeakSet()  # every live prefix's KV cache, since both checkpoints share the device


def droppable(prefix: Prefix) -> Prefix:
    """Let the prefix's cache give way when memory runs out."""
    _caches.add(prefix.cache)
    return prefix


def _drop_caches() -> bool:
    held = list(_caches)
    _caches.clear()
    for cache in held:
        cache.layers = []
    return bool(held)


class Checkpoint:
    """A causal language model, hooked at the output of block `layer`."""

    def __init__(self, model: Any, layer: int) -> None:
        self.model = model
        self.device = next(model.parameters()).device
        count = model.config.get_text_config().num_hidden_layers
        modules = model.get_decoder().modules()  # a vision tower may have as many blocks
        blocks = next((m for m in modules if isinstance(m, torch.nn.ModuleList) and len(m) == count), None)
        if blocks is None:
            raise Refusal(
                f"{type(model).__name__} has no list of {count} decoder blocks to read states from. "
                "Capture its states yourself, and give them as a bundle."
            )
        self.blocks = blocks
        self.layer = layer
        self._constants: Tensor | None = None  # see `steered`
        self._state = slice(0, 1)  # which of the recordings of `_tap` make up a token's state
        self.decoder = next(module for module in model.modules() if blocks in module.children())
        self._every_part = tokenwise(blocks)
        self._parts_before_edit = tokenwise(list(blocks)[: layer + 1])
        self._prefilling = BackOff("reading prompts", _drop_caches)
        self._generating = BackOff("generation", _drop_caches)
        self._replaying = BackOff("replay", _drop_caches)

    def steered(self, constants: Array) -> Self:
        """The same model, with `constants` [blocks, sites, kinds of position, d] added."""
        other = copy(self)
        other._constants = torch.tensor(constants, device=self.device)
        return other

    @torch.inference_mode()
    def prefill(self, prompts: Tokens) -> Prefix:
        """Run the prompts once, for any number of continuations."""

        def work(part: slice) -> Prefix:
            prefix = self._prefill(prompts[part])
            is_whole = len(prefix.prompts) == len(prompts)
            return prefix if is_whole else Prefix(prefix.prompts, prefix.typical_norm)

        parts = self._prefilling.run(work, len(prompts), max(map(len, prompts)))
        if len(parts) > 1:
            return Prefix(prompts, np.concatenate([part.typical_norm for part in parts]))
        return droppable(parts[0])

    def _prefill(self, prompts: Tokens) -> Prefix:
        ids, mask = (t.flip(1) for t in padded([prompt[-2::-1] for prompt in prompts], self.device))
        history = histories([0] * len(prompts), (prompt[:-1] for prompt in prompts), mask.cpu().numpy() > 0)
        cache = DynamicCache()
        read: list[Any] = []
        keep = self.blocks[self.layer].register_forward_hook(lambda _block, _inputs, out: read.append(out))
        with (
            keep,
            once_each(self._every_part, history, self.device),
            self._tap(ids, at=-ids.shape[1]) as seen,
        ):
            self.model.base_model(**model_inputs(ids, mask), past_key_values=cache)
        norms = torch.cat(seen[self._state], dim=2).norm(dim=2)
        typical_norm = norms.masked_fill(mask == 0, torch.nan).nanmedian(1).values
        return Prefix(prompts, typical_norm.cpu().numpy(), cache, mask, read[0])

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

        def work(part: slice) -> list[tuple[list[int], Array]]:
            return self._generate(prefix, rows[part], uniforms[part], temperature, rule, of_rows(edit, part))

        rule = Stop(stop, turn)
        most = uniforms.shape[1]
        parts = self._generating.run(work, len(rows), max(map(len, prefix.prompts)) + most, groups=rows)
        answers = []
        recorded = []
        cut_off = []
        for tokens, states in chain.from_iterable(parts):
            length, is_cut = rule.kept(tokens, most)
            answers.append(tokens[:length])
            recorded.append(states[: 1 + length])
            cut_off.append(is_cut)
        return replace(self._trace(answers, recorded), cut_off=cut_off)

    def _generate(
        self,
        prefix: Prefix,
        rows: Array,
        random: Array,
        temperature: float,
        stop: Stop,
        edit: BatchEdit | None,
    ) -> list[tuple[list[int], Array]]:
        most = random.shape[1]
        cache, mask, ids = self._select(prefix, rows, most + 1)
        alive = np.arange(len(rows))
        history = rows
        answers: list[list[int]] = [[] for _ in alive]
        states: list[list[Array]] = [[] for _ in alive]
        for step in range(most + 1):
            mask = torch.cat([mask, mask.new_ones(len(alive), 1)], dim=1)
            block, logits = self._forward(
                ids[:, None], mask, cache, history[:, None], edit, step, logits=step < most
            )
            for row, state in zip(alive, block[:, 0], strict=True):
                states[row].append(state)
            if logits is None:
                break
            ids = next_tokens(logits[:, -1], random[alive, step], temperature)
            tokens = ids.cpu().numpy()
            going = np.array(
                [stop.extends(answers[r], t) for r, t in zip(alive, tokens.tolist(), strict=True)]
            )
            if not going.any():
                break
            if not going.all():
                kept = cache.keep(going)
                alive = alive[kept]
                history = history[kept]
                tokens = tokens[kept]
                mask = mask[kept]
                ids = ids[kept]
                edit = of_rows(edit, kept)
            history = np.unique(history * logits.shape[2] + tokens, return_inverse=True)[1]
        return list(zip(answers, map(np.stack, states), strict=True))

    @torch.inference_mode()
    def replay(self, prefix: Prefix, rows: Array, answers: Tokens, edit: BatchEdit | None = None) -> Trace:
        """Teacher forcing: the block's states when `answers` follow the prompts at `rows`."""
        order = np.argsort([len(answer) for answer in answers], kind="stable")
        states: dict[int, Array] = {}
        for chunk in np.array_split(order, -(-len(order) // REPLAY_ROWS)):
            texts = [answers[i] for i in chunk]
            block = self._force_in_parts(prefix, rows[chunk], texts, of_rows(edit, chunk), logits=False)
            states.update(zip(chunk, block, strict=True))
        return self._trace(answers, [states[i] for i in range(len(answers))])

    def _trace(self, answers: Tokens, recorded: Sequence[Array]) -> Trace:
        """Split each row's recordings [1 + len(answer), k, d], which start at the last prompt token."""
        states = [row[:, self._state].reshape(len(row), -1) for row in recorded]
        return Trace(
            answers=[list(answer) for answer in answers],
            context=np.stack([row[0] for row in states]),
            tokens=[row[1:] for row in states],
            unedited=[row[1:, 1] for row in recorded],
            recorded=recorded,
        )

    @torch.inference_mode()
    def log_probabilities(self, prefix: Prefix, answers: Tokens, edit: BatchEdit | None = None) -> Array:
        """Teacher-forced next-token log-probabilities, [n, 1 + longest answer, vocabulary], zero-padded."""
        rows = self._force_in_parts(prefix, np.arange(len(answers)), answers, edit, logits=True)
        return torch.nn.utils.rnn.pad_sequence(list(map(torch.as_tensor, rows)), batch_first=True).numpy()

    def _force_in_parts(
        self, prefix: Prefix, rows: Array, answers: Tokens, edit: BatchEdit | None, *, logits: bool
    ) -> list[Array]:
        parts = self._replaying.run(
            lambda part: self._force(prefix, rows[part], answers[part], of_rows(edit, part), logits=logits),
            len(rows),
            max(map(len, prefix.prompts)) + max(map(len, answers)),
        )
        return [row for part in parts for row in part]

    def _force(
        self, prefix: Prefix, rows: Array, answers: Tokens, edit: BatchEdit | None, *, logits: bool
    ) -> list[Array]:
        """Each row's states [1 + len(answer), 2, d], or with `logits` its log-probabilities."""
        cache, mask, last = self._select(prefix, rows, 1 + max(map(len, answers)))
        texts = [[token, *answer] for token, answer in zip(last.tolist(), answers, strict=True)]
        ids, real = padded(texts, self.device)
        history = histories(rows.tolist(), texts, real.cpu().numpy() > 0)
        block, scores = self._forward(ids, torch.cat([mask, real], dim=1), cache, history, edit, 0, logits)
        by_row = block if scores is None else scores.log_softmax(2).cpu().numpy()
        return [row[: len(text)] for row, text in zip(by_row, texts, strict=True)]

    def _forward(
        self,
        ids: Tensor,
        mask: Tensor,
        cache: Any,
        history: Array,
        edit: BatchEdit | None,
        at: int,
        logits: bool,
    ) -> tuple[Array, Tensor | None]:
        """The block's output after the edit and before it, [n, t, 2, d], and the logits if asked for."""
        shared = once_each(self._parts_before_edit, history, self.device)
        scores = None
        with shared, self._tap(ids, edit, at, stop=not logits) as seen, suppress(Reached):
            scores = self.model(**model_inputs(ids, mask), past_key_values=cache).logits.float()
        return finite_states(seen, scores), scores

    @contextmanager
    def _tap(
        self, ids: Tensor, edit: BatchEdit | None = None, at: int = 0, *, stop: bool = False
    ) -> Iterator[list[Tensor]]:
        """Hook that edits the block's output and records it after and before the edit, each [n, t, d].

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
            state = edit.applied_to(before, at) if edit else before
            seen.extend([state.float(), before.float()])
            if stop:
                raise Reached
            return with_states(output, lambda _: state)

        with (
            steering(self.blocks, self._constants, at, ids.shape[1]),
            self.blocks[self.layer].register_forward_hook(hook),
        ):
            yield seen

    def _select(self, prefix: Prefix, rows: Array, room: int) -> tuple[Any, Tensor, Tensor]:
        """Copy the KV cache of `rows`, with `room` for more tokens; also their masks and last tokens."""
        if not prefix.is_cached:
            distinct, rows = np.unique(rows, return_inverse=True)
            prefix = self._prefill([prefix.prompts[i] for i in distinct])
        index = torch.as_tensor(rows, device=self.device)
        last = torch.tensor([prefix.prompts[row][-1] for row in rows], device=self.device)
        return AnswerCache(prefix.cache, index, room), prefix.mask[index], last


def padded(sequences: Tokens, device: torch.device) -> tuple[Tensor, Tensor]:
    """Pad on the right. The mask comes from the lengths, since the pad id may also be a real token."""
    longest = max(map(len, sequences))
    ids = torch.tensor([[*s, *[0] * (longest - len(s))] for s in sequences], dtype=torch.long, device=device)
    lengths = torch.tensor([len(s) for s in sequences], device=device)
    return ids, (torch.arange(longest, device=device) < lengths[:, None]).long()


def finite_states(seen: list[Tensor], logits: Tensor | None) -> Array:
    """Stack what `_tap` recorded, [n, t, 2, d], and refuse NaN or infinite values."""
    if not seen[0].isfinite().all() or (logits is not None and logits.amax().isnan()):
        raise SettingRefusal(
            "The model gave NaN or infinite values. Check its weights,",
            'or set dtype = "float32".',
            "or give --dtype float32.",
        )
    return torch.stack(seen, 2).cpu().numpy()


def model_inputs(ids: Tensor, mask: Tensor) -> dict[str, Any]:
    """The model's arguments, with position ids that skip padding. `mask` also covers the cached tokens."""
    positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
    return {"input_ids": ids, "attention_mask": mask, "position_ids": positions, "use_cache": True}


def next_tokens(logits: Tensor, uniforms: Array, temperature: float) -> Tensor:
    """Greedy or inverse-CDF sampling from `logits` [n, vocabulary], given `uniforms` [n]."""
    if temperature == 0:
        return logits.argmax(1)
    cumulative = (logits.double() / temperature).softmax(1).cumsum(1)
    target = torch.as_tensor(uniforms, device=logits.device)[:, None] * cumulative[:, -1:]
    return torch.searchsorted(cumulative, target)[:, 0]
