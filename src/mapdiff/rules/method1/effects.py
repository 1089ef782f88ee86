"""The effects of the intervention's edits, from the stored answers."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from mapdiff.maths.intervals import UNKNOWN, Estimate, of_scores
from mapdiff.maths.verdicts import against_controls
from mapdiff.plan.analysis import Intervention
from mapdiff.rules.method1.behavior import clusters_of


def condition_name(arm: str, checkpoint: str, dose: float = 1, control: int = 0) -> str:
    return f"{arm} in {checkpoint}" + f" x{dose:g}" * (dose != 1) + f", control {control}" * (control > 0)


UNEDITED, ZERO, UNDO = (condition_name(arm, "post") for arm in ("none", "zero", "undo"))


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
        both = pd.concat(real_then_controls, axis=1).dropna()
        if both.shape[1] < 3:
            return UNKNOWN
        values = both.to_numpy(float)
        return against_controls(values[:, 0], values[:, 1:], clusters_of(self._prompts.loc[both.index]))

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
        for relationship, own in readings.groupby("relationship"):
            wide = own.pivot(index="id", columns="condition")
            for name in self.conditions.index:
                reached = {
                    key: self._change(wide[key], name).mean() for key in ("context_reached", "answer_reached")
                }
                read = self._mean(self._change(wide["answer_read"], name)).columns("answer_read")
                yield {"condition": name, "relationship": relationship, **reached, **read}

    def context_response(self, readings: pd.DataFrame) -> Iterator[dict[str, Any]]:
        """How much more post responds to a context edit than pre does."""
        for arm in sorted({arm for arm in self.conditions.arm if arm.startswith("context")}):
            pre, post = condition_name(arm, "pre"), condition_name(arm, "post")
            gaps = [b - a for a, b in zip(self._with_controls(pre), self._with_controls(post), strict=True)]
            outcomes = {
                "behavior": of_scores(self._mean(gaps[0])),
                "behavior_beyond_controls": self._contrast(gaps),
            }
            for relationship, own in readings.groupby("relationship"):
                read = own.pivot(index="id", columns="condition", values="answer_read")
                outcomes[f"answer_feature_{relationship}"] = self._mean(
                    self._change(read, post) - self._change(read, pre)
                )
            for outcome, estimate in outcomes.items():
                yield {"arm": arm, "outcome": outcome, **estimate.columns("post_minus_pre"), "n": estimate.n}


def ordinary_tasks(
    answers: pd.DataFrame, fixed: pd.DataFrame, how: Intervention, edit: str = UNDO
) -> pd.DataFrame:
    """The damage that the condition `edit` does, and the two checks that must hold exactly."""
    before, zero, after = (answers[answers.condition == name] for name in (UNEDITED, ZERO, edit))
    if after.empty:
        return pd.DataFrame()
    fixed = fixed.set_index("measure")
    accuracy, length, empty, repeating = (
        np.array([before[key].mean(), after[key].mean()], float)
        for key in ("correct", "length", "empty", "repeating")
    )
    loss, own, drift = (fixed.loc[name].to_numpy() for name in ("loss", "pre_answer_loss", "state_drift"))
    same = zero.merge(before, on=["id", "draw"])
    differing = np.array([0, (same.tokens_x != same.tokens_y).mean()])
    checks = {
        "accuracy": (*accuracy, -np.diff(accuracy)[0], how.accuracy_margin.value),
        "unrelated_text_loss": (*loss, np.diff(loss)[0], how.likelihood_margin.value),
        "pre_answer_loss": (*own, np.diff(own)[0], how.likelihood_margin.value),
        "length": (*length, abs(np.diff(length)[0]) / max(length[0], 1), how.length_margin.value),
        "empty": (*empty, np.diff(empty)[0], how.degenerate_margin.value),
        "repeating": (*repeating, np.diff(repeating)[0], how.degenerate_margin.value),
        "zero_dose_changes_nothing": (*differing, differing[1], 0),
        "fixed_text_states_unchanged": (*drift, drift[1], 0),
    }
    table = pd.DataFrame(
        [(k, *v) for k, v in checks.items()], columns=["check", "unedited", "edited", "damage", "margin"]
    )
    status = np.select([table.damage.isna(), table.damage <= table.margin], ["not_run", "pass"], "fail")
    return table.assign(status=status)
