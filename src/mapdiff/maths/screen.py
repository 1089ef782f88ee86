"""Screening: find the (context feature, answer feature) pairs with the largest entries of S = E ΔM D."""

import itertools

import numpy as np
import pandas as pd

from mapdiff.maths.algebra import precision, product
from mapdiff.maths.arrays import Array, centred, column_variances
from mapdiff.maths.features import Encoded
from mapdiff.maths.refits import Refits
from mapdiff.maths.shared_map import SharedMap
from mapdiff.maths.states import CHECKPOINTS

TILE = 8192  # square tiles give the fastest product for a given memory
SCANNED_ROWS = 64


class Screen:
    """Ranks pairs by |S[k, j]| · sd(z̄_j) / sd(preactivation_k), which ignores how decoders are scaled."""

    def __init__(self, rows: Encoded, firing_floor: float) -> None:
        context, answer = rows.context.live(firing_floor), rows.answer.live_on_either(firing_floor)
        context_sd = np.sqrt(column_variances(rows.context.columns(context).mean))
        answer_sd = rows.answer_sd(answer)
        self.context_features, self._context_sd = context[context_sd > 0], context_sd[context_sd > 0]
        self.answer_features, self._answer_sd = answer[answer_sd > 0], answer_sd[answer_sd > 0]
        self._dtype = precision(max(sae.encoder.shape[1] for sae in rows.saes))
        self._writers: Array = rows.saes.context.decoder[self.context_features].astype(
            self._dtype, copy=False
        )
        self._readers: Array = rows.saes.answer.encoder[self.answer_features].astype(self._dtype, copy=False)
        self._writers *= self._context_sd[:, None]
        self._readers /= self._answer_sd[:, None]

    def top(self, change: Array, count: int) -> pd.DataFrame:
        """The `count` largest pairs under the operator change `change` [a, c], largest first."""
        return self._top(product(self._readers, change.astype(self._dtype)), self._writers, count)

    def top_along(
        self, vectors: Array, change: Array, count: int, among: tuple[Array, Array] | None = None
    ) -> pd.DataFrame:
        """The `count` pairs whose answer feature reads most from their context feature's row of `vectors`.

        `vectors` is [context features, a], and `among` limits both kinds of feature. A relationship is tested
        in the direction of S, so pairs whose reading has the other sign are left out.
        """
        every = self.context_features, self.answer_features
        columns, rows = (np.flatnonzero(np.isin(a, b)) for a, b in zip(every, among or every, strict=True))
        k, j, read = top_entries(self._readers[rows], vectors[columns].astype(self._dtype), count)
        k, j = rows[k], columns[j]
        score = (product(self._readers[k], change.astype(self._dtype)) * self._writers[j]).sum(1)
        return self._table(k, j, score)[score * read > 0]

    def _top(self, left: Array, right: Array, count: int) -> pd.DataFrame:
        return self._table(*top_entries(left, right, count))

    def _table(self, k: Array, j: Array, score: Array) -> pd.DataFrame:
        return pd.DataFrame(
            {
                "context_feature": self.context_features[j],
                "answer_feature": self.answer_features[k],
                "sensitivity": score * self._answer_sd[k] / self._context_sd[j],
                "score": np.abs(score),
                "context_sd": self._context_sd[j],
                "answer_sd": self._answer_sd[k],
                "searched": len(self.context_features) * len(self.answer_features),
            }
        )

    def stability(
        self,
        pairs: pd.DataFrame,
        shared: SharedMap,
        penalty: float,
        splits: int,
        rank: int,
        rng: np.random.Generator,
    ) -> Array:
        """The share [R] of split-half refits in which each pair keeps its sign and is in the top `rank`."""
        contexts, readers = shared.contexts, self._readers
        answers = [centred(shared.fit.answer(c), self._dtype) for c in CHECKPOINTS]
        # Ridge is linear in its targets, so projecting onto a few encoder rows first shrinks every solve.
        if early := len(readers) < readers.shape[1]:
            answers = [product(own, readers.T) for own in answers]
        refits, writers = (
            Refits(contexts, penalty),
            product(self._writers, contexts.whiten.astype(self._dtype)),
        )
        kept = []
        for change in refits.on_halves(answers, splits, rng):
            top = self._top(change.T if early else product(readers, change.T), writers, rank)
            kept.append(_signed(pairs).isin(_signed(top)))
        return np.mean(kept, axis=0)


def _signed(pairs: pd.DataFrame) -> pd.MultiIndex:
    return pd.MultiIndex.from_arrays([pairs.context_feature, pairs.answer_feature, pairs.sensitivity > 0])


def top_entries(left: Array, right: Array, count: int) -> tuple[Array, Array, Array]:
    """Rows, columns and values of the largest non-zero |entries| of `left @ right.T`, computed in tiles."""
    width = max(len(right), 1)
    index, value, floor = np.empty(0, int), np.empty(0), 0.0
    for top, first in itertools.product(range(0, len(left), TILE), range(0, len(right), TILE)):
        tile = product(left[top : top + TILE], right[first : first + TILE].T)
        # A few rows at a time, so that the running threshold rises early and few entries pass it.
        for start in range(0, len(tile), SCANNED_ROWS):
            scanned = tile[start : start + SCANNED_ROWS]
            row, column = np.divmod(np.flatnonzero(np.abs(scanned) > floor), tile.shape[1])
            index = np.append(index, (top + start + row) * width + first + column)
            value = np.append(value, scanned[row, column])
            if len(value) > count:
                keep = np.argpartition(-np.abs(value), count)[:count]
                index, value = index[keep], value[keep]
                floor = float(np.abs(value).min())
        tile = scanned = np.empty(0)  # free this tile before allocating the next
    order = np.lexsort((index, -np.abs(value)))
    return index[order] // width, index[order] % width, value[order]
