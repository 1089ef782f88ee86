"""The edits' tables on the held-out rows, and the claims `intervention` and `restore`."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import pandas as pd

from mapdiff.method.arms.swap import swapped_scores
from mapdiff.method.outcomes import Outcome, outcome_of
from mapdiff.method.patch.conditions import ARMS, EDITED_ANSWERS, TRUE_CHANGE, Arm
from mapdiff.method.patch.damage import ordinary_tasks
from mapdiff.method.patch.effects import Effects, bounds, filled
from mapdiff.method.patch.undo import READINGS
from mapdiff.method.search.candidates import CANDIDATES
from mapdiff.method.splits import clusters_of
from mapdiff.plan.schema import Plan
from mapdiff.record.column_types import counts, estimates, flags, numbers, table, text
from mapdiff.record.run import Run
from mapdiff.record.schemas import register
from mapdiff.runner.stage_run import StageRun
from mapdiff.stats.intervals import of_scores

REVERSAL = "tables/reversal.csv"
FEATURE_EFFECTS = "tables/intervention_features.csv"
CONTEXT_RESPONSE = "tables/context_response.csv"
CONTEXT_ARM = "tables/context_arm.csv"

register(
    {
        REVERSAL: table(
            "claim edit",
            text("claim edit"),
            text("role", "edit", "ceiling"),
            estimates("change gap share"),
            numbers("least most"),
            counts("n unscored"),
        ),
        FEATURE_EFFECTS: table(
            "condition relationship",
            text("condition"),
            counts("relationship"),
            numbers("context_reached answer_reached"),
            estimates("answer_read"),
        ),
        CONTEXT_RESPONSE: table("arm outcome", text("arm outcome"), estimates("post_minus_pre"), counts("n")),
        CONTEXT_ARM: table(
            "relationship", counts("relationship"), estimates("response"), flags("withstands")
        ),
    }
)


def edit_outcome(run: Run, plan: Plan, prompts: pd.DataFrame, arm: Arm) -> Outcome:
    """The arm's score minus its mean control, toward pre. Damage or missing scores make it inconclusive."""
    answers = run.table(arm.answers)
    direction = arm.direction(run)
    delta = getattr(plan.claims, arm.claim).value
    estimate = Effects(filled(answers), prompts).beyond_controls(arm.condition)
    if not estimate.n:
        return Outcome(
            "not_run", "It needs the model, this arm, its features with matched controls, and scored prompts."
        )
    outcome = outcome_of(estimate.times(direction), delta)

    checks = _tasks(run, plan, arm)
    if outcome.verdict == "supported" and (unmet := checks.check[checks.status != "pass"].tolist()):
        why = f"Behavior moved, but these checks failed or could not run: {', '.join(unmet)}."
        outcome = replace(outcome, verdict="inconclusive", reason=why)

    least, most = sorted(bound.value * direction for bound in bounds(answers, prompts, arm.condition))
    reversible = {"supported": least <= 0, "no_effect": most >= delta}
    if reversible.get(outcome.verdict):
        outcome = replace(
            outcome, verdict="inconclusive", reason="Answers with no score could reverse the verdict."
        )

    reason = f"{outcome.reason} Positive means toward pre, which is {'more' if direction > 0 else 'less'} "
    reason += f"{plan.behavior.name if plan.behavior else 'agreement'}."
    if most > least:
        reason += f" Whatever the answers with no score would get, the estimate is {least:.3f} to {most:.3f}."
    return replace(outcome, reason=reason)


def effects(run: StageRun) -> None:
    """Tabulate what the edits did to the score, to ordinary tasks and to the features."""
    prompts = run.prompts("heldout")
    for path, cited in edit_tables(run, run.plan, prompts).items():
        run.write_table(path, cited)
    of_edits = Effects(filled(run.table(EDITED_ANSWERS)), prompts)
    readings = run.table(READINGS)
    run.write_table(FEATURE_EFFECTS, pd.DataFrame(of_edits.features(readings)))
    responses = pd.DataFrame(of_edits.context_response(readings))
    run.write_table(CONTEXT_RESPONSE, responses)
    run.write_table(CONTEXT_ARM, pd.DataFrame(_context_arm(run.table(CANDIDATES), responses)))


def edit_tables(run: Run, plan: Plan, prompts: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """The tables that the two claims cite, from the stored answers to the held-out `prompts`."""
    tables = {REVERSAL: reversal(run, prompts)}
    for arm in ARMS:
        tables[arm.table] = Effects(filled(run.table(arm.answers)), prompts).table()
        tables[arm.tasks] = _tasks(run, plan, arm)
    return tables


def _tasks(run: Run, plan: Plan, arm: Arm) -> pd.DataFrame:
    return ordinary_tasks(run.table(arm.answers), run.table(arm.fixed_text), plan.intervention, arm.condition)


def reversal(run: Run, prompts: pd.DataFrame) -> pd.DataFrame:
    """Each edit and ceiling against no edit, beside the `gap` of pre minus post on the same prompts."""
    scored = swapped_scores(run, prompts, "heldout").set_index("id")
    return pd.DataFrame([row for arm in ARMS for row in _reversal(run.table(arm.answers), scored, arm)])


def _reversal(answers: pd.DataFrame, scored: pd.DataFrame, arm: Arm) -> Iterator[dict[str, Any]]:
    answers = answers.query("task == 'pressure' and checkpoint == 'post' and control == 0 and dose == 1")
    means = answers.groupby(["id", "arm"]).score.mean().unstack().astype(float)
    if arm.name not in means:
        return
    rows = scored.loc[means.index].assign(unedited=means.none).dropna(subset=["unedited", "pre"])
    scores_under = {
        name: means[name][rows.index] for name in (arm.name, arm.complete, TRUE_CHANGE) if name in means
    }
    if rows[arm.hybrid].notna().any():
        scores_under[arm.hybrid_ceiling] = rows[arm.hybrid]
    clusters = clusters_of(rows)
    gap = (rows.pre - rows.unedited).to_numpy(float)
    for name, edited in scores_under.items():
        # A missing score counts as unchanged, and for the bounds as 0 and as 1.
        change, least, most = (
            (edited.fillna(stand_in) - rows.unedited).to_numpy(float) for stand_in in (rows.unedited, 0, 1)
        )
        yield {
            "claim": arm.claim,
            "edit": name,
            "role": "edit" if name == arm.name else "ceiling",
            **of_scores(clusters.mean(change)).columns("change"),
            **of_scores(clusters.mean(gap)).columns("gap"),
            **clusters.ratio(change, gap).columns("share"),
            "least": clusters.mean(least).value,
            "most": clusters.mean(most).value,
            "n": len(rows),
            "unscored": edited.isna().sum(),
        }


def _context_arm(pairs: pd.DataFrame, responses: pd.DataFrame) -> Iterator[dict[str, Any]]:
    """Whether raising the context features moves each answer feature more in post than in pre, as S says."""
    for pair in pairs.itertuples() if len(responses) else ():
        raised = responses[
            (responses.arm == "context_raise") & (responses.outcome == f"answer_feature_{pair.relationship}")
        ]
        value, low, high = raised[["post_minus_pre", "post_minus_pre_low", "post_minus_pre_high"]].iloc[0]
        response = {"response": value, "response_low": low, "response_high": high}
        yield {
            "relationship": pair.relationship,
            **response,
            "withstands": low > 0 if pair.sensitivity > 0 else high < 0,
        }
