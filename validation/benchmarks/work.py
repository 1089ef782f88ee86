"""Prompts for a pair, run batch by batch as the stages run them, and comparisons of the results."""

import tomllib
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from mapdiff.data.prompts import read_prompts
from mapdiff.method.capture import in_order
from mapdiff.models.pair import Pair, unpadded
from mapdiff.models.prefix import Tokens
from mapdiff.plan.schema import Checkpoints, Generation
from mapdiff.stats.arrays import Array
from validation.benchmarks.figures import Figure

PREREG = Path(__file__).parents[2] / "prereg"
PROMPTS = 128
NEW_TOKENS = 32
CHECKED = 4  # prompts that also run without any speed-up

Arrays = dict[str, Array]


@dataclass(frozen=True)
class Work:
    pair: Pair
    prompts: Tokens

    def in_batches(self, run: Callable[[list[str], Tokens, Array], Arrays]) -> Arrays:
        """`run(ids, prompts, rows)` on each batch, joined in the prompts' order."""
        batches = self.pair.batches(self.prompts)
        return in_order([run(list(map(str, rows)), self.take(rows), rows) for rows in batches], batches)

    def capture(self, steering: Arrays | None = None) -> Arrays:
        return self.in_batches(lambda ids, prompts, _: self.pair.capture(ids, prompts, steering))

    def take(self, rows: Array) -> Tokens:
        return [self.prompts[row] for row in rows]

    def plain(self) -> "Work":
        """The first few prompts, without any speed-up."""
        return Work(replace(self.pair, plain=True), self.prompts[:CHECKED])

    def loaded(self) -> "Work":
        Work(self.pair, self.prompts[:1]).capture()
        return self


def smollm2(prompts: int, **settings: Any) -> Work:
    """SmolLM2-135M and its instruct version, on the bank's prompts."""
    recorded = tomllib.loads((PREREG / "smollm2-swap/prereg.toml").read_text(encoding="utf-8"))["checkpoints"]
    del recorded["batch_size"]
    generation = Generation(max_tokens=NEW_TOKENS, stop_at_newline=True)
    pair = Pair(Checkpoints(**recorded | settings), generation, 0, PREREG)
    table = read_prompts(PREREG / "bank/prompts.csv", seed=0, heldout_families=0)
    chosen = table[table.split == "fit"].sample(prompts, random_state=0)
    return Work(pair, [pair.prompter.encode(messages) for messages in chosen.messages]).loaded()


def answers_in(tokens: Array) -> list[list[int]]:
    return [unpadded(row) for row in tokens[:, 0]]


def same(ours: Tokens, theirs: Tokens) -> Array:
    return np.array([a == b for a, b in zip(ours, theirs, strict=True)])


def relative_error(ours: Array, theirs: Array) -> float:
    """The largest relative error of a row. An empty answer must be NaN on both sides."""
    errors = np.linalg.norm(ours - theirs, axis=1) / np.linalg.norm(theirs, axis=1)
    errors[np.isnan(ours).all(1) & np.isnan(theirs).all(1)] = 0
    return float(np.nan_to_num(errors, nan=np.inf).max(initial=0))


def agreement(ours: Arrays, theirs: Arrays) -> list[Figure]:
    """Of the `tokens_*` and the states, on the first rows, as many as `theirs` has."""
    ours = {name: ours[name][: len(array)] for name, array in theirs.items()}
    tokens = [name for name in theirs if name.startswith("tokens")]
    is_same = np.all([same(answers_in(ours[name]), answers_in(theirs[name])) for name in tokens], axis=0)
    states = [name for name, array in theirs.items() if array.dtype.kind == "f"]
    error = max(relative_error(ours[name][is_same], theirs[name][is_same]) for name in states)
    return [
        Figure("share of prompts with the peer's answers", float(is_same.mean()), at_least=0.99),
        Figure("largest relative error of a state", error, at_most=1e-4),
    ]
