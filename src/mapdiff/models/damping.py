"""Scaling down the answers' constants where they overshoot.

If post's answers are formulaic, its mean state holds their commonest words. Matching that mean pushes those
words at every step, and the steered model can end further from post than it began: a baseline of straw.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from mapdiff.models.checkpoint import Checkpoint
from mapdiff.models.head import divergence, per_position
from mapdiff.models.pair import Fit, Pair
from mapdiff.models.prefix import Tokens
from mapdiff.models.steering import ANSWER
from mapdiff.stats.arrays import Array

ROWS = 16
ANSWER_TOKENS = 16
OVERSHOOT = 0.05  # nats a token. Constants that merely do not help stay, since they match the means.
SMALLER_SCALES = (0.5, 0.25, 0.0)


def fit_of(
    pair: Pair, unsteered: Checkpoint, constants: Array, texts: Sequence[tuple[Tokens, Tokens]]
) -> Fit:
    """Whether `constants` overshoot on a few of the `texts` that they were fitted on, and the best scale."""
    rows = [row for prompts, answers in texts for row in zip(prompts, answers, strict=True)]
    rows = rows[:: -(-len(rows) // ROWS)]
    before, matched = _divergences(pair, [unsteered, unsteered.steered(constants)], rows)
    by_scale = {1.0: matched}
    if matched > before + OVERSHOOT:
        damped = [unsteered.steered(scaled(constants, scale)) for scale in SMALLER_SCALES]
        by_scale |= zip(SMALLER_SCALES, _divergences(pair, damped, rows), strict=True)
    best = min(by_scale, key=by_scale.__getitem__)
    return Fit(kl_unsteered=before, kl_matched=matched, answer_scale=best, kl=by_scale[best])


def scaled(constants: Array, answer_scale: float) -> Array:
    """`constants` [blocks, sites, kinds, d], with those of the answer's tokens scaled."""
    constants = constants.copy()
    constants[:, :, ANSWER] *= answer_scale
    return constants


def _divergences(
    pair: Pair, models: list[Checkpoint], rows: list[tuple[Sequence[int], Sequence[int]]]
) -> list[float]:
    def from_post(post: Tensor, *others: Tensor) -> Tensor:
        return torch.stack([divergence(post, other) for other in others], 1)

    by_row = []
    for batch in pair.batches([prompt for prompt, _ in rows]):
        prompts = [rows[row][0] for row in batch]
        answers = [rows[row][1][:ANSWER_TOKENS] for row in batch]
        logits = [
            model.logits(model.prefill(prompts), answers) for model in (pair.checkpoints["post"], *models)
        ]
        by_row += per_position(from_post, *logits)
    return np.concatenate(by_row).mean(0).tolist()
