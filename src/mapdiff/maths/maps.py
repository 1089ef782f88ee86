"""The pair of context-to-answer maps, and how well a map fits."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from mapdiff.maths.arrays import Array, centred
from mapdiff.maths.ridge import AffineMap, RidgePath, input_scale, ridge, tune_penalty
from mapdiff.maths.states import CHECKPOINTS, States

BLOCK_ROWS = 1024


@dataclass(frozen=True)
class MapPair:
    """a ≈ M c + b for each checkpoint. They share a scale and a penalty: separate ones make a difference."""

    pre: AffineMap
    post: AffineMap
    centre: Array  # μ, the mean pre context of the fit rows, [c]
    scale: Array  # [c]
    penalty: float

    @cached_property
    def operator_change(self) -> Array:
        """ΔM, [a, c]."""
        return self.post.weight - self.pre.weight

    def predict_change(self, states: States) -> Array:
        return self.post(states.context_post) - self.pre(states.context_pre)

    def refit(self, states: States, share: float = 1.0) -> "MapPair":
        """The same estimator on other rows. With a `share` of the rows, the penalty shrinks alike."""
        penalty = self.penalty * share
        pre, post = (ridge(states.context(c), states.answer(c), self.scale, penalty) for c in CHECKPOINTS)
        return replace(self, pre=pre, post=post, penalty=penalty)


def fit_maps(fit: States, tune: States) -> tuple[MapPair, dict[float, float]]:
    """The maps at the penalty with the least joint error on `tune`, and each penalty's mean error."""
    scale = input_scale(fit.context_pre, fit.context_post)
    paths = {c: RidgePath(fit.context(c), fit.answer(c), scale) for c in CHECKPOINTS}
    predict = {c: paths[c].predictor(tune.context(c)) for c in CHECKPOINTS}

    def loss(penalty: float) -> float:
        return float(np.mean([squared_error(predict[c](penalty), tune.answer(c)) for c in CHECKPOINTS]))

    penalty, curve = tune_penalty(loss)
    pre, post = (paths[c].at(penalty) for c in CHECKPOINTS)
    return MapPair(pre, post, paths["pre"].x_mean, scale, penalty), curve


def squared_error(predicted: Array, actual: Array) -> Array:
    """[n, a] to [n]."""
    return np.square(predicted - actual, dtype=float).sum(1)


def fit_by_row(predicted: Array, actual: Array) -> dict[str, Array]:
    """Each row's part in R² (about these rows' own mean) and its rank in retrieval."""
    return {
        "error": squared_error(predicted, actual),
        "spread": np.square(centred(actual)).sum(1),
        "rank": retrieval_ranks(predicted, actual, cosine=False),
        "cosine_rank": retrieval_ranks(predicted, actual, cosine=True),
    }


def retrieval_ranks(predicted: Array, actual: Array, *, cosine: bool) -> Array:
    """The rank, from 1, of each row's own state among all of `actual`. Ties get their mid-rank."""
    if not len(actual):
        return np.empty(0)
    # Equal states are scored once, so that rounding cannot break their tie.
    pool, own, copies = np.unique(actual.astype(float), axis=0, return_inverse=True, return_counts=True)
    if cosine:
        pool = pool / np.maximum(np.linalg.norm(pool, axis=1, keepdims=True), np.finfo(float).tiny)
        offset = np.zeros(len(pool))
    else:
        centre = pool.mean(0)
        pool, predicted = pool - centre, predicted - centre
        offset = (pool**2).sum(1) / 2
    ranks = []
    for start in range(0, len(actual), BLOCK_ROWS):
        block = slice(start, start + BLOCK_ROWS)
        closeness = predicted[block] @ pool.T - offset
        mine = np.take_along_axis(closeness, own[block, None], axis=1)
        ranks.append((closeness > mine) @ copies + ((closeness == mine) @ copies + 1) / 2)
    # NaN compares as false with everything, which would otherwise rank it first.
    return np.where(np.isfinite(predicted).all(1), np.concatenate(ranks), np.nan)
