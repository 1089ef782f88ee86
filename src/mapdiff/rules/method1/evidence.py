"""The relationship test's numbers for each row, as a table and back."""

import numpy as np
import pandas as pd

from mapdiff.maths.relationships import Evidence

KEY = ["relationship", "id"]


def evidence_table(evidence: Evidence, pairs: pd.DataFrame, prompts: pd.DataFrame) -> pd.DataFrame:
    where = pd.MultiIndex.from_product([pairs.relationship, prompts.id], names=KEY)
    return pd.DataFrame({name: values.T.ravel() for name, values in evidence.items()}, where).reset_index()


def evidence_from(
    table: pd.DataFrame, pairs: pd.DataFrame, prompts: pd.DataFrame
) -> tuple[Evidence, pd.DataFrame]:
    """The evidence, and those of `prompts` that are its rows."""
    row, ids = pd.factorize(table.id)
    position = ids.get_indexer(prompts.id)
    column = pd.Index(pairs.relationship).get_indexer(table.relationship)
    evidence = {}
    for name in table.columns.drop(KEY):
        values = np.full((len(ids), len(pairs)), np.nan)
        values[row, column] = table[name]
        evidence[name] = values[position[position >= 0]]
    return evidence, prompts[position >= 0]
