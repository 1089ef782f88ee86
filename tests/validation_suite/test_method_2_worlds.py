"""A quick seeded subset of method 2's validation."""

import numpy as np
import pandas as pd
import pytest

from mapdiff.maths.features import Encoded
from mapdiff.maths.swap import Hybrids
from mapdiff.report.method_validation import Method
from mapdiff.store.table_io import load_table, parse_table, table_bytes
from validation.__main__ import RESULTS
from validation.method2 import summary
from validation.method2.worlds import SWAPPED, Quickstart, study
from validation.real_contexts import RealContexts
from validation.summary import by_world
from validation.worlds import Recipe, simulate

TABLE = "validation/method2.csv"


@pytest.fixture(scope="module")
def recorded():
    return by_world(load_table("validation/method2_outcomes.parquet", RESULTS / "method2_outcomes.parquet"))


@pytest.fixture(scope="module")
def quickstart():
    """Simulated contexts stand in for a real run's, which the tests do not have."""
    world = simulate(Recipe(movement=0.4, size=0.6), 0)
    splits = {name: world.states.take(rows.index.to_numpy()) for name, rows in world.prompts.groupby("split")}
    hybrids = {name: Hybrids(splits[name].answer_post, splits[name].answer_pre) for name in SWAPPED}
    encoded = {name: Encoded(splits[name], world.saes) for name in ("fit", "tune", *SWAPPED)}
    return Quickstart(RealContexts(splits, world.saes), hybrids, encoded, (np.empty(0, int),) * 2)


@pytest.mark.parametrize(("kind", "amount"), summary.NULLS)
def test_a_world_with_no_changed_map_gives_no_relationship(quickstart, kind, amount):
    assert study(quickstart, kind, amount, 0) == {"any_replicated": 0}


def test_the_readers_change_replicates_once_it_is_put_in_the_writer(quickstart):
    assert study(quickstart, "writer", 1, 0)["recovered"] >= 2 / 3


def test_the_published_rates_follow_from_the_recorded_outcomes(recorded):
    assert {name: len(rows) for name, rows in recorded.items()} == {
        name: seeds for name, (_, seeds) in summary.trials(RESULTS).items()
    }
    again = parse_table(TABLE, table_bytes(TABLE, summary.targets(recorded)))
    pd.testing.assert_frame_equal(again, load_table(TABLE, RESULTS / "method2.csv").head(len(again)))


def test_the_world_with_a_gain_gives_its_recorded_outcomes(recorded):
    """So a change to how the account predicts behavior cannot leave the published rates standing."""
    trial, _ = summary.trials(RESULTS)["swap gain"]
    found = [trial(seed)["gain"] for seed in range(2)]
    assert found == pytest.approx(recorded["swap gain"].gain[:2].tolist(), abs=1e-3)


def test_the_readme_and_the_manual_quote_the_recorded_rates(recorded):
    readme, manual = (
        " ".join((RESULTS.parents[1] / name).read_text("utf-8").split())
        for name in ("README.md", "docs/validation.md")
    )
    false, studies = Method().false_findings(2)
    small, large = (recorded[f"swap writer {size}"].recovered.mean() for size in (0.25, 0.5))
    assert f"in {false} of {studies:,} null studies, and recovered {large:.0%} of" in readme
    assert f"| **{small:.0%}** (target 60%) | **{large:.0%}** (target 90%) |" in manual
