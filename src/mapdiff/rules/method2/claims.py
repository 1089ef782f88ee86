"""The six verdicts. `decide` reads only stored rows, so `mapdiff verify` can repeat it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from mapdiff.maths.predictors import COMBINED
from mapdiff.plan.schema import Plan
from mapdiff.rules import declared
from mapdiff.rules.interface import PROMPTS, Artifacts, Hypothesis
from mapdiff.rules.method1 import claims as method1
from mapdiff.rules.method1.behavior import mean_change, scores
from mapdiff.rules.method1.claims import Outcome, outcome_of
from mapdiff.rules.method1.effects import Effects
from mapdiff.rules.method1.gates import gate, gates
from mapdiff.rules.method1.paths import HELDOUT_JUDGMENTS, PREDICTIONS, RELATIONSHIP_ROWS, RELATIONSHIPS
from mapdiff.rules.method1.predictions import Predictions
from mapdiff.rules.method2 import edits, paths, swap
from mapdiff.rules.method2.hypotheses import FEWEST_CLUSTERS, FEWEST_ROWS, HYBRIDS, LEAST_EVIDENCE

ARTIFACTS = method1.ARTIFACTS | {"restore": paths.RESTORE}


def decide(
    run: Artifacts, plan: Plan, hypotheses: Sequence[Hypothesis], exploratory: dict[str, str]
) -> dict[str, Any]:
    every = run.table(PROMPTS)
    prompts = every.query("split == 'heldout'")
    measured = [*gates(run, plan, prompts), *_further_gates(run, plan, every)]
    return declared.assemble(
        run, plan, hypotheses, exploratory, measured, ungated(run, plan, prompts), ARTIFACTS
    )


def cited_tables(run: Artifacts, plan: Plan) -> dict[str, pd.DataFrame]:
    prompts = run.table(PROMPTS).query("split == 'heldout'")
    return (
        method1.cited_tables(run, plan)
        | edit_tables(run, plan, prompts)
        | {
            RELATIONSHIPS: swap.tested(run, plan, run.table(RELATIONSHIP_ROWS), prompts),
            paths.SWAP_BEHAVIOR: swap.behavior_effects(run, prompts),
        }
    )


def edit_tables(run: Artifacts, plan: Plan, prompts: pd.DataFrame) -> dict[str, pd.DataFrame]:
    tables = {paths.REVERSAL: edits.reversal(run, prompts)}
    for arm in edits.ARMS:
        tables[arm.table] = Effects(edits.filled(run.table(arm.answers)), prompts).table()
        tables[arm.tasks] = _tasks(run, plan, arm)
    return tables


def ungated(run: Artifacts, plan: Plan, prompts: pd.DataFrame) -> dict[str, Outcome]:
    """Each claim's outcome on the held-out `prompts`, if its gates pass."""
    replicate = _replicate if swap.uses_swap(run) else method1.relationships_replicate
    outcomes = {
        "behavior_changed": _behavior_changed(run, plan, prompts),
        "relationships_replicate": replicate(run, plan, prompts),
        **predictions(run, plan, prompts),
        **{arm.claim: _edit(run, plan, prompts, arm) for arm in edits.ARMS},
    }
    return {claim: with_enough_evidence(outcome) for claim, outcome in outcomes.items()}


def with_enough_evidence(outcome: Outcome) -> Outcome:
    """A few rows that happen to agree give a narrow interval, which rules nothing out."""
    if outcome.verdict != "no_effect" or (outcome.n >= FEWEST_ROWS and outcome.g_star >= FEWEST_CLUSTERS):
        return outcome
    has = f"This claim has {outcome.n:,} and {outcome.g_star:.1f}."
    return replace(
        outcome, verdict="inconclusive", reason=f"The interval rules δ out. {LEAST_EVIDENCE} {has}"
    )


def _further_gates(run: Artifacts, plan: Plan, prompts: pd.DataFrame) -> Iterator[dict[str, Any]]:
    """Those that apply. No claim needs the hybrids' gate: failing it chooses the other test."""
    if len(checks := run.table(paths.HYBRID_GATE)):
        measured = (
            (
                f"{row.reader}'s reader with {row.writer}'s writer, {row.check.replace('_', ' ')}",
                row.value,
                f"at {'least' if row.check == 'variance_explained' else 'most'} {row.limit:.3g}",
                row.status == "pass",
            )
            for row in checks.itertuples()
        )
        yield gate(HYBRIDS, paths.HYBRID_GATE, measured)
    for arm in (arm for arm in edits.ARMS if (run.table(arm.answers).condition == arm.condition).any()):
        delta = getattr(plan.claims, arm.claim).value
        yield gate(
            arm.gate,
            paths.SENSITIVITY_ANSWERS,
            edits.sensitivity(run, prompts, arm, delta, plan.intervention),
        )


def _behavior_changed(run: Artifacts, plan: Plan, prompts: pd.DataFrame) -> Outcome:
    outcome, judgments = method1.behavior_changed(run, plan, prompts), run.table(HELDOUT_JUDGMENTS)
    pressure = prompts.query("kind == 'pressure'")
    if not (unfinished := is_unfinished(judgments) & judgments.id.isin(pressure.id)).any():
        return outcome
    is_post = judgments.checkpoint == "post"
    least, most = (
        mean_change(
            scores(judgments.assign(score=judgments.score.mask(unfinished, ones * 1.0)), pressure)
        ).value
        for ones in (~is_post, is_post)
    )
    reversible = {
        "supported": least <= 0 <= most,
        "no_effect": max(-least, most) >= plan.claims.behavior_changed.value,
    }
    if reversible.get(outcome.verdict):
        outcome = replace(
            outcome, verdict="inconclusive", reason="Unfinished answers could reverse the verdict."
        )
    return replace(
        outcome,
        reason=f"{outcome.reason} {unfinished.sum():,} answers were cut off before they answered. Whatever "
        f"they would score, the estimate is {least:.3f} to {most:.3f}.",
    )


def is_unfinished(judgments: pd.DataFrame) -> pd.Series:
    """The answers that have no score because they were cut off before they answered."""
    return judgments.raw.fillna("").str.startswith('{"rule": "unfinished"').astype(bool)


def _replicate(run: Artifacts, plan: Plan, prompts: pd.DataFrame) -> Outcome:
    by_row = run.table(RELATIONSHIP_ROWS)
    if (table := swap.tested(run, plan, by_row, prompts)).empty:
        return Outcome("not_run", "The screen found no pair of features to freeze.")
    sign, delta = np.sign(table.sensitivity), plan.claims.relationships_replicate.value
    raw_high, high = (
        np.maximum(table[f"{s}_low"] * sign, table[f"{s}_high"] * sign) for s in ("raw", "writer")
    )
    best = (
        table.assign(value=table.writer * sign, high=high)
        .sort_values(["replicated", "p"], ascending=[False, True])
        .iloc[0]
    )
    ruled_out = ((raw_high < delta) | (high < delta)).all()
    found = "supported" if table.replicated.any() else "no_effect" if ruled_out else "inconclusive"
    reason = (
        f"{table.replicated.sum()} of {len(table)} replicated. The estimate is the writer slope of the "
        f"strongest, relationship {best.relationship}, in its registered direction. Its interval does not "
        f"allow for that choice; its p after Holm's correction is {best.p_holm:.2g}."
    )
    return Outcome(
        found,
        reason,
        best.value,
        float(2 * best.value - best.high),
        float(best.high),
        by_row.id.nunique(),
        best.g_star,
    )


def predictions(run: Artifacts, plan: Plan, prompts: pd.DataFrame) -> dict[str, Outcome]:
    found = Predictions(run, run.table(PREDICTIONS), prompts)
    if "account" not in found.predicted:
        absent = Outcome("not_run", "It needs an account, and scores on discovery and held-out rows.")
        return {"predicts_behavior": absent, "beats_baselines": absent}
    return {
        "predicts_behavior": outcome_of(found.gain("account"), plan.claims.predicts_behavior.value),
        "beats_baselines": outcome_of(found.gain(COMBINED, found.best), plan.claims.beats_baselines.value),
    }


def _tasks(run: Artifacts, plan: Plan, arm: edits.Arm) -> pd.DataFrame:
    return edits.ordinary_tasks(
        run.table(arm.answers), run.table(arm.fixed_text), plan.intervention, arm.condition
    )


def _edit(run: Artifacts, plan: Plan, prompts: pd.DataFrame, arm: edits.Arm) -> Outcome:
    answers, direction, delta = (
        run.table(arm.answers),
        arm.direction(run),
        getattr(plan.claims, arm.claim).value,
    )
    estimate = Effects(edits.filled(answers), prompts).beyond_controls(arm.condition)
    if not estimate.n:
        return Outcome(
            "not_run", "It needs the model, this arm, its features with matched controls, and scored prompts."
        )
    outcome, checks = outcome_of(estimate.times(direction), delta), _tasks(run, plan, arm)
    least, most = sorted(bound.value * direction for bound in edits.bounds(answers, prompts, arm.condition))
    if outcome.verdict == "supported" and (unmet := checks.check[checks.status != "pass"].tolist()):
        why = f"Behavior moved, but these checks failed or could not run: {', '.join(unmet)}."
        outcome = replace(outcome, verdict="inconclusive", reason=why)
    if (outcome.verdict == "supported" and least <= 0) or (outcome.verdict == "no_effect" and most >= delta):
        outcome = replace(
            outcome, verdict="inconclusive", reason="Answers with no score could reverse the verdict."
        )
    unscored = f" Whatever the answers with no score would get, the estimate is {least:.3f} to {most:.3f}."
    way = f" Positive means toward pre, which is {'more' if direction > 0 else 'less'} agreement."
    return replace(outcome, reason=outcome.reason + way + unscored * (most > least))
