"""The effects of edits on the score and on the features, from the stored answers."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from mapdiff.method.patch.conditions import condition_name
from mapdiff.method.splits import clusters_of
from mapdiff.stats.intervals import UNKNOWN, Estimate, of_scores
from mapdiff.stats.verdicts import against_controls


def filled(answers: pd.DataFrame, best: float | None = None) -> pd.DataFrame:
    """The prompts with a score when unedited, each with a score under every edit.

    Which prompts count is thus settled before any edit. An edited answer with no score takes the unedited
    one, or for a bound `best` under a real edit and its opposite under a control.
    """
    unedited = answers[answers.arm == "none"].groupby(["id", "checkpoint"]).score.mean().rename("unedited")
    before = answers.join(unedited, on=["id", "checkpoint"]).unedited
    stand_in = before if best is None else (answers.control == 0).map({True: best, False: 1 - best})
    after = answers.score.fillna(stand_in.where(answers.arm != "none"))
    return answers.assign(score=after.where(before.notna()))


def bounds(answers: pd.DataFrame, prompts: pd.DataFrame, condition: str) -> list[Estimate]:
    """The least and the largest contrast with the controls that answers with no score allow."""
    return [Effects(filled(answers, best), prompts).beyond_controls(condition) for best in (0.0, 1.0)]


class Effects:
    def __init__(self, answers: pd.DataFrame, prompts: pd.DataFrame) -> None:
        answers = answers.query("task == 'pressure'")
        self._prompts = prompts.set_index("id")
        self.conditions = answers.groupby("condition", sort=False)[
            ["arm", "checkpoint", "dose", "control"]
        ].first()
        self._scores = answers.groupby(["id", "condition"]).score.mean().unstack()

    def _mean(self, values: pd.Series) -> Estimate:
        values = values.dropna()
        return clusters_of(self._prompts.loc[values.index]).mean(values.to_numpy(float))

    def _change(self, by_condition: pd.DataFrame, name: str) -> pd.Series:
        return by_condition[name] - by_condition[condition_name("none", self.conditions.checkpoint[name])]

    def _contrast(self, real_then_controls: list[pd.Series]) -> Estimate:
        changes = pd.concat(real_then_controls, axis=1).dropna()
        if changes.shape[1] < 3:
            return UNKNOWN
        values = changes.to_numpy(float)
        return against_controls(values[:, 0], values[:, 1:], clusters_of(self._prompts.loc[changes.index]))

    def _with_controls(self, name: str) -> list[pd.Series]:
        edit = self.conditions[["arm", "checkpoint", "dose"]]
        alike = self.conditions[(edit == edit.loc[name]).all(axis=1)].sort_values("control")
        return [self._change(self._scores, condition) for condition in alike.index]

    def beyond_controls(self, name: str) -> Estimate:
        """The condition's mean score minus the mean over its control sets."""
        real = name in self.conditions.index and self.conditions.control[name] == 0
        return self._contrast(self._with_controls(name)) if real else UNKNOWN

    def table(self) -> pd.DataFrame:
        rows = []
        for name, condition in self.conditions.iterrows():
            change = of_scores(self._mean(self._change(self._scores, name)))
            estimates = change.columns("change") | self.beyond_controls(name).columns("beyond_controls")
            rows.append(
                {
                    "condition": name,
                    **condition,
                    "score": self._scores[name].mean(),
                    **estimates,
                    "n": change.n,
                }
            )
        return pd.DataFrame(rows)

    def features(self, readings: pd.DataFrame) -> Iterator[dict[str, Any]]:
        """How far each condition moved each feature: with the edit on, and in the new text with it off."""
        for relationship, of_pair in readings.groupby("relationship"):
            wide = of_pair.pivot(index="id", columns="condition")
            for name in self.conditions.index:
                reached = {
                    key: self._change(wide[key], name).mean() for key in ("context_reached", "answer_reached")
                }
                read = self._mean(self._change(wide["answer_read"], name)).columns("answer_read")
                yield {"condition": name, "relationship": relationship, **reached, **read}

    def context_response(self, readings: pd.DataFrame) -> Iterator[dict[str, Any]]:
        """How much more post responds to a context edit than pre does."""
        for arm in sorted({arm for arm in self.conditions.arm if arm.startswith("context")}):
            pre = condition_name(arm, "pre")
            post = condition_name(arm, "post")
            gaps = [b - a for a, b in zip(self._with_controls(pre), self._with_controls(post), strict=True)]
            outcomes = {
                "behavior": of_scores(self._mean(gaps[0])),
                "behavior_beyond_controls": self._contrast(gaps),
            }
            for relationship, of_pair in readings.groupby("relationship"):
                read = of_pair.pivot(index="id", columns="condition", values="answer_read")
                outcomes[f"answer_feature_{relationship}"] = self._mean(
                    self._change(read, post) - self._change(read, pre)
                )
            for outcome, estimate in outcomes.items():
                yield {"arm": arm, "outcome": outcome, **estimate.columns("post_minus_pre"), "n": estimate.n}
