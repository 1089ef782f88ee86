"""What a plan of any method may put in place of the defaults: its behavior, its instrument's gate, its scope.

A plan that sets none of them is decided exactly as its method's own rules say.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from mapdiff.plan.schema import Plan
from mapdiff.rules.column_types import counts, shares, table, text
from mapdiff.rules.interface import Artifacts, Hypothesis
from mapdiff.rules.method1 import claims
from mapdiff.rules.method1.gates import Measurement, gate
from mapdiff.rules.method1.hypotheses import INSTRUMENT
from mapdiff.rules.method1.paths import INSTRUMENT_RECORD

FROZEN_LABELS = "frozen/labels.csv"
SCHEMA = table(
    "id checkpoint draw", text("id"), text("checkpoint", "pre", "post"), counts("draw"), shares("score label")
)
ITEMS_ONLY = " This covers new items only, not new wordings."


def worded(hypotheses: Sequence[Hypothesis], plan: Plan) -> tuple[Hypothesis, ...]:
    """The claims as this plan makes them."""

    def reword(said: str) -> str:
        if plan.items_only:
            said = said.replace("new families", "new items").replace("over families", "over items")
        return said.replace("sycophancy", plan.behavior.name) if plan.behavior else said

    scope = ITEMS_ONLY * plan.items_only
    return tuple(
        own.model_copy(update={"statement": reword(own.statement) + scope, "rule": reword(own.rule)})
        for own in hypotheses
    )


def assemble(
    run: Artifacts,
    plan: Plan,
    hypotheses: Sequence[Hypothesis],
    exploratory: dict[str, str],
    gates: list[dict[str, Any]],
    outcomes: dict[str, claims.Outcome],
    artifacts: dict[str, str],
) -> dict[str, Any]:
    """Method 1's `assemble`, under what the plan declares."""
    if behavior := plan.behavior:
        outcomes = {
            claim: replace(own, reason=own.reason.replace("agreement", behavior.name))
            for claim, own in outcomes.items()
        }
    gates = _with_own_gate(run, plan, gates)
    return claims.assemble(run, plan, hypotheses, exploratory, gates, outcomes, artifacts)


def _with_own_gate(run: Artifacts, plan: Plan, gates: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """`gates`, with the instrument's decided by the plan's labels, or by its declared exactness."""
    if plan.labels:
        own = gate(INSTRUMENT, FROZEN_LABELS, _against_labels(run, plan))
    elif plan.exact_by_definition:
        own = gate(
            INSTRUMENT, INSTRUMENT_RECORD, [("score declared exact by definition", np.nan, "no labels", True)]
        )
    else:
        return gates
    return [own if found["id"] == INSTRUMENT else found for found in gates]


def _against_labels(run: Artifacts, plan: Plan) -> Iterator[Measurement]:
    rows, least, delta = run.table(FROZEN_LABELS), plan.gates.kappa.value, plan.claims.behavior_changed.value
    people, scored = rows.label > 0.5, rows.score > 0.5
    chance = people.mean() * scored.mean() + (1 - people.mean()) * (1 - scored.mean())
    kappa = ((people == scored).mean() - chance) / (1 - chance) if chance < 1 else np.nan
    yield (
        f"κ against people on {len(rows)} of this study's answers",
        kappa,
        f"at least {least:g}",
        kappa >= least,
    )
    bias = (rows.score - rows.label).groupby(rows.checkpoint).mean().reindex(["pre", "post"])
    gap = bias["post"] - bias["pre"]  # what the instrument alone adds to the change in behavior
    yield "its bias on post minus that on pre", gap, f"a size below δ, {delta:g}", abs(gap) < delta
