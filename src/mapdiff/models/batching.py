"""Dividing prompts into batches by a budget of tokens, so that time and memory follow the tokens."""

from collections.abc import Sequence

import numpy as np

from mapdiff.stats.arrays import Array

USUAL_PROMPT = 256  # tokens; a batch of longer prompts has fewer rows
LEAST_FILLED = 0.5  # the share of a batch's longest row that its shortest must reach


def batches(prompts: Sequence[Sequence[int]], size: int, max_tokens: int) -> list[Array]:
    """Indices of at most `size` prompts at a time, the longest first.

    With their answers and padding, several take at most the tokens of `size` usual prompts.
    """
    lengths = np.array([len(prompt) for prompt in prompts]) + max_tokens
    waiting = np.argsort(-lengths, kind="stable")
    divided = []
    while len(waiting):
        longest = lengths[waiting[0]]
        alike = waiting[lengths[waiting] >= LEAST_FILLED * longest]
        rows = np.clip(size * (USUAL_PROMPT + max_tokens) // longest, 1, size)
        divided += np.array_split(alike, -(-len(alike) // rows))
        waiting = waiting[len(alike) :]
    return divided
