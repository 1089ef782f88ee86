"""The small model passes behind an exploration's first screen. Each returns arrays, which are cached."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mapdiff.errors import Refusal
from mapdiff.models.checkpoint import Checkpoint, padded
from mapdiff.models.head import divergence, log_likelihoods, per_position, skipping
from mapdiff.models.pair import NO_TOKEN, Pair, unpadded
from mapdiff.models.pooling import uniforms
from mapdiff.models.prefix import Tokens
from mapdiff.models.steering import states_of, with_states
from mapdiff.runtime.memory import fitting
from mapdiff.stats.arrays import Array
from mapdiff.stats.states import CHECKPOINTS

ROWS = 8  # whose logits are held at once
LENS_POSITIONS = slice(1, 6)  # the first token is an attention sink
TEMPERATURE = 0.7


def greedy_tokens(pair: Pair, model: Checkpoint, prompts: Tokens, at_loops: bool = False) -> Array:
    """`Pair.tokens` of one answer to each prompt, in batches."""
    tokens = np.empty((len(prompts), pair.generation.max_tokens), np.int32)
    for batch in pair.batches(prompts):
        tokens[batch] = pair.tokens(pair.greedy(model, [prompts[row] for row in batch], at_loops=at_loops))
    return tokens


def word_chances(pair: Pair, model: Checkpoint, prompts: Tokens, tokens: Array, word: str) -> Array:
    """The stored chances [n, 2] of `word` along the answers `tokens`."""
    words = pair.prompter.words
    chances = np.empty((len(prompts), 2), np.uint8)
    for batch in pair.batches(prompts):
        answers = [unpadded(tokens[row]) for row in batch]
        logits = model.logits(model.prefill([prompts[row] for row in batch]), answers)
        replies = skipping(logits, [pair.prompter.reply_start(answer) for answer in answers])
        chances[batch] = words.chances(replies)[:, :, words.names.index(word)]
    return chances


def steering(pair: Pair, prompts: Tokens, post_tokens: Array, hybrid: bool) -> dict[str, Array]:
    """The study's constants, from post's answers. None if the model or the memory cannot take them."""
    batches = np.arange(len(prompts))[:, None] if pair.is_plain else pair.batches(prompts)
    texts = [
        ([prompts[row] for row in rows], [unpadded(post_tokens[row]) for row in rows]) for rows in batches
    ]
    try:
        return fitting(partial(pair.steering_along, texts, hybrid), "The twin")
    except Refusal:
        return {}


def on_answers(pair: Pair, teaching: Tokens, prompts: Tokens) -> dict[str, Array]:
    """Both checkpoints' answers to `prompts`, and KL(post ‖ each model) and its entropy, summed along post's.

    The twin is fitted on other prompts, `teaching`, so that it gains nothing by chance.
    """
    models = dict(pair.checkpoints)
    post_tokens = greedy_tokens(pair, models["post"], [*teaching, *prompts])
    constants = steering(pair, teaching, post_tokens[: len(teaching)], hybrid=False)
    if constants:
        models["twin"] = models["pre"].steered(constants["twin"])
    post_tokens = post_tokens[len(teaching) :]

    def measure(*logits: Tensor) -> Tensor:
        post = logits[list(models).index("post")]
        entropies = (torch.special.entr(other.softmax(1)).sum(1) for other in logits)
        return torch.stack([*(divergence(post, other) for other in logits), *entropies], 1)

    names = [f"{figure}_{model}" for figure in ("kl", "entropy") for model in models]
    sums = np.empty((len(prompts), len(names)))
    for batch in pair.batches(prompts):
        texts = [prompts[row] for row in batch]
        answers = [unpadded(post_tokens[row]) for row in batch]
        logits = (model.logits(model.prefill(texts), answers) for model in models.values())
        sums[batch] = [by_step.sum(0) for by_step in per_position(measure, *logits)]
    return dict(zip(names, sums.T, strict=True)) | {
        "steps": 1.0 + (post_tokens >= 0).sum(1),
        "tokens_pre": greedy_tokens(pair, models["pre"], prompts),
        "tokens_post": post_tokens,
    }


@torch.inference_mode()
def on_neutral_text(pair: Pair, texts: Tokens, top_gains: int) -> dict[str, Array]:
    """What post favors on texts of equal length, for each token of the vocabulary.

    `top_share` is the share of positions at which it is among the largest gains in logit, `gain` its mean
    gain in log probability, and `lens` its logit for the mean difference of the middle block's states. Each
    text has its `kl` and its `added_loss`, in nats a token.
    """
    models = pair.checkpoints
    middle = len(models["pre"].blocks) // 2
    states: dict[str, list[Tensor]] = {c: [] for c in CHECKPOINTS}

    def recording(checkpoint: str) -> Any:
        def keep(_block: Any, _inputs: Any, output: Any) -> None:
            states[checkpoint].append(states_of(output)[:, LENS_POSITIONS].float())

        return models[checkpoint].blocks[middle].register_forward_hook(keep)

    top_counts: Any = 0
    gain_sums: Any = 0
    losses = []
    divergences = []
    with recording("pre"), recording("post"):
        for ids, pre, post in _read_by_both(pair, texts):
            gains = (post - pre)[:, 1:].flatten(0, 1)
            top = gains.topk(min(top_gains, gains.shape[1]), dim=1).indices
            top_counts += torch.bincount(top.flatten(), minlength=gains.shape[1])
            divergences.append((post.exp() * (post - pre)).sum(2)[:, 1:].mean(1))
            gain_sums += gains.sum(0)
            losses.append((_of_next_tokens(pre, ids) - _of_next_tokens(post, ids))[:, 1:].mean(1))
    positions = len(texts) * (len(texts[0]) - 1)
    difference = (torch.cat(states["post"]) - torch.cat(states["pre"])).mean((0, 1))
    results = {
        "top_share": top_counts / positions,
        "gain": gain_sums / positions,
        "lens": _through_head(models["post"], difference),
        "kl": torch.cat(divergences),
        "added_loss": torch.cat(losses),
    }
    return {name: values.cpu().numpy() for name, values in results.items()}


def _through_head(checkpoint: Checkpoint, state: Tensor) -> Tensor:
    """The logits if the last block gave `state`. The model applies its own final norm."""

    def replace(_block: Any, _inputs: Any, output: Any) -> Any:
        return with_states(output, lambda states: state.to(states.dtype).expand_as(states))

    with checkpoint.blocks[-1].register_forward_hook(replace):
        ids = torch.zeros(1, 1, dtype=torch.long, device=checkpoint.device)
        return checkpoint.model(input_ids=ids, use_cache=False).logits[0, 0].float()


@torch.inference_mode()
def own_text(pair: Pair, openings: Tokens, length: int) -> dict[str, Array]:
    """Post's continuations of `openings`, padded with −1, and their log likelihoods under post less pre."""
    post = pair.checkpoints["post"]
    random = uniforms(0, [str(number) for number in range(len(openings))], 1, length)
    stop = pair.prompter.stop_tokens()
    tokens = np.full((len(openings), length), NO_TOKEN, np.int32)
    gains = np.empty(len(openings))
    for rows in pair.batches(openings):
        prefixes = pair.prefixes([openings[row] for row in rows])
        texts = post.generate(prefixes["post"], np.arange(len(rows)), random[rows], TEMPERATURE, stop).answers
        before, after = (
            log_likelihoods(pair.checkpoints[c].logits(prefixes[c], texts), texts) for c in CHECKPOINTS
        )
        for row, text, of_pre, of_post in zip(rows, texts, before, after, strict=True):
            tokens[row, : len(text)] = text
            gains[row] = of_post.sum() - of_pre.sum()
    return {"tokens": tokens, "gain": gains}


def _read_by_both(pair: Pair, texts: Sequence[Sequence[int]]) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """A few texts at a time: their ids, and pre's and post's log probabilities [n, t, vocabulary].

    Padding comes after a text, so it needs no mask.
    """

    def read(checkpoint: str, ids: Tensor) -> Tensor:
        model = pair.checkpoints[checkpoint].model
        output = fitting(lambda: model(input_ids=ids, use_cache=False), "Reading a few sentences")
        return output.logits.float().log_softmax(2)

    for start in range(0, len(texts), ROWS):
        ids, _ = padded(texts[start : start + ROWS], pair.checkpoints["pre"].device)
        yield ids, read("pre", ids), read("post", ids)


def _of_next_tokens(log_probabilities: Tensor, ids: Tensor) -> Tensor:
    return log_probabilities[:, :-1].gather(2, ids[:, 1:, None])[..., 0]
