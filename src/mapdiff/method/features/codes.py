"""SAE codes of both checkpoints' states, with firing statistics and matched control features."""

from functools import cached_property
from itertools import chain
from typing import NamedTuple

import numpy as np
from scipy import sparse

from mapdiff.stats.algebra import precision, product
from mapdiff.stats.arrays import Array, blocks, centred, correlation
from mapdiff.stats.sae import Sae
from mapdiff.stats.states import CHECKPOINTS, States


class Saes(NamedTuple):
    context: Sae
    answer: Sae


class FeatureSets(NamedTuple):
    """Some features of each SAE."""

    context: Array
    answer: Array


class Columns(NamedTuple):
    """Sparse codes [n, features] of a subset of features, on each checkpoint."""

    pre: sparse.csr_array
    post: sparse.csr_array

    @property
    def mean(self) -> sparse.csr_array:
        """z̄, the code averaged over the checkpoints."""
        return (self.pre + self.post).astype(float) / 2

    @property
    def change(self) -> sparse.csr_array:
        return (self.post - self.pre).astype(float)

    def stacked(self) -> Array:
        """Dense codes [2, n, features], pre first."""
        return np.stack([self.pre.toarray(), self.post.toarray()])


class Codes:
    """One SAE's sparse codes [n, F] on both checkpoints, encoded on first use."""

    def __init__(self, sae: Sae, pre: Array, post: Array) -> None:
        self.sae = sae
        self.states = (pre, post)

    @cached_property
    def pre(self) -> sparse.csr_array:
        return self.sae.encode(self.states[0])

    @cached_property
    def post(self) -> sparse.csr_array:
        return self.sae.encode(self.states[1])

    def only(self, features: Array) -> Columns:
        """Codes of `features`. Encodes only those, unless the SAE is TopK and needs them all."""
        if self.sae.top_k is None:
            return Columns(*map(self.sae.only(features).encode, self.states))
        return self.columns(features)

    def columns(self, features: Array) -> Columns:
        """Codes of `features`, sliced from the cached codes of all features."""
        return Columns(self.pre[:, features], self.post[:, features])

    def mean(self, features: Array) -> Array:
        """Dense z̄, [n, len(features)]."""
        return self.only(features).mean.toarray()

    def change(self, features: Array) -> Array:
        return self.only(features).change.toarray()

    @cached_property
    def rates(self) -> Array:
        """The share of rows on which each feature fires, [2, F]."""
        return np.stack([firing_rate(self.pre), firing_rate(self.post)])

    @cached_property
    def sizes(self) -> Array:
        """Each feature's mean activation where it fires, [F]."""
        fired = self.rates.sum(0) * self.pre.shape[0]
        return (self.pre.sum(0) + self.post.sum(0)) / np.maximum(fired, 1)

    def live(self, floor: float) -> Array:
        """The features that fire on at least a `floor` share of rows on both checkpoints."""
        return np.flatnonzero((self.rates.min(0) >= floor) & (self.rates.min(0) > 0))

    def live_on_either(self, floor: float) -> Array:
        return np.flatnonzero((self.rates.max(0) >= floor) & (self.rates.max(0) > 0))


class Encoded:
    """States with their context and answer SAE codes."""

    def __init__(self, states: States, saes: Saes) -> None:
        self.states = states
        self.saes = saes
        self.context = Codes(saes.context, states.context_pre, states.context_post)
        self.answer = Codes(saes.answer, states.answer_pre, states.answer_post)

    def with_answers(self, states: States) -> "Encoded":
        """Encode `states` that have the same contexts and new answers, reusing the context codes."""
        other = Encoded(states, self.saes)
        other.context = self.context
        return other

    def answer_sd(self, features: Array) -> Array:
        """The sd of answer features' preactivations, pooled within the checkpoints."""
        encoder_rows = self.saes.answer.encoder[features]
        total = np.zeros(len(features))
        for c in CHECKPOINTS:
            answers = centred(self.states.answer(c), precision(encoder_rows.shape[1]))
            for rows in blocks(len(answers), len(features)):
                values = product(answers[rows], encoder_rows.T)
                total += np.einsum("nk,nk->k", values, values, dtype=float)
        return np.sqrt(total / (2 * len(self.states)))


def firing_rate(codes: sparse.csr_array) -> Array:
    return np.bincount(codes.indices, minlength=codes.shape[1]) / max(codes.shape[0], 1)


def matched_controls(codes: Codes, features: Array, sets: int, rng: np.random.Generator) -> Array:
    """Control features matched to `features` on firing rate and activation size, [sets, len(features)].

    Each feature's nearest neighbours in log rate and log size are dealt to the sets in random order. Within a
    set, one that is taken gives way to the nearest that is free, since a control with fewer directions would
    be too weak. Near copies of `features` come last. A repeated feature gets the same control. With no other
    live feature, there are no rows.
    """
    wanted, position = np.unique(features, return_inverse=True)
    others = np.setdiff1d(codes.live_on_either(0), wanted)
    if not (len(others) and len(wanted)):
        return np.empty((0, len(features)), int)
    traits = np.log(np.maximum(np.column_stack([codes.rates.mean(0), codes.sizes]), 1e-12))
    distance = np.linalg.norm(traits[wanted, None] - traits[others], axis=2)
    is_copy = np.broadcast_to(_near_copies(codes, others, wanted), distance.shape)
    nearest = others[np.lexsort((distance, is_copy))]
    controls = rng.permuted(nearest[:, np.arange(sets) % len(others)], axis=1).T
    for of_set in controls:
        taken: set[int] = set()
        for place in rng.permutation(len(wanted)):
            # If the others run out, a wanted feature stands in, which only makes the control harder to beat.
            choices = chain([of_set[place]], nearest[place], rng.permutation(wanted))
            of_set[place] = next(feature for feature in choices if feature not in taken)
            taken.add(of_set[place])
    return controls[:, position]


def _near_copies(codes: Codes, features: Array, originals: Array) -> Array:
    """Mask of the `features` whose z̄ shares over half of its variance with that of one of the `originals`.

    An SAE splits a strong signal into such copies, and they are its best matches in rate and size.
    """
    mean_codes = codes.columns(features).mean.tocsc()
    shared = [
        correlation(mean_codes, original) ** 2 for original in codes.columns(originals).mean.toarray().T
    ]
    return np.max(shared, axis=0) > 1 / 2
