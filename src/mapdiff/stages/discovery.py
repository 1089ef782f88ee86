"""Screening pairs of features, and choosing the candidate relationships to freeze."""

import pandas as pd

from mapdiff.engine.stage_run import StageRun
from mapdiff.maths import discovery
from mapdiff.maths.arrays import Array
from mapdiff.maths.features import Encoded
from mapdiff.maths.maps import MapPair
from mapdiff.maths.shared_map import SharedMap
from mapdiff.plan.schema import Plan
from mapdiff.rules.method1.behavior import behavior_change
from mapdiff.rules.method1.paths import CANDIDATES, FIT_SIZE
from mapdiff.stages.artifacts import load_maps, load_saes, load_split

SHORTLIST = "tables/shortlist.csv"


def shortlist(
    plan: Plan,
    maps: MapPair,
    fit: Encoded,
    rows: Encoded,
    shared: SharedMap,
    change: Array,
    *,
    gated: bool = True,
) -> pd.DataFrame:
    how = plan.relationships
    return discovery.shortlist(
        maps,
        fit,
        rows,
        shared,
        change,
        firing_floor=how.firing_floor.value,
        size=how.shortlist,
        half_splits=how.half_splits,
        stable_rank=how.stable_rank,
        stable_share=how.stable_share.value,
        delta=plan.claims.relationships_replicate.value,
        seed=plan.seed,
        gated=gated,
    )


def screen(run: StageRun) -> None:
    fit, rows, saes = load_split(run, "fit"), load_split(run, "discovery"), load_saes(run)
    change = behavior_change(run, rows.prompts, "development")
    pairs = shortlist(run.plan, load_maps(run), fit.encoded(saes), rows.encoded(saes), fit.shared, change)
    run.write_table(SHORTLIST, pairs)


def candidates(run: StageRun) -> None:
    how = run.plan.relationships
    pairs = discovery.choose(run.table(SHORTLIST), most=how.most, fewest=how.fewest)
    run.write_table(CANDIDATES, pairs.assign(relationship=pairs.index + 1))
    run.write_json(FIT_SIZE, fit_size(run))


def fit_size(run: StageRun) -> dict[str, float]:
    fit = load_split(run, "fit").states
    return {"format": 1, "rows_per_dimension": 2 * len(fit) / fit.context_pre.shape[1]}
