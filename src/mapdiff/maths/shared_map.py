"""The shared map M₀: one least-squares map for both checkpoints, and null data simulated from it."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import numpy as np

from mapdiff.maths.algebra import product
from mapdiff.maths.arrays import Array, centred, column_means, less
from mapdiff.maths.states import CHECKPOINTS, States
from mapdiff.maths.whitening import WhitenedContexts


class SharedMap:
    """Ordinary least squares of a on c over both checkpoints' fit rows, with an intercept for each.

    It has no ridge penalty: shrinkage would leave part of the context movement unexplained, and
    the relationship test would read that part as a change of the map.
    """

    def __init__(self, fit: States, contexts: WhitenedContexts | None = None) -> None:
        self.fit, self.contexts = fit, contexts or WhitenedContexts(fit)
        self.degrees = min(fit.clusters.items.shape[0], max(fit.clusters.families.shape[0], 2)) - 1.0

    @cached_property
    def _projected(self) -> Array:
        return self.contexts.project(self._answers())

    @cached_property
    def weight(self) -> Array:
        """M₀, [a, c]."""
        return product(self.contexts.whiten, self._projected).T

    @property
    def residuals(self) -> Array:
        """Residuals on the fit rows, [2n, a], pre's rows first."""
        return self._answers() - self.contexts.expand(self._projected)

    def _answers(self) -> Array:
        return np.vstack([centred(self.fit.answer(c), self.contexts.white.dtype) for c in CHECKPOINTS])

    def explain(
        self, readers: Array, on_fit: Array, change: Array, on_rows: Array, weights: Array
    ) -> tuple[Array, Array]:
        """The part [n, R] of `readers[r] · Δa` that the context change Δc (`change` [n, c]) explains, and the
        cluster-robust (CR2) variance [R] of its sum under `weights` [n, R], due to estimating M₀.

        `on_fit` [2, fit rows, R] and `on_rows` [2, n, R] are each pair's context codes on pre and post.
        They are extra regressors with a coefficient for each checkpoint, or M₀ would absorb part of a real
        change in the response to that feature. Pre's coefficient explains the feature's own movement.
        """
        contexts, count, moved = self.contexts, len(readers), on_rows[1] - on_rows[0]
        answers = np.vstack([centred(product(self.fit.answer(c), readers.T)) for c in CHECKPOINTS])
        projected = contexts.project(answers)
        residuals = answers - contexts.expand(projected)
        own: Array = np.zeros((count, 2, 2, len(self.fit)))  # [R, coefficient, checkpoint, row]
        own[:, 0, 0], own[:, 1, 1] = centred(on_fit[0]).T, centred(on_fit[1]).T
        own = own.reshape(2 * count, 2 * len(self.fit))
        inside = contexts.project(own.T).T
        outside = (own - contexts.expand(inside.T).T).reshape(count, 2, 2 * len(self.fit))
        inside = inside.reshape(count, 2, len(projected))
        gram = outside @ outside.swapaxes(1, 2)
        # A feature that is linear in the contexts, or never fires, makes this Gram matrix singular.
        floor = 1e-9 * (own**2).reshape(count, 4 * len(self.fit)).sum(1) + 1e-300
        solve = np.linalg.inv(gram + floor[:, None, None] * np.eye(2)) @ outside
        coefficients = np.einsum("rkn,nr->rk", solve, residuals)
        white = projected - np.einsum("rk,rkd->dr", coefficients, inside)
        explained = product(change, contexts.whiten @ white) + moved * coefficients[:, 0]

        move = product(weights.T, change) @ contexts.whiten
        left = -np.einsum("rkd,rd->rk", inside, move)
        left[:, 0] += (weights * moved).sum(0)
        influence = contexts.expand(move.T) + np.einsum("rk,rkn->nr", left, solve)
        parts = (influence * contexts.unshrink(residuals)).reshape(2, len(self.fit), count).sum(0)
        return explained, self.fit.clusters.variance_of_sum(parts)

    def simulator(self, states: States) -> Callable[[np.random.Generator], States]:
        """Sampler of null states: real contexts, and answers from M₀ plus CR2 residuals permuted by item.

        Plain residuals, or a permutation by row, would make the null distribution of ΔM too narrow.
        """
        fit, residuals = self.fit, self._unshrunk_residuals
        by_item, dtype, means = fit.clusters.items, residuals.dtype, []
        for c in CHECKPOINTS:
            contexts = less(states.context(c), self.contexts.inputs[c].mean, dtype)
            means.append(product(contexts, self.weight.T.astype(dtype)))
            means[-1] += column_means(fit.answer(c))

        def draw(rng: np.random.Generator) -> States:
            rows, shuffled = np.empty(len(states), int), by_item[rng.permutation(by_item.shape[0])].indices
            rows[states.clusters.items.indices] = np.resize(shuffled, len(states))
            pre, post = (own[rows] + mean for mean, own in zip(means, residuals, strict=True))
            return replace(states, answer_pre=pre, answer_post=post)

        return draw

    def simulate(self, states: States, rng: np.random.Generator) -> States:
        return self.simulator(states)(rng)

    @cached_property
    def _unshrunk_residuals(self) -> Array:
        return self.contexts.unshrink(self.residuals).reshape(2, len(self.fit), -1)
