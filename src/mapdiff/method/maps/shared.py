"""The shared map M₀: one least-squares map for both checkpoints, and null data simulated from it.

If a finetune only moved the contexts, M₀ explains the whole change in the answers.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from mapdiff.stats.algebra import eigh, gram, precision, product
from mapdiff.stats.arrays import Array, blocks, centred, column_means, less
from mapdiff.stats.ridge import Inputs, input_scale
from mapdiff.stats.states import CHECKPOINTS, States


class WhitenedContexts:
    """The fit contexts, centred by checkpoint and whitened by their pooled Gram matrix.

    Raw contexts are so ill-conditioned that their Gram matrices need float64. Whitened ones do not.
    """

    def __init__(self, fit: States) -> None:
        self.clusters = fit.clusters
        self.scale = input_scale(fit.context_pre, fit.context_post)
        self.inputs = {c: Inputs(fit.context(c), self.scale, float) for c in CHECKPOINTS}
        self._grams: dict[tuple[Any, bytes], list[Array]] = {}

    @cached_property
    def _pooled(self) -> tuple[Array, Array]:
        eigenvalues, basis = eigh(self.inputs["pre"].gram + self.inputs["post"].gram)
        seen = eigenvalues > 1e-11 * eigenvalues[-1]
        return eigenvalues[seen], basis[:, seen] / np.sqrt(eigenvalues[seen]) / self.scale[:, None]

    @property
    def eigenvalues(self) -> Array:
        """Non-zero eigenvalues [rank] of the pooled Gram matrix of the standardised contexts."""
        return self._pooled[0]

    @property
    def whiten(self) -> Array:
        """The whitening matrix [c, rank], which applies to centred raw contexts."""
        return self._pooled[1]

    @cached_property
    def with_intercept(self) -> Array:
        """Design matrices [2, n, rank + 1] of pre and post: whitened contexts and a constant column."""
        n = self.clusters.n
        rank = len(self.eigenvalues)
        rows: Array = np.full((2, n, rank + 1), (2 * n) ** -0.5, precision(len(self.scale)))
        for design, inputs in zip(rows, self.inputs.values(), strict=True):
            for block in blocks(n, len(self.scale)):
                design[block, :-1] = product(inputs.x[block] - inputs.mean, self.whiten)
        return rows

    def grams(self, rows: Array, dtype: Any) -> list[Array]:
        """Pre's and post's XᵀX on the mask `rows`. It is kept, since every control study asks again."""
        if (key := (dtype, rows.tobytes())) not in self._grams:
            self._grams[key] = [gram(x[rows].astype(dtype, copy=False)) for x in self.with_intercept]
        return self._grams[key]

    @property
    def white(self) -> Array:
        """Whitened contexts [2n, rank], pre's rows first. The columns are orthonormal."""
        return self.with_intercept.reshape(2 * self.clusters.n, -1)[:, :-1]

    def project(self, y: Array) -> Array:
        """Least-squares coefficients [rank, m] of y [2n, m] on the whitened contexts."""
        return product(self.white.T, y.astype(self.white.dtype, copy=False))

    def expand(self, coefficients: Array) -> Array:
        """Fitted values [2n, m] for the coefficients [rank, m]."""
        return product(self.white, coefficients.astype(self.white.dtype, copy=False))

    def unshrink(self, residuals: Array) -> Array:
        """CR2 leverage correction: residuals [2n, m] times (I − H)^−½ within each item."""
        stretched = np.empty_like(residuals)
        for rows, basis, stretch in self._leverages:
            of_items = residuals[rows]
            stretched[rows] = of_items + (basis * (stretch - 1)) @ (basis.swapaxes(1, 2) @ of_items)
        return stretched

    @cached_property
    def _leverages(self) -> list[tuple[Array, Array, Array]]:
        """Per batch of equal-sized items: rows, hat-matrix eigenvectors and (1 − eigenvalue)^−½."""
        by_item = self.clusters.items
        batches = []
        sizes = np.diff(by_item.indptr)
        for size in np.unique(sizes):
            rows = by_item.indices[by_item.indptr[:-1][sizes == size, None] + np.arange(size)]
            rows = np.hstack([rows, rows + self.clusters.n])
            for batch in blocks(len(rows), 2 * size * len(self.scale)):
                basis, singular, _ = np.linalg.svd(self.white[rows[batch]], full_matrices=False)
                batches.append((rows[batch], basis, np.maximum(1 - singular**2, 1e-6)[:, None] ** -0.5))
        return batches


class SharedMap:
    """Ordinary least squares of a on c over both checkpoints' fit rows, with an intercept for each.

    It has no ridge penalty: shrinkage would leave part of the context movement unexplained, and
    the relationship test would read that part as a change of the map.
    """

    def __init__(self, fit: States, contexts: WhitenedContexts | None = None) -> None:
        self.fit = fit
        self.contexts = contexts or WhitenedContexts(fit)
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
        self, encoder_rows: Array, fit_codes: Array, context_change: Array, codes: Array, weights: Array
    ) -> tuple[Array, Array]:
        """The part [n, R] of `encoder_rows[r] · Δa` that `context_change` [n, c] explains, and the
        cluster-robust (CR2) variance [R] of its sum under `weights` [n, R], due to estimating M₀.

        `fit_codes` [2, fit rows, R] and `codes` [2, n, R] are each pair's context codes on pre and post.
        They are extra regressors with a coefficient for each checkpoint, or M₀ would absorb part of a real
        change in the response to that feature. Pre's coefficient explains the feature's own movement.
        """
        contexts = self.contexts
        pairs = len(encoder_rows)
        rows = len(self.fit)
        answers = np.vstack([centred(product(self.fit.answer(c), encoder_rows.T)) for c in CHECKPOINTS])
        on_contexts = contexts.project(answers)
        residuals = answers - contexts.expand(on_contexts)

        # By Frisch-Waugh-Lovell, the codes' coefficients come from their part outside the contexts' span.
        regressors: Array = np.zeros((pairs, 2, 2, rows))  # [R, coefficient, checkpoint, row]
        regressors[:, 0, 0] = centred(fit_codes[0]).T
        regressors[:, 1, 1] = centred(fit_codes[1]).T
        regressors = regressors.reshape(2 * pairs, 2 * rows)
        inside = contexts.project(regressors.T).T
        outside = (regressors - contexts.expand(inside.T).T).reshape(pairs, 2, 2 * rows)
        inside = inside.reshape(pairs, 2, len(on_contexts))
        # A feature that is linear in the contexts, or never fires, would make the Gram matrix singular.
        floor = 1e-9 * (regressors**2).reshape(pairs, 4 * rows).sum(1) + 1e-300
        outside_gram = outside @ outside.swapaxes(1, 2) + floor[:, None, None] * np.eye(2)
        pseudoinverse = np.linalg.inv(outside_gram) @ outside
        code_coefficients = np.einsum("rkn,nr->rk", pseudoinverse, residuals)
        context_coefficients = on_contexts - np.einsum("rk,rkd->dr", code_coefficients, inside)

        code_change = codes[1] - codes[0]
        explained = product(context_change, contexts.whiten @ context_coefficients)
        explained = explained + code_change * code_coefficients[:, 0]

        # The weighted sum is linear in the fit answers, with `influence` as each one's weight.
        context_sum = product(weights.T, context_change) @ contexts.whiten
        code_sum = -np.einsum("rkd,rd->rk", inside, context_sum)
        code_sum[:, 0] += (weights * code_change).sum(0)
        influence = contexts.expand(context_sum.T) + np.einsum("rk,rkn->nr", code_sum, pseudoinverse)
        error_by_row = (influence * contexts.unshrink(residuals)).reshape(2, rows, pairs).sum(0)
        return explained, self.fit.clusters.variance_of_sum(error_by_row)

    def simulator(self, states: States) -> Callable[[np.random.Generator], States]:
        """Sampler of null states: real contexts, and answers from M₀ plus CR2 residuals permuted by item.

        Plain residuals, or a permutation by row, would make the null distribution of ΔM too narrow.
        """
        residuals = self._unshrunk_residuals
        means = []
        for c in CHECKPOINTS:
            contexts = less(states.context(c), self.contexts.inputs[c].mean, residuals.dtype)
            mean = product(contexts, self.weight.T.astype(residuals.dtype))
            mean += column_means(self.fit.answer(c))
            means.append(mean)

        def draw(rng: np.random.Generator) -> States:
            donors = shuffled_by_item(self.fit.clusters.items, states.clusters.items, rng)
            pre, post = (noise[donors] + mean for mean, noise in zip(means, residuals, strict=True))
            return replace(states, answer_pre=pre, answer_post=post)

        return draw

    def simulate(self, states: States, rng: np.random.Generator) -> States:
        """One draw of `simulator`."""
        return self.simulator(states)(rng)

    @cached_property
    def _unshrunk_residuals(self) -> Array:
        return self.contexts.unshrink(self.residuals).reshape(2, len(self.fit), -1)


def shuffled_by_item(
    donors: sparse.csr_array, recipients: sparse.csr_array, rng: np.random.Generator
) -> Array:
    """A donor row for each recipient row, with items kept together. Both are indicators [items, rows]."""
    donor_rows = donors[rng.permutation(donors.shape[0])].indices
    rows = np.empty(recipients.shape[1], int)
    rows[recipients.indices] = np.resize(donor_rows, len(rows))
    return rows
