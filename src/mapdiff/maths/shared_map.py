"""M₀: one unpenalised map for both checkpoints, and the null worlds built from it."""

from dataclasses import replace
from functools import cached_property

import numpy as np
from scipy import linalg

from mapdiff.maths.arrays import Array, centred
from mapdiff.maths.maps import MapPair
from mapdiff.maths.ridge import input_scale
from mapdiff.maths.states import CHECKPOINTS, States

SPECTRUM_RANKS = 10


class SharedMap:
    """Least squares of a on c over both checkpoints' fit rows, with an intercept for each.

    It takes no penalty, since shrinkage would leave part of the context movement unexplained, and
    the relationship test would read that part as a change of the map.
    """

    def __init__(self, fit: States) -> None:
        self._fit = fit
        self._scale = input_scale(fit.context_pre, fit.context_post)
        x = np.vstack([centred(fit.context(c)) for c in CHECKPOINTS]) / self._scale
        y = np.vstack([centred(fit.answer(c)) for c in CHECKPOINTS])
        eigenvalues, basis = np.linalg.eigh(x.T @ x)
        seen = eigenvalues > 1e-11 * eigenvalues[-1]
        self._whiten = basis[:, seen] / np.sqrt(eigenvalues[seen])
        self._white = x @ self._whiten  # [2n, rank], orthonormal columns
        projected = self._white.T @ y
        self.weight: Array = (self._whiten @ projected).T / self._scale  # [a, c]
        self._residuals = y - self._white @ projected

    def variance(self, readers: Array, moves: Array) -> Array:
        """The item-clustered estimation variance of `readers[r] · M₀ · moves[r]`, for [R, a] and [R, c]."""
        influence = self._white @ ((moves / self._scale) @ self._whiten).T
        by_item = self._fit.clusters.items
        parts = (influence * (self._unshrunk_residuals @ readers.T)).reshape(2, len(self._fit), -1).sum(0)
        return ((by_item @ parts) ** 2).sum(0)

    @cached_property
    def _unshrunk_residuals(self) -> Array:
        """Residuals times (I − H)^−½ within each item (CR2): a fit with many inputs shrinks them."""
        residuals, by_item = self._residuals.copy(), self._fit.clusters.items
        for rows in np.split(by_item.indices, by_item.indptr[1:-1]):
            both = np.concatenate([rows, rows + len(self._fit)])
            basis, singular, _ = np.linalg.svd(self._white[both], full_matrices=False)
            stretch = np.maximum(1 - singular**2, 1e-6) ** -0.5 - 1
            residuals[both] += basis @ (stretch[:, None] * (basis.T @ residuals[both]))
        return residuals

    def simulate(self, states: States, rng: np.random.Generator) -> States:
        """The real contexts, with answers from this one map plus real residuals, shuffled by item.

        Shrunk residuals, or ones shuffled by row, would make the null's ΔM smaller than chance does.
        """
        fit, rows = self._fit, np.empty(len(states), int)
        by_item = fit.clusters.items
        shuffled = by_item[rng.permutation(by_item.shape[0])].indices
        rows[states.clusters.items.indices] = np.resize(shuffled, len(states))
        residuals = self._unshrunk_residuals.reshape(2, len(fit), -1)[:, rows]
        pre, post = (
            (states.context(c) - fit.context(c).mean(0)) @ self.weight.T + fit.answer(c).mean(0) + residual
            for c, residual in zip(CHECKPOINTS, residuals, strict=True)
        )
        return replace(states, answer_pre=pre, answer_post=post)


def swap_within_items(states: States, rng: np.random.Generator) -> States:
    """Exchange pre and post for a random half of the items, each about its checkpoint's mean.

    ΔM ignores a constant shift. Swapped along, the shift would become noise that hides a real change.
    """
    by_item = states.clusters.items
    swap = (by_item.T @ rng.integers(0, 2, by_item.shape[0]) > 0)[:, None]
    context, answer = (swap * centred(change) for change in (states.context_change, states.answer_change))
    return replace(
        states,
        context_pre=states.context_pre + context,
        context_post=states.context_post - context,
        answer_pre=states.answer_pre + answer,
        answer_post=states.answer_post - answer,
    )


def context_covariance(states: States) -> Array:
    x = np.vstack([centred(states.context(c)) for c in CHECKPOINTS])
    return x.T @ x / len(x)


def size_and_spectrum(maps: MapPair, covariance: Array) -> Array:
    """The root-mean-square of ΔM c over contexts with this covariance, then its top singular values."""
    moved = maps.operator_change @ covariance @ maps.operator_change.T
    width = len(moved)
    top = linalg.eigvalsh(moved, subset_by_index=(max(width - SPECTRUM_RANKS, 0), width - 1))[::-1]
    return np.sqrt(np.maximum([np.trace(moved), *top], 0))
