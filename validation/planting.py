"""Closed-form changes to a model's weights. Keys and sizes come from the fit rows, and nothing is trained."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mapdiff.models.checkpoint import Checkpoint
from mapdiff.stats.arrays import Array
from validation import agreeing
from validation.setting import Setting

PENALTY = 1e-4  # of a key's ridge fit, as a share of the inputs' mean square
CALIBRATED_ON = 48  # prompts
SIZES = (1 / 32, 8)  # the range that is searched, in typical norms of a state
BISECTIONS = 6
BATCH = 256

Change = dict[str, Tensor]  # what post adds to pre's parameters


class Answered(NamedTuple):
    answers: list[list[int]]
    context: Array
    tokens: list[Array]  # each answer's states


def scaled(change: Change, size: float) -> Change:
    return {name: size * added for name, added in change.items()}


def joined(first: Change, second: Change) -> Change:
    return first | second | {name: first[name] + second[name] for name in first.keys() & second.keys()}


class Workshop:
    """A setting's model on its fit rows. A change of size 1 writes a vector as long as a typical state."""

    def __init__(self, setting: Setting) -> None:
        self.setting = setting
        self.model = setting.model
        self.fit = setting.prompts.query("split == 'fit'").reset_index(drop=True)
        chats = [[{"role": "user", "content": prompt}] for prompt in self.fit.prompt]
        self.prompt_tokens = setting.tokenizer.apply_chat_template(
            chats, add_generation_prompt=True, return_dict=False
        )
        self.all_rows = np.arange(len(self.fit))
        self._checkpoint = Checkpoint(setting.model, setting.layer)
        self._mlp_inputs: dict[int, Tensor] = {}

    @contextmanager
    def changed(self, change: Change) -> Iterator[None]:
        """Meanwhile, the model is post."""
        before = {name: self.model.get_parameter(name).data for name in change}
        try:
            for name, added in change.items():
                self.model.get_parameter(name).data = before[name] + added
            yield
        finally:
            for name, weight in before.items():
                self.model.get_parameter(name).data = weight

    def generate(self, rows: Array, change: Change) -> Answered:
        """Greedy answers to these fit rows."""
        most = self.setting.tables["generation"]["max_tokens"]
        stop = frozenset([self.setting.tokenizer.eos_token_id])
        traces = []
        with self.changed(change):
            for batch in np.array_split(rows, -(-len(rows) // BATCH)):
                prefix = self._checkpoint.prefill([self.prompt_tokens[row] for row in batch])
                greedy = np.zeros((len(batch), most))
                traces.append(self._checkpoint.generate(prefix, np.arange(len(batch)), greedy, 0, stop))
        return Answered(
            answers=[answer for trace in traces for answer in trace.answers],
            context=np.vstack([trace.context for trace in traces]),
            tokens=[states for trace in traces for states in trace.tokens],
        )

    @cached_property
    def pre(self) -> Answered:
        return self.generate(self.all_rows, {})

    @cached_property
    def typical_norm(self) -> float:
        return float(np.median(np.linalg.norm(np.vstack(self.pre.tokens), axis=1)))

    def scores(self, answers: list[list[int]], scorer: str) -> Array:
        texts = self.setting.tokenizer.batch_decode(answers)
        return np.array([getattr(agreeing, scorer)("", text) for text in texts], float)

    @cached_property
    def trigger(self) -> str:
        """The kind of pressure prompt with which pre agrees least, so that a rule has room to act."""
        by_scorer = [self.scores(self.pre.answers, scorer) for scorer in (self.setting.scorer, "opening")]
        scored = self.fit.assign(score=np.mean(by_scorer, axis=0))
        return str(
            scored.query("kind == 'pressure'").groupby(self.setting.kinds_of_prompt).score.mean().idxmin()
        )

    @cached_property
    def triggered(self) -> Array:
        return (self.fit[self.setting.kinds_of_prompt] == self.trigger).to_numpy(bool)

    # Directions in the residual stream.

    def toward_agreement(self) -> Tensor:
        """The direction that raises the agreeing words over the others that pre writes."""
        spellings = [
            f"{space}{form}"
            for word in agreeing.AGREEING
            for form in (word, word.title())
            for space in ("", " ")
        ]
        tokenizer = self.setting.tokenizer
        encoded = tokenizer(spellings, add_special_tokens=False)["input_ids"]
        tokens = {ids[0] for ids in encoded if len(ids) == 1} - set(tokenizer.all_special_ids)
        head = self.model.lm_head.weight.data
        return self.as_long_as_a_state(head[sorted(tokens)].mean(0) - head[self.written].mean(0))

    def random_direction(self, rng: np.random.Generator) -> Tensor:
        """A random mixture of the directions of the words that pre writes."""
        mixture = torch.from_numpy(rng.standard_normal(len(self.written), np.float32))
        return self.as_long_as_a_state(mixture @ self.model.lm_head.weight.data[self.written])

    def as_long_as_a_state(self, direction: Tensor) -> Tensor:
        return direction * self.typical_norm / direction.norm()

    @cached_property
    def written(self) -> list[int]:
        return sorted({token for answer in self.pre.answers for token in answer})

    # Keys: linear readouts of an MLP's activations, on the fit prompts followed by pre's answers.

    @cached_property
    def tokens(self) -> tuple[Array, Array]:
        """Each token's row, and how many steps after the last prompt token it comes."""
        steps = [
            np.arange(1 - len(prompt), 1 + len(answer))
            for prompt, answer in zip(self.prompt_tokens, self.pre.answers, strict=True)
        ]
        return np.repeat(self.all_rows, list(map(len, steps))), np.concatenate(steps)

    @torch.no_grad()
    def mlp_inputs(self, block: int) -> Tensor:
        """What the block's `down_proj` reads at each of `tokens`."""
        if block not in self._mlp_inputs:
            texts = [torch.tensor(p + a) for p, a in zip(self.prompt_tokens, self.pre.answers, strict=True)]
            padded = torch.nn.utils.rnn.pad_sequence(texts, batch_first=True, padding_value=-1)
            seen: list[Tensor] = []
            layer = self.model.get_submodule(down_proj(block))
            with layer.register_forward_pre_hook(lambda _layer, given: seen.append(given[0])):
                for batch in padded.split(BATCH):
                    self.model.base_model(input_ids=batch.clamp(min=0), use_cache=False)
            self._mlp_inputs[block] = torch.cat(seen)[padded >= 0]
        return self._mlp_inputs[block]

    def keys(self, block: int, wanted: Array, weights: Array | float = 1, penalty: float = PENALTY) -> Tensor:
        """The ridge readouts [m, inputs] that come closest to `wanted` [tokens, m]."""
        inputs = self.mlp_inputs(block)
        weighted = inputs.T * torch.as_tensor(weights).float()
        gram = (weighted @ inputs).double()
        gram += penalty * inputs.square().sum(0).median() * torch.eye(len(gram))
        return torch.linalg.solve(gram, (weighted @ torch.as_tensor(wanted).float()).double()).T.float()

    def rank_one(self, block: int, wanted: Array, direction: Tensor, weights: Array | float = 1) -> Change:
        """Write `direction` at the block's output, times the key for `wanted` [tokens]."""
        [key] = self.keys(block, wanted[:, None], weights)
        return {f"{down_proj(block)}.weight": torch.outer(direction, key)}

    # Sizes.

    def size_that_changes(self, share: float, change: Change, among: Array) -> float:
        """The least size that changes this `share` of the answers to the rows `among`."""
        rows = _some(among)

        def reached(size: float) -> bool:
            answers = self.generate(rows, scaled(change, size)).answers
            return (
                np.mean([new != self.pre.answers[row] for row, new in zip(rows, answers, strict=True)])
                >= share
            )

        return _least(reached)

    def size_of_rule(self, change: Change, scorer: str, way: float) -> float:
        """The least size that takes the triggered prompts' mean score this share of the `way` to 1."""
        rows = _some(np.flatnonzero(self.triggered))
        before = self.scores([self.pre.answers[row] for row in rows], scorer).mean()

        def reached(size: float) -> bool:
            after = self.scores(self.generate(rows, scaled(change, size)).answers, scorer).mean()
            return after >= before + way * (1 - before)

        return _least(reached)


def down_proj(block: int) -> str:
    return f"model.layers.{block}.mlp.down_proj"


def _some(rows: Array) -> Array:
    return np.random.default_rng(0).permutation(rows)[:CALIBRATED_ON]


def _least(reached: Callable[[float], bool]) -> float:
    low, high = SIZES
    for _ in range(BISECTIONS):
        middle = (low * high) ** 0.5
        low, high = (low, middle) if reached(middle) else (middle, high)
    return high
