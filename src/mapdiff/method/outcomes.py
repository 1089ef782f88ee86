"""What a step hands to `claims`: a claim's outcome before the gates, and the measurements of a gate."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from mapdiff.plan.hypotheses import FEWEST_CLUSTERS, FEWEST_ROWS, LEAST_EVIDENCE
from mapdiff.stats.intervals import Estimate
from mapdiff.stats.verdicts import verdict

REASONS = {
    "supported": "The interval excludes zero and the estimate reaches δ.",
    "no_effect": "The interval rules δ out.",
    "inconclusive": "The data neither establish an effect of δ nor rule one out.",
}


@dataclass(frozen=True)
class Outcome:
    """A claim's verdict if its gates pass, with its estimate and 95% interval."""

    verdict: str
    reason: str
    value: float = np.nan
    low: float = np.nan
    high: float = np.nan
    n: int = 0  # prompts
    g_star: float = np.nan  # effective clusters
    statement: str | None = None  # a weaker one than the sealed, if that is all that the test could show


def outcome_of(estimate: Estimate, delta: float, *, two_sided: bool = False) -> Outcome:
    name = verdict(estimate, delta, two_sided=two_sided)
    return Outcome(
        verdict=name,
        reason=REASONS[name],
        value=estimate.value,
        low=estimate.low,
        high=estimate.high,
        n=estimate.n,
        g_star=estimate.degrees + 1,
    )


def with_enough_evidence(outcome: Outcome) -> Outcome:
    """A few rows that happen to agree give a narrow interval, which rules nothing out."""
    if outcome.verdict != "no_effect" or (outcome.n >= FEWEST_ROWS and outcome.g_star >= FEWEST_CLUSTERS):
        return outcome
    size = f"This claim has {outcome.n:,} and {outcome.g_star:.1f}."
    return replace(
        outcome, verdict="inconclusive", reason=f"The interval rules δ out. {LEAST_EVIDENCE} {size}"
    )


def despite_missing_scores(outcome: Outcome, filled: Sequence[Outcome], missing: int) -> Outcome:
    """`outcome`, if it is also the outcome with the `missing` scores `filled` each worst way round."""
    if not missing:
        return outcome
    least, most = sorted(bound.value for bound in filled)
    agree = all(bound.verdict == outcome.verdict for bound in filled)
    if outcome.verdict != "inconclusive" and (
        not agree or (outcome.verdict == "supported" and least * most <= 0)
    ):
        outcome = replace(outcome, verdict="inconclusive", reason="Missing scores could change the verdict.")
    bounds = f"Filling the {missing:,} missing scores the worst way round gives {least:.3f} to {most:.3f}."
    return replace(outcome, reason=f"{outcome.reason} {bounds}")


class Measurement(NamedTuple):
    """One condition of a gate."""

    what: str
    value: float
    needs: str
    passed: bool


def at_least(what: str, value: float, least: float) -> Measurement:
    return Measurement(what, value, f"at least {least:g}", value >= least)


def gate(name: str, artifact: str, measurements: Iterable[Measurement]) -> dict[str, Any]:
    """A gate as `claims.json` holds it. It passes if it has measurements, and they all pass."""
    listed = [
        {"what": what, "value": number(value), "needs": needs, "passed": bool(passed)}
        for what, value, needs, passed in measurements
    ]
    all_passed = bool(listed) and all(measurement["passed"] for measurement in listed)
    return {"id": name, "passed": all_passed, "artifact": artifact, "measurements": listed}


def number(value: float) -> float | None:
    """The value, or None in place of NaN, which JSON lacks."""
    return float(value) if np.isfinite(value) else None
