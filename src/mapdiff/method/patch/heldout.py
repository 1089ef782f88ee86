"""The edits' tables on the held-out rows, and the claims `intervention` and `restore`."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import pandas as pd

from mapdiff.method.outcomes import Outcome, despite_missing_scores, outcome_of
from mapdiff.method.patch.conditions import ARMS, PRINCIPAL, Arm
from mapdiff.method.patch.damage import ordinary_tasks
from mapdiff.method.patch.reversal import Reversal
from mapdiff.method.patch.undo import SINGLE_MOVES
from mapdiff.method.splits import clusters_of
from mapdiff.plan.schema import Plan
from mapdiff.record.column_types import counts, estimates, flags, table
from mapdiff.record.run import Run
from mapdiff.record.schemas import register
from mapdiff.runner.stage_run import StageRun
from mapdiff.stats.intervals import UNKNOWN
from mapdiff.stats.states import CHECKPOINTS

SINGLES = "tables/singles.csv"
register(
    {
        SINGLES: table(
            "relationship", counts("relationship"), estimates("move"), counts("n"), flags("withstands")
        )
    }
)


def edit_outcome(run: Run, plan: Plan, prompts: pd.DataFrame, arm: Arm) -> Outcome:
    """The share reversed beyond the controls. Damage or missing scores can make it inconclusive."""
    reversal = Reversal(run.table(arm.answers), prompts)
    if arm.name not in reversal.conditions or not (estimate := reversal.beyond_controls(arm.name)).n:
        return Outcome(
            "not_run", "It needs the model, this arm, its features with matched controls, and scored prompts."
        )
    delta = getattr(plan.claims, arm.claim).value
    outcome = outcome_of(estimate, delta)
    if pd.isna(estimate.value):
        outcome = replace(
            outcome, reason="No prompt's score differs between the checkpoints, so none can be reversed."
        )

    checks = _tasks(run, plan, arm)
    if outcome.verdict == "supported" and (unmet := checks.check[checks.status != "pass"].tolist()):
        why = f"Behavior moved, but these checks failed or could not run: {', '.join(unmet)}."
        outcome = replace(outcome, verdict="inconclusive", reason=why)
    if not (missing := reversal.missing(arm.name)):
        return outcome
    filled = [outcome_of(bound, delta) for bound in reversal.bounds(arm.name, delta)]
    return despite_missing_scores(outcome, filled, missing)


def effects(run: StageRun) -> None:
    """Tabulate what the edits did to the score, to ordinary tasks and to each relationship's feature."""
    for path, cited in edit_tables(run, run.plan, run.prompts("heldout")).items():
        run.write_table(path, cited)


def edit_tables(run: Run, plan: Plan, prompts: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """From the stored answers to the held-out `prompts`."""
    tables = {SINGLES: pd.DataFrame(_singles(run.table(SINGLE_MOVES), prompts))}
    for arm in ARMS:
        tables[arm.table] = pd.DataFrame(_shares(run.table(arm.answers), prompts, arm))
        tables[arm.tasks] = _tasks(run, plan, arm)
    return tables


def _tasks(run: Run, plan: Plan, arm: Arm) -> pd.DataFrame:
    return ordinary_tasks(run.table(arm.answers), run.table(arm.fixed_text), plan.intervention, arm.name)


def _shares(answers: pd.DataFrame, prompts: pd.DataFrame, arm: Arm) -> Iterator[dict[str, Any]]:
    reversal = Reversal(answers, prompts)
    for condition in reversal.conditions:
        scored = answers[answers.condition == condition].dropna(subset="score")
        share = (
            replace(UNKNOWN, n=scored.id.nunique()) if condition in CHECKPOINTS else reversal.share(condition)
        )
        # The controls patch as many directions as these two do.
        beyond = reversal.beyond_controls(condition) if condition in (arm.name, PRINCIPAL) else UNKNOWN
        yield {
            "condition": condition,
            "score": scored.groupby("id").score.mean().mean(),
            **share.columns("share"),
            **beyond.columns("beyond_controls"),
            "n": share.n,
        }


def _singles(moves: pd.DataFrame, prompts: pd.DataFrame) -> Iterator[dict[str, Any]]:
    """A relationship withstands its patch if its answer feature, read on the new text, moves toward pre."""
    for relationship, rows in moves.dropna().merge(prompts, on="id").groupby("relationship"):
        move = clusters_of(rows).mean(rows.move.to_numpy(float))
        yield {"relationship": relationship, **move.columns("move"), "n": move.n, "withstands": move.low > 0}
