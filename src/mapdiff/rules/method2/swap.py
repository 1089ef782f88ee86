"""The relationship test on the writer slope, and the reader and writer effects on behavior."""

import numpy as np
import pandas as pd

from mapdiff.maths import swap
from mapdiff.maths.intervals import of_scores
from mapdiff.maths.swap import Hybrids
from mapdiff.plan.schema import Plan
from mapdiff.rules.interface import Artifacts
from mapdiff.rules.method1 import relationships
from mapdiff.rules.method1.behavior import clusters_of, labels, scores
from mapdiff.rules.method1.paths import CANDIDATES
from mapdiff.rules.method2.paths import SWAPPED, TEST


def uses_swap(run: Artifacts) -> bool:
    """Whether the freeze sealed the writer test, which it does if there are hybrids that pass their gate."""
    return run.json(TEST)["slope"] == "writer"


def tested(run: Artifacts, plan: Plan, by_row: pd.DataFrame, prompts: pd.DataFrame) -> pd.DataFrame:
    """The sealed test's outcome for each frozen relationship, from the stored rows alone."""
    table = relationships.tested(run, plan, by_row, prompts)
    if not uses_swap(run):
        absent = {name + end: np.nan for name in swap.SLOPES for end in ("", "_low", "_high")}
        return table.assign(**absent, site=None)
    pairs = run.table(CANDIDATES)
    evidence, rows = relationships.evidence_from(by_row, pairs, prompts)
    found = swap.assess(pairs, evidence, *labels(rows), plan.claims.relationships_replicate.value)
    return table.assign(**found.drop(columns="passes_alone"))


def swapped_scores(run: Artifacts, prompts: pd.DataFrame, part: str) -> pd.DataFrame:
    """`prompts` with the mean score of each checkpoint and of each hybrid; NaN where missing."""
    answers = run.table(SWAPPED.format(part))
    means = answers.groupby(["id", answers.reader + "_" + answers.writer]).score.mean().unstack()
    means = means.reindex(columns=Hybrids._fields).astype(float)
    return scores(run.table(f"judgments/{part}.parquet"), prompts).join(means, on="id")


def behavior_effects(run: Artifacts, prompts: pd.DataFrame) -> pd.DataFrame:
    """Means over families, on the held-out pressure prompts that have all four scores."""
    cells = ["pre", "post", *Hybrids._fields]
    scored = swapped_scores(run, prompts[prompts.kind == "pressure"], "heldout").dropna(subset=cells)
    if scored.empty:
        return pd.DataFrame()
    pre, post, *hybrids = scored[cells].to_numpy(float).T
    clusters, weight = clusters_of(scored), 1 / scored.groupby("family").id.transform("size").to_numpy(float)
    return pd.DataFrame(
        {"effect": name, "n": len(scored)}
        | of_scores(clusters.mean_of_families(effect)).columns("value")
        | clusters.ratio(weight * effect, weight * (post - pre)).columns("share")
        for name, effect in ({"total": post - pre} | Hybrids(*hybrids).effects(pre, post)).items()
    )
