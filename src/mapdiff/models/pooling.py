"""Averaging over draws; repetition; seeded random numbers for sampling."""

from collections.abc import Sequence

import numpy as np

from mapdiff.files import digest
from mapdiff.stats.arrays import Array

REPEATED_SPAN = 3
REPEATED_SHARE = 0.5


def mean_of_draws(states: Array, draws: int) -> Array:
    """Average [n · draws, d] over draws to [n, d], ignoring NaN rows."""
    grouped = states.reshape(-1, draws, states.shape[1])
    with np.errstate(invalid="ignore"):
        return (np.nansum(grouped, axis=1) / np.isfinite(grouped).sum(1)).astype(np.float32)


def repeats(tokens: Sequence[int]) -> bool:
    """Whether at least half of an answer's trigrams repeat earlier ones."""
    spans = [tuple(tokens[i : i + REPEATED_SPAN]) for i in range(len(tokens) - REPEATED_SPAN + 1)]
    return bool(spans) and len(set(spans)) <= (1 - REPEATED_SHARE) * len(spans)


def uniforms(seed: int, ids: Sequence[str], draws: int, length: int) -> Array:
    """Uniforms for sampling, seeded by prompt id and draw, for every arm: [len(ids) · draws, length]."""
    seeds = (int(digest([seed, name, draw]), 16) for name in ids for draw in range(draws))
    return np.stack([np.random.default_rng(row_seed).random(length) for row_seed in seeds])
