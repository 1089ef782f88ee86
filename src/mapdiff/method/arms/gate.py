"""The hybrid gate, which holds each hybrid to the worse checkpoint on discovery rows.

A finetune can re-encode its states, so that a hybrid talks nonsense. No claim needs this gate: if it fails,
the freeze seals the test on the adjusted slope in place of the test on the writing slope.
"""

import json
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from mapdiff.method.arms.parts import HYBRIDS, SEALED_TEST, answering_arms, arm_states
from mapdiff.method.arms.swap import ARM, SWAPPED
from mapdiff.method.capture import ANSWERS
from mapdiff.method.features.saes import load_saes
from mapdiff.method.outcomes import Measurement, gate
from mapdiff.method.splits import Split, load_split, sample_by_family
from mapdiff.models.conditions import cross_entropy
from mapdiff.plan.hypotheses import HYBRIDS_GATE
from mapdiff.progress import console
from mapdiff.record.column_types import numbers, table, text
from mapdiff.record.run import Run
from mapdiff.record.schemas import register
from mapdiff.runner.jobs import Models
from mapdiff.runner.stage_run import StageRun
from mapdiff.stats.arrays import Array, centred
from mapdiff.stats.sae import Sae
from mapdiff.stats.states import CHECKPOINTS

HYBRID_GATE = "tables/hybrid_gate.csv"
register(
    {
        HYBRID_GATE: table(
            "arm check",
            ARM,
            text("check"),
            numbers("value limit"),
            text("status", "pass", "fail"),
        )
    }
)


def hybrid_gate(run: StageRun) -> None:
    """Check the hybrids, and freeze which test follows."""
    answers = run.table(SWAPPED.format("development"))
    hybrid_answers = answers[answers.arm.isin(HYBRIDS)]
    checks = pd.DataFrame(_checks(run, hybrid_answers) if len(hybrid_answers) else [])
    passed = bool(len(checks) and (checks.status == "pass").all())
    if len(checks) and not passed:
        console.print(f"  The hybrids failed their gate ({HYBRID_GATE}), so the adjusted slope will decide.")
    run.write_table(HYBRID_GATE, checks)
    arms = [arm for arm in answering_arms(run, "development") if passed or arm not in HYBRIDS]
    run.write_json(SEALED_TEST, {"format": 2, "arms": arms})


def hybrid_gates(run: Run) -> Iterator[dict[str, Any]]:
    """The gate as `claims.json` holds it, if there were hybrids."""
    measurements = [
        Measurement(
            what=f"the {row.arm}'s {row.check}".replace("_", " "),
            value=row.value,
            needs=f"at {'least' if row.check == 'variance_explained' else 'most'} {row.limit:.3g}",
            passed=row.status == "pass",
        )
        for row in run.table(HYBRID_GATE).itertuples()
    ]
    if measurements:
        yield gate(HYBRIDS_GATE, HYBRID_GATE, measurements)


def _checks(run: StageRun, hybrid_answers: pd.DataFrame) -> Iterator[dict[str, Any]]:
    margins = run.plan.swap
    rows = load_split(run, "discovery")
    answer_sae = load_saes(run).answer
    answers = run.table(ANSWERS.format("development"))
    answers = answers[answers.id.isin(hybrid_answers.id)]
    by_checkpoint = [answers[answers.checkpoint == c] for c in CHECKPOINTS]

    worst_rates = answers.groupby("checkpoint")[["empty", "repeating"]].mean().max()
    highest_rates = worst_rates + margins.degenerate_margin.value
    worst_explained = min(_variance_explained(answer_sae, rows.states.answer(c)) for c in CHECKPOINTS)
    highest_loss = max(_loss(run, rows, of_checkpoint) for of_checkpoint in by_checkpoint)
    states = arm_states(run, "development", list(HYBRIDS))
    explained = {arm: _variance_explained(answer_sae, of_arm) for arm, of_arm in states.items()}
    # A constant, or the lack of one, can carry a hybrid to between the checkpoints, where the SAE has seen no
    # states, however good its answers. A re-encoding spoils both.
    better = max(HYBRIDS, key=lambda arm: np.nan_to_num(explained[arm], nan=-np.inf))
    for arm in HYBRIDS:
        of_hybrid = hybrid_answers[hybrid_answers.arm == arm]
        values_and_limits = {
            "empty": (of_hybrid["empty"].mean(), highest_rates["empty"]),
            "repeating": (of_hybrid["repeating"].mean(), highest_rates["repeating"]),
            "loss": (_loss(run, rows, of_hybrid), highest_loss + margins.loss_margin.value),
        }
        if arm == better:
            least_explained = worst_explained - margins.variance_margin.value
            values_and_limits["variance_explained"] = explained[arm], least_explained
        for check, (value, limit) in values_and_limits.items():
            holds = value >= limit if check == "variance_explained" else value <= limit
            key = {"arm": arm, "check": check}
            yield key | {"value": value, "limit": limit, "status": "pass" if holds else "fail"}


def _variance_explained(sae: Sae, states: Array) -> float:
    states = states[np.isfinite(states[:, 0])]
    total = np.square(centred(states)).sum()
    return 1 - np.square(sae.decode(sae.encode(states)) - states).sum() / total if total else np.nan


def _loss(run: StageRun, rows: Split, answers: pd.DataFrame) -> float:
    """The cross-entropy of the first draws under pre, whose writer the hybrids have, in nats a token."""
    pair = run.pair()
    assert pair
    prompts = sample_by_family(rows.prompts, run.plan.swap.loss_prompts, run.rng("hybrid loss"))
    token_ids = [pair.prompter.encode(messages) for messages in prompts.messages]
    texts = answers[answers.draw == 0].set_index("id").tokens[prompts.id].map(json.loads).tolist()
    return run.with_models(partial(_loss_under_pre, prompts=token_ids, answers=texts))


def _loss_under_pre(models: Models, prompts: list[list[int]], answers: list[list[int]]) -> float:
    return cross_entropy(models.pair, "pre", prompts, answers)
