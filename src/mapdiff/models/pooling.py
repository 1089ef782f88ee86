"""Mean-pooling token states into answer states; repetition; seeded random numbers for sampling."""

from collections.abc import Sequence

import numpy as np

from mapdiff.files import digest
from mapdiff.stats.arrays import Array

REPEATED_SPAN = 3
REPEATED_SHARE = 0.5


def pool(tokens: Sequence[Array], limits: Array, first: int | None = None) -> tuple[Array, Array]:
    """Mean of each answer's `first` token states [t, d], giving [n, d], and its count of attention sinks.

    A sink is a token whose norm exceeds `limits` [n]; it is left out. An answer with no other token gets NaN.
    """
    means = np.full((len(tokens), tokens[0].shape[1]), np.nan, np.float32)
    sinks = np.zeros(len(tokens), int)
    for row, (states, limit) in enumerate(zip(tokens, limits, strict=True)):
        usual = np.linalg.norm(states[:first], axis=1) <= limit
        sinks[row] = (~usual).sum()
        if usual.any():
            means[row] = states[:first][usual].mean(0)
    return means, sinks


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
