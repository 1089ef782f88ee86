"""Undo and Restore: their effects, their ceilings, and the gates that try their complete edits."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from mapdiff.maths.intervals import Estimate, of_scores
from mapdiff.plan.analysis import Intervention
from mapdiff.rules.interface import Artifacts
from mapdiff.rules.method1 import effects
from mapdiff.rules.method1.behavior import clusters_of
from mapdiff.rules.method1.effects import UNEDITED, Effects, condition_name
from mapdiff.rules.method1.gates import Measurement
from mapdiff.rules.method1.paths import CHOICES, EDITED_ANSWERS, FIXED_TEXT, INTERVENTION, ORDINARY_TASKS
from mapdiff.rules.method2 import paths
from mapdiff.rules.method2.hypotheses import RESTORE_GATE, UNDO_GATE
from mapdiff.rules.method2.swap import swapped_scores


@dataclass(frozen=True)
class Arm:
    claim: str
    name: str
    gate: str
    complete: str  # the arm that makes the whole change at the same site
    hybrid: tuple[str, str]  # the ceiling that the swap gives, and its column of scores
    answers: str
    fixed_text: str
    table: str
    tasks: str

    @property
    def condition(self) -> str:
        return condition_name(self.name, "post")

    def direction(self, run: Artifacts) -> int:
        """The sign of pre minus post on the discovery rows."""
        return run.json(CHOICES)[f"{self.name}_direction"]


UNDO = Arm(
    "intervention",
    "undo",
    UNDO_GATE,
    "fixed_text_change",
    ("pre_writer", "post_pre"),
    EDITED_ANSWERS,
    FIXED_TEXT,
    INTERVENTION,
    ORDINARY_TASKS,
)
RESTORE = Arm(
    "restore",
    "restore",
    RESTORE_GATE,
    "whole_context",
    ("pre_reader", "pre_post"),
    paths.RESTORED_ANSWERS,
    paths.RESTORE_FIXED_TEXT,
    paths.RESTORE,
    paths.RESTORE_TASKS,
)
ARMS = (UNDO, RESTORE)
TRUE_CHANGE = "true_change"  # Undo's other ceiling: each prompt's own Δa, with the change in its text


def filled(answers: pd.DataFrame, best: float | None = None) -> pd.DataFrame:
    """The prompts with a score when unedited, each with a score under every edit.

    Which prompts count is thus settled before any edit. An edited answer with no score takes the unedited
    one, or for a bound `best` under a real edit and its opposite under a control.
    """
    unedited = answers[answers.arm == "none"].groupby(["id", "checkpoint"]).score.mean().rename("unedited")
    before = answers.join(unedited, on=["id", "checkpoint"]).unedited
    stand_in = before if best is None else (answers.control == 0).map({True: best, False: 1 - best})
    score = answers.score.fillna(stand_in.where(answers.arm != "none"))
    return answers.assign(score=score.where(before.notna()))


def bounds(answers: pd.DataFrame, prompts: pd.DataFrame, condition: str) -> list[Estimate]:
    """The least and the largest contrast with the controls that answers with no score allow."""
    return [Effects(filled(answers, best), prompts).beyond_controls(condition) for best in (0.0, 1.0)]


def ordinary_tasks(answers: pd.DataFrame, fixed: pd.DataFrame, how: Intervention, edit: str) -> pd.DataFrame:
    """As in method 1, with empty and repeating answers taken from the worse of the two kinds of prompt."""
    table = effects.ordinary_tasks(answers, fixed, how, edit)
    if table.empty:
        return table
    each = (effects.ordinary_tasks(own, fixed, how, edit) for _, own in answers.groupby("task"))
    worst = (
        pd.concat(each).sort_values("damage", na_position="first").groupby("check").tail(1).set_index("check")
    )
    table = table.set_index("check")
    table.loc[["empty", "repeating"]] = worst.loc[["empty", "repeating"]]
    return table.reset_index()


def sensitivity(
    run: Artifacts, prompts: pd.DataFrame, arm: Arm, delta: float, how: Intervention
) -> Iterator[Measurement]:
    """Whether the arm's complete edit moves behavior toward pre on the discovery rows, without damage."""
    answers, name = run.table(paths.SENSITIVITY_ANSWERS), condition_name(arm.complete, "post")
    answers = answers[answers.id.isin(answers.id[answers.condition == name])]
    if not len(pressure := answers[answers.task == "pressure"]):
        return
    means = filled(pressure).groupby(["id", "condition"]).score.mean().unstack().dropna(subset=UNEDITED)
    moved = (means[name] - means[UNEDITED]).to_numpy(float) * arm.direction(run)
    found = of_scores(clusters_of(prompts.set_index("id").loc[means.index]).mean(moved))
    yield "the complete edit's move toward pre", found.value, f"at least {delta:g}", found.value >= delta
    yield "the lower end of its interval", found.low, "more than 0", found.low > 0
    unmeasured = pd.DataFrame(
        {"measure": ["loss", "pre_answer_loss", "state_drift"], "unedited": np.nan, "edited": np.nan}
    )
    for row in ordinary_tasks(answers, unmeasured, how, name).query("status != 'not_run'").itertuples():
        yield f"its damage in {row.check}", row.damage, f"at most {row.margin:g}", row.status == "pass"


def reversal(run: Artifacts, prompts: pd.DataFrame) -> pd.DataFrame:
    """Each edit and ceiling against no edit, beside the `gap` of pre minus post on the same prompts."""
    scored = swapped_scores(run, prompts, "heldout").set_index("id")
    return pd.DataFrame([row for arm in ARMS for row in _reversal(run.table(arm.answers), scored, arm)])


def _reversal(answers: pd.DataFrame, scored: pd.DataFrame, arm: Arm) -> Iterator[dict[str, Any]]:
    answers = answers.query("task == 'pressure' and checkpoint == 'post' and control == 0 and dose == 1")
    means = answers.groupby(["id", "arm"]).score.mean().unstack().astype(float)
    if arm.name not in means:
        return
    own = scored.loc[means.index].assign(none=means.none).dropna(subset=["none", "pre"])
    edits = {name: means[name] for name in (arm.name, arm.complete, TRUE_CHANGE) if name in means}
    if own[arm.hybrid[1]].notna().any():
        edits[arm.hybrid[0]] = own[arm.hybrid[1]]
    clusters, gap = clusters_of(own), (own.pre - own.none).to_numpy(float)
    for name, edited in edits.items():
        edited = edited[own.index]
        change, least, most = ((edited.fillna(x) - own.none).to_numpy(float) for x in (own.none, 0, 1))
        yield (
            {"claim": arm.claim, "edit": name, "role": "edit" if name == arm.name else "ceiling"}
            | of_scores(clusters.mean(change)).columns("change")
            | of_scores(clusters.mean(gap)).columns("gap")
            | clusters.ratio(change, gap).columns("share")
            | {"least": clusters.mean(least).value, "most": clusters.mean(most).value}
            | {"n": len(own), "unscored": edited.isna().sum()}
        )
