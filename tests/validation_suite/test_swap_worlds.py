"""A quick seeded subset of `make validate`, and the figures that the manual quotes from it."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
from statsmodels.stats.proportion import proportion_confint

from mapdiff.method.arms.hybrids import Hybrids
from mapdiff.method.features.codes import Encoded
from mapdiff.record.table_io import load_table, parse_table, table_bytes
from validation.coverage import coverage
from validation.jobs import Job, run_all
from validation.real_contexts import RealContexts
from validation.result_rows import OUTCOMES, RESULTS, TARGETS, rate_row
from validation.summary import by_world, targets
from validation.swap_worlds import SWAPPED, Quickstart, study
from validation.trials import NULLS, all_trials, outcomes, world_name
from validation.worlds import Recipe, simulate


def stored(name):
    return load_table(name, RESULTS / name.removeprefix("validation/"))


@pytest.fixture(scope="module")
def recorded():
    return by_world(stored(OUTCOMES))


@pytest.fixture(scope="module")
def quickstart():
    """Simulated contexts stand in for a real run's, which the tests do not have."""
    world = simulate(Recipe(movement=0.4, size=0.6), 0)
    splits = {name: world.states.take(rows.index.to_numpy()) for name, rows in world.prompts.groupby("split")}
    hybrids = {name: Hybrids(splits[name].answer_post, splits[name].answer_pre) for name in SWAPPED}
    encoded = {name: Encoded(splits[name], world.saes) for name in ("fit", "tune", *SWAPPED)}
    return Quickstart(RealContexts(splits, world.saes), hybrids, encoded, (np.empty(0, int),) * 2)


@pytest.mark.parametrize(("kind", "amount"), NULLS)
def test_a_world_with_no_changed_map_gives_no_relationship(quickstart, kind, amount):
    assert study(quickstart, kind, amount, 0) == {"any_replicated": 0}


def test_the_readers_change_replicates_once_it_is_put_in_the_writer(quickstart):
    assert study(quickstart, "writer", 1, 0)["recovered"] >= 2 / 3


def test_the_published_rates_follow_from_the_recorded_outcomes(recorded):
    assert {name: len(rows) for name, rows in recorded.items()} == {
        name: trial.seeds for name, trial in all_trials(RESULTS).items()
    }
    again = parse_table(TARGETS, table_bytes(TARGETS, targets(recorded)))
    pd.testing.assert_frame_equal(again, stored(TARGETS).head(len(again)))


def test_the_world_with_a_gain_gives_its_recorded_outcomes(recorded):
    """So a change to how the account predicts behavior cannot leave the published rates standing."""
    trial = all_trials(RESULTS)["swap gain"]
    gains = [trial.study(seed)["gain"] for seed in range(2)]
    assert gains == pytest.approx(recorded["swap gain"].gain[:2].tolist(), abs=1e-3)


def test_the_readme_and_the_manual_quote_the_recorded_rates(recorded):
    readme, manual = (
        " ".join((RESULTS.parents[1] / name).read_text("utf-8").split())
        for name in ("README.md", "docs/validation.md")
    )
    false = pd.concat(recorded[world_name(*null)].any_replicated for null in NULLS)
    small, large = (recorded[world_name("writer", slope)].recovered.mean() for slope in (0.25, 0.5))
    assert f"in {false.sum():.0f} of {len(false):,} null studies, and recovered {large:.0%} of" in readme
    assert f"| **{small:.0%}** (target 60%) | **{large:.0%}** (target 90%) |" in manual


@pytest.mark.parametrize(("false_studies", "status"), [(16, "met"), (17, "missed")])
def test_a_missed_target_is_reported_as_missed(recorded, false_studies, status):
    studies = pd.DataFrame({"any_replicated": 1.0 * (np.arange(200) < false_studies)})
    assert targets(recorded | {world_name("linear", 0): studies}).status[0] == status


@pytest.mark.parametrize("count", [0, 7, 40])
def test_simulation_error_is_wilsons(count):
    row = rate_row("a rate", pd.Series([1.0] * count + [0.0] * (40 - count) + [np.nan]))
    assert (row["value_low"], row["value_high"]) == pytest.approx(
        proportion_confint(count, 40, method="wilson")
    )


def test_the_nonlinear_part_has_its_stated_share(quickstart):
    contexts = quickstart.real
    bent, straight = (
        contexts.nonlinear(np.random.default_rng(0), 0.1),
        contexts.nonlinear(np.random.default_rng(0), 0),
    )
    fit = contexts.splits["fit"]
    part = np.vstack([bent["fit"].answer(c) - straight["fit"].answer(c) for c in ("pre", "post")])
    linear = np.vstack(
        [(x - x.mean(0)) @ contexts.shared.weight.T for x in (fit.context_pre, fit.context_post)]
    )
    assert part.var(0).sum() / linear.var(0).sum() == pytest.approx(0.1, rel=1e-3)


def test_finished_jobs_are_not_run_again(tmp_path):
    done, waiting = (
        Job(OUTCOMES, tmp_path / name, partial(outcomes, name, coverage, range(1))) for name in "ab"
    )
    done.path.write_bytes(b"kept")
    run_all([done, waiting], 1)
    assert done.path.read_bytes() == b"kept" and set(waiting.result().world) == {"b"}
