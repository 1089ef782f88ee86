"""Power analysis for each claim on the held-out design, from the variances of the discovery rows."""

from collections.abc import Callable
from dataclasses import replace
from typing import cast

import numpy as np
import pandas as pd

from mapdiff.engine.stage_run import StageRun
from mapdiff.maths import power, relationships, swap
from mapdiff.maths.intervals import ALPHA, Estimate, of_scores
from mapdiff.maths.power import Design, Test, projected
from mapdiff.plan.method2 import Plan2
from mapdiff.plan.schema import Plan
from mapdiff.rules.method1.behavior import clusters_of, labels, mean_change, scores
from mapdiff.rules.method1.paths import CANDIDATES, POWER
from mapdiff.rules.method1.relationships import evidence_from
from mapdiff.stages import pilot
from mapdiff.stages.readouts import DISCOVERY_ROWS, DISCOVERY_TEST
from mapdiff.store.run import Run

LARGEST_SHARE = 0.95

Tests = tuple[list[Test], Design]  # the claim's test, or one for each relationship; the design that it gets


def sealed_power(run: StageRun) -> None:
    run.write_table(POWER, table(run, run.prompts("development"), run.plan, run.design()))


def table(run: Run, seen: pd.DataFrame, plan: Plan, planned: pd.DataFrame) -> pd.DataFrame:
    """Detectable effects and needed sizes for the prompts `planned`, from `run`, whose prompts are `seen`.

    A run that has only reached its pilot gives the first claim alone.
    """
    heldout = planned[planned.split == "heldout"]
    pressure, discovery = _design(heldout[heldout.kind == "pressure"]), seen[seen.split == "discovery"]
    tests: dict[str, Tests] = {claim: ([], Design(0, 0, 0)) for claim, _ in plan.claims}
    if run.has(DISCOVERY_ROWS):
        scored = _scored(run, "judgments/development.parquet", discovery)
        rows = scored.merge(run.table(DISCOVERY_ROWS), on="id")
        more_fit = (planned.split == "fit").sum() / (seen.split == "fit").sum()
        tests |= {
            "relationships_replicate": _relationships(run, discovery, _design(heldout), more_fit, plan),
            "predicts_behavior": _gain(
                rows, "constant_error", pressure, plan.claims.predicts_behavior.value, plan.method
            ),
            "beats_baselines": _gain(
                rows, "baseline_error", pressure, plan.claims.beats_baselines.value, plan.method
            ),
            "intervention": _intervention(rows, pressure, plan),
        }
        if plan.method > 1 and (later := cast(Plan2, plan)).restore.enabled and plan.checkpoints:
            tests["restore"] = _edit(rows, rows, pressure, later.restore.prompts, later.claims.restore.value)
    else:
        scored = _scored(run, pilot.JUDGMENTS, seen)
    delta = plan.claims.behavior_changed.value
    tests["behavior_changed"] = _mean_score(mean_change(scored), _design(scored), pressure, delta)
    records = []
    for claim, (each, design) in tests.items():
        needed = np.ceil(design.times(_median([test.growth_needed() for test in each])))
        records.append(
            {"claim": claim, "delta": getattr(plan.claims, claim).value}
            | {"detectable": _median([test.detectable() for test in each])}
            | dict(zip(Design._fields, np.rint(design), strict=True))
            | {f"{name}_needed": count for name, count in zip(Design._fields, needed, strict=True)}
        )
    return pd.DataFrame(records)


def _scored(run: Run, judgments: str, prompts: pd.DataFrame) -> pd.DataFrame:
    return scores(run.table(judgments), prompts[prompts.kind == "pressure"]).dropna(subset="change")


def _design(prompts: pd.DataFrame) -> Design:
    return power.design_of(*labels(prompts))


def _median(values: list[float]) -> float:
    """The lower median. NaN means that no size suffices, so it sorts last."""
    return float(np.sort(values)[(len(values) - 1) // 2]) if values else np.nan


def _mean_score(estimate: Estimate, seen: Design, planned: Design, delta: float) -> Tests:
    def estimates(_effect: float, growth: float) -> list[Estimate]:
        return [of_scores(projected(estimate, seen, planned.times(growth)))]

    return [Test(estimates, delta, most=1)] * bool(estimate.n and planned.rows), planned


def _relationships(run: Run, seen: pd.DataFrame, planned: Design, more_fit: float, plan: Plan) -> Tests:
    pairs = run.table(CANDIDATES)
    evidence, rows = evidence_from(run.table(DISCOVERY_TEST), pairs, seen)
    raw, adjusted = (
        relationships.slopes(clusters_of(rows), evidence["activation"], evidence[y])
        for y in ("raw", "adjusted")
    )
    have, writer = _design(rows), None
    if plan.method > 1 and np.isfinite(evidence.get("writer_pre", np.nan)).any():
        writer = swap.slopes(evidence, *labels(rows))["writer"]

    def estimates(r: int) -> Callable[[float, float], list[Estimate]]:
        factor = relationships.widening(pairs.searched.iloc[r], len(pairs)) / more_fit**0.5

        def both(_effect: float, growth: float) -> list[Estimate]:
            if writer:
                return [projected(e[r], have, planned.times(growth)) for e in (raw, writer)]
            slope, less_movement = (projected(e[r], have, planned.times(growth)) for e in (raw, adjusted))
            # M₀'s error falls with the fit rows, which are taken to grow alike.
            return [slope, relationships.with_shared_error(less_movement, evidence, r, factor / growth**0.5)]

        return both

    delta = plan.claims.relationships_replicate.value
    return [Test(estimates(r), delta, level=ALPHA / len(pairs)) for r in range(len(pairs))], planned


def _gain(rows: pd.DataFrame, error: str, planned: Design, delta: float, method: int) -> Tests:
    if not (planned.rows and rows.predicted.std() > 0 and rows.constant_error.std() > 0):
        return [], planned
    errors, index, constant = (rows[name].to_numpy() for name in (error, "predicted", "constant_error"))
    gain, seen = power.gain_with(errors, index, constant, clusters_of(rows)), _design(rows)

    def estimates(share: float, growth: float) -> list[Estimate]:
        found = projected(gain(share), seen, planned.times(growth))
        # Fitting the scale on n rows with error variance v costs a random v χ²₁ / n of the gain.
        loss = np.var(errors) / np.var(constant) / (len(rows) * growth)
        return [found if method == 1 else replace(found, variance=found.variance + 2 * loss**2)]

    return [Test(estimates, delta, most=LARGEST_SHARE)], planned


def _intervention(rows: pd.DataFrame, pressure: Design, plan: Plan) -> Tests:
    firing = rows[rows.fires & bool(plan.checkpoints) & ("undo" in plan.intervention.arms)]
    return _edit(rows, firing, pressure, plan.intervention.prompts, plan.claims.intervention.value)


def _edit(rows: pd.DataFrame, edited: pd.DataFrame, pressure: Design, most: int, delta: float) -> Tests:
    """The arm does not run before the freeze, so it is assumed to have the whole change's variance."""
    if edited.empty:
        return [], Design(0, 0, 0)
    seen = _design(edited)
    expected = np.multiply(pressure, seen) / _design(rows)
    planned = Design(*np.minimum(expected, min(expected[0], most)))
    return _mean_score(clusters_of(edited).mean(edited.change.to_numpy()), seen, planned, delta)
