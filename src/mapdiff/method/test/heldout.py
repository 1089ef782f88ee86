"""Testing the frozen relationships on the held-out rows, and the claim that they replicate."""

import numpy as np
import pandas as pd

from mapdiff.method.arms.hybrids import SWAPPED_SPLIT, load_hybrids, uses_swap
from mapdiff.method.columns import FEATURE_NAMES, FEATURE_PAIR
from mapdiff.method.features.fitness import COVERAGE, blind_spots, coverage
from mapdiff.method.features.saes import load_saes
from mapdiff.method.maps.fit import load_maps
from mapdiff.method.names import PAIR_NAMES, with_names, with_sentences
from mapdiff.method.outcomes import Outcome
from mapdiff.method.search.candidates import CANDIDATES, FIT_SIZE
from mapdiff.method.splits import clusters_of, labels, load_split
from mapdiff.method.test import adjusted, writer
from mapdiff.method.test.diagnostics import RELATIONSHIP_EXAMPLES, describe, most_active, on_first_tokens
from mapdiff.method.test.slopes import EVIDENCE_SCHEMA, PAIR, Evidence, evidence_from, evidence_table
from mapdiff.plan.schema import Plan
from mapdiff.record.column_types import counts, estimates, flags, numbers, shares, table, text
from mapdiff.record.run import Run
from mapdiff.record.schemas import register
from mapdiff.runner.stage_run import StageRun

RELATIONSHIPS = "tables/relationships.csv"
RELATIONSHIP_ROWS = "rows/relationships.parquet"
DISCOVERY_EVIDENCE = "frozen/test_rows.parquet"

register(
    {
        RELATIONSHIP_ROWS: EVIDENCE_SCHEMA,
        DISCOVERY_EVIDENCE: EVIDENCE_SCHEMA,
        RELATIONSHIPS: table(
            "relationship",
            counts("relationship"),
            FEATURE_PAIR,
            text("chosen_as"),
            estimates("raw adjusted gated pre post raw_alone gated_alone first_tokens"),
            numbers("g_star p p_holm p_gated code_correlation"),
            counts("fires"),
            flags("passes passes_gate replicated stands_alone"),
            estimates("writer reader writer_under_pre writer_under_post"),
            text("site", "writer", "reader", "both", "unclear", nullable=True),
            FEATURE_NAMES,
            shares("share_pre share_post elsewhere_pre elsewhere_post"),
            text("sentence"),
        ),
    }
)


def evidence_on(run: StageRun, part: str) -> Evidence:
    """The frozen relationships' per-row values, on the discovery rows or on the held-out rows."""
    pairs = run.table(CANDIDATES)
    saes = load_saes(run)
    fit = load_split(run, "fit")
    rows = load_split(run, SWAPPED_SPLIT[part]).encoded(saes)
    evidence = adjusted.measure(pairs, fit.shared, fit.encoded(saes), rows)
    return evidence | writer.measure(pairs, rows, load_hybrids(run, part))


def relationships(run: StageRun) -> None:
    """Store the per-row values, the test, and what describes each relationship."""
    pairs = run.table(CANDIDATES)
    maps = load_maps(run)
    heldout = load_split(run, "heldout")
    rows = heldout.encoded(load_saes(run))
    evidence = evidence_on(run, "heldout")
    by_row = evidence_table(evidence, pairs, heldout.prompts)
    run.write_table(RELATIONSHIP_ROWS, by_row)

    test = tested(run, run.plan, by_row, heldout.prompts)
    test = test.join(describe(pairs, rows, maps, evidence)).join(on_first_tokens(pairs, heldout, rows.saes))
    run.write_table(RELATIONSHIPS, with_sentences(with_names(test, run.table(PAIR_NAMES)), rows))
    run.write_table(RELATIONSHIP_EXAMPLES, pd.DataFrame(most_active(pairs, rows, heldout.prompts)))
    share_of = coverage(pairs, maps, rows) | blind_spots(maps, rows)
    run.write_table(COVERAGE, pd.DataFrame(share_of.items(), columns=["part", "share"]))


def tested(run: Run, plan: Plan, by_row: pd.DataFrame, prompts: pd.DataFrame) -> pd.DataFrame:
    """The sealed test's outcome for each frozen relationship, from the stored rows alone."""
    pairs = run.table(CANDIDATES)
    delta = plan.claims.relationships_replicate.value
    evidence, rows = evidence_from(by_row, pairs, prompts)
    if uses_swap(run):
        test = writer.assess(pairs, evidence, *labels(rows), delta)
    else:
        test = adjusted.assess(pairs, evidence, clusters_of(rows), delta)
        test["replicated"] &= _fit_shortage(run, plan) is None
        absent = {name + end: np.nan for name in writer.SWAP_SLOPES for end in ("", "_low", "_high")}
        test = test.assign(**absent, site=None)
    return pairs[["relationship", *PAIR, "sensitivity", "chosen_as"]].join(
        test.drop(columns="passes_without_holm")
    )


def relationships_replicate(run: Run, plan: Plan, prompts: pd.DataFrame) -> Outcome:
    """The claim's outcome. One relationship that replicates is enough."""
    by_row = run.table(RELATIONSHIP_ROWS)
    test = tested(run, plan, by_row, prompts)
    if test.empty:
        return Outcome("not_run", "The screen found no pair of features to freeze.")

    swapped = uses_swap(run)
    raw = _in_registered_direction(test, "raw")
    reported = _in_registered_direction(test, "writer") if swapped else raw
    delta = plan.claims.relationships_replicate.value
    if test.replicated.any():
        name = "supported"
    elif ((raw.high < delta) | (reported.high < delta)).all():
        name = "no_effect"
    else:
        name = "inconclusive"

    strongest = test.sort_values(["replicated", "p"], ascending=[False, True]).iloc[0]
    reason = _writer_reason(test, strongest) if swapped else _adjusted_reason(test, strongest)
    if not swapped and (shortage := _fit_shortage(run, plan)):
        name = "inconclusive"
        reason = shortage
    value, low, high = map(float, reported.loc[strongest.name])
    return Outcome(name, reason, value, low, high, n=by_row.id.nunique(), g_star=strongest.g_star)


def _in_registered_direction(test: pd.DataFrame, slope: str) -> pd.DataFrame:
    """Each pair's `value`, `low` and `high` of a slope, where positive means the sign of S."""
    sign = np.sign(test.sensitivity)
    ends = test[f"{slope}_low"] * sign, test[f"{slope}_high"] * sign
    return pd.DataFrame({"value": test[slope] * sign, "low": np.minimum(*ends), "high": np.maximum(*ends)})


def _writer_reason(test: pd.DataFrame, strongest: pd.Series) -> str:
    return (
        f"{test.replicated.sum()} of {len(test)} replicated. The estimate is the writer slope of the "
        f"strongest, relationship {strongest.relationship}, in its registered direction. Its interval does "
        f"not allow for that choice; its p after Holm's correction is {strongest.p_holm:.2g}."
    )


def _adjusted_reason(test: pd.DataFrame, strongest: pd.Series) -> str:
    reason = (
        f"{test.replicated.sum()} of {len(test)} replicated. The estimate is the raw slope of the "
        f"strongest, relationship {strongest.relationship}, in its registered direction. Its interval does "
        "not allow for that choice, or for context movement."
    )
    value, low, high = _in_registered_direction(test, "adjusted").loc[strongest.name]
    if np.isfinite(low):
        reason += f" Adjusted for that movement, the slope is {value:.2f} ({low:.2f} to {high:.2f})."
    if test.replicated.any():
        reason += " A strongly nonlinear map shared by both checkpoints could also pass this test."
    return reason


def _fit_shortage(run: Run, plan: Plan) -> str | None:
    """Why the fit rows are too few for the adjusted slope, if they are."""
    have = run.json(FIT_SIZE)["rows_per_dimension"]
    need = plan.relationships.rows_per_dimension.value
    return (
        f"The test needs {need:g} pooled fit rows a dimension, and has {have:.2f}." if have < need else None
    )
