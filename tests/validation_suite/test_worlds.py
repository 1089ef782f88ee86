"""The real stages on simulated bundles: one seed of each decoy and of its planted twin."""

import pandas as pd
import pytest
from studies import edit_plan, mapdiff
from worlds import save_bundle

from mapdiff.method.claims import fitness_gates as gates
from mapdiff.record.run import Run
from validation.coverage import coverage
from validation.memory import Memory
from validation.worlds import Recipe, simulate

SEARCH = ("maps", "screen", "candidates", "relationships")
QUICK = {
    "maps": {"null_draws": 1, "control_studies": 1},
    "relationships": {"control_sets": 2, "half_splits": 1},
    "account": {"context_features": 1, "answer_features": 1},
}
RELATIONSHIPS = "tables/relationships.csv"


def searched(world, seed=0):
    return Memory(world, seed, **QUICK).run(*SEARCH)


def largest_term(run):
    shares = run.run("heldout-decompose").table("tables/terms.csv").set_index("term").share
    return shares.drop("residual").idxmax()


def failed_gates(run):
    run.run("heldout-map-fit", "heldout-reconstruction", "semantics")
    return {gate["id"] for gate in gates(run, run.plan, run.prompts("heldout")) if not gate["passed"]}


@pytest.mark.parametrize(
    ("recipe", "term"),
    [
        (Recipe(shift=2), "intercept"),
        (Recipe(movement=0.6), "context"),
        (Recipe(movement=0.3, re_encoded=True), None),
    ],
)
def test_a_change_outside_the_map_gives_no_relationship(recipe, term):
    run = searched(simulate(recipe, 0))
    pairs = run.table(RELATIONSHIPS)
    assert len(pairs) and not pairs.replicated.any()
    if term:
        assert largest_term(run) == term


def test_planted_relationships_replicate_with_their_slopes_and_pass_the_gates():
    world = simulate(Recipe(movement=0.3, planted=3, drive=0.3), 0)
    run = searched(world)
    scales = run.table("frozen/candidates.csv")[
        ["context_feature", "answer_feature", "context_sd", "answer_sd"]
    ]
    planted = world.truth.merge(run.table(RELATIONSHIPS)).merge(scales)
    assert planted.replicated.tolist() == [True] * 3
    slopes = planted.raw * planted.answer_sd / planted.context_sd
    assert slopes.tolist() == pytest.approx(planted.slope.tolist(), rel=0.15)
    assert failed_gates(run) == set()


def test_a_change_below_the_answer_features_gate_is_seen_and_does_not_replicate():
    world = simulate(Recipe(planted=1, below_gate=True), 0)
    planted = world.truth.merge(searched(world).table(RELATIONSHIPS))
    assert planted.passes.tolist() == [True]
    assert planted.replicated.tolist() == [False]


def test_a_feature_that_only_fires_with_the_planted_one_does_not_stand_alone():
    world = simulate(Recipe(movement=0.3, planted=1, bystander=True), 0)
    pairs = searched(world).table(RELATIONSHIPS).merge(world.truth[["answer_feature"]])
    alone = pairs.context_feature[pairs.stands_alone.eq(True)].tolist()
    assert world.truth.context_feature[0] in alone and world.bystander not in alone


@pytest.mark.parametrize(
    ("recipe", "seed", "gate"),
    [
        (Recipe(planted=1, unseen=True), 0, "sae_fitness"),
        (Recipe(planted=1, unseen=True), 1, "sae_fitness"),
        (Recipe(signal=False), 0, "map_fitness"),
    ],
)
def test_a_blind_sae_or_a_map_with_no_signal_fails_its_gate(recipe, seed, gate):
    assert gate in failed_gates(searched(simulate(recipe, seed), seed))


def test_intervals_cover_on_a_subset_of_the_seeds():
    covered = pd.DataFrame(map(coverage, range(100))).mean()
    assert (covered >= 0.9).all() and covered.mean() < 0.99


def test_selected_pairs_intervals_cover_only_with_the_widening(monkeypatch):
    """The map is shared, so every adjusted slope is zero, and the search picks pairs for M₀'s error."""
    recipe = Recipe(movement=3, fit_items=40)  # so that this error dominates
    runs = [Memory(simulate(recipe, seed), seed, **QUICK).run(*SEARCH[:-1]) for seed in range(10)]

    def miss_rate():
        table = pd.concat(run.run("relationships").table(RELATIONSHIPS) for run in runs)
        assert len(table) >= 30 and table.adjusted_low.notna().all()
        return ((table.adjusted_low > 0) | (table.adjusted_high < 0)).mean()

    assert miss_rate() <= 0.05
    monkeypatch.setattr("mapdiff.method.test.adjusted.widening", lambda searched, tested: 1.0)
    assert miss_rate() > 0.1


def test_a_study_in_memory_gives_the_sealed_pipelines_tables(tmp_path):
    world = simulate(Recipe(planted=2, drive=0.3, movement=0.3, size=0.3), 0)
    study = tmp_path / "study"
    save_bundle(tmp_path / "bundle", world.prompts.assign(prompt="Row " + world.prompts.id), world)
    mapdiff("init", study, "--bundle", tmp_path / "bundle")
    edit_plan(study, data={"exact_scores": True}, **QUICK)
    mapdiff("lock", study)
    mapdiff("run", study, "--out", tmp_path / "run", "--until", "baselines")
    sealed = Run(tmp_path / "run")
    in_memory = searched(world).run("account", "readouts", "baselines")
    for name, column in {RELATIONSHIPS: "adjusted", "tables/baselines.csv": "gain"}.items():
        assert in_memory.table(name)[column].tolist() == pytest.approx(
            sealed.table(name)[column].tolist(), abs=1e-4, nan_ok=True
        )
    replicated = sealed.table(RELATIONSHIPS).replicated
    assert replicated.any() and replicated.tolist() == in_memory.table(RELATIONSHIPS).replicated.tolist()
