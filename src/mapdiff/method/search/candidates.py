"""The candidates: the relationships that the freeze seals, chosen from the shortlist."""

import math
from collections import Counter

import pandas as pd

from mapdiff.method.search.shortlist import SHORTLIST, SHORTLIST_COLUMNS
from mapdiff.method.splits import load_split
from mapdiff.method.test import adjusted
from mapdiff.record.column_types import counts, table, text
from mapdiff.record.schemas import register
from mapdiff.runner.stage_run import StageRun

CANDIDATES = "frozen/candidates.csv"
FIT_SIZE = "frozen/fit_size.json"
register({CANDIDATES: table("relationship", counts("relationship"), SHORTLIST_COLUMNS, text("chosen_as"))})

MOST_A_FEATURE = 2  # frozen pairs with one context feature


def candidates(run: StageRun) -> None:
    settings = run.plan.relationships
    pairs = choose(run.table(SHORTLIST), most=settings.most, fewest=settings.fewest)
    run.write_table(CANDIDATES, pairs.assign(relationship=pairs.index + 1))
    fit = load_split(run, "fit").states
    run.write_json(FIT_SIZE, {"format": 1, "rows_per_dimension": adjusted.rows_per_dimension(fit)})


def choose(
    pairs: pd.DataFrame, *, most: int, fewest: int, most_a_feature: int = MOST_A_FEATURE
) -> pd.DataFrame:
    """At most `most` rows of the shortlist `pairs`, gains first, with the reason for each in `chosen_as`.

    A third of the places go to pairs that bear on the behavior, and up to a quarter to the largest changes
    that steering or reading explain. The rest go to the pairs that pass. If that makes fewer than `fewest`,
    the best of the others are added as fillers.
    """
    chosen_as: dict[int, str] = {}
    uses: Counter[int] = Counter()

    def fill(reason: str, ranked: pd.DataFrame, places: int) -> None:
        limit = min(len(chosen_as) + places, most)
        for row, feature in ranked.context_feature.items():
            if len(chosen_as) < limit and row not in chosen_as and uses[feature] < most_a_feature:
                chosen_as[row] = reason
                uses[feature] += 1

    distinct = pairs[~pairs.echo]
    passing = distinct[distinct.passes]
    by_raw_slope = distinct.sort_values("raw", key=abs, ascending=False, kind="stable")
    fill("changed_map", passing, 1)  # the strongest, which no reserved place may crowd out
    fill("behavior", pairs[pairs.aimed].sort_values("echo", kind="stable"), math.ceil(most / 3))
    fill("largest", by_raw_slope[by_raw_slope.elsewhere], most // 4)
    fill("changed_map", passing, most)
    fill("filler", distinct, fewest - len(chosen_as))
    chosen = pairs.join(pd.Series(chosen_as, name="chosen_as", dtype=str), how="inner")
    # A new kind of answer displaces all others, so what is gained says more than what is lost.
    is_gain = chosen.passes & (chosen.raw > 0)
    return pd.concat([chosen[is_gain], chosen[~is_gain]], ignore_index=True)
