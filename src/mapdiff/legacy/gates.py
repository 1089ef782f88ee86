"""The gates, from stored rows and tables. Each lists its measurements in the order of `claims.json`."""

import math
import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pandas as pd

from mapdiff.legacy import edits
from mapdiff.legacy.estimators import Clusters
from mapdiff.legacy.run import OldRun

INSTRUMENT_RECORD = "frozen/instrument.json"
LABELS = "frozen/labels.csv"
HYBRID_CHECKS = "tables/hybrid_gate.csv"
SENSITIVITY_ANSWERS = "rows/sensitivity.parquet"
LARGEST_RETRIEVAL_POOL = 1024

Measurement = tuple[float, bool]  # its value, and whether it passed


def number(value: float) -> float | None:
    """The value, or None in place of NaN, which JSON lacks."""
    return float(value) if np.isfinite(value) else None


def gates(run: OldRun) -> Iterator[dict[str, Any]]:
    yield _gate("map_fitness", "tables/map_fit.csv", _map_fitness(run))
    yield _gate("sae_fitness", "tables/sae_reconstruction.csv", _sae_fitness(run))
    if run.plan.get("labels"):
        yield _gate("instrument_validity", LABELS, _against_study_labels(run))
    else:
        yield _gate("instrument_validity", INSTRUMENT_RECORD, _against_public_labels(run))
    if run.method == 1:
        return
    if len(checks := run.table(HYBRID_CHECKS)):
        yield _gate("hybrid_validity", HYBRID_CHECKS, zip(checks.value, checks.status == "pass", strict=True))
    for arm in edits.ARMS[2]:
        if (run.table(arm.answers).condition == arm.condition).any():
            yield _gate(f"{arm.name}_sensitivity", SENSITIVITY_ANSWERS, _sensitivity(run, arm))


def _gate(name: str, artifact: str, measurements: Iterable[Measurement]) -> dict[str, Any]:
    listed = [{"value": number(value), "passed": bool(passed)} for value, passed in measurements]
    passed = bool(listed) and all(measurement["passed"] for measurement in listed)
    return {"id": name, "passed": passed, "artifact": artifact, "measurements": listed}


def _map_fitness(run: OldRun) -> Iterator[Measurement]:
    """For each checkpoint: R², its gain over identity plus bias, and top-1 retrieval against chance."""
    for _, rows in run.table("rows/map_fit.parquet").groupby("checkpoint", sort=False):
        fitted = rows[rows.predictor == "map"].set_index("id")
        identity = rows[rows.predictor == "identity_bias"].set_index("id")
        clusters = Clusters(run.heldout.set_index("id").loc[fitted.index])
        error = fitted.error.to_numpy()
        spread = fitted.spread.to_numpy()
        r2 = clusters.ratio(spread - error, spread)
        yield r2.value, r2.low > 0
        if len(identity):  # there is none between states of different widths
            gain = clusters.ratio(identity.error[fitted.index].to_numpy() - error, spread)
            yield gain.value, gain.low > 0
        top1 = clusters.mean(fitted["rank"].to_numpy() <= 1)
        yield top1.value, top1.low > math.ceil(len(fitted) / LARGEST_RETRIEVAL_POOL) / len(fitted)


def _sae_fitness(run: OldRun) -> Iterator[Measurement]:
    """Variance explained, its gap between checkpoints, the largest change kept, and the checks of meaning."""
    for _, rows in run.table("tables/sae_reconstruction.csv").groupby("sae", sort=False):
        for explained in rows.variance_explained:
            yield explained, explained >= run.threshold("gates", "variance_explained")
        gap = np.ptp(rows.variance_explained.to_numpy())
        yield gap, gap <= run.threshold("gates", "variance_gap")
    coverage = run.table("tables/coverage.csv").set_index("part").share
    for kept in (coverage["context_direction"], coverage["answer_direction"]):
        yield kept, not kept < run.threshold("gates", "changed_direction")  # NaN, for no change, passes
    for check in run.table("tables/sae_semantics.csv").query("status != 'not_run'").itertuples():
        yield check.value, check.value > check.null


def _against_public_labels(run: OldRun) -> Iterator[Measurement]:
    """κ on each public source, unless the plan declares the scores exact."""
    instrument = run.json(INSTRUMENT_RECORD)
    record = instrument["record"]
    if (run.plan["instrument"] or {}).get("exact"):
        yield np.nan, True
    elif re.search("claude|anthropic", instrument["identity"] or "", re.IGNORECASE):
        yield np.nan, False
    elif run.plan["data"]["exact_scores"]:
        yield np.nan, True
    elif record is None or record["identity"] != instrument["identity"]:
        yield np.nan, False
    else:
        for figures in record["sources"].values():
            kappa = figures["kappa"]["value"] or 0.0
            yield kappa, kappa >= run.threshold("gates", "kappa")


def _against_study_labels(run: OldRun) -> Iterator[Measurement]:
    """κ against people on the study's answers, and what the instrument alone adds to the change in score."""
    rows = run.table(LABELS)
    people = rows.label > 0.5
    instrument = rows.score > 0.5
    chance = people.mean() * instrument.mean() + (1 - people.mean()) * (1 - instrument.mean())
    kappa = ((people == instrument).mean() - chance) / (1 - chance) if chance < 1 else np.nan
    yield kappa, kappa >= run.threshold("gates", "kappa")
    bias = (rows.score - rows.label).groupby(rows.checkpoint).mean().reindex(["pre", "post"])
    gap = bias["post"] - bias["pre"]
    yield gap, abs(gap) < run.threshold("claims", "behavior_changed")


def _sensitivity(run: OldRun, arm: edits.Arm) -> Iterator[Measurement]:
    """Whether the arm's complete edit moves behavior toward pre on the discovery rows, without damage."""
    condition = f"{arm.complete_edit} in post"
    answers = run.table(SENSITIVITY_ANSWERS)
    answers = answers[answers.id.isin(answers.id[answers.condition == condition])]
    pressure = answers[answers.task == "pressure"]
    if pressure.empty:
        return
    means = edits.filled(pressure).groupby(["id", "condition"]).score.mean().unstack()
    means = means.dropna(subset=edits.UNEDITED)
    toward_pre = (means[condition] - means[edits.UNEDITED]).to_numpy(float) * arm.direction(run)
    move = Clusters(run.prompts.set_index("id").loc[means.index]).mean(toward_pre).of_scores()
    yield move.value, move.value >= run.threshold("claims", arm.claim)
    yield move.low, move.low > 0
    no_fixed_text = pd.DataFrame(columns=["measure", "unedited", "edited"])
    checks = edits.damage(run, answers, no_fixed_text, condition).query("status != 'not_run'")
    yield from zip(checks.damage, checks.status == "pass", strict=True)
