"""M₀: one unpenalised map for both checkpoints, and the null worlds built from it."""

from dataclasses import replace
from functools import cached_property

import numpy as np
from scipy import linalg

from mapdiff.maths.arrays import Array, centred
from mapdiff.maths.maps import BLOCK_ROWS, MapPair
from mapdiff.maths.ridge import input_scale
from mapdiff.maths.states import CHECKPOINTS, States

SPECTRUM_RANKS = 10


class SharedMap:
    """Least squares of a on c over both checkpoints' fit rows, with an intercept for each.

    It takes no penalty, since shrinkage would leave part of the context movement unexplained, and
    the relationship test would read that part as a change of the map.
    """

    def __init__(self, fit: States) -> None:
        self.fit = fit
        self.degrees = min(fit.clusters.items.shape[0], max(fit.clusters.families.shape[0], 2)) - 1.0
        self._scale = input_scale(fit.context_pre, fit.context_post)
        x = np.vstack([centred(fit.context(c)) for c in CHECKPOINTS]) / self._scale
        y = np.vstack([centred(fit.answer(c)) for c in CHECKPOINTS])
        eigenvalues, basis = np.linalg.eigh(x.T @ x)
        seen = eigenvalues > 1e-11 * eigenvalues[-1]
        self._whiten = basis[:, seen] / np.sqrt(eigenvalues[seen])
        self._white = x @ self._whiten  # [2n, rank], orthonormal columns
        self._projected = self._white.T @ y
        self.weight: Array = (self._whiten @ self._projected).T / self._scale  # [a, c]
        self.residuals = y - self._white @ self._projected

    def explain(
        self, readers: Array, on_fit: Array, states: States, on_rows: Array, weights: Array
    ) -> tuple[Array, Array]:
        """What context movement explains of `readers[r] · Δa` on `states` [n, R], and the estimation
        variance of its sum under `weights` [n, R].

        `on_fit` [2, fit rows, R] and `on_rows` [2, n, R] are a context feature's codes on each checkpoint.
        They join the fit, with a coefficient for each checkpoint: or M₀ would absorb part of a real change
        in the response to that feature. Pre's coefficient explains the feature's own movement.
        """
        count, moved = len(readers), on_rows[1] - on_rows[0]
        own: Array = np.zeros((count, 2, 2, len(self.fit)))  # [R, coefficient, checkpoint, row]
        own[:, 0, 0], own[:, 1, 1] = centred(on_fit[0]).T, centred(on_fit[1]).T
        own = own.reshape(2 * count, 2 * len(self.fit))
        inside = own @ self._white
        outside = (own - inside @ self._white.T).reshape(count, 2, 2 * len(self.fit))
        inside = inside.reshape(count, 2, self._white.shape[1])
        gram = outside @ outside.swapaxes(1, 2)
        # A feature that is linear in the contexts, or never fires, leaves only rounding error outside them.
        floor = 1e-9 * (own**2).reshape(count, 4 * len(self.fit)).sum(1) + 1e-300
        solve = np.linalg.inv(gram + floor[:, None, None] * np.eye(2)) @ outside
        coefficients = np.einsum("rkn,nr->rk", solve, self.residuals @ readers.T)
        white = self._projected @ readers.T - np.einsum("rk,rkd->dr", coefficients, inside)
        change = states.context_change / self._scale
        explained = change @ (self._whiten @ white) + moved * coefficients[:, 0]

        move = (weights.T @ change) @ self._whiten
        left = -np.einsum("rkd,rd->rk", inside, move)
        left[:, 0] += (weights * moved).sum(0)
        influence = self._white @ move.T + np.einsum("rk,rkn->nr", left, solve)
        parts = (influence * (self._unshrunk_residuals @ readers.T)).reshape(2, len(self.fit), count).sum(0)
        return explained, self.fit.clusters.variance_of_sum(parts)

    @cached_property
    def _unshrunk_residuals(self) -> Array:
        """Residuals times (I − H)^−½ within each item (CR2): a fit with many inputs shrinks them."""
        residuals, by_item = self.residuals.copy(), self.fit.clusters.items
        sizes = np.diff(by_item.indptr)
        for size in np.unique(sizes):
            rows = by_item.indices[by_item.indptr[:-1][sizes == size, None] + np.arange(size)]
            for both in np.array_split(np.hstack([rows, rows + len(self.fit)]), -(-rows.size // BLOCK_ROWS)):
                white = self._white[both]
                leverage, basis = np.linalg.eigh(white @ white.swapaxes(1, 2))
                stretch = np.maximum(1 - leverage, 1e-6)[:, None] ** -0.5
                residuals[both] = (basis * stretch) @ basis.swapaxes(1, 2) @ residuals[both]
        return residuals

    def simulate(self, states: States, rng: np.random.Generator) -> States:
        """The real contexts, with answers from this one map plus real residuals, shuffled by item.

        Shrunk residuals, or ones shuffled by row, would make the null's ΔM smaller than chance does.
        """
        fit, rows = self.fit, np.empty(len(states), int)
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
