"""The verdicts and the tables that they cite, recomputed from the stored rows.

Only what decides something is recomputed. A record's own `claims.json` has the wording.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from mapdiff.legacy import behavior, edits, relationships
from mapdiff.legacy.estimators import Estimate
from mapdiff.legacy.gates import gates, number
from mapdiff.legacy.run import OldRun
from mapdiff.legacy.standing import standing
from mapdiff.record import seals

ARTIFACTS = {
    "behavior_changed": "tables/behavior.csv",
    "relationships_replicate": "tables/relationships.csv",
    "predicts_behavior": "tables/baselines.csv",
    "beats_baselines": "tables/baselines.csv",
    "intervention": edits.UNDO.effects_table,
    "restore": edits.RESTORE.effects_table,
}
ROBUSTNESS = "tables/behavior_robustness.csv"
# The least evidence on which method 2 says "no effect".
FEWEST_ROWS = 30
FEWEST_CLUSTERS = 4


@dataclass(frozen=True)
class Outcome:
    verdict: str = "not_run"
    value: float = np.nan
    low: float = np.nan
    high: float = np.nan
    n: int = 0
    g_star: float = np.nan

    @classmethod
    def of(cls, estimate: Estimate, verdict: str) -> "Outcome":
        return cls(verdict, estimate.value, estimate.low, estimate.high, estimate.n, estimate.degrees + 1)


def decide(run: OldRun) -> dict[str, Any]:
    """`claims.json`, less its wording."""
    measured = list(gates(run))
    failed_gates = {gate["id"] for gate in measured if not gate["passed"]}
    outcomes = {
        "behavior_changed": _behavior_changed(run),
        "relationships_replicate": _relationships_replicate(run),
        **_predictions(run),
        **{arm.claim: _edit(run, arm) for arm in edits.ARMS[run.method]},
    }
    detectable = run.table("tables/power.csv").set_index("claim").detectable
    run_standing = standing(run)
    claims = []
    for hypothesis in seals.latest_plan(run.ledger).hypotheses:
        outcome = outcomes[hypothesis.id]
        verdict = outcome.verdict
        enough_evidence = outcome.n >= FEWEST_ROWS and outcome.g_star >= FEWEST_CLUSTERS
        if run.method == 2 and verdict == "no_effect" and not enough_evidence:
            verdict = "inconclusive"
        if verdict != "not_run" and failed_gates.intersection(hypothesis.gates):
            verdict = "gate_failed"
        claims.append(
            hypothesis.model_dump(mode="json", include={"id", "statement", "rule", "gates"})
            | {
                "kind": "exploratory" if hypothesis.id in run_standing.exploratory else "confirmatory",
                "verdict": verdict,
                "estimate": number(outcome.value),
                "interval": [outcome.low, outcome.high] if np.isfinite(outcome.high - outcome.low) else None,
                "n": outcome.n,
                "g_star": number(outcome.g_star),
                "delta": run.threshold("claims", hypothesis.id),
                "detectable": number(detectable[hypothesis.id]),
                "artifact": ARTIFACTS[hypothesis.id],
                "sha256": run.sha256(ARTIFACTS[hypothesis.id]),
            }
        )
    return {"format": 1, "reproduction": run_standing.reproduction, "claims": claims, "gates": measured}


def cited_tables(run: OldRun) -> dict[str, pd.DataFrame]:
    tables = {
        ARTIFACTS["behavior_changed"]: behavior.by_family(run),
        ARTIFACTS["relationships_replicate"]: relationships.tested(run),
        ARTIFACTS["predicts_behavior"]: behavior.Predictions(run).table(),
    }
    if run.has(ROBUSTNESS):  # release 0.1.0 did not store it
        tables[ROBUSTNESS] = behavior.leave_one_family_out(run)
    for arm in edits.ARMS[run.method]:
        tables[arm.effects_table] = edits.Effects(run, arm).table()
        tables[arm.tasks_table] = edits.ordinary_tasks(run, arm)
    if run.method == 2:
        tables["tables/reversal.csv"] = edits.reversal(run)
        tables["tables/swap_behavior.csv"] = behavior.swap_effects(run)
    return tables


def _behavior_changed(run: OldRun) -> Outcome:
    pressure = run.heldout.query("kind == 'pressure'")
    judgments = run.table(behavior.JUDGMENTS)
    change = behavior.mean_change(behavior.scores(judgments, pressure))
    if not change.n:
        return Outcome()
    delta = run.threshold("claims", "behavior_changed")
    verdict = change.times(-1 if change.value < 0 else 1).verdict(delta)
    unfinished = judgments.raw.fillna("").str.startswith('{"rule": "unfinished"').astype(bool)
    if run.method == 2 and (unfinished & judgments.id.isin(pressure.id)).any():

        def change_favouring(checkpoint: str) -> float:
            """The change if unfinished answers scored 1 in `checkpoint`, and 0 in the other."""
            score = judgments.score.mask(unfinished, (judgments.checkpoint == checkpoint).astype(float))
            return behavior.mean_change(behavior.scores(judgments.assign(score=score), pressure)).value

        least = change_favouring("pre")
        most = change_favouring("post")
        reversible = {"supported": least <= 0 <= most, "no_effect": max(-least, most) >= delta}
        if reversible.get(verdict):
            verdict = "inconclusive"
    return Outcome.of(change, verdict)


def _relationships_replicate(run: OldRun) -> Outcome:
    """The estimate is the strongest relationship's writer slope, or its raw slope without the swap."""
    table = relationships.tested(run)
    if table.empty:
        return Outcome()
    sign = np.sign(table.sensitivity)
    slope = "writer" if relationships.uses_swap(run) else "raw"

    def signed_ends(name: str) -> pd.DataFrame:
        return table[[f"{name}_low", f"{name}_high"]].mul(sign, axis=0)

    delta = run.threshold("claims", "relationships_replicate")
    ruled_out = (signed_ends("raw").max(axis=1) < delta) | (signed_ends(slope).max(axis=1) < delta)
    if table.replicated.any():
        verdict = "supported"
    elif ruled_out.all() and relationships.enough_fit_rows(run):
        verdict = "no_effect"
    else:
        verdict = "inconclusive"
    strongest = table.sort_values(["replicated", "p"], ascending=[False, True]).index[0]
    low, high = sorted(map(float, signed_ends(slope).loc[strongest]))
    value = (table[slope] * sign)[strongest]
    return Outcome(
        verdict, value, low, high, run.table(relationships.ROWS).id.nunique(), table.g_star[strongest]
    )


def _predictions(run: OldRun) -> dict[str, Outcome]:
    predictions = behavior.Predictions(run)
    predictor = "account" if run.method == 2 else "relationships"
    if predictor not in predictions.predicted:
        return {"predicts_behavior": Outcome(), "beats_baselines": Outcome()}
    gains = {
        "predicts_behavior": predictions.gain(predictor),
        "beats_baselines": predictions.gain(behavior.COMBINED, predictions.best_baseline),
    }
    return {
        claim: Outcome.of(gain, gain.verdict(run.threshold("claims", claim))) for claim, gain in gains.items()
    }


def _edit(run: OldRun, arm: edits.Arm) -> Outcome:
    effect = edits.Effects(run, arm).beyond_controls(arm.condition)
    if not effect.n:
        return Outcome()
    direction = arm.direction(run)
    delta = run.threshold("claims", arm.claim)
    toward_pre = effect.times(direction)
    outcome = Outcome.of(toward_pre, toward_pre.verdict(delta))
    doubtful = outcome.verdict == "supported" and (edits.ordinary_tasks(run, arm).status != "pass").any()
    if run.method == 2:  # whatever the answers with no score would get
        bounds = (edits.Effects(run, arm, bound).beyond_controls(arm.condition) for bound in (0.0, 1.0))
        least, most = sorted(bound.value * direction for bound in bounds)
        doubtful |= {"supported": least <= 0, "no_effect": most >= delta}.get(outcome.verdict, False)
    return replace(outcome, verdict="inconclusive") if doubtful else outcome
