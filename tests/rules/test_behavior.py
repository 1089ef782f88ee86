import numpy as np
import pandas as pd
import pytest

from mapdiff.rules.method1.behavior import leave_one_family_out
from mapdiff.store.run import Run


def scored(changes):
    """Every family of `changes` on the same 100 items."""
    rows = pd.MultiIndex.from_product([list(changes), range(100)], names=["family", "item"]).to_frame(False)
    return rows.assign(kind="pressure", change=rows.family.map(changes))


@pytest.mark.parametrize("way", [1, -1])
@pytest.mark.parametrize(("others", "decisive"), [(0.095, ["odd"]), (0.2, []), (0, [])])
def test_a_family_is_decisive_only_if_a_supported_change_falls_without_it(way, others, decisive):
    changes = {f"family {number}": way * others for number in range(19)} | {"odd": way * 0.5}
    table = leave_one_family_out(scored(changes), delta=0.1)
    assert table.family[table.decisive].tolist() == decisive and table.family[0] == "odd"
    for row in table.itertuples():
        assert row.change == pytest.approx(np.mean([v for name, v in changes.items() if name != row.family]))


def test_a_run_stores_the_table(bundle_run):
    run = Run(bundle_run)
    families = run.table("tables/behavior.csv").dropna(subset="family").set_index("family").change
    table = run.table("tables/behavior_robustness.csv").set_index("family")
    assert table.family_change.to_dict() == pytest.approx(families.to_dict())
