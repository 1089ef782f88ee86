"""Screening S = E ΔM D for the pairs of features that changed most."""

import numpy as np
import pandas as pd

from mapdiff.maths.arrays import Array
from mapdiff.maths.features import Encoded
from mapdiff.maths.maps import MapPair
from mapdiff.maths.states import States

BLOCK_ENTRIES = 2**24


class Screen:
    """Ranks pairs by |S[k, j]| · sd(z̄_j) / sd(preactivation_k), which ignores how decoders are scaled."""

    def __init__(self, rows: Encoded, firing_floor: float) -> None:
        context, answer = rows.context.live(firing_floor), rows.answer.live_on_either(firing_floor)
        context_sd, answer_sd = rows.context.mean(context).std(0), rows.answer_sd(answer)
        self.context_features, self._context_sd = context[context_sd > 0], context_sd[context_sd > 0]
        self.answer_features, self._answer_sd = answer[answer_sd > 0], answer_sd[answer_sd > 0]
        self._writers = rows.saes.context.decoder[self.context_features] * self._context_sd[:, None]
        self._readers = rows.saes.answer.encoder[self.answer_features] / self._answer_sd[:, None]

    def top(self, change: Array, count: int) -> pd.DataFrame:
        """The `count` largest pairs under the operator change `change` [a, c], largest first."""
        k, j, score = top_entries(self._readers @ change, self._writers, count)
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
        maps: MapPair,
        fit: States,
        splits: int,
        rank: int,
        rng: np.random.Generator,
    ) -> Array:
        """The share of refits on half of the items in which each pair keeps its sign and a top `rank`."""
        by_item, kept = fit.clusters.items, []
        for _ in range(splits):
            half = by_item.T @ (rng.permutation(by_item.shape[0]) % 2) > 0
            for rows in (half, ~half):
                top = self.top(maps.refit(fit.take(rows), float(rows.mean())).operator_change, rank)
                kept.append(_signed(pairs).isin(_signed(top)))
        return np.mean(kept, axis=0)


def _signed(pairs: pd.DataFrame) -> pd.MultiIndex:
    return pd.MultiIndex.from_arrays([pairs.context_feature, pairs.answer_feature, pairs.sensitivity > 0])


def top_entries(left: Array, right: Array, count: int) -> tuple[Array, Array, Array]:
    """Rows, columns and values of the largest non-zero |entries| of `left @ right.T`, computed in blocks."""
    width = max(len(right), 1)
    step = max(BLOCK_ENTRIES // width, 1)
    index, value = np.empty(0, int), np.empty(0)
    for start in range(0, len(left), step):
        block = (left[start : start + step] @ right.T).ravel()
        floor = np.abs(value).min() if len(value) == count else 0
        found = np.flatnonzero(np.abs(block) > floor)
        index, value = np.append(index, found + start * width), np.append(value, block[found])
        if len(value) > count:
            keep = np.argpartition(-np.abs(value), count)[:count]
            index, value = index[keep], value[keep]
    order = np.lexsort((index, -np.abs(value)))
    return index[order] // width, index[order] % width, value[order]
