"""The two SAEs' view of a set of rows."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

from mapdiff.maths.arrays import Array
from mapdiff.maths.sae import Sae
from mapdiff.maths.states import CHECKPOINTS, States


class Saes(NamedTuple):
    context: Sae
    answer: Sae


class Codes:
    """One SAE's sparse codes [n, F] on both checkpoints. States are encoded; their difference never is."""

    def __init__(self, sae: Sae, pre: Array, post: Array) -> None:
        self.pre, self.post = sae.encode(pre), sae.encode(post)

    def mean(self, features: Array) -> Array:
        """z̄, the gated activation averaged over the checkpoints, [n, len(features)]."""
        return (self.pre[:, features] + self.post[:, features]).toarray().astype(float) / 2

    def change(self, features: Array) -> Array:
        return (self.post[:, features] - self.pre[:, features]).toarray().astype(float)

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

    @cached_property
    def context(self) -> Codes:
        return Codes(self.saes.context, self.states.context_pre, self.states.context_post)

    @cached_property
    def answer(self) -> Codes:
        return Codes(self.saes.answer, self.states.answer_pre, self.states.answer_post)

    def answer_sd(self, features: Array) -> Array:
        """The sd of answer features' preactivations, pooled within the checkpoints."""
        values = [self.saes.answer.preactivations(self.states.answer(c), features) for c in CHECKPOINTS]
        return np.sqrt(np.mean([v.var(0, dtype=float) for v in values], axis=0))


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
