"""The SAE gate: whether the SAEs reconstruct both checkpoints' states, and the change between them."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from mapdiff.method.columns import CHECKPOINT, SAE
from mapdiff.method.features.codes import Codes, Encoded, Saes
from mapdiff.method.features.saes import load_saes
from mapdiff.method.features.semantics import SEMANTICS
from mapdiff.method.maps.fit import MapPair
from mapdiff.method.outcomes import Measurement, at_least, gate
from mapdiff.method.splits import for_split, load_split
from mapdiff.plan.hypotheses import SAE_GATE
from mapdiff.plan.schema import Plan
from mapdiff.record.column_types import counts, estimates, finite, numbers, table, text
from mapdiff.record.run import Run
from mapdiff.record.schemas import register
from mapdiff.runner.stage_run import StageRun
from mapdiff.stats.arrays import Array, centred
from mapdiff.stats.goodness import squared_error
from mapdiff.stats.intervals import Clusters
from mapdiff.stats.states import CHECKPOINTS

RECONSTRUCTION = "tables/sae_reconstruction.csv"
COVERAGE = "tables/coverage.csv"

RECONSTRUCTION_SCHEMA = table(
    "sae checkpoint",
    SAE,
    CHECKPOINT,
    estimates("variance_explained"),
    finite("l0"),
    counts("features dead dense only_here"),
    numbers("difference_kept"),
)
register(
    {
        RECONSTRUCTION: RECONSTRUCTION_SCHEMA,
        for_split(RECONSTRUCTION, "discovery"): RECONSTRUCTION_SCHEMA,
        COVERAGE: table("part", text("part"), numbers("share")),
    }
)

DENSE_RATE = 0.5  # a feature that fires more often is counted as dense
POWER_STEPS = 50


def sae_gate(run: Run, plan: Plan) -> dict[str, Any]:
    return gate(SAE_GATE, RECONSTRUCTION, _sae_fitness(run, plan))


def _sae_fitness(run: Run, plan: Plan) -> Iterator[Measurement]:
    widest_gap = plan.gates.variance_gap.value
    for kind, rows in run.table(RECONSTRUCTION).groupby("sae", sort=False):
        for checkpoint, explained in zip(rows.checkpoint, rows.variance_explained, strict=True):
            what = f"{kind} SAE on {checkpoint}, variance explained"
            yield at_least(what, explained, plan.gates.variance_explained.value)
        gap = np.ptp(rows.variance_explained.to_numpy())
        yield Measurement(
            f"{kind} SAE, gap between the checkpoints", gap, f"at most {widest_gap:g}", gap <= widest_gap
        )

    least_kept = plan.gates.changed_direction.value
    share_of = run.table(COVERAGE).set_index("part").share
    for kind in Saes._fields:
        kept = share_of[f"{kind}_direction"]
        yield Measurement(
            what=f"{kind} SAE, the most that it may keep of the largest change",
            value=kept,
            needs=f"at least {least_kept:g}, if a change shows in the answers",
            passed=np.isnan(kept) or kept >= least_kept,
        )

    for row in run.table(SEMANTICS).query("status != 'not_run'").itertuples():
        what = f"{row.sae} SAE on {row.checkpoint}, {row.check.replace('_', ' ')}"
        yield Measurement(what, row.value, f"above its null, {row.null:.3g}", row.value > row.null)


def reconstruction(run: StageRun, split: str) -> None:
    """Evaluate the frozen SAEs on a split."""
    rows = load_split(run, split).encoded(load_saes(run))
    run.write_table(for_split(RECONSTRUCTION, split), reconstruction_table(rows))


def reconstruction_table(rows: Encoded) -> pd.DataFrame:
    return pd.DataFrame(
        {"sae": kind, "checkpoint": checkpoint, **figures}
        for kind in Saes._fields
        for checkpoint, figures in zip(
            CHECKPOINTS, reconstruction_figures(getattr(rows, kind), rows.states.clusters), strict=True
        )
    )


def reconstruction_figures(codes: Codes, clusters: Clusters) -> list[dict[str, float]]:
    """Variance explained, L0 and feature counts, for pre and then post. A constant offset counts as error."""
    pre, post = codes.states
    rebuilt = codes.sae.decode(codes.pre), codes.sae.decode(codes.post)
    change = post - pre
    change_kept = clusters.explained(squared_error(rebuilt[1] - rebuilt[0], change), np.square(change).sum(1))
    figures = []
    for side, states in enumerate(codes.states):
        rate = codes.rates[side]
        rate_on_other = codes.rates[1 - side]
        spread = squared_error(states.mean(0, dtype=float), states)
        explained = clusters.explained(squared_error(rebuilt[side], states), spread)
        figures.append(
            {
                **explained.columns("variance_explained"),
                "l0": rate.sum(),
                "features": len(rate),
                "dead": int((rate == 0).sum()),
                "dense": int((rate > DENSE_RATE).sum()),
                "only_here": int(((rate > 0) & (rate_on_other == 0)).sum()),
                "difference_kept": change_kept.value,
            }
        )
    return figures


def coverage(pairs: pd.DataFrame, maps: MapPair, rows: Encoded) -> dict[str, float]:
    """The operator term's variance explained via the context SAE, via both SAEs, and by `pairs` alone."""
    context_sae, answer_sae = rows.saes
    term = maps.operator_term(rows.states)
    via_context = maps.operator_term(replace(rows.states, context_pre=context_sae.decode(rows.context.pre)))
    # The encoder is nonlinear, so a change is measured between reconstructions before and after it.
    via_both = answer_sae.decode(answer_sae.encode(rows.states.answer_pre + via_context) - rows.answer.pre)
    drive = rows.context.pre[:, pairs.context_feature.to_numpy()].toarray() * pairs.sensitivity.to_numpy()
    via_pairs = drive @ answer_sae.unit_writers(pairs.answer_feature.to_numpy())
    return {
        "context_sae": _variance_kept(term, via_context),
        "both_saes": _variance_kept(term, via_both),
        "relationships": _variance_kept(term, via_pairs),
    }


def blind_spots(maps: MapPair, rows: Encoded) -> dict[str, float]:
    """95% upper bounds on the share of the operator term's leading direction that each SAE reconstructs.

    An SAE can explain most of the variance and miss the one direction that changed. Both bounds are NaN if
    that direction does not significantly predict the observed change in the answers.
    """
    context_sae, answer_sae = rows.saes
    states = rows.states
    term = centred(maps.operator_term(states))
    direction = _leading_vector(term.T)
    predicted = term @ direction
    observed = centred(states.answer_change @ direction)
    if not states.clusters.slope(predicted, observed).low > 0:
        return {"context_direction": np.nan, "answer_direction": np.nan}

    predicted_via_sae = centred(context_sae.decode(rows.context.pre) @ (direction @ maps.operator_change))
    rebuilt_change = centred(answer_sae.decode(rows.answer.post - rows.answer.pre))
    context_kept = states.clusters.ratio(predicted_via_sae * observed, predicted * observed).high
    answer_kept = states.clusters.ratio(predicted * (rebuilt_change @ direction), predicted * observed).high
    # A sub-threshold change is lost too, but is no blind spot if the SAE reconstructs its direction.
    lost = predicted @ (states.answer_change - rebuilt_change)
    lost_is_known = _variance_kept(states.answer_post @ lost, answer_sae.decode(rows.answer.post) @ lost)
    return {"context_direction": context_kept, "answer_direction": float(np.fmax(answer_kept, lost_is_known))}


def _leading_vector(matrix: Array) -> Array:
    """The first left singular vector, by power iteration; zero for a matrix of zeros."""
    vector = matrix[:, np.argmax((matrix**2).sum(0))]
    for _ in range(POWER_STEPS):
        vector = matrix @ (vector @ matrix)
        vector /= np.linalg.norm(vector) or 1
    return vector


def _variance_kept(whole: Array, part: Array) -> float:
    total = whole.var(0).sum()
    return float(1 - (whole - part).var(0).sum() / total) if total else np.nan
