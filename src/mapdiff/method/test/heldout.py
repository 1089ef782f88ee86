"""Testing the frozen relationships on the held-out rows, and the claim that they replicate."""

import numpy as np
import pandas as pd

from mapdiff.method.arms.parts import SWAPPED_SPLIT, arm_states, trusted_arms, uses_swap
from mapdiff.method.columns import FEATURE_NAMES, FEATURE_PAIR
from mapdiff.method.features.fitness import COVERAGE, blind_spots, coverage
from mapdiff.method.features.saes import load_saes
from mapdiff.method.maps.fit import load_maps
from mapdiff.method.names import PAIR_NAMES, with_names, with_sentences
from mapdiff.method.outcomes import Outcome
from mapdiff.method.search.candidates import CANDIDATES, FIT_SIZE
from mapdiff.method.splits import clusters_of, labels, load_split
from mapdiff.method.test import adjusted, writing
from mapdiff.method.test.diagnostics import RELATIONSHIP_EXAMPLES, describe, most_active, on_first_tokens
from mapdiff.method.test.slopes import (
    EVIDENCE_SCHEMA,
    PAIR,
    Evidence,
    evidence_from,
    evidence_table,
    measure,
    slope_columns,
)
from mapdiff.plan.schema import Plan
from mapdiff.record.column_types import counts, estimates, flags, numbers, shares, table, text
from mapdiff.record.run import Run
from mapdiff.record.schemas import register
from mapdiff.runner.stage_run import StageRun
from mapdiff.stats.intervals import UNKNOWN

RELATIONSHIPS = "tables/relationships.csv"
RELATIONSHIP_ROWS = "rows/relationships.parquet"
DISCOVERY_EVIDENCE = "frozen/test_rows.parquet"

ARM_SLOPES = ("steering", "reading", "writing", "beyond_hybrid", "beyond_twin")  # those that need models
LINEAR_MAPS_DIFFER = "The checkpoints' best linear maps differ, in ways that hold on held-out prompts."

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
            estimates(" ".join(ARM_SLOPES)),
            text("site", *writing.SITES.values(), "unclear", nullable=True),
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
    evidence = measure(pairs, rows, arm_states(run, part, trusted_arms(run)))
    return adjusted.with_adjusted(evidence, pairs, fit.shared, fit.encoded(saes), rows)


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
        test = writing.assess(pairs, evidence, *labels(rows), delta)
        test = test.assign(
            **slope_columns("adjusted", adjusted.adjusted_slopes(pairs, evidence, clusters_of(rows)))
        )
    else:
        test = adjusted.assess(pairs, evidence, *labels(rows), delta).assign(site=None)
        test["replicated"] &= _fit_shortage(run, plan) is None
    for name in set(ARM_SLOPES) - set(test):
        test = test.assign(**slope_columns(name, [UNKNOWN] * len(pairs)))
    return pairs[["relationship", *PAIR, "sensitivity", "chosen_as"]].join(test)


def relationships_replicate(run: Run, plan: Plan, prompts: pd.DataFrame) -> Outcome:
    """The claim's outcome. One relationship that replicates is enough."""
    by_row = run.table(RELATIONSHIP_ROWS)
    test = tested(run, plan, by_row, prompts)
    swapped = uses_swap(run)
    statement = None if swapped else LINEAR_MAPS_DIFFER
    if test.empty:
        return Outcome("not_run", "The screen found no pair of features to freeze.", statement=statement)

    slope = "writing" if swapped else "adjusted"
    delta = plan.claims.relationships_replicate.value
    # The adjusted slope can hide a real change, since M₀ absorbs some of it, so it rules nothing out.
    able_to_rule_out = writing.DECIDING if swapped else ("raw", "beyond_twin")
    upper_bounds = pd.concat([_in_registered_direction(test, name).high for name in able_to_rule_out], axis=1)
    if test.replicated.any():
        name = "supported"
    elif (upper_bounds < delta).any(axis=1).all():
        name = "no_effect"
    else:
        name = "inconclusive"

    strongest = test.sort_values(["replicated", "p"], ascending=[False, True]).iloc[0]
    features = test.context_feature
    reason = (
        f"{test.replicated.sum()} of {len(test)} replicated, on {features[test.replicated].nunique()} of "
        f"{features.nunique()} context features. The estimate is the {slope} slope of the strongest, "
        f"relationship {strongest.relationship}, in its registered direction. Its interval does not allow "
        f"for that choice; its p after Holm's correction is {strongest.p_holm:.2g}."
    )
    if not swapped and (shortage := _fit_shortage(run, plan)):
        name = "inconclusive"
        reason = shortage
    value, low, high = map(float, _in_registered_direction(test, slope).loc[strongest.name])
    return Outcome(name, reason, value, low, high, by_row.id.nunique(), strongest.g_star, statement)


def _in_registered_direction(test: pd.DataFrame, slope: str) -> pd.DataFrame:
    """Each pair's `value`, `low` and `high` of a slope, where positive means the sign of S."""
    sign = np.sign(test.sensitivity)
    ends = test[f"{slope}_low"] * sign, test[f"{slope}_high"] * sign
    return pd.DataFrame({"value": test[slope] * sign, "low": np.minimum(*ends), "high": np.maximum(*ends)})


def _fit_shortage(run: Run, plan: Plan) -> str | None:
    """Why the fit rows are too few for the adjusted slope, if they are."""
    have = run.json(FIT_SIZE)["rows_per_dimension"]
    need = plan.relationships.rows_per_dimension.value
    return (
        f"The test needs {need:g} pooled fit rows a dimension, and has {have:.2f}." if have < need else None
    )
