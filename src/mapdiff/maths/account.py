"""The account: Δa ≈ b + Σ_t weight_t · z̄_j(t) · D_k(t), over a few terms t, by forward selection.

Each step adds the context feature whose answer features most lower the error under crossed folds. All of it
works on sufficient statistics, so a step costs nothing per row.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from mapdiff.maths.arrays import Array, column_means, column_variances
from mapdiff.maths.features import Encoded, Saes
from mapdiff.maths.readouts import crossed_folds

CONTEXT_POOL, ANSWER_POOL = 256, 64  # features that may be chosen: in all, and for each context feature
TRIED = 6  # context features whose sparse fit is tried at each step
RIDGE = 0.05  # as a share of each term's sum of squares


@dataclass(frozen=True)
class Account:
    """T terms, in the order chosen. Row s of `weights` and `biases` refits the first s + 1 features."""

    context: Array  # [T]
    answer: Array  # [T]
    weights: Array  # [sizes, T]
    biases: Array  # [sizes, a]

    def predict(self, rows: Encoded, size: int = -1) -> Array:
        return (rows.context.mean(self.context) * self.weights[size]) @ rows.saes.answer.decoder[
            self.answer
        ] + self.biases[size]

    def terms(self, rows: Encoded) -> pd.DataFrame:
        """As pairs, whose `sensitivity` is in preactivations of the answer feature, like S."""
        sae = rows.saes.answer
        reach = (sae.encoder[self.answer] * sae.decoder[self.answer]).sum(1)
        return pd.DataFrame(
            {
                "context_feature": self.context,
                "answer_feature": self.answer,
                "sensitivity": self.weights[-1] * reach,
            }
        )


def sensitivities(terms: pd.DataFrame, operator_change: Array, saes: Saes) -> Array:
    """The entries of S = E ΔM D at these terms, [T]."""
    j, k = terms.context_feature.to_numpy(), terms.answer_feature.to_numpy()
    return ((saes.answer.encoder[k] @ operator_change) * saes.context.decoder[j]).sum(1)


class _Moments(NamedTuple):
    gram: Array  # ZᵀZ, [J, J]
    cross: Array  # ZᵀY, [J, a]

    def normal_equations(self, j: Array, writers: Array) -> tuple[Array, Array]:
        return self.gram[np.ix_(j, j)] * (writers @ writers.T), (self.cross[j] * writers).sum(1)

    def residual(self, j: Array, writers: Array, weights: Array) -> Array:
        """Zᵀ (Y − prediction), [J, a]."""
        return self.cross - (self.gram[:, j] * weights) @ writers


def fit_account(
    rows: Encoded,
    live: tuple[Array, Array],
    operator_change: Array | None,
    sizes: tuple[int, int],
    rng: np.random.Generator,
) -> Account:
    """At most `sizes` of the `live` context features, and of answer features for each.

    They are drawn from the largest entries of S. Without `operator_change`, the covariance of z̄ with Δa
    takes its place, which gives the rival that does not use the maps.
    """
    states, (context_sae, sae), (context, answer) = rows.states, rows.saes, live
    codes, y = rows.context.only(context).mean, states.answer_change.astype(float)
    sd, mean = np.sqrt(column_variances(codes)), column_means(y)
    if operator_change is None:
        guide = codes.T @ (y - mean) / np.maximum(sd, 1e-12)[:, None]
    else:
        guide = (context_sae.decoder[context] * sd[:, None]) @ operator_change.T
    strength = np.linalg.norm(guide, axis=1) * (sd > 0)
    pool = np.argsort(-strength, kind="stable")[: min(CONTEXT_POOL, np.count_nonzero(strength))]
    read = np.abs(guide[pool] @ sae.encoder[answer].T) / np.maximum(rows.answer_sd(answer), 1e-12)
    allowed, z = answer[np.argsort(-read, axis=1, kind="stable")[:, :ANSWER_POOL]], codes[:, pool].toarray()

    def moments(own: Array, centre: Array) -> _Moments:
        centred = z[own] - z[centre].mean(0)
        return _Moments(centred.T @ centred, centred.T @ (y[own] - y[centre].mean(0)))

    everything = np.ones(len(y), bool)
    whole, folds = moments(everything, everything), crossed_folds(states.items, states.families, rng)
    search = _Search(whole, [(moments(a, a), moments(b, a)) for a, b in folds], sae.decoder.astype(float))
    j, k, path, gained = np.empty(0, int), np.empty(0, int), [np.empty(0)], 0.0
    while len(path) <= sizes[0]:
        left = whole.residual(j, search.decoder[k], path[-1])
        tried = []
        for feature in search.promising(j, k):
            own = allowed[feature][
                _matching_pursuit(left[feature], search.decoder[allowed[feature]], sizes[1])
            ]
            terms = np.append(j, np.full(len(own), feature)), np.append(k, own)
            tried.append((search.gain(*terms), *terms))
        if not tried or (best := max(tried, key=lambda found: found[0]))[0] <= gained:
            break
        gained, j, k = best
        path.append(search.solve(whole, j, k))
    weights = np.stack([np.pad(own, (0, len(j) - len(own))) for own in path[1:] or path])
    return Account(context[pool][j], k, weights, mean - (weights * z.mean(0)[j]) @ search.decoder[k])


@dataclass(frozen=True)
class _Search:
    whole: _Moments
    folds: list[tuple[_Moments, _Moments]]  # train and test
    decoder: Array

    def solve(self, moments: _Moments, j: Array, k: Array) -> Array:
        left, right = moments.normal_equations(j, self.decoder[k])
        penalty = RIDGE * np.diag(self.whole.gram)[j] * np.square(self.decoder[k]).sum(1)
        return np.linalg.solve(left + np.diag(penalty + 1e-12), right)

    def gain(self, j: Array, k: Array) -> float:
        """The out-of-fold squared error that these terms avoid."""
        total = 0.0
        for train, test in self.folds:
            weights, (left, right) = self.solve(train, j, k), test.normal_equations(j, self.decoder[k])
            total += weights @ (2 * right - left @ weights)
        return total

    def promising(self, j: Array, k: Array) -> Array:
        """The unused context features whose dense, best-shrunk fit to the residual gains most out of fold."""
        agreement, size = np.zeros((2, len(self.whole.gram)))
        for train, test in self.folds:
            weights = self.solve(train, j, k)
            fitted, actual = (own.residual(j, self.decoder[k], weights) for own in (train, test))
            fitted /= (np.diag(train.gram) + RIDGE * np.diag(self.whole.gram))[:, None]
            agreement += (fitted * actual).sum(1)
            size += np.square(fitted).sum(1) * np.diag(test.gram)
        agreement[j] = 0
        gains = np.maximum(agreement, 0) ** 2 / np.maximum(size, 1e-300)
        return np.argsort(-gains, kind="stable")[: min(TRIED, np.count_nonzero(gains))]


def _matching_pursuit(target: Array, atoms: Array, most: int) -> list[int]:
    """Orthogonal matching pursuit: up to `most` rows of `atoms` [K, a] that best span `target` [a]."""
    chosen: list[int] = []
    left, floor = (
        atoms / np.maximum(np.linalg.norm(atoms, axis=1, keepdims=True), 1e-12),
        1e-9 * target @ target,
    )
    for _ in range(most):
        lengths = np.square(left).sum(1)
        gains = np.where(lengths > 1e-6, (left @ target) ** 2 / np.maximum(lengths, 1e-6), 0)
        if gains.max(initial=0) <= floor:
            break
        chosen.append(int(gains.argmax()))
        unit = left[chosen[-1]] / np.sqrt(lengths[chosen[-1]])
        left = left - np.outer(left @ unit, unit)
    return chosen
