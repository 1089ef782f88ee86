"""ΔM's size and spectrum beside two nulls, by fast ridge refits. They decide no claim.

Each refit gives ΔM transposed, [rank, a], in the whitened coordinates of `WhitenedContexts`.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

import numpy as np
import pandas as pd

from mapdiff.method.maps.fit import MapPair, load_maps
from mapdiff.method.maps.shared import SharedMap, WhitenedContexts
from mapdiff.method.splits import load_split
from mapdiff.progress import track
from mapdiff.record.column_types import counts, finite, shares, table, text
from mapdiff.record.schemas import register
from mapdiff.runner.stage_run import StageRun
from mapdiff.stats.algebra import gram, product, solve, top_singular_values
from mapdiff.stats.arrays import Array, centred
from mapdiff.stats.states import CHECKPOINTS

OPERATOR_NULLS = "tables/operator_nulls.csv"
register(
    {
        OPERATOR_NULLS: table(
            "null rank",
            text("null", "swap", "shared_map"),
            counts("rank"),
            finite("observed null_low null_median null_high"),
            shares("p"),
        )
    }
)

SPECTRUM_RANKS = 10
# Under this share of the largest eigenvalue, a penalty could drown in float32's rounding.
SMALL_PENALTY = 1e-6

Sums = tuple[Array, Array]  # XᵀX and XᵀY
Draw = Callable[[np.random.Generator], Array]


def operator_nulls(run: StageRun) -> None:
    """The size (rank 0) and singular values of ΔM, against refits under each null."""
    maps = load_maps(run)
    shared = load_split(run, "fit").shared
    contexts = shared.contexts
    draws = run.plan.maps.null_draws
    observed = size_and_spectrum(in_white(maps, contexts), contexts)
    refits = Refits(contexts, maps.penalty)
    nulls = {
        "swap": refits.swapped([shared.fit.answer(c) for c in CHECKPOINTS]),
        "shared_map": refits.simulated(shared),
    }

    def refit(draw: int) -> dict[str, Array]:
        return {
            name: size_and_spectrum(null(run.rng(f"{name} {draw}")), contexts) for name, null in nulls.items()
        }

    shards = [run.shard(str(draw), partial(refit, draw)) for draw in track(range(draws), "refitting")]
    tables = []
    for name in nulls:
        drawn = np.stack([shard[name] for shard in shards])
        low, median, high = np.quantile(drawn, [0.025, 0.5, 0.975], axis=0)
        figures = {"observed": observed, "null_low": low, "null_median": median, "null_high": high}
        p = (1 + (drawn >= observed).sum(0)) / (1 + draws)
        tables.append(pd.DataFrame({"null": name, "rank": range(len(observed)), **figures, "p": p}))
    run.write_table(OPERATOR_NULLS, pd.concat(tables))


class Refits:
    """Refits of both maps at one penalty, on other rows or other answers, from sufficient statistics."""

    def __init__(self, contexts: WhitenedContexts, penalty: float) -> None:
        self._contexts = contexts
        self._by_item = contexts.clusters.items
        self._rows = contexts.with_intercept
        self._penalties = np.append(penalty / contexts.eigenvalues, 0)
        if penalty < SMALL_PENALTY * contexts.eigenvalues.max(initial=0):
            self._rows = self._rows.astype(float, copy=False)

    @property
    def _grams(self) -> list[Array]:
        return self._contexts.grams(np.ones(self._contexts.clusters.n, bool), self._rows.dtype)

    def _whole(self, answers: Sequence[Array]) -> list[Sums]:
        return [(xx, product(x.T, y)) for xx, x, y in zip(self._grams, self._rows, answers, strict=True)]

    def _part(self, answers: Sequence[Array], rows: Array, grams: Iterable[Array]) -> list[Sums]:
        by_checkpoint = zip(grams, self._rows, answers, strict=True)
        return [(xx, product(x[rows].T, y[rows])) for xx, x, y in by_checkpoint]

    def _change(self, sums: Sequence[Sums], share: float = 1) -> Array:
        pre, post = (solve(xx, share * self._penalties, xy)[:-1] for xx, xy in sums)
        post -= pre
        return post

    def on_halves(self, answers: Sequence[Array], splits: int, rng: np.random.Generator) -> Iterator[Array]:
        """ΔM on each half of `splits` random splits of the items, with the penalty scaled by its size."""
        whole = self._whole(answers)
        for _ in range(splits):
            half = self._by_item.T @ (rng.permutation(self._by_item.shape[0]) % 2) > 0
            part = self._part(answers, half, self._contexts.grams(half, self._rows.dtype))
            yield self._change(part, half.mean())
            yield self._change(list(map(_minus, whole, part)), 1 - half.mean())

    def swapped(self, answers: Sequence[Array]) -> Draw:
        """Sampler of ΔM under the swap null: pre and post are exchanged for a random half of the items.

        Answers are centred by checkpoint first, or a constant shift would become noise that hides a change.
        """
        answers = [centred(answer, self._rows.dtype) for answer in answers]
        pre, post = self._whole(answers)

        def draw(rng: np.random.Generator) -> Array:
            swap = self._by_item.T @ rng.integers(0, 2, self._by_item.shape[0]) > 0
            xx, xy = _minus(*self._part(answers, swap, (gram(x[swap]) for x in self._rows)))
            return self._change([(pre[0] - xx, pre[1] - xy), (post[0] + xx, post[1] + xy)])

        return draw

    def simulated(self, shared: SharedMap) -> Draw:
        """Sampler of ΔM under the shared-map null: the real contexts, with answers simulated from M₀."""
        simulate = shared.simulator(shared.fit)
        smoothers = [
            solve(xx, self._penalties, x.T)[:-1] for xx, x in zip(self._grams, self._rows, strict=True)
        ]

        def draw(rng: np.random.Generator) -> Array:
            states = simulate(rng)
            pre, post = map(product, smoothers, map(states.answer, CHECKPOINTS))
            return post - pre

        return draw


def _minus(left: Sums, right: Sums) -> Sums:
    return left[0] - right[0], left[1] - right[1]


def in_white(maps: MapPair, contexts: WhitenedContexts) -> Array:
    """The fitted ΔM in the refits' layout: transposed and whitened, [rank, a]."""
    unwhiten = contexts.whiten.T * contexts.eigenvalues[:, None] * contexts.scale**2
    return product(unwhiten, maps.operator_change.T).astype(contexts.white.dtype)


def size_and_spectrum(change: Array, contexts: WhitenedContexts) -> Array:
    """The root-mean-square norm of ΔM c over the fit contexts, then its top singular values on that scale."""
    size = np.sqrt(np.einsum("ra,ra->", change, change, dtype=float))
    top = top_singular_values(change, min(SPECTRUM_RANKS, change.shape[1]))
    return np.append(size, top) / np.sqrt(2 * contexts.clusters.n)
