"""The three gates, from stored rows and tables."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pandas as pd

from mapdiff.maths.goodness import chance
from mapdiff.plan.instrument import names_claude
from mapdiff.plan.schema import Plan
from mapdiff.rules.interface import Artifacts
from mapdiff.rules.method1.behavior import clusters_of
from mapdiff.rules.method1.hypotheses import INSTRUMENT, MAP, SAE
from mapdiff.rules.method1.paths import COVERAGE, INSTRUMENT_RECORD

Measurement = tuple[str, float, str, bool]  # what, its value, what it needs, whether it passed


def number(value: float) -> float | None:
    """The value, or None in place of NaN, which JSON lacks."""
    return float(value) if np.isfinite(value) else None


def gates(run: Artifacts, plan: Plan, prompts: pd.DataFrame) -> list[dict[str, Any]]:
    found = {
        MAP: ("tables/map_fit.csv", _map_fitness(run, prompts)),
        SAE: ("tables/sae_reconstruction.csv", _sae_fitness(run, plan)),
        INSTRUMENT: (INSTRUMENT_RECORD, instrument_validity(run, plan)),
    }
    return [gate(name, *own) for name, own in found.items()]


def gate(name: str, artifact: str, measured: Iterable[Measurement]) -> dict[str, Any]:
    listed = [{"what": w, "value": number(v), "needs": n, "passed": bool(p)} for w, v, n, p in measured]
    passed = bool(listed) and all(measurement["passed"] for measurement in listed)
    return {"id": name, "passed": passed, "artifact": artifact, "measurements": listed}


def _map_fitness(run: Artifacts, prompts: pd.DataFrame) -> Iterator[Measurement]:
    for c, rows in run.table("rows/map_fit.parquet").groupby("checkpoint", sort=False):
        own, identity = (rows[rows.predictor == p].set_index("id") for p in ("map", "identity_bias"))
        clusters = clusters_of(prompts.set_index("id").loc[own.index])
        error, spread = own.error.to_numpy(), own.spread.to_numpy()
        estimates = {"R²": (clusters.explained(error, spread), 0.0)}
        if len(identity):  # there is none between states of different widths
            gain = clusters.ratio(identity.error[own.index].to_numpy() - error, spread)
            estimates["R² over identity plus bias"] = (gain, 0.0)
        estimates["top-1 retrieval"] = (clusters.mean(own["rank"].to_numpy() <= 1), chance(len(own)))
        for what, (estimate, floor) in estimates.items():
            yield f"{c} map, {what}", estimate.value, f"an interval above {floor:.2g}", estimate.low > floor


def _sae_fitness(run: Artifacts, plan: Plan) -> Iterator[Measurement]:
    least, gap = plan.gates.variance_explained.value, plan.gates.variance_gap.value
    for sae, rows in run.table("tables/sae_reconstruction.csv").groupby("sae", sort=False):
        for c, explained in zip(rows.checkpoint, rows.variance_explained, strict=True):
            yield (
                f"{sae} SAE on {c}, variance explained",
                explained,
                f"at least {least:g}",
                explained >= least,
            )
        apart = np.ptp(rows.variance_explained.to_numpy())
        yield f"{sae} SAE, gap between the checkpoints", apart, f"at most {gap:g}", apart <= gap
    along, least = run.table(COVERAGE).set_index("part").share, plan.gates.changed_direction.value
    for sae in ("context", "answer"):
        kept, what = along[f"{sae}_direction"], f"{sae} SAE, the most that it may keep of the largest change"
        yield what, kept, f"at least {least:g}, if a change shows in the answers", not kept < least
    for row in run.table("tables/sae_semantics.csv").query("status != 'not_run'").itertuples():
        what = f"{row.sae} SAE on {row.checkpoint}, {row.check.replace('_', ' ')}"
        yield what, row.value, f"above its null, {row.null:.3g}", row.value > row.null


def instrument_validity(run: Artifacts, plan: Plan) -> Iterator[Measurement]:
    instrument, least = run.json(INSTRUMENT_RECORD), plan.gates.kappa.value
    record = instrument["record"]
    if names_claude(instrument["identity"] or ""):  # a bundle's judgments; a live judge is refused
        yield "judge", np.nan, "one other than Claude, which the method rules out", False
    elif plan.data.exact_scores:
        yield "scores declared exact by the plan", np.nan, "a simulation", True
    elif record is None or record["identity"] != instrument["identity"]:
        yield "validation record", np.nan, "one for this exact instrument", False
    else:
        for source, figures in record["sources"].items():
            kappa = figures["kappa"]["value"] or 0.0
            yield f"κ against people on {source}", kappa, f"at least {least:g}", kappa >= least
