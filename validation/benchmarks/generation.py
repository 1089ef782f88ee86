"""Capture, the arms and the edits, against plain transformers or against our own checkpoints."""

from contextlib import ExitStack
from functools import partial
from itertools import cycle, islice, product
from typing import Any

import numpy as np
import torch

from mapdiff.method.arms.parts import BETWEEN
from mapdiff.models.conditions import under_edits
from mapdiff.models.edit import Edit, Patch
from mapdiff.models.patching import projections
from mapdiff.models.prefix import Tokens
from mapdiff.runtime.products import PackedLinear
from mapdiff.stats.arrays import Array
from mapdiff.stats.states import CHECKPOINTS
from validation.benchmarks.figures import Figure, peak_rate, timed
from validation.benchmarks.plain_transformers import FORWARD_SIZE, Plain, best_size
from validation.benchmarks.work import PROMPTS, Arrays, Work, agreement, answers_in, same, smollm2

DIRECTIONS = 8  # that an edit changes
TEACHING = 32  # prompts for the twin's fit


def capture(prompts: int = PROMPTS) -> list[Figure]:
    """Both checkpoints' greedy answers, contexts and four weight × text cells."""
    return compare_capture(smollm2(prompts))


def swap(prompts: int = PROMPTS) -> list[Figure]:
    """All five arms against the two checkpoints alone."""
    return compare_swap(smollm2(prompts))


def patch(prompts: int = PROMPTS) -> list[Figure]:
    """One patched arm against post alone."""
    return compare_patch(smollm2(prompts))


def intervention(prompts: int = PROMPTS) -> list[Figure]:
    """Generation under Restore's five conditions. Only mapdiff records states."""
    return compare_intervention(smollm2(prompts))


def long(prompts: int = 63, length: int = 1500) -> list[Figure]:
    """One long prompt among short ones, against the short ones alone."""
    return compare_long(smollm2(prompts), length)


def compare_capture(work: Work) -> list[Figure]:
    operations: list[int] = []

    def count(layer: Any, _given: Any, output: Any) -> None:
        operations.append(2 * layer.weight.numel() * output.shape[:-1].numel())

    with ExitStack() as hooks:
        for checkpoint in work.pair.checkpoints.values():
            for layer in checkpoint.model.modules():
                if isinstance(layer, PackedLinear | torch.nn.Linear):
                    hooks.enter_context(layer.register_forward_hook(count))
        ours, seconds = timed(work.capture)
    peers = {c: Plain(work.pair, c) for c in CHECKPOINTS}
    size = best_size(peers["post"], work.prompts)
    theirs, peer_seconds = timed(partial(_peers_capture, work, peers, size))
    return [
        Figure("share of the processor's peak", sum(operations) / seconds / peak_rate()),
        Figure("times as fast as the peer", peer_seconds / seconds),
        *agreement(ours, theirs),
        Figure("our seconds", seconds),
        Figure("the peer's seconds", peer_seconds),
        Figure("the peer's best batch size", size),
    ]


def _peers_capture(work: Work, peers: dict[str, Plain], size: int) -> Arrays:
    answers = {c: peer.generate(work.prompts, size) for c, peer in peers.items()}
    arrays = {f"tokens_{c}": work.pair.padded(answers[c])[:, None] for c in CHECKPOINTS}
    for c, text in product(CHECKPOINTS, repeat=2):
        cell = f"answer_{c}" + f"_on_{text}_text" * (text != c)
        arrays[f"context_{c}"], arrays[cell] = peers[c].states(work.prompts, answers[text], FORWARD_SIZE)
    return arrays


def compare_swap(work: Work) -> list[Figure]:
    _, alone = timed(work.capture)
    teaching = work.prompts[:TEACHING]
    ids = list(map(str, range(len(teaching))))
    steering, fitting = timed(partial(work.pair.fit_steering, ids, teaching, hybrid=True))
    five, seconds = timed(partial(work.capture, steering))
    changed = [~same(answers_in(five[f"tokens_{arm}"]), answers_in(five["tokens_post"])) for arm in BETWEEN]
    return [
        Figure("time against the two checkpoints", seconds / alone, at_most=2.3),
        *agreement(five, work.plain().capture(steering)),
        Figure("share of the other arms' answers that differ from post's", float(np.mean(changed))),
        Figure("seconds of five arms", seconds),
        Figure("seconds of the two checkpoints", alone),
        Figure(f"seconds of the twin's fit on {len(teaching)} prompts", fitting),
    ]


def compare_patch(work: Work) -> list[Figure]:
    directions = np.random.default_rng(0).normal(size=(DIRECTIONS, work.pair.prompter.config.hidden_size))
    patch = Patch(directions, np.ones((len(work.prompts), DIRECTIONS), bool))
    unpatched, alone = timed(partial(_one_arm, work, None))
    patched, seconds = timed(partial(_one_arm, work, patch))
    changed = ~same(answers_in(patched["tokens"]), answers_in(unpatched["tokens"]))
    return [
        Figure("time against post alone", seconds / alone, at_most=1.8),
        *agreement(patched, _one_arm(work.plain(), patch)),
        Figure("share of answers that the patch changes", float(changed.mean())),
        Figure("seconds of the patched arm", seconds),
        Figure("seconds of post alone", alone),
    ]


def _one_arm(work: Work, patch: Patch | None) -> Arrays:
    pair = work.pair

    def answer(ids: list[str], prompts: Tokens, rows: Array) -> Arrays:
        model = pair.patched() if patch else pair.checkpoints["post"]
        edit = patch and projections([patch], rows, np.zeros_like(rows), pair.prompter.config.hidden_size)
        prefix = model.prefill(prompts)
        trace = pair.generate(model, prefix, ids, edit)
        return {"tokens": pair.tokens(trace)[:, None], "answer": pair.pool(trace, prefix)[0]}

    return work.in_batches(answer)


def compare_intervention(work: Work) -> list[Figure]:
    edits = _restoring(work.capture())

    def answer(ids: list[str], prompts: Tokens, rows: Array) -> Arrays:
        by_edit = under_edits(work.pair, ids, prompts, [edit and edit.of_rows(rows) for edit in edits])
        return {str(number): arrays["tokens"] for number, arrays in enumerate(by_edit)}

    tokens, seconds = timed(partial(work.in_batches, answer))
    ours = list(map(answers_in, tokens.values()))
    peer = Plain(work.pair, "post")
    size = best_size(peer, work.prompts)
    theirs, peer_seconds = timed(lambda: [peer.generate(work.prompts, size, edit) for edit in edits])
    is_same = [same(*answers) for answers in zip(ours, theirs, strict=True)]
    changed = [~same(answers, ours[0]) for answers in ours[1:]]
    return [
        Figure("times as fast as the peer", peer_seconds / seconds, at_least=2),
        Figure("share of answers with the same tokens", float(np.mean(is_same)), at_least=0.99),
        Figure("share of answers that the edits change", float(np.mean(changed))),
        Figure("our seconds", seconds),
        Figure("the peer's seconds", peer_seconds),
        Figure("the peer's best batch size", size),
    ]


def _restoring(states: Arrays) -> list[Edit | None]:
    """No edit, Restore, two controls and the complete edit. Principal directions stand in for features."""
    whole = states["context_pre"] - states["context_post"]
    directions = np.linalg.svd(whole, full_matrices=False)[2][:DIRECTIONS]
    restored = whole @ directions.T @ directions
    controls = [np.roll(restored, shift, axis=1) for shift in (1, 2)]  # the same norms, in other directions
    return [None, *(Edit(vectors, onward=False) for vectors in (restored, *controls, whole))]


def compare_long(work: Work, length: int) -> list[Figure]:
    filler = islice(
        cycle(token for prompt in work.prompts for token in prompt), length - len(work.prompts[0])
    )
    mixed = Work(work.pair, [*work.prompts, [*filler, *work.prompts[0]]])
    short, short_seconds = timed(work.capture)
    both, seconds = timed(mixed.capture)
    times = seconds / short_seconds
    tokens = _tokens(mixed, both) / _tokens(work, short)
    return [
        Figure("time for each token, against the short prompts alone", times / tokens, at_most=1.2),
        *agreement(both, short),
        Figure("times their seconds", times),
        Figure("times their tokens", tokens),
    ]


def _tokens(work: Work, captured: Arrays) -> int:
    return sum(sum(map(len, work.prompts)) + int((captured[f"tokens_{c}"] >= 0).sum()) for c in CHECKPOINTS)
