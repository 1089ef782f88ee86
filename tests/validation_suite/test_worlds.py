"""A quick seeded subset of `make validate`."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
from statsmodels.stats.proportion import proportion_confint
from studies import edit_plan, finish, mapdiff
from worlds import save_bundle

from mapdiff.rules.method1 import claims
from mapdiff.rules.method1.paths import RELATIONSHIPS
from mapdiff.store.run import Run
from mapdiff.store.table_io import load_table, parse_table, table_bytes
from validation import summary
from validation.__main__ import RESULTS
from validation.coverage import coverage
from validation.jobs import OUTCOMES, Job, run_all
from validation.memory import Memory
from validation.real_contexts import RealContexts
from validation.trials import SEARCH, SIMULATED, Trial, outcomes, real_trials
from validation.worlds import ITEMS, Recipe, simulate


@pytest.fixture(scope="module")
def recorded():
    return summary.by_world(load_table(OUTCOMES, RESULTS / "outcomes.parquet"))


@pytest.mark.parametrize("name", [name for name in summary.WORLDS if name in SIMULATED])
def test_each_world_gives_its_recorded_outcome(name, recorded):
    """So a change to the method cannot leave the published rates standing unnoticed."""
    wanted = list(summary.WORLDS[name][1])
    found = summary.by_world(outcomes(name, SIMULATED[name], range(2)))[name]
    pd.testing.assert_frame_equal(
        found[wanted], recorded[name][wanted][:2], check_names=False, check_column_type=False
    )


def test_the_published_tables_follow_from_the_recorded_outcomes(recorded):
    real = {name: trial.seeds for name, trial in (SIMULATED | real_trials(RESULTS)).items()}
    assert {name: len(rows) for name, rows in recorded.items()} == real | {"coverage": 2000}
    for stem, table in {"targets": summary.targets(recorded), "power": summary.power(recorded)}.items():
        name = f"validation/{stem}.csv"
        again = parse_table(name, table_bytes(name, table))
        pd.testing.assert_frame_equal(again, load_table(name, RESULTS / f"{stem}.csv"))


def test_a_missed_target_is_reported_as_missed(recorded):
    worse = recorded | {"nothing": recorded["nothing"].assign(any_replicated=1.0 * (np.arange(200) < 17))}
    just = recorded | {"nothing": recorded["nothing"].assign(any_replicated=1.0 * (np.arange(200) < 16))}
    assert [summary.targets(worlds).status[0] for worlds in (worse, just)] == ["missed", "met"]


@pytest.mark.parametrize("count", [0, 7, 40])
def test_simulation_error_is_wilsons(count):
    found = summary.rate(pd.Series([1.0] * count + [0.0] * (40 - count) + [np.nan]))
    assert (found["rate_low"], found["rate_high"]) == pytest.approx(
        proportion_confint(count, 40, method="wilson")
    )


def test_intervals_cover_on_a_subset_of_the_seeds():
    covered = pd.DataFrame(map(coverage, range(150))).mean()
    assert (covered > 0.9).all() and covered.mean() < 0.99


def test_selected_pairs_intervals_cover_only_with_the_widening(monkeypatch):
    """The map is shared, so every adjusted slope is zero, and the search picks pairs for M₀'s error."""
    monkeypatch.setitem(ITEMS, "fit", 40)  # few fit rows and a large movement make that error dominate

    def miss_rate():
        runs = (Memory(simulate(Recipe(movement=3), seed), seed, scored=False) for seed in range(24))
        table = pd.concat(run.run(*SEARCH).table(RELATIONSHIPS) for run in runs)
        assert len(table) >= 72 and table.adjusted_low.notna().all()
        return ((table.adjusted_low > 0) | (table.adjusted_high < 0)).mean()

    assert miss_rate() <= 0.05
    monkeypatch.setattr("mapdiff.maths.relationships.widening", lambda searched, tested: 1.0)
    assert miss_rate() > 0.1


def test_a_study_in_memory_decides_as_the_sealed_pipeline_does(tmp_path):
    world = simulate(Recipe(planted=2, drive=0.3, movement=0.3, size=0.3), 0)
    save_bundle(tmp_path / "bundle", world.prompts.assign(prompt="Row " + world.prompts.id), world)
    mapdiff("init", tmp_path / "study", "--bundle", tmp_path / "bundle", "--method", 1)
    edit_plan(tmp_path / "study", data={"exact_scores": True}, maps={"null_draws": 1, "control_studies": 1})
    run, held = Run(finish(tmp_path / "study", tmp_path / "run")), Memory(world, 0)
    held.run(*SEARCH, "readouts", "power", "baselines", "intervene")
    decided = claims.ungated(held, held.plan, held.prompts("heldout"))
    for claim in run.json("claims.json")["claims"][:4]:
        assert claim["estimate"] == pytest.approx(decided[claim["id"]].value, rel=1e-4, abs=1e-7)
    stored, in_memory = (r.table(RELATIONSHIPS) for r in (run, held))
    assert stored.replicated.tolist() == in_memory.replicated.tolist() and stored.replicated.any()


@pytest.fixture(scope="module")
def contexts():
    """Simulated contexts stand in for a real run's, which the tests do not have."""
    world = simulate(Recipe(movement=0.4, size=0.6), 0)
    splits = {name: world.states.take(rows.index.to_numpy()) for name, rows in world.prompts.groupby("split")}
    return RealContexts(splits, world.saes)


def test_answers_from_one_map_give_no_relationship_and_planted_ones_do(contexts):
    rng = np.random.default_rng(0)
    nulls = contexts.linear(rng), contexts.blind(rng), contexts.nonlinear(rng, 0.1)
    assert [Trial(lambda _, s=s: contexts.world(s))(0)["any_replicated"] for s in nulls] == [0, 0, 0]
    assert Trial(lambda _: contexts.world(*contexts.planted(rng, 1)))(0)["recovered"] >= 2 / 3


def test_the_nonlinear_part_has_its_stated_share_and_thinning_its_stated_size(contexts):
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
    assert 2 * len(contexts.thinned(bent, 3, np.random.default_rng(0))["fit"]) == 3 * fit.context_pre.shape[1]


def test_finished_jobs_are_not_run_again(tmp_path):
    done, waiting = (
        Job(OUTCOMES, tmp_path / name, partial(outcomes, name, coverage, range(1))) for name in "ab"
    )
    done.path.write_bytes(b"kept")
    run_all([done, waiting], 1)
    assert done.path.read_bytes() == b"kept" and set(waiting.result().world) == {"b"}
