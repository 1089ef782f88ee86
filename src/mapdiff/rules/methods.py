"""The rules of each method version."""

from collections.abc import Sequence
from typing import Any

from mapdiff.errors import Refusal
from mapdiff.plan.schema import Plan
from mapdiff.rules import declared
from mapdiff.rules.interface import PROMPTS, Artifacts, Hypothesis, Rules
from mapdiff.rules.method1 import claims as claims1
from mapdiff.rules.method1 import hypotheses as hypotheses1
from mapdiff.rules.method1 import schemas as schemas1
from mapdiff.rules.method1.gates import gates
from mapdiff.rules.method2 import claims as claims2
from mapdiff.rules.method2 import hypotheses as hypotheses2
from mapdiff.rules.method2 import schemas as schemas2


def _decide1(
    run: Artifacts, plan: Plan, hypotheses: Sequence[Hypothesis], exploratory: dict[str, str]
) -> dict[str, Any]:
    prompts = run.table(PROMPTS).query("split == 'heldout'")
    found = gates(run, plan, prompts), claims1.ungated(run, plan, prompts)
    return declared.assemble(run, plan, hypotheses, exploratory, *found, claims1.ARTIFACTS)


METHODS = {
    1: Rules(hypotheses1.HYPOTHESES, hypotheses1.touched, schemas1.schema_of, _decide1, claims1.cited_tables),
    2: Rules(
        hypotheses2.HYPOTHESES, hypotheses2.touched, schemas2.schema_of, claims2.decide, claims2.cited_tables
    ),
}


def rules_of(method: int) -> Rules:
    if method not in METHODS:
        raise Refusal(f"This mapdiff does not have method {method!r}. Upgrade mapdiff.")
    return METHODS[method]
