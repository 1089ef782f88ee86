"""Dividing prompts into batches by a budget of tokens, so that time and memory follow the tokens."""

from collections.abc import Sequence

import numpy as np

from mapdiff.stats.arrays import Array

USUAL_PROMPT = 256  # tokens; a batch of longer prompts has fewer rows
FREE_PADDING = 128  # tokens; a batch of their own would cost such rows more. Longer rows may be half padding


def batches(prompts: Sequence[Sequence[int]], size: int, max_tokens: int) -> list[Array]:
    """Indices of at most `size` prompts at a time, the longest first.

    With their answers and padding, several take at most the tokens of `size` usual prompts.
    """
    lengths = np.array([len(prompt) for prompt in prompts]) + max_tokens
    waiting = np.argsort(-lengths, kind="stable")
    divided = []
    while len(waiting):
        longest = lengths[waiting[0]]
        alike = waiting[longest - lengths[waiting] <= max(FREE_PADDING, longest / 2)]
        rows = np.clip(size * (USUAL_PROMPT + max_tokens) // longest, 1, size)
        divided += np.array_split(alike, -(-len(alike) // rows))
        waiting = waiting[len(alike) :]
    return divided
