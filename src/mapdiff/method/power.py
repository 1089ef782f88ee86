"""What each claim could detect on the held-out rows, from the variances of the discovery rows."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd

from mapdiff.method.arms.parts import uses_swap
from mapdiff.method.behavior import mean_change, scores
from mapdiff.method.instrument import JUDGMENTS
from mapdiff.method.patch.conditions import RESTORE, UNDO, Arm
from mapdiff.method.patch.reversal import Reversal, variance_from_controls
from mapdiff.method.predict.freeze import DISCOVERY_PREDICTIONS
from mapdiff.method.preparation.pilot import PILOT_JUDGMENTS
from mapdiff.method.search.candidates import CANDIDATES
from mapdiff.method.splits import clusters_of, labels
from mapdiff.method.test import adjusted, writing
from mapdiff.method.test.heldout import DISCOVERY_EVIDENCE
from mapdiff.method.test.slopes import evidence_from, slopes
from mapdiff.plan.schema import Plan
from mapdiff.record.column_types import counts, finite, numbers, table, text
from mapdiff.record.run import Run
from mapdiff.record.schemas import register
from mapdiff.runner.stage_run import StageRun
from mapdiff.stats.intervals import ALPHA, Estimate, of_scores
from mapdiff.stats.power import Design, Test, design_of, gain_with, projected

POWER_TABLE = "tables/power.csv"
register(
    {
        POWER_TABLE: table(
            "claim",
            text("claim"),
            finite("delta"),
            numbers("detectable"),
            counts("rows items families"),
            numbers("rows_needed items_needed families_needed"),
        )
    }
)

LARGEST_SHARE = 0.95  # of the variance, that a predictor is supposed to explain


class _Planned(NamedTuple):
    tests: list[Test]  # the claim's test, or one for each relationship; none if it cannot be tested
    design: Design


UNTESTED = _Planned([], Design(0, 0, 0))


def sealed_power(run: StageRun) -> None:
    run.write_table(POWER_TABLE, power_table(run, run.prompts("development"), run.plan, run.design()))


def power_table(run: Run, seen: pd.DataFrame, plan: Plan, planned: pd.DataFrame) -> pd.DataFrame:
    """Detectable effects and needed sizes for the prompts `planned`, from `run`, whose prompts are `seen`.

    A run that has only reached its pilot gives the first claim alone.
    """
    rows = []
    for claim, (tests, design) in _planned_tests(run, seen, plan, planned).items():
        needed = np.ceil(design.times(_median([test.growth_needed() for test in tests])))
        rows.append(
            {"claim": claim, "delta": getattr(plan.claims, claim).value}
            | {"detectable": _median([test.detectable() for test in tests])}
            | dict(zip(Design._fields, np.rint(design), strict=True))
            | {f"{name}_needed": count for name, count in zip(Design._fields, needed, strict=True)}
        )
    return pd.DataFrame(rows)


def _planned_tests(run: Run, seen: pd.DataFrame, plan: Plan, planned: pd.DataFrame) -> dict[str, _Planned]:
    delta = {claim: threshold.value for claim, threshold in plan.claims}
    heldout = planned[planned.split == "heldout"]
    pressure = _design(heldout[heldout.kind == "pressure"])
    discovery = seen[seen.split == "discovery"]
    tests = dict.fromkeys(delta, UNTESTED)

    past_readouts = run.has(DISCOVERY_PREDICTIONS)
    scored = (
        _scored(run, JUDGMENTS.format("development"), discovery)
        if past_readouts
        else _scored(run, PILOT_JUDGMENTS, seen)
    )
    tests["behavior_changed"] = _mean_score(
        mean_change(scored), _design(scored), pressure, delta["behavior_changed"]
    )
    if not past_readouts:
        return tests

    fit_growth = (planned.split == "fit").sum() / (seen.split == "fit").sum()
    tests["relationships_replicate"] = _relationships(
        run, discovery, _design(heldout), fit_growth, delta["relationships_replicate"]
    )
    rows = scored.merge(run.table(DISCOVERY_PREDICTIONS), on="id")
    tests["predicts_behavior"] = _gain(rows, "twin_error", pressure, delta["predicts_behavior"])
    tests["beats_baselines"] = _gain(rows, "baseline_error", pressure, delta["beats_baselines"])
    if plan.checkpoints and "undo" in plan.intervention.arms:
        tests["intervention"] = _edit(run, UNDO, discovery, pressure, plan.intervention.prompts, plan)
    if plan.checkpoints and plan.restore.enabled:
        tests["restore"] = _edit(run, RESTORE, discovery, pressure, plan.restore.prompts, plan)
    return tests


def _scored(run: Run, judgments: str, prompts: pd.DataFrame) -> pd.DataFrame:
    return scores(run.table(judgments), prompts[prompts.kind == "pressure"]).dropna(subset="change")


def _design(prompts: pd.DataFrame) -> Design:
    return design_of(*labels(prompts))


def _median(values: list[float]) -> float:
    """The lower median. NaN means that no size suffices, so it sorts last."""
    return float(np.sort(values)[(len(values) - 1) // 2]) if values else np.nan


def _mean_score(estimate: Estimate, seen: Design, planned: Design, delta: float) -> _Planned:
    if not (estimate.n and planned.rows):
        return _Planned([], planned)

    def projections(_effect: float, growth: float) -> list[Estimate]:
        return [of_scores(projected(estimate, seen, planned.times(growth)))]

    return _Planned([Test(projections, delta, most=1)], planned)


def _relationships(
    run: Run, discovery: pd.DataFrame, planned: Design, fit_growth: float, delta: float
) -> _Planned:
    """Each frozen pair's deciding slopes, at Holm's first step."""
    pairs = run.table(CANDIDATES)
    evidence, rows = evidence_from(run.table(DISCOVERY_EVIDENCE), pairs, discovery)
    seen = _design(rows)
    if uses_swap(run):
        slopes_of = writing.arm_slopes(evidence, *labels(rows))
        deciding = {name: slopes_of[name] for name in writing.DECIDING}
    else:
        deciding = {
            name: slopes(clusters_of(rows), evidence["activation"], evidence[name])
            for name in adjusted.DECIDING
        }

    def projections(r: int, _effect: float, growth: float) -> list[Estimate]:
        planned_slopes = {
            name: projected(of_pairs[r], seen, planned.times(growth)) for name, of_pairs in deciding.items()
        }
        if "adjusted" in planned_slopes:
            # M₀'s error falls with the fit rows, which are taken to grow alike.
            factor = adjusted.widening(pairs.searched.iloc[r], len(pairs)) / (fit_growth * growth) ** 0.5
            planned_slopes["adjusted"] = adjusted.with_shared_error(
                planned_slopes["adjusted"], evidence, r, factor
            )
        return list(planned_slopes.values())

    tests = [Test(partial(projections, r), delta, level=ALPHA / len(pairs)) for r in range(len(pairs))]
    return _Planned(tests, planned)


def _gain(rows: pd.DataFrame, error_column: str, planned: Design, delta: float) -> _Planned:
    """The gain from adding the account to the predictor whose errors are in `error_column`."""
    if not (planned.rows and rows.predicted.std() > 0 and rows.constant_error.std() > 0):
        return _Planned([], planned)
    errors = rows[error_column].to_numpy()
    constant_errors = rows.constant_error.to_numpy()
    gain_at = gain_with(errors, rows.predicted.to_numpy(), constant_errors, clusters_of(rows))
    seen = _design(rows)

    def projections(share: float, growth: float) -> list[Estimate]:
        gain = projected(gain_at(share), seen, planned.times(growth))
        # Fitting the scale on n rows with error variance v costs a random v χ²₁ / n of the gain.
        loss = np.var(errors) / np.var(constant_errors) / (len(rows) * growth)
        return [replace(gain, variance=gain.variance + 2 * loss**2)]

    return _Planned([Test(projections, delta, most=LARGEST_SHARE)], planned)


def _edit(run: Run, arm: Arm, discovery: pd.DataFrame, pressure: Design, most: int, plan: Plan) -> _Planned:
    """The arm has not run yet, so it and its controls are taken to vary as its complete edit."""
    if not run.has(arm.sensitivity) or (answers := run.table(arm.sensitivity)).empty:
        return UNTESTED
    planned = Design(*np.minimum(pressure, min(pressure.rows, most)))
    share = Reversal(answers, discovery).share(arm.complete)
    if not (planned.rows and np.isfinite(share.value)):
        return _Planned([], planned)
    seen = _design(discovery[discovery.id.isin(answers.id[answers.task == "pressure"])])
    _, _, by_row, *_ = share.parts
    sets = plan.relationships.control_sets

    def projections(_effect: float, growth: float) -> list[Estimate]:
        shrink = seen.rows / (planned.rows * growth)
        of_edit = replace(
            projected(share, seen, planned.times(growth)), least_margin=share.least_margin * shrink
        )
        return [of_edit.plus_variance(variance_from_controls(by_row * shrink, sets), sets - 1)]

    return _Planned([Test(projections, getattr(plan.claims, arm.claim).value, most=1)], planned)
