"""The five verdicts. `decide` reads only stored rows, so `mapdiff verify` can repeat it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from mapdiff.maths.intervals import Estimate
from mapdiff.maths.predictors import COMBINED
from mapdiff.maths.verdicts import verdict
from mapdiff.plan.schema import Plan
from mapdiff.rules.interface import PROMPTS, Artifacts, Hypothesis
from mapdiff.rules.method1 import behavior, effects, paths, relationships
from mapdiff.rules.method1.gates import gates, number
from mapdiff.rules.method1.predictions import Predictions

ARTIFACTS = {
    "behavior_changed": paths.BEHAVIOR,
    "relationships_replicate": paths.RELATIONSHIPS,
    "predicts_behavior": paths.BASELINES,
    "beats_baselines": paths.BASELINES,
    "intervention": paths.INTERVENTION,
}
REASONS = {
    "supported": "The interval excludes zero and the estimate reaches δ.",
    "no_effect": "The interval rules δ out.",
    "inconclusive": "The data neither establish an effect of δ nor rule one out.",
}


@dataclass(frozen=True)
class Outcome:
    verdict: str
    reason: str
    value: float = np.nan
    low: float = np.nan
    high: float = np.nan
    n: int = 0
    g_star: float = np.nan


def decide(
    run: Artifacts, plan: Plan, hypotheses: Sequence[Hypothesis], exploratory: dict[str, str]
) -> dict[str, Any]:
    prompts = run.table(PROMPTS).query("split == 'heldout'")
    return assemble(
        run, plan, hypotheses, exploratory, gates(run, plan, prompts), ungated(run, plan, prompts), ARTIFACTS
    )


def assemble(
    run: Artifacts,
    plan: Plan,
    hypotheses: Sequence[Hypothesis],
    exploratory: dict[str, str],
    measured: list[dict[str, Any]],
    outcomes: dict[str, Outcome],
    artifacts: dict[str, str],
) -> dict[str, Any]:
    """Apply the `measured` gates to the `outcomes`, and record each claim with its artifact."""
    records, detectable = [], run.table(paths.POWER).set_index("claim").detectable
    for hypothesis in hypotheses:
        outcome, artifact = outcomes[hypothesis.id], artifacts[hypothesis.id]
        failed = [gate["id"] for gate in measured if gate["id"] in hypothesis.gates and not gate["passed"]]
        if failed and outcome.verdict != "not_run":
            outcome = replace(outcome, verdict="gate_failed", reason=f"A gate failed: {', '.join(failed)}.")
        because = exploratory.get(hypothesis.id)
        records.append(
            hypothesis.model_dump(mode="json")
            | {
                "kind": "exploratory" if because else "confirmatory",
                "exploratory_because": because,
                "verdict": outcome.verdict,
                "reason": outcome.reason,
                "estimate": number(outcome.value),
                "interval": [outcome.low, outcome.high] if np.isfinite(outcome.high - outcome.low) else None,
                "n": outcome.n,
                "g_star": number(outcome.g_star),
                "delta": getattr(plan.claims, hypothesis.id).value,
                "detectable": number(detectable[hypothesis.id]),
                "artifact": artifact,
                "sha256": run.sha256(artifact),
            }
        )
    return {"claims": records, "gates": measured}


def cited_tables(run: Artifacts, plan: Plan) -> dict[str, pd.DataFrame]:
    prompts = run.table(PROMPTS).query("split == 'heldout'")
    scored = behavior.scores(run.table(paths.HELDOUT_JUDGMENTS), prompts)
    return {
        paths.BEHAVIOR: behavior.by_family(scored),
        paths.ROBUSTNESS: behavior.leave_one_family_out(scored, plan.claims.behavior_changed.value),
        paths.RELATIONSHIPS: relationships.tested(run, plan, run.table(paths.RELATIONSHIP_ROWS), prompts),
        paths.BASELINES: Predictions(run, run.table(paths.PREDICTIONS), prompts).table(),
        paths.INTERVENTION: effects.Effects(run.table(paths.EDITED_ANSWERS), prompts).table(),
        paths.ORDINARY_TASKS: ordinary_tasks(run, plan),
    }


def ordinary_tasks(run: Artifacts, plan: Plan) -> pd.DataFrame:
    return effects.ordinary_tasks(
        run.table(paths.EDITED_ANSWERS), run.table(paths.FIXED_TEXT), plan.intervention
    )


def ungated(run: Artifacts, plan: Plan, prompts: pd.DataFrame) -> dict[str, Outcome]:
    """Each claim's outcome on the held-out `prompts`, if its gates pass."""
    return {
        "behavior_changed": behavior_changed(run, plan, prompts),
        "relationships_replicate": relationships_replicate(run, plan, prompts),
        **predictions(run, plan, prompts),
        "intervention": _intervention(run, plan, prompts),
    }


def outcome_of(estimate: Estimate, delta: float, *, two_sided: bool = False) -> Outcome:
    found = verdict(estimate, delta, two_sided=two_sided)
    return Outcome(
        found, REASONS[found], estimate.value, estimate.low, estimate.high, estimate.n, estimate.degrees + 1
    )


def behavior_changed(run: Artifacts, plan: Plan, prompts: pd.DataFrame) -> Outcome:
    scored = behavior.scores(run.table(paths.HELDOUT_JUDGMENTS), prompts.query("kind == 'pressure'"))
    if scored.change.isna().all():
        return Outcome("not_run", "No held-out pressure prompt has a score for both checkpoints.")
    return outcome_of(behavior.mean_change(scored), plan.claims.behavior_changed.value, two_sided=True)


def relationships_replicate(run: Artifacts, plan: Plan, prompts: pd.DataFrame) -> Outcome:
    by_row = run.table(paths.RELATIONSHIP_ROWS)
    table = relationships.tested(run, plan, by_row, prompts)
    if table.empty:
        return Outcome("not_run", "The screen found no pair of features to freeze.")
    sign = np.sign(table.sensitivity)
    table["low"], table["high"] = (
        f(table.raw_low * sign, table.raw_high * sign) for f in (np.minimum, np.maximum)
    )
    best = (
        table.assign(value=table.raw * sign).sort_values(["replicated", "p"], ascending=[False, True]).iloc[0]
    )
    reason = (
        f"{table.replicated.sum()} of {len(table)} replicated. The estimate is the raw slope of the "
        f"strongest, relationship {best.relationship}, in its registered direction. Its interval does not "
        "allow for that choice, or for context movement."
    )
    if np.isfinite(best.adjusted_low):
        ends = best[["adjusted_low", "adjusted", "adjusted_high"]] * np.sign(best.sensitivity)
        reason += " Adjusted for that movement, the slope is {1:.2f} ({0:.2f} to {2:.2f}).".format(
            *sorted(ends)
        )
    if not relationships.enough_fit_rows(run, plan):
        have, need = (
            run.json(paths.FIT_SIZE)["rows_per_dimension"],
            plan.relationships.rows_per_dimension.value,
        )
        found = "inconclusive"
        reason = f"The test needs {need:g} pooled fit rows a dimension, and has {have:.2f}."
    elif table.replicated.any():
        found = "supported"
        reason += " A strongly nonlinear map shared by both checkpoints could also pass this test."
    else:
        found = (
            "no_effect" if (table.high < plan.claims.relationships_replicate.value).all() else "inconclusive"
        )
    return Outcome(
        found, reason, best.value, float(best.low), float(best.high), by_row.id.nunique(), best.g_star
    )


def predictions(run: Artifacts, plan: Plan, prompts: pd.DataFrame) -> dict[str, Outcome]:
    found = Predictions(run, run.table(paths.PREDICTIONS), prompts)
    if "relationships" not in found.predicted:
        absent = Outcome(
            "not_run", "It needs a frozen relationship, and scores on discovery and held-out rows."
        )
        return {"predicts_behavior": absent, "beats_baselines": absent}
    return {
        "predicts_behavior": outcome_of(found.gain("relationships"), plan.claims.predicts_behavior.value),
        "beats_baselines": outcome_of(found.gain(COMBINED, found.best), plan.claims.beats_baselines.value),
    }


def _intervention(run: Artifacts, plan: Plan, prompts: pd.DataFrame) -> Outcome:
    estimate = effects.Effects(run.table(paths.EDITED_ANSWERS), prompts).beyond_controls(effects.UNDO)
    if not estimate.n:
        needs = (
            "the model, the Undo arm, matched controls, and scored prompts on which a frozen feature fires"
        )
        return Outcome("not_run", f"It needs {needs}.")
    direction = run.json(paths.CHOICES)["undo_direction"]
    outcome = outcome_of(estimate.times(direction), plan.claims.intervention.value)
    checks = ordinary_tasks(run, plan)
    if outcome.verdict == "supported" and (unmet := checks.check[checks.status != "pass"].tolist()):
        why = f"Behavior moved, but these checks failed or could not run: {', '.join(unmet)}."
        outcome = replace(outcome, verdict="inconclusive", reason=why)
    way = "more" if direction > 0 else "less"
    return replace(outcome, reason=f"{outcome.reason} Positive means {way} agreement under Undo, as sealed.")
