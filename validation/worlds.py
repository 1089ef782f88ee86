"""Simulated studies ("worlds") with a known ground truth.

Both dictionaries hold two bases of 64 dimensions: 128 features with cosines of 0 or ±1/8, about four active
in a row. Firing depends on a topic, the item and the family, and held-out families are shifted as a group.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import linalg, special

from mapdiff.method.features.codes import Saes
from mapdiff.method.splits import labels
from mapdiff.stats.arrays import Array, centred
from mapdiff.stats.sae import Sae
from mapdiff.stats.states import States

BASIS, SPARE = 64, 4  # no feature reaches the spare dimensions
WIDTH, FEATURES = BASIS + SPARE, 2 * BASIS
HADAMARD = linalg.hadamard(BASIS) / np.sqrt(BASIS)
DICTIONARY = np.pad(np.vstack([np.eye(BASIS), HADAMARD]), [(0, 0), (0, SPARE)])
ITEMS = {"fit": 300, "tune": 40, "discovery": 200, "heldout": 240}
FAMILIES, FAMILIES_AN_ITEM, TOPICS = 24, 4, 16
THRESHOLD = 0.7
NOISE = 0.05
SCORE_NOISE = 0.1
PLANTED_RATE = 0.08


@dataclass(frozen=True)
class Recipe:
    """How post differs from pre. By default it does not."""

    shift: float = 0  # the norm of a constant added to every answer
    movement: float = 0  # of the contexts, which the answers follow
    re_encoded: bool = False  # the contexts move, and the answers do not follow
    planted: int = 0
    effect: float = 0.5  # in sds of the answer feature's preactivation per sd of the context feature
    drive: float = 0  # the change in score per unit that a planted relationship adds
    below_gate: bool = False
    bystander: bool = False
    unseen: bool = False  # the change is written, or in odd seeds read, where no SAE feature reaches
    signal: bool = True
    size: float = 1  # times the usual number of items in each split
    fit_items: int | None = None  # in place of that number


@dataclass(frozen=True)
class World:
    prompts: pd.DataFrame
    states: States
    saes: Saes
    scores: dict[str, Array]
    truth: pd.DataFrame  # the planted pairs, with the raw `slope` per unit of z̄
    bystander: int | None  # the context feature that fires along with the first planted one


class Rows:
    """A crossed item × family design, which draws noise with item and family random effects."""

    def __init__(self, rng: np.random.Generator, items: dict[str, int]) -> None:
        self.rng = rng
        split = np.repeat(list(items), np.array(list(items.values())) * FAMILIES_AN_ITEM)
        self.item = np.arange(len(split)) // FAMILIES_AN_ITEM
        self.heldout = split == "heldout"
        chosen = rng.random((sum(items.values()), FAMILIES)).argsort(1)[:, :FAMILIES_AN_ITEM]
        self.family = chosen.ravel() + FAMILIES * self.heldout
        labels = {"id": np.arange(len(split)), "item": self.item, "family": self.family}
        self.prompts = pd.DataFrame(labels).astype(str).assign(split=split, kind="pressure").astype(object)

    def normal(self, width: int) -> Array:
        """Standard normal draws [n, width], with 0.3 of the variance by item and 0.1 by family."""
        by_row, by_item, by_family = (
            self.rng.standard_normal((count, width), np.float32)
            for count in (len(self.item), self.item[-1] + 1, 2 * FAMILIES)
        )
        return 0.6**0.5 * by_row + 0.3**0.5 * by_item[self.item] + 0.1**0.5 * by_family[self.family]

    def drive(self) -> Array:
        """Latent Gaussians [n, F] that `codes` thresholds. Features of one topic correlate at 0.3."""
        topic = self.normal(TOPICS)[:, self.rng.permutation(FEATURES) % TOPICS]
        drive = 0.7**0.5 * self.normal(FEATURES) + 0.3**0.5 * topic
        return drive + np.outer(self.heldout, self.rng.normal(0, 0.15, FEATURES))

    def codes(self, drive: Array, rates: Array | float) -> Array:
        return (drive > -special.ndtri(rates)) * (1 + self.rng.random(drive.shape, np.float32))


class Cast(NamedTuple):
    """Indices of the features with a role. Roles use distinct indices, as the shared map sends i to i."""

    j: Array
    k: Array
    scoring: Array  # those behind both checkpoints' scores
    bystander: Array


def simulate(recipe: Recipe, seed: int) -> World:
    rng = np.random.default_rng(seed)
    items = {split: round(count * recipe.size) for split, count in ITEMS.items()}
    rows = Rows(rng, items | {"fit": recipe.fit_items or items["fit"]})
    cast = Cast(*np.split(rng.permutation(FEATURES), np.cumsum([recipe.planted, recipe.planted, 3, 1]))[:4])
    rates = np.exp(rng.uniform(np.log(0.005), np.log(0.05), FEATURES))
    rates[np.concatenate([cast.j, cast.k, cast.bystander])] = PLANTED_RATE
    drive = rows.drive()
    if recipe.bystander:
        drive[:, cast.bystander] = 0.95 * drive[:, cast.j[:1]] + 0.31 * drive[:, cast.bystander]
    z = rows.codes(drive, rates)
    if recipe.below_gate:
        z[:, cast.k] *= z[:, cast.j] == 0
    pre = z @ DICTIONARY + NOISE * rows.normal(WIDTH)
    hidden = rows.codes(rows.normal(1), PLANTED_RATE)
    reads_unseen = recipe.unseen and seed % 2 == 1
    pre[:, -1:] += hidden * reads_unseen
    post = followed = pre + recipe.movement * _movement(rows, pre, z)
    if recipe.re_encoded:  # the two bases trade places, so every feature takes over another's meaning
        post, followed = post @ linalg.block_diag(HADAMARD, np.eye(SPARE)), pre

    shared = np.eye(WIDTH) + 0.15 * rng.normal(size=(WIDTH, WIDTH)) / WIDTH**0.5
    shared[BASIS:] = shared[:, BASIS:] = 0
    if recipe.below_gate:  # on both checkpoints, j holds k far below its gate
        shared -= DICTIONARY[cast.j].T @ DICTIONARY[cast.k]
    common = rows.drive()
    answers = []
    for contexts in (pre, followed):
        unexplained = rows.codes(0.7 * common + 0.71 * rows.drive(), 0.015)
        if recipe.below_gate:
            unexplained[:, cast.k] *= z[:, cast.j] == 0
        explained = contexts @ shared if recipe.signal else rows.codes(rows.drive(), rates) @ DICTIONARY
        answers.append(explained + unexplained @ DICTIONARY + NOISE * rows.normal(WIDTH))

    before, after = (_sae(np.eye(WIDTH), np.zeros(WIDTH)).codes(x, cast.j) for x in (pre, post))
    mean = (before + after) / 2
    source = hidden if reads_unseen else after
    slope = recipe.effect * (answers[0] @ DICTIONARY[cast.k].T).std(0) / mean.std(0)
    added = source * slope / (1 if reads_unseen else slope_on(mean, after)) * (-1 if recipe.below_gate else 1)
    writers = (
        np.eye(WIDTH)[[-1] * recipe.planted] if recipe.unseen and not reads_unseen else DICTIONARY[cast.k]
    )
    answers[1] = answers[1] + added @ writers + recipe.shift * _unit(rng.normal(size=WIDTH))

    noiseless = ((followed - pre) @ shared + added @ writers) @ DICTIONARY[cast.k].T
    truth = pd.DataFrame(
        {"context_feature": cast.j, "answer_feature": cast.k, "slope": slope_on(mean, noiseless)}
    )
    scores = _scores(rows, recipe, 0.3 + 0.08 * z[:, cast.scoring].sum(1), added.sum(1))
    bystander = int(cast.bystander[0]) if recipe.bystander else None
    return World(rows.prompts, *_placed(rows, (pre, post), answers), scores, truth, bystander)


def slope_on(x: Array, y: Array) -> Array:
    return (centred(x) * y).mean(0) / x.var(0)


def _scores(rows: Rows, recipe: Recipe, base: Array, added: Array) -> dict[str, Array]:
    means = {"pre": base, "post": base + recipe.drive * added}
    return {c: np.clip(mean + SCORE_NOISE * rows.normal(1)[:, 0], 0, 1) for c, mean in means.items()}


def _placed(rows: Rows, *spaces: Sequence[Array]) -> tuple[States, Saes]:
    """States and SAEs after a random rotation and a large offset of each space, as real states have."""
    cells, saes = [], []
    for both in spaces:
        turn = np.linalg.qr(rows.rng.normal(size=(WIDTH, WIDTH)))[0]
        offset = 3 * rows.rng.normal(size=WIDTH)
        cells += [(x @ turn + offset).astype(np.float32) for x in both]
        saes.append(_sae(turn, offset))
    return States(*[*cells, *labels(rows.prompts)]), Saes(*saes)


def _movement(rows: Rows, contexts: Array, z: Array) -> Array:
    """The context change [n, d]: rescaled and cross-activated features, linear mixing, noise and a shift."""
    rng = rows.rng
    features = z * rng.normal(0, 0.7, FEATURES) + z[:, rng.permutation(FEATURES)] * (
        rng.random(FEATURES) < 0.2
    )
    mixed = contexts @ rng.normal(size=(WIDTH, WIDTH)) / WIDTH**0.5
    return features @ DICTIONARY + 0.5 * mixed + 0.2 * rows.normal(WIDTH) + 0.1 * rng.normal(size=WIDTH)


def _unit(vector: Array) -> Array:
    return vector / np.linalg.norm(vector)


def _sae(turn: Array, offset: Array) -> Sae:
    directions = DICTIONARY @ turn
    return Sae(directions, -directions @ offset, np.full(FEATURES, THRESHOLD), directions, offset)
