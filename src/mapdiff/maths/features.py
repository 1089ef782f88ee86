"""The two SAEs' view of a set of rows."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

from mapdiff.maths.algebra import precision, product
from mapdiff.maths.arrays import Array, blocks, centred
from mapdiff.maths.sae import Sae
from mapdiff.maths.states import CHECKPOINTS, States


class Saes(NamedTuple):
    context: Sae
    answer: Sae


class Columns(NamedTuple):
    """Some features' sparse codes on each checkpoint."""

    pre: sparse.csr_array
    post: sparse.csr_array

    @property
    def mean(self) -> sparse.csr_array:
        """z̄, the gated activation averaged over the checkpoints."""
        return (self.pre + self.post).astype(float) / 2

    @property
    def change(self) -> sparse.csr_array:
        return (self.post - self.pre).astype(float)

    def stacked(self) -> Array:
        """[2, n, features]."""
        return np.stack([self.pre.toarray(), self.post.toarray()])


class Codes:
    """One SAE's sparse codes [n, F] on both checkpoints. States are encoded; their difference never is."""

    def __init__(self, sae: Sae, pre: Array, post: Array) -> None:
        self.sae, self.states = sae, (pre, post)

    @cached_property
    def pre(self) -> sparse.csr_array:
        return self.sae.encode(self.states[0])

    @cached_property
    def post(self) -> sparse.csr_array:
        return self.sae.encode(self.states[1])

    def only(self, features: Array) -> Columns:
        """Without a top k, a feature's code needs no other feature, which saves most of the encoding."""
        if self.sae.top_k is None:
            return Columns(*map(self.sae.only(features).encode, self.states))
        return self.columns(features)

    def columns(self, features: Array) -> Columns:
        """Out of the full codes, for a caller that needs those anyway."""
        return Columns(self.pre[:, features], self.post[:, features])

    def mean(self, features: Array) -> Array:
        """z̄ of a few features, dense."""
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
    """States with their codes."""

    def __init__(self, states: States, saes: Saes) -> None:
        self.states, self.saes = states, saes
        self.context = Codes(saes.context, states.context_pre, states.context_post)
        self.answer = Codes(saes.answer, states.answer_pre, states.answer_post)

    def with_answers(self, states: States) -> "Encoded":
        """Other answers to the same contexts, whose codes are shared."""
        other = Encoded(states, self.saes)
        other.context = self.context
        return other

    def answer_sd(self, features: Array) -> Array:
        """The sd of answer features' preactivations, pooled within the checkpoints."""
        readers, total = self.saes.answer.encoder[features], np.zeros(len(features))
        for c in CHECKPOINTS:
            answers = centred(self.states.answer(c), precision(readers.shape[1]))
            for rows in blocks(len(answers), len(features)):
                values = product(answers[rows], readers.T)
                total += np.einsum("nk,nk->k", values, values, dtype=float)
        return np.sqrt(total / (2 * len(self.states)))


def firing_rate(codes: sparse.csr_array) -> Array:
    return np.bincount(codes.indices, minlength=codes.shape[1]) / max(codes.shape[0], 1)


def matched_controls(codes: Codes, features: Array, sets: int, rng: np.random.Generator) -> Array:
    """Other features like each of `features` in firing rate and activation size, [sets, len(features)].

    A feature that is listed twice gets the same control twice. Each feature's controls are its nearest
    neighbours in log rate and log size, in random order. With too few others to match, no sets come back.
    """
    wanted, position = np.unique(features, return_inverse=True)
    others = np.setdiff1d(codes.live(0), wanted)
    if len(others) < sets or not len(wanted):
        return np.empty((0, len(features)), int)
    traits = np.log(np.maximum(np.column_stack([codes.rates.mean(0), codes.sizes]), 1e-12))
    distance = np.linalg.norm(traits[wanted, None] - traits[others], axis=2)
    nearest = others[np.argsort(distance, axis=1, kind="stable")[:, :sets]]
    return rng.permuted(nearest, axis=1).T[:, position]
