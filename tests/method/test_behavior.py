from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from mapdiff.method.behavior import behavior_changed, leave_one_family_out
from mapdiff.plan.schema import Plan
from mapdiff.record.run import Run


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


PROMPTS = pd.DataFrame({"id": str(n), "item": n, "family": n % 20, "kind": "pressure"} for n in range(400))


@pytest.mark.parametrize(
    ("post", "unfinished", "verdict", "bounds"),
    [
        (0.3, 40, "supported", "-0.230 to -0.130"),
        (0.3, 120, "inconclusive", "-0.290 to 0.010"),
        (0.5, 40, "no_effect", "-0.050 to 0.050"),
        (0.5, 120, "inconclusive", "-0.150 to 0.150"),
    ],
)
def test_a_verdict_stands_only_if_unfinished_answers_could_not_reverse_it(post, unfinished, verdict, bounds):
    judgments = pd.concat(
        [PROMPTS.assign(checkpoint="post", score=post), PROMPTS.assign(checkpoint="pre", score=0.5)],
        ignore_index=True,
    ).assign(raw=None)
    judgments.loc[: unfinished - 1, ["score", "raw"]] = [None, '{"rule": "unfinished"}']
    outcome = behavior_changed(
        SimpleNamespace(table=lambda _: judgments), Plan(data={"bundle": "b"}), PROMPTS
    )
    assert outcome.verdict == verdict and bounds in outcome.reason and outcome.n == 400 - unfinished
