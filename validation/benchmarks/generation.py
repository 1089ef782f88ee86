"""Capture and intervention against plain transformers, on the quickstart's pair and prompts."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np

from mapdiff.data.prompts import read_prompts
from mapdiff.method.arms.hybrids import Hybrids
from mapdiff.method.patch.conditions import with_norms_of
from mapdiff.models.checkpoint import Tokens
from mapdiff.models.edit import Edit, of_rows
from mapdiff.models.pair import Pair, unpadded
from mapdiff.plan.schema import Checkpoints
from mapdiff.plan.toml import read_plan
from mapdiff.stats.arrays import Array
from mapdiff.stats.states import CHECKPOINTS
from validation.benchmarks.figures import Figure, for_processor, timed
from validation.benchmarks.plain_transformers import FORWARD_SIZES, GENERATING_SIZES, Plain, best_size

QUICKSTART = Path(__file__).parents[2] / "prereg" / "quickstart"
NEW_TOKENS = 32
RELATIONSHIPS = 8  # as many as the quickstart freezes

Condition = tuple[str, Edit | None]  # a checkpoint and its edit


@dataclass(frozen=True)
class Work:
    """Prompts for a pair, run batch by batch as the stages run them."""

    pair: Pair
    prompts: Tokens

    def capture(self, swap: bool = False) -> dict[str, Array]:
        return self._joined([self.pair.capture(*self._named(batch), swap) for batch in self._batches])

    def intervene(self, conditions: Sequence[Condition]) -> list[list[list[int]]]:
        """Each condition's answers."""
        answers = {}
        for c in CHECKPOINTS:
            edits = {n: edit for n, (checkpoint, edit) in enumerate(conditions) if checkpoint == c}
            shards = [
                self.pair.edited(c, *self._named(batch), [of_rows(edit, batch) for edit in edits.values()])
                for batch in self._batches
            ]
            for number, parts in zip(edits, zip(*shards, strict=True), strict=True):
                answers[number] = _answers(self._joined(parts)["tokens"])
        return [answers[number] for number in range(len(conditions))]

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
    return compare_capture(_quickstart(prompts))


def swap(prompts: int = 512) -> list[Figure]:
    """Benchmark all four reader and writer pairs against the two checkpoints alone."""
    return compare_swap(_quickstart(prompts))


def intervention(prompts: int = 512, peer_conditions: int = 20) -> list[Figure]:
    """Benchmark generation under twenty conditions. mapdiff also records states; the peer does not."""
    return compare_intervention(_quickstart(prompts), peer_conditions)


def _quickstart(prompts: int) -> Work:
    plan = read_plan(QUICKSTART / "prereg.toml")
    assert plan.checkpoints
    generation = plan.generation.model_copy(update={"max_tokens": NEW_TOKENS})
    usual = plan.checkpoints.model_copy(update={"batch_size": Checkpoints.model_fields["batch_size"].default})
    pair = Pair(usual, generation, plan.seed, QUICKSTART)
    table = read_prompts(QUICKSTART / "prompts.csv", seed=plan.seed, heldout_families=0)
    chosen = table[table.split == "fit"].sample(prompts, random_state=plan.seed)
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
    four, seconds = timed(partial(work.capture, swap=True))
    same = [_same(_answers(two[f"tokens_{c}"]), _answers(four[f"tokens_{c}"])) for c in CHECKPOINTS]
    post_answers = _answers(four["tokens_post"])
    changed = [~_same(_answers(four[f"tokens_{name}"]), post_answers) for name in Hybrids._fields]
    return [
        Figure("time against the two checkpoints", seconds / alone, at_most=1.6),
        Figure("share of the checkpoints' answers that stay the same", float(np.mean(same)), at_least=1),
        Figure("share of the hybrids' answers that differ from post's", float(np.mean(changed))),
        Figure("seconds of four pairs", seconds),
        Figure("seconds of the two checkpoints", alone),
    ]


def compare_intervention(work: Work, peer_conditions: int) -> list[Figure]:
    conditions = _conditions(work.capture())
    ours, seconds = timed(partial(work.intervene, conditions))
    peers = {c: Plain(work.pair, c) for c in CHECKPOINTS}
    sizes = {c: _generating_size(work, peer) for c, peer in peers.items()}
    run = ((np.arange(peer_conditions) + 0.5) * len(conditions) / peer_conditions).astype(int)
    theirs, spent = timed(
        lambda: [peers[c].generate(work.prompts, sizes[c], edit) for c, edit in (conditions[n] for n in run)]
    )
    peer_seconds = spent * len(conditions) / len(run)
    same = np.mean([_same(ours[number], answers) for number, answers in zip(run, theirs, strict=True)])
    unedited = {c: answers for (c, edit), answers in zip(conditions, ours, strict=True) if edit is None}
    changed = [
        ~_same(answers, unedited[c])
        for (c, edit), answers in zip(conditions, ours, strict=True)
        if edit and edit.vectors.any()
    ]
    return [
        Figure("times as fast as the peer", peer_seconds / seconds, at_least=2),
        Figure("share of answers with the same tokens", float(same), at_least=0.99),
        Figure("share of answers that the edits change", float(np.mean(changed))),
        Figure("our seconds", seconds),
        Figure("the peer's seconds", peer_seconds),
        Figure(f"conditions that the peer ran, with its time scaled to {len(conditions)}", len(run)),
        *(Figure(f"the peer's best batch size in {c}", size) for c, size in sizes.items()),
    ]


def _conditions(states: dict[str, Array]) -> list[Condition]:
    """Twenty conditions from all arms. Principal components stand in for SAE features.

    They make larger edits than features would, which leaves less for prefix sharing to save.
    """
    change = np.nan_to_num(states["answer_post"] - states["answer_pre"])
    amounts, directions = _principal(change)
    added = amounts @ directions
    everywhere = np.ones((len(change), 1), np.float32)
    others = np.random.default_rng(0).standard_normal((2, *directions.shape), np.float32)
    controls = [with_norms_of(amounts @ other, added) for other in others]
    post = [0 * added, *(-dose * vectors for vectors in (added, *controls) for dose in (0.5, 1, 2))]
    post += [-amounts[:, :1].clip(min=0) @ directions[:1], -everywhere * change.mean(0)]  # a single; the mean
    conditions: list[Condition] = []
    for c, onward in (("post", post), ("pre", [added, controls[0]])):
        amounts, directions = _principal(states[f"context_{c}"])
        once = [-amounts @ directions, everywhere * amounts.std(0) @ directions]  # removed; raised
        edits = [None, *(Edit(v, onward=True) for v in onward), *(Edit(v, onward=False) for v in once)]
        conditions += [(c, edit) for edit in edits]
    return conditions


def _principal(states: Array) -> tuple[Array, Array]:
    left, sizes, directions = np.linalg.svd(states - states.mean(0), full_matrices=False)
    return (left * sizes)[:, :RELATIONSHIPS], directions[:RELATIONSHIPS]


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
