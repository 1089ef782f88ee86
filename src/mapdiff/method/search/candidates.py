"""The candidates: the relationships that the freeze seals, chosen from the shortlist."""

import math
from collections import Counter

import pandas as pd

from mapdiff.method.arms.hybrids import uses_swap
from mapdiff.method.search.shortlist import SCREENED, SEARCHED, SHORTLIST
from mapdiff.method.splits import load_split
from mapdiff.method.test import adjusted
from mapdiff.record.column_types import counts, table, text
from mapdiff.record.schemas import register
from mapdiff.runner.stage_run import StageRun

CANDIDATES = "frozen/candidates.csv"
FIT_SIZE = "frozen/fit_size.json"
register({CANDIDATES: table("relationship", counts("relationship"), SCREENED, text("chosen_as"), SEARCHED)})

MOST_A_FEATURE = 2  # frozen pairs with one context feature


def candidates(run: StageRun) -> None:
    settings = run.plan.relationships
    pairs = choose(run.table(SHORTLIST), most=settings.most, fewest=settings.fewest, swapped=uses_swap(run))
    run.write_table(CANDIDATES, pairs.assign(relationship=pairs.index + 1))
    fit = load_split(run, "fit").states
    run.write_json(FIT_SIZE, {"format": 1, "rows_per_dimension": adjusted.rows_per_dimension(fit)})


def choose(
    pairs: pd.DataFrame, *, most: int, fewest: int, swapped: bool, most_a_feature: int = MOST_A_FEATURE
) -> pd.DataFrame:
    """At most `most` rows of the shortlist `pairs`, with the list that each came from in `chosen_as`.

    A third of the places go to pairs that bear on the behavior, and up to a quarter to changes in the reader.
    The rest go in turn to the largest passing pairs and to the largest that track the score. If that makes
    fewer than `fewest`, the best of the others are added as fillers.
    """
    chosen_as: dict[int, str] = {}
    uses: Counter[int] = Counter()

    def fill(name: str, ranked: pd.DataFrame, places: int) -> None:
        limit = min(len(chosen_as) + places, most)
        for row, feature in ranked.context_feature.items():
            if len(chosen_as) < limit and row not in chosen_as and uses[feature] < most_a_feature:
                chosen_as[row] = name
                uses[feature] += 1

    stable = pairs.stable | swapped  # the hybrids' evidence takes the place of the refits'
    judged = pairs.assign(stable=stable, passes=pairs.passes & stable, size=pairs.raw.abs())
    distinct = judged[~judged.echo]

    aimed = judged[judged.aimed].sort_values(["echo", "passes", "size"], ascending=[True, False, False])
    fill("pressure", aimed, math.ceil(most / 3))
    fill("reader", distinct[distinct.in_reader], most // 4)
    for _ in range(most):
        fill("largest", distinct[distinct.passes], 1)
        fill("tracks_behavior", distinct[distinct.passes & distinct.tracks_behavior], 1)
    fill("filler", distinct.sort_values(["stable", "p"], ascending=[False, True]), fewest - len(chosen_as))
    return pairs.loc[list(chosen_as)].assign(chosen_as=list(chosen_as.values())).reset_index(drop=True)
