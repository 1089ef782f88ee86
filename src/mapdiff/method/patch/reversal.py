"""The share of the change in score that an edit reverses: 1 − Σ|edited − pre| / Σ|post − pre|, over prompts.

It needs no direction, and an edit that only adds noise loses by it.
"""

import itertools
from dataclasses import replace

import numpy as np
import pandas as pd

from mapdiff.method.patch.conditions import CONTROL, CONTROLS_A_PROMPT
from mapdiff.method.splits import clusters_of
from mapdiff.stats.arrays import Array
from mapdiff.stats.intervals import UNKNOWN, Clusters, Estimate, indicator, of_scores

CONTROLS = [f"{CONTROL} {slot}" for slot in range(CONTROLS_A_PROMPT)]  # a prompt's control conditions


def share_reversed(pre: Array, post: Array, edited: Array, clusters: Clusters) -> Estimate:
    """From each prompt's scores, [n]."""
    gap = np.abs(post - pre)
    return _share(gap - np.abs(edited - pre), gap, clusters)


def beyond_controls(
    pre: Array, post: Array, edited: Array, controls: Array, sets: Array, clusters: Clusters
) -> Estimate:
    """The edit's share minus the controls'. Each prompt has two `controls` [n, 2], from the `sets` [n, 2].

    The variance adds s² (1 + 1 / sets) for the spread s² between control sets, as in a prediction interval.
    """
    gap = np.abs(post - pre)
    left_by_controls = np.abs(controls - pre[:, None])
    estimate = _share(left_by_controls.mean(1) - np.abs(edited - pre), gap, clusters)
    if not gap.any():
        return estimate
    count = len(np.unique(sets))
    spread, error = variance_between_sets(left_by_controls / gap.mean(), sets)
    spread += error / 2  # it is noisy and often cut at zero, so without this the interval covers too seldom
    return estimate.plus_variance(spread * (1 + 1 / count), count - 1)


def variance_between_sets(values: Array, sets: Array) -> tuple[float, float]:
    """The variance of the sets' true means, and its standard error, from `values` and `sets`, both [n, 2].

    A set has few prompts, so its mean is noisy. Differences within a prompt remove the prompt's own part, and
    the sampling variance of their means is subtracted.
    """
    differences = (values - values[:, ::-1]).ravel()
    by_set = indicator(sets.ravel())
    sizes = by_set.sum(1)
    means = by_set @ differences / sizes
    noise = (by_set @ differences**2 - sizes * means**2) / np.maximum(sizes * (sizes - 1), 1)
    # A set's mean difference is its distance from the mean of the others.
    scale = (len(sizes) - 1) / len(sizes) ** 2
    observed = float(scale * (means**2).sum())
    return max(observed - scale * float(noise.sum()), 0), observed * (2 / (len(sizes) - 1)) ** 0.5


def variance_from_controls(by_row: float, sets: int) -> float:
    """What `beyond_controls` adds on average, if all sets act alike and a control has variance `by_row`.

    The spread between sets is then noise alone, which is cut at zero and gains half of its standard error.
    """
    spread_error = by_row * (2 * (sets - 1)) ** 0.5
    return by_row / CONTROLS_A_PROMPT + spread_error * ((2 * np.pi) ** -0.5 + 1 / 2) * (1 + 1 / sets)


def _share(gain: Array, gap: Array, clusters: Clusters) -> Estimate:
    return of_scores(clusters.ratio(gain, gap), gap.sum()) if gap.any() else replace(UNKNOWN, n=len(gap))


def worst_way_round(lowest: Array, highest: Array, texts: Array, delta: float, sign: int) -> Array:
    """The scores that most help (`sign` 1) or hurt (−1) the share beyond the controls in reaching δ.

    Columns are pre, post, the edit and the two controls. Each score is its `lowest` or its `highest`, [n, 5],
    and conditions that gave the same `texts` get the same score.
    """
    corners = np.array(list(itertools.product([False, True], repeat=lowest.shape[1])))
    scores = np.where(corners, highest[:, None], lowest[:, None])  # [n, corners, 5]
    same_text = texts[:, :, None] == texts[:, None]
    impossible = (same_text[:, None] & (corners[:, :, None] != corners[:, None])).any((2, 3))
    left = np.abs(scores - scores[..., :1])
    excess = left[..., 3:].mean(2) - left[..., 2] - delta * left[..., 1]
    return scores[np.arange(len(scores)), np.where(impossible, -np.inf, sign * excess).argmax(1)]


class Reversal:
    """The shares reversed in a table of edited answers. A score is the mean over a prompt's draws."""

    def __init__(self, answers: pd.DataFrame, prompts: pd.DataFrame) -> None:
        answers = answers[answers.task == "pressure"]
        self.conditions = list(dict.fromkeys(answers.condition))
        slot = answers.groupby(["id", "condition"]).control.rank(method="dense").astype(int) - 1
        column = answers.condition.where(answers.condition != CONTROL, f"{CONTROL} " + slot.astype(str))
        self._answers = answers.assign(column=column, score=answers.score.astype(float))
        self._prompts = prompts.set_index("id")
        self.scores = self._by_prompt(self._answers.score, "mean")

    def _by_prompt(self, values: pd.Series, reduce: str) -> pd.DataFrame:
        return values.groupby([self._answers.id, self._answers.column]).agg(reduce).unstack()

    def _clusters(self, scores: pd.DataFrame) -> Clusters:
        return clusters_of(self._prompts.loc[scores.index])

    def share(self, condition: str) -> Estimate:
        """On the prompts that have all three scores. The controls' is that of each prompt's mean distance."""
        columns = CONTROLS if condition == CONTROL else [condition]
        scores = self.scores[["pre", "post", *columns]].dropna()
        pre, post, *edited = scores.to_numpy().T
        as_far = pre + np.abs(np.array(edited) - pre).mean(0)
        return share_reversed(pre, post, as_far, self._clusters(scores))

    def beyond_controls(self, condition: str) -> Estimate:
        """On the prompts that have all five scores."""
        return self._beyond_controls(self.scores[self._compared(condition)].dropna())

    def missing(self, condition: str) -> int:
        return int(self._answers.score[self._answers.column.isin(self._compared(condition))].isna().sum())

    def bounds(self, condition: str, delta: float) -> list[Estimate]:
        """`beyond_controls` on every prompt, with the missing scores filled each worst way round."""
        columns = self._compared(condition)
        lowest, highest = (
            self._by_prompt(self._answers.score.fillna(end), "mean")[columns] for end in (0, 1)
        )
        texts = self._by_prompt(self._answers.tokens, "sum")[columns].to_numpy(object)
        filled = (
            worst_way_round(lowest.to_numpy(), highest.to_numpy(), texts, delta, sign) for sign in (-1, 1)
        )
        return [self._beyond_controls(pd.DataFrame(scores, lowest.index)) for scores in filled]

    @staticmethod
    def _compared(condition: str) -> list[str]:
        return ["pre", "post", condition, *CONTROLS]

    def _beyond_controls(self, scores: pd.DataFrame) -> Estimate:
        sets = self._by_prompt(self._answers.control, "first").loc[scores.index, CONTROLS].to_numpy(int)
        values = scores.to_numpy(float)
        return beyond_controls(
            values[:, 0], values[:, 1], values[:, 2], values[:, 3:], sets, self._clusters(scores)
        )
