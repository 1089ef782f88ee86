"""Capture and intervention against plain transformers, on SmolLM2-135M and its instruct version."""

import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np

from mapdiff.data.prompts import read_prompts
from mapdiff.method.arms.parts import BETWEEN
from mapdiff.models.conditions import under_edits
from mapdiff.models.edit import Edit
from mapdiff.models.pair import Pair, unpadded
from mapdiff.models.prefix import Tokens
from mapdiff.plan.analysis import Twin
from mapdiff.plan.schema import Checkpoints, Generation
from mapdiff.stats.arrays import Array
from mapdiff.stats.states import CHECKPOINTS
from validation.benchmarks.figures import Figure, for_processor, timed
from validation.benchmarks.plain_transformers import FORWARD_SIZES, GENERATING_SIZES, Plain, best_size

PREREG = Path(__file__).parents[2] / "prereg"
NEW_TOKENS = 32
RESTORED = 8  # directions


@dataclass(frozen=True)
class Work:
    """Prompts for a pair, run batch by batch as the stages run them."""

    pair: Pair
    prompts: Tokens

    def capture(self, steering: dict[str, Array] | None = None) -> dict[str, Array]:
        return self._joined([self.pair.capture(*self._named(batch), steering) for batch in self._batches])

    def fit_steering(self) -> dict[str, Array]:
        return self.pair.fit_steering(
            *self._named(np.arange(len(self.prompts))[: Twin().prompts]), hybrid=True
        )

    def intervene(self, edits: Sequence[Edit | None]) -> list[list[list[int]]]:
        """Post's answers under each edit."""
        shards = [
            under_edits(self.pair, *self._named(batch), [edit and edit.of_rows(batch) for edit in edits])
            for batch in self._batches
        ]
        return [_answers(self._joined(parts)["tokens"]) for parts in zip(*shards, strict=True)]

    def take(self, rows: Array) -> Tokens:
        return [self.prompts[row] for row in rows]

    @property
    def _batches(self) -> list[Array]:
        return self.pair.batches(self.prompts)

    def _named(self, batch: Array) -> tuple[list[str], Tokens]:
        return list(map(str, batch)), self.take(batch)

    def _joined(self, shards: Sequence[dict[str, Array]]) -> dict[str, Array]:
        order = np.argsort(np.concatenate(self._batches))
        return {name: np.concatenate([shard[name] for shard in shards])[order] for name in shards[0]}


def capture(prompts: int = 512) -> list[Figure]:
    """Benchmark both checkpoints' greedy answers, contexts and four weight × text cells."""
    return compare_capture(_smollm2(prompts))


def swap(prompts: int = 512) -> list[Figure]:
    """Benchmark all five arms against the two checkpoints alone."""
    return compare_swap(_smollm2(prompts))


def intervention(prompts: int = 512) -> list[Figure]:
    """Benchmark generation under Restore's five conditions. Only mapdiff records states."""
    return compare_intervention(_smollm2(prompts))


def _smollm2(prompts: int) -> Work:
    recorded = tomllib.loads((PREREG / "smollm2-swap/prereg.toml").read_text(encoding="utf-8"))["checkpoints"]
    del recorded["batch_size"]
    pair = Pair(Checkpoints(**recorded), Generation(max_tokens=NEW_TOKENS, stop_at_newline=True), 0, PREREG)
    table = read_prompts(PREREG / "bank/prompts.csv", seed=0, heldout_families=0)
    chosen = table[table.split == "fit"].sample(prompts, random_state=0)
    encoded = [pair.prompter.encode(messages) for messages in chosen.messages]
    Work(pair, encoded[:1]).capture()  # loads the models
    return Work(pair, encoded)


def compare_capture(work: Work) -> list[Figure]:
    ours, seconds = timed(work.capture)
    peers = {c: Plain(work.pair, c) for c in CHECKPOINTS}
    figures = []
    answers = {}
    states = {}
    peer_seconds = 0.0
    for c, peer in peers.items():
        size = _generating_size(work, peer)
        answers[c], spent = timed(partial(peer.generate, work.prompts, size))
        figures.append(Figure(f"the peer's best batch size, generating in {c}", size))
        peer_seconds += spent
    size = best_size(
        lambda rows, size: peers["post"].states(work.take(rows), [answers["post"][i] for i in rows], size),
        [[*prompt, *answer] for prompt, answer in zip(work.prompts, answers["post"], strict=True)],
        FORWARD_SIZES,
    )
    for c, text in product(CHECKPOINTS, repeat=2):
        cell = f"answer_{c}" + f"_on_{text}_text" * (text != c)
        (contexts, answer_states), spent = timed(partial(peers[c].states, work.prompts, answers[text], size))
        states[f"context_{c}"] = contexts
        states[cell] = answer_states
        peer_seconds += spent
    same = np.all([_same(_answers(ours[f"tokens_{c}"]), answers[c]) for c in CHECKPOINTS], axis=0)
    error = max(_relative_error(ours[name][same], theirs[same]) for name, theirs in states.items())
    return [
        Figure("times as fast as the peer", peer_seconds / seconds, at_least=for_processor(epyc=5, xeon=3)),
        Figure("share of prompts with the same two answers", float(same.mean()), at_least=0.99),
        Figure("largest relative error of a state", error, at_most=1e-4),
        Figure("our seconds", seconds),
        Figure("the peer's seconds", peer_seconds),
        *figures,
        Figure("the peer's best batch size, in forward passes", size),
    ]


def compare_swap(work: Work) -> list[Figure]:
    two, alone = timed(work.capture)
    steering, fitting = timed(work.fit_steering)
    five, seconds = timed(partial(work.capture, steering))
    same = [_same(_answers(two[f"tokens_{c}"]), _answers(five[f"tokens_{c}"])) for c in CHECKPOINTS]
    post_answers = _answers(five["tokens_post"])
    changed = [~_same(_answers(five[f"tokens_{arm}"]), post_answers) for arm in BETWEEN]
    return [
        Figure("time against the two checkpoints", seconds / alone),
        Figure("share of the checkpoints' answers that stay the same", float(np.mean(same)), at_least=1),
        Figure("share of the other arms' answers that differ from post's", float(np.mean(changed))),
        Figure("seconds of five arms", seconds),
        Figure("seconds of the two checkpoints", alone),
        Figure("seconds of the twin's fit", fitting),
    ]


def compare_intervention(work: Work) -> list[Figure]:
    edits = _restoring(work.capture())
    ours, seconds = timed(partial(work.intervene, edits))
    peer = Plain(work.pair, "post")
    size = _generating_size(work, peer)
    theirs, peer_seconds = timed(lambda: [peer.generate(work.prompts, size, edit) for edit in edits])
    same = np.mean([_same(*answers) for answers in zip(ours, theirs, strict=True)])
    unedited, *edited = ours
    changed = [~_same(answers, unedited) for answers in edited]
    return [
        Figure("times as fast as the peer", peer_seconds / seconds, at_least=2),
        Figure("share of answers with the same tokens", float(same), at_least=0.99),
        Figure("share of answers that the edits change", float(np.mean(changed))),
        Figure("our seconds", seconds),
        Figure("the peer's seconds", peer_seconds),
        Figure("the peer's best batch size", size),
    ]


def _restoring(states: dict[str, Array]) -> list[Edit | None]:
    """No edit, Restore, two controls and the complete edit. Principal directions stand in for features."""
    whole = states["context_pre"] - states["context_post"]
    directions = np.linalg.svd(whole, full_matrices=False)[2][:RESTORED]
    restored = whole @ directions.T @ directions
    controls = [np.roll(restored, shift, axis=1) for shift in (1, 2)]  # the same norms, in other directions
    return [None, *(Edit(vectors, onward=False) for vectors in (restored, *controls, whole))]


def _generating_size(work: Work, peer: Plain) -> int:
    return best_size(lambda rows, size: peer.generate(work.take(rows), size), work.prompts, GENERATING_SIZES)


def _answers(tokens: Array) -> list[list[int]]:
    return [unpadded(row) for row in tokens[:, 0]]


def _same(ours: Tokens, theirs: Tokens) -> Array:
    return np.array([a == b for a, b in zip(ours, theirs, strict=True)])


def _relative_error(ours: Array, theirs: Array) -> float:
    """The largest relative error of a row. An empty answer must be NaN on both sides."""
    errors = np.linalg.norm(ours - theirs, axis=1) / np.linalg.norm(theirs, axis=1)
    errors[np.isnan(ours).all(1) & np.isnan(theirs).all(1)] = 0
    return float(np.nan_to_num(errors, nan=np.inf).max(initial=0))
