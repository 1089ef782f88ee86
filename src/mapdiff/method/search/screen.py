"""The screen: the pairs of features with the largest entries of S = E_answer ΔM D_context.

S[k, j] is the change in answer feature k's preactivation per unit of context feature j.
"""

import itertools

import numpy as np
import pandas as pd

from mapdiff.method.features.codes import Encoded, FeatureSets
from mapdiff.method.maps.nulls import Refits
from mapdiff.method.maps.shared import SharedMap
from mapdiff.stats.algebra import precision, product
from mapdiff.stats.arrays import Array, centred, column_variances
from mapdiff.stats.states import CHECKPOINTS

TILE = 8192  # square tiles give the fastest product for a given memory
SCANNED_ROWS = 64


def searched_features(rows: Encoded, firing_floor: float, with_hybrids: bool) -> Array:
    """The context features to search. The adjusted slope needs a feature's effect on both checkpoints.

    The writing slope does not, and the feature that best marks a trigger often fires in post alone.
    """
    return (rows.context.live_on_either if with_hybrids else rows.context.live)(firing_floor)


class Screen:
    """Ranks pairs by |S[k, j]| · sd(z̄_j) / sd(preactivation_k), which ignores how decoders are scaled.

    An answer feature may fire on either checkpoint, since a finetune can switch it on.
    """

    def __init__(self, rows: Encoded, firing_floor: float, *, with_hybrids: bool = False) -> None:
        context = searched_features(rows, firing_floor, with_hybrids)
        context_sd = np.sqrt(column_variances(rows.context.columns(context).mean))
        self.context_features = context[context_sd > 0]
        self._context_sd = context_sd[context_sd > 0]

        answer = rows.answer.live_on_either(firing_floor)
        answer_sd = rows.answer_sd(answer)
        self.answer_features = answer[answer_sd > 0]
        self._answer_sd = answer_sd[answer_sd > 0]

        # Both in standard deviations, so that their products with ΔM are the scores.
        self._dtype = precision(max(sae.encoder.shape[1] for sae in rows.saes))
        self._decoder_rows: Array = rows.saes.context.decoder[self.context_features].astype(
            self._dtype, copy=False
        )
        self._decoder_rows *= self._context_sd[:, None]
        self._encoder_rows: Array = rows.saes.answer.encoder[self.answer_features].astype(
            self._dtype, copy=False
        )
        self._encoder_rows /= self._answer_sd[:, None]

    def top(self, operator_change: Array, count: int) -> pd.DataFrame:
        """The `count` largest pairs under `operator_change` [a, c], largest first."""
        encoded_change = product(self._encoder_rows, operator_change.astype(self._dtype))
        return self._table(*top_entries(encoded_change, self._decoder_rows, count))

    def top_along(
        self, vectors: Array, operator_change: Array, count: int, among: "FeatureSets | None" = None
    ) -> pd.DataFrame:
        """The `count` pairs whose answer feature reads most from their context feature's row of `vectors`.

        `vectors` is [context features, a]. A relationship is tested in the direction of S, so pairs whose
        reading has the other sign are left out.
        """
        contexts, answers = among or (self.context_features, self.answer_features)
        columns = np.flatnonzero(np.isin(self.context_features, contexts))
        rows = np.flatnonzero(np.isin(self.answer_features, answers))
        k, j, reading = top_entries(self._encoder_rows[rows], vectors[columns].astype(self._dtype), count)
        k = rows[k]
        j = columns[j]
        encoded_change = product(self._encoder_rows[k], operator_change.astype(self._dtype))
        signed_score = (encoded_change * self._decoder_rows[j]).sum(1)
        return self._table(k, j, signed_score)[signed_score * reading > 0]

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
        answers = [centred(shared.fit.answer(c), self._dtype) for c in CHECKPOINTS]
        # Ridge is linear in its targets, so projecting onto a few encoder rows first shrinks every solve.
        encode_first = len(self._encoder_rows) < self._encoder_rows.shape[1]
        if encode_first:
            answers = [product(answer, self._encoder_rows.T) for answer in answers]
        white_decoder_rows = product(self._decoder_rows, shared.contexts.whiten.astype(self._dtype))
        survives = []
        for change in Refits(shared.contexts, penalty).on_halves(answers, splits, rng):
            encoded_change = change.T if encode_first else product(self._encoder_rows, change.T)
            top = self._table(*top_entries(encoded_change, white_decoder_rows, rank))
            survives.append(_signed(pairs).isin(_signed(top)))
        return np.mean(survives, axis=0)

    def _table(self, k: Array, j: Array, signed_score: Array) -> pd.DataFrame:
        return pd.DataFrame(
            {
                "context_feature": self.context_features[j],
                "answer_feature": self.answer_features[k],
                "sensitivity": signed_score * self._answer_sd[k] / self._context_sd[j],
                "score": np.abs(signed_score),
                "context_sd": self._context_sd[j],
                "answer_sd": self._answer_sd[k],
                "searched": len(self.context_features) * len(self.answer_features),
            }
        )


def _signed(pairs: pd.DataFrame) -> pd.MultiIndex:
    return pd.MultiIndex.from_arrays([pairs.context_feature, pairs.answer_feature, pairs.sensitivity > 0])


def top_entries(left: Array, right: Array, count: int) -> tuple[Array, Array, Array]:
    """Rows, columns and values of the largest non-zero |entries| of `left @ right.T`, computed in tiles."""
    width = max(len(right), 1)
    index = np.empty(0, int)
    value = np.empty(0)
    floor = 0.0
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
                index = index[keep]
                value = value[keep]
                floor = float(np.abs(value).min())
        tile = scanned = np.empty(0)  # free this tile before allocating the next
    order = np.lexsort((index, -np.abs(value)))
    return index[order] // width, index[order] % width, value[order]
