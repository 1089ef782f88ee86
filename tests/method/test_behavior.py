import numpy as np
import pandas as pd
import pytest

from mapdiff.method.behavior import change_outcome, leave_one_family_out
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


def judged(pre, post):
    return pd.concat(
        [PROMPTS.assign(checkpoint="pre", score=pre), PROMPTS.assign(checkpoint="post", score=post)]
    )


@pytest.mark.parametrize(
    ("post", "missing", "verdict", "bounds"),
    [
        (0.3, 40, "supported", "-0.230 to -0.130"),
        (0.3, 80, "inconclusive", "-0.260 to -0.060"),
        (0.5, 20, "no_effect", "-0.025 to 0.025"),
        (0.5, 120, "inconclusive", "-0.150 to 0.150"),
        (0.9, 360, "inconclusive", "-0.410 to 0.490"),  # both fillings are supported, with opposite signs
    ],
)
def test_a_verdict_stands_only_if_it_survives_filling_the_missing_scores(post, missing, verdict, bounds):
    judgments = judged(0.5, np.where(np.arange(400) < missing, np.nan, post)).reset_index(drop=True)
    outcome = change_outcome(judgments, PROMPTS, delta=0.1)
    assert outcome.verdict == verdict and bounds in outcome.reason and outcome.n == 400 - missing


def test_disagreements_that_go_missing_on_one_side_make_no_change():
    rng = np.random.default_rng(0)
    pre, post = (rng.random((2, 400)) < 0.5).astype(float)
    judgments = judged(pre, np.where((post == 0) & (rng.random(400) < 0.6), np.nan, post)).reset_index(
        drop=True
    )
    outcome = change_outcome(judgments, PROMPTS, delta=0.1)
    assert outcome.low > 0 and outcome.value > 0.1 and outcome.verdict == "inconclusive"
