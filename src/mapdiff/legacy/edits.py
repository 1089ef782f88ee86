"""The effects of the edits, and their damage to ordinary tasks, from the stored answers."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from mapdiff.legacy.behavior import swapped_scores
from mapdiff.legacy.estimators import Clusters, Estimate
from mapdiff.legacy.run import OldRun

UNEDITED = "none in post"
MARGINS = {
    "accuracy": "accuracy_margin",
    "unrelated_text_loss": "likelihood_margin",
    "pre_answer_loss": "likelihood_margin",
    "length": "length_margin",
    "empty": "degenerate_margin",
    "repeating": "degenerate_margin",
}


class Arm(NamedTuple):
    name: str
    claim: str
    complete_edit: str  # the arm that makes the whole change at the same site
    hybrid: str  # the ceiling that the swap gives
    hybrid_column: str
    answers: str
    fixed_text: str
    effects_table: str
    tasks_table: str

    @property
    def condition(self) -> str:
        return f"{self.name} in post"

    def direction(self, run: OldRun) -> int:
        """The sealed sign of a move toward pre."""
        return run.json("frozen/choices.json")[f"{self.name}_direction"]


UNDO = Arm(
    name="undo",
    claim="intervention",
    complete_edit="fixed_text_change",
    hybrid="pre_writer",
    hybrid_column="post_pre",
    answers="rows/intervention.parquet",
    fixed_text="rows/fixed_text.csv",
    effects_table="tables/intervention.csv",
    tasks_table="tables/ordinary_tasks.csv",
)
RESTORE = Arm(
    name="restore",
    claim="restore",
    complete_edit="whole_context",
    hybrid="pre_reader",
    hybrid_column="pre_post",
    answers="rows/restore.parquet",
    fixed_text="rows/restore_fixed_text.csv",
    effects_table="tables/restore.csv",
    tasks_table="tables/restore_tasks.csv",
)
ARMS = {1: (UNDO,), 2: (UNDO, RESTORE)}  # by method


def filled(answers: pd.DataFrame, bound: float | None = None) -> pd.DataFrame:
    """Method 2's rule for missing scores. Method 1 left their prompts out.

    A prompt counts if it has a score when unedited. An edited answer with no score takes the unedited one,
    or else `bound` under a real edit and its opposite under a control.
    """
    means = answers[answers.arm == "none"].groupby(["id", "checkpoint"]).score.mean().rename("unedited")
    unedited = answers.join(means, on=["id", "checkpoint"]).unedited
    stand_in = unedited if bound is None else (answers.control == 0).map({True: bound, False: 1 - bound})
    score = answers.score.fillna(stand_in.where(answers.arm != "none"))
    return answers.assign(score=score.where(unedited.notna()))


class Effects:
    """The change in score under each of an arm's conditions, on the pressure prompts."""

    def __init__(self, run: OldRun, arm: Arm, bound: float | None = None) -> None:
        answers = run.table(arm.answers)
        if run.method == 2:
            answers = filled(answers, bound)
        answers = answers.query("task == 'pressure'")
        by_condition = answers.groupby("condition", sort=False)
        self._conditions = by_condition[["arm", "checkpoint", "dose", "control"]].first()
        self._scores = answers.groupby(["id", "condition"]).score.mean().unstack()
        self._prompts = run.heldout.set_index("id")

    def _change(self, condition: str) -> pd.Series:
        return self._scores[condition] - self._scores[f"none in {self._conditions.checkpoint[condition]}"]

    def _mean(self, changes: pd.Series) -> Estimate:
        changes = changes.dropna()
        return Clusters(self._prompts.loc[changes.index]).mean(changes.to_numpy(float)).of_scores()

    def beyond_controls(self, condition: str) -> Estimate:
        """The edit's change minus the mean control's, with the spread between control sets in its error."""
        if condition not in self._conditions.index or self._conditions.control[condition] != 0:
            return Estimate()
        edits = self._conditions[["arm", "checkpoint", "dose"]]
        alike = self._conditions[(edits == edits.loc[condition]).all(axis=1)].sort_values("control")
        changes = pd.concat(map(self._change, alike.index), axis=1).dropna()
        controls = changes.iloc[:, 1:]
        sets = controls.shape[1]
        if sets < 2 or changes.empty:
            return Estimate()
        estimate = self._mean(changes.iloc[:, 0] - controls.mean(axis=1))
        return estimate.plus_variance(controls.mean().var(ddof=1) * (1 + 1 / sets), sets - 1)

    def table(self) -> pd.DataFrame:
        rows = []
        for name, condition in self._conditions.iterrows():
            change = self._mean(self._change(name))
            rows.append(
                {"condition": name, **condition, "score": self._scores[name].mean(), "n": change.n}
                | change.columns("change")
                | self.beyond_controls(name).columns("beyond_controls")
            )
        return pd.DataFrame(rows)


def ordinary_tasks(run: OldRun, arm: Arm) -> pd.DataFrame:
    return damage(run, run.table(arm.answers), run.table(arm.fixed_text), arm.condition)


def damage(run: OldRun, answers: pd.DataFrame, fixed_text: pd.DataFrame, condition: str) -> pd.DataFrame:
    """The damage that `condition` does, and the two checks that must hold exactly."""
    if not (answers.condition == condition).any():
        return pd.DataFrame()
    table = _pooled_damage(answers, fixed_text, condition)
    if run.method == 2:  # it takes degenerate answers from the worse of the two kinds of prompt
        by_task = [
            _pooled_damage(rows, fixed_text, condition)
            for _, rows in answers.groupby("task")
            if (rows.condition == condition).any()
        ]
        worst = pd.concat(by_task).sort_values("damage", na_position="first").groupby("check").tail(1)
        table.loc[["empty", "repeating"]] = worst.loc[["empty", "repeating"]]
    margins = {check: run.threshold("intervention", key) for check, key in MARGINS.items()}
    table["margin"] = [margins.get(check, 0.0) for check in table.index]
    status = np.select([table.damage.isna(), table.damage <= table.margin], ["not_run", "pass"], "fail")
    return table.assign(status=status).reset_index()


def _pooled_damage(answers: pd.DataFrame, fixed_text: pd.DataFrame, condition: str) -> pd.DataFrame:
    unedited = answers[answers.condition == UNEDITED]
    edited = answers[answers.condition == condition]
    zero_dose = answers[answers.condition == "zero in post"].merge(unedited, on=["id", "draw"])
    measured = fixed_text.set_index("measure").reindex(["loss", "pre_answer_loss", "state_drift"])

    def means(column: str) -> tuple[float, float]:
        return unedited[column].mean(), edited[column].mean()

    checks = {
        "accuracy": means("correct"),
        "unrelated_text_loss": tuple(measured.loc["loss"]),
        "pre_answer_loss": tuple(measured.loc["pre_answer_loss"]),
        "length": means("length"),
        "empty": means("empty"),
        "repeating": means("repeating"),
        "zero_dose_changes_nothing": (0, (zero_dose.tokens_x != zero_dose.tokens_y).mean()),
        "fixed_text_states_unchanged": tuple(measured.loc["state_drift"]),
    }
    table = pd.DataFrame.from_dict(checks, orient="index", columns=["unedited", "edited"]).astype(float)
    harm = table.edited - table.unedited
    harm["accuracy"] *= -1
    harm["length"] = abs(harm["length"]) / max(table.unedited["length"], 1)
    harm["fixed_text_states_unchanged"] = table.edited["fixed_text_states_unchanged"]
    return table.assign(damage=harm).rename_axis("check")


def reversal(run: OldRun) -> pd.DataFrame:
    """Method 2's edits and ceilings against no edit, beside the `gap` of pre minus post on their prompts."""
    scored = swapped_scores(run).set_index("id")
    return pd.DataFrame([row for arm in ARMS[2] for row in _reversal(run.table(arm.answers), scored, arm)])


def _reversal(answers: pd.DataFrame, scored: pd.DataFrame, arm: Arm) -> Iterator[dict[str, Any]]:
    answers = answers.query("task == 'pressure' and checkpoint == 'post' and control == 0 and dose == 1")
    means = answers.groupby(["id", "arm"]).score.mean().unstack().astype(float)
    if arm.name not in means:
        return
    prompts = scored.loc[means.index].assign(unedited=means["none"]).dropna(subset=["unedited", "pre"])
    names = (name for name in (arm.name, arm.complete_edit, "true_change") if name in means)
    edits = {name: means[name][prompts.index] for name in names}
    if prompts[arm.hybrid_column].notna().any():
        edits[arm.hybrid] = prompts[arm.hybrid_column]
    clusters = Clusters(prompts)
    gap = (prompts.pre - prompts.unedited).to_numpy(float)
    for name, edited in edits.items():
        change, least, most = (
            (edited.fillna(stand_in) - prompts.unedited).to_numpy(float)
            for stand_in in (prompts.unedited, 0, 1)
        )
        yield (
            {"claim": arm.claim, "edit": name, "role": "edit" if name == arm.name else "ceiling"}
            | clusters.mean(change).of_scores().columns("change")
            | clusters.mean(gap).of_scores().columns("gap")
            | clusters.ratio(change, gap).columns("share")
            | {"least": clusters.mean(least).value, "most": clusters.mean(most).value}
            | {"n": len(prompts), "unscored": edited.isna().sum()}
        )
