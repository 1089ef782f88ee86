"""The six verdicts: each step's outcome, under the gates that its claim needs.

All of it reads only stored rows, so `mapdiff verify` can repeat it.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from mapdiff.method.arms.gate import hybrid_gates
from mapdiff.method.arms.swap import SWAP_BEHAVIOR, behavior_effects
from mapdiff.method.behavior import BEHAVIOR, behavior_changed, behavior_tables
from mapdiff.method.features.fitness import sae_gate
from mapdiff.method.instrument import instrument_gate
from mapdiff.method.maps.fit import map_gate
from mapdiff.method.outcomes import Outcome, number, with_enough_evidence
from mapdiff.method.patch.conditions import ARMS
from mapdiff.method.patch.heldout import edit_outcome, edit_tables
from mapdiff.method.patch.sensitivity import sensitivity_gates
from mapdiff.method.power import POWER_TABLE
from mapdiff.method.predict.heldout import BASELINES, PREDICTIONS, Predictions, prediction_outcomes
from mapdiff.method.test.heldout import RELATIONSHIP_ROWS, RELATIONSHIPS, relationships_replicate, tested
from mapdiff.plan.hypotheses import Hypothesis
from mapdiff.plan.schema import Plan
from mapdiff.record.prompts import PROMPTS
from mapdiff.record.run import CLAIMS, Run
from mapdiff.record.seals import latest_plan
from mapdiff.record.standing import standing
from mapdiff.runner.stage_run import StageRun

# The table that each claim cites.
ARTIFACTS = {
    "behavior_changed": BEHAVIOR,
    "relationships_replicate": RELATIONSHIPS,
    "predicts_behavior": BASELINES,
    "beats_baselines": BASELINES,
    **{arm.claim: arm.table for arm in ARMS},
}


def claims(run: StageRun) -> None:
    run.settings.update(["history", *latest_plan(run.ledger).plan])
    run.write_json(CLAIMS, decide(run))


def decide(run: Run) -> dict[str, Any]:
    """The content of `claims.json`, under the run's latest sealed plan."""
    seal = latest_plan(run.ledger)
    of_claims = standing(run)
    decided = verdicts(run, seal.settings(), seal.hypotheses, of_claims.exploratory)
    return {"format": 1, "reproduction": of_claims.reproduction} | decided


def verdicts(
    run: Run, plan: Plan, hypotheses: Sequence[Hypothesis], exploratory: dict[str, str]
) -> dict[str, Any]:
    """The claims and the gates. `exploratory` says why, for each claim that is not confirmatory."""
    prompts = run.table(PROMPTS)
    heldout = prompts.query("split == 'heldout'")
    measured = [
        *fitness_gates(run, plan, heldout),
        *hybrid_gates(run),
        *sensitivity_gates(run, plan, prompts),
    ]
    failed_gates = [result["id"] for result in measured if not result["passed"]]
    outcomes = ungated(run, plan, heldout)
    detectable = run.table(POWER_TABLE).set_index("claim").detectable

    records = []
    for hypothesis in hypotheses:
        outcome = outcomes[hypothesis.id]
        failed = [name for name in failed_gates if name in hypothesis.gates]
        if failed and outcome.verdict != "not_run":
            outcome = replace(outcome, verdict="gate_failed", reason=f"A gate failed: {', '.join(failed)}.")
        because = exploratory.get(hypothesis.id)
        artifact = ARTIFACTS[hypothesis.id]
        records.append(
            hypothesis.model_dump(mode="json")
            | {
                "statement": outcome.statement or hypothesis.statement,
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


def fitness_gates(run: Run, plan: Plan, prompts: pd.DataFrame) -> list[dict[str, Any]]:
    """The three gates that every study has, on its held-out `prompts`."""
    return [map_gate(run, prompts), sae_gate(run, plan), instrument_gate(run, plan)]


def ungated(run: Run, plan: Plan, prompts: pd.DataFrame) -> dict[str, Outcome]:
    """Each claim's outcome on the held-out `prompts`, if its gates pass."""
    outcomes = {
        "behavior_changed": behavior_changed(run, plan, prompts),
        "relationships_replicate": relationships_replicate(run, plan, prompts),
        **prediction_outcomes(run, plan, prompts),
        **{arm.claim: edit_outcome(run, plan, prompts, arm) for arm in ARMS},
    }
    return {claim: with_enough_evidence(outcome) for claim, outcome in outcomes.items()}


def cited_tables(run: Run, plan: Plan) -> dict[str, pd.DataFrame]:
    """The tables behind the claims, computed again from the stored rows."""
    prompts = run.table(PROMPTS).query("split == 'heldout'")
    return {
        **behavior_tables(run, plan, prompts),
        SWAP_BEHAVIOR: behavior_effects(run, prompts),
        RELATIONSHIPS: tested(run, plan, run.table(RELATIONSHIP_ROWS), prompts),
        BASELINES: Predictions(run, run.table(PREDICTIONS), prompts).table(),
        **edit_tables(run, plan, prompts),
    }
