"""The relationship test, from its stored per-row values."""

import numpy as np
import pandas as pd

from mapdiff.maths.relationships import Evidence, assess
from mapdiff.plan.schema import Plan
from mapdiff.rules.interface import Artifacts
from mapdiff.rules.method1.behavior import clusters_of
from mapdiff.rules.method1.paths import CANDIDATES, FIT_SIZE

KEY = ["relationship", "id"]


def evidence_table(evidence: Evidence, pairs: pd.DataFrame, prompts: pd.DataFrame) -> pd.DataFrame:
    where = pd.MultiIndex.from_product([pairs.relationship, prompts.id], names=KEY)
    return pd.DataFrame({name: values.T.ravel() for name, values in evidence.items()}, where).reset_index()


def evidence_from(
    table: pd.DataFrame, pairs: pd.DataFrame, prompts: pd.DataFrame
) -> tuple[Evidence, pd.DataFrame]:
    """The inverse of `evidence_table`: arrays [rows, pairs], and the prompts of those rows."""
    row, ids = pd.factorize(table.id)
    position = ids.get_indexer(prompts.id)
    column = pd.Index(pairs.relationship).get_indexer(table.relationship)
    evidence = {}
    for name in table.columns.drop(KEY):
        values = np.full((len(ids), len(pairs)), np.nan)
        values[row, column] = table[name]
        evidence[name] = values[position[position >= 0]]
    return evidence, prompts[position >= 0]


def enough_fit_rows(run: Artifacts, plan: Plan) -> bool:
    return run.json(FIT_SIZE)["rows_per_dimension"] >= plan.relationships.rows_per_dimension.value


def tested(run: Artifacts, plan: Plan, by_row: pd.DataFrame, prompts: pd.DataFrame) -> pd.DataFrame:
    """The test's outcome for each frozen relationship, from the stored rows alone."""
    pairs = run.table(CANDIDATES)
    evidence, rows = evidence_from(by_row, pairs, prompts)
    test = assess(pairs, evidence, clusters_of(rows), plan.claims.relationships_replicate.value)
    test["replicated"] &= enough_fit_rows(run, plan)
    frozen = pairs[["relationship", "context_feature", "answer_feature", "sensitivity", "chosen_as"]]
    return frozen.join(test.drop(columns="passes_alone"))
