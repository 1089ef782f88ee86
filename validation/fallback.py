"""The adjusted slope, which decides where there are no hybrids, on simulated bundles."""

from functools import partial

from mapdiff.method.test.heldout import RELATIONSHIPS
from validation.measures import RARE, Measure, at_least
from validation.memory import Memory
from validation.trials import Outcomes
from validation.worlds import FAMILIES_AN_ITEM, WIDTH, Recipe, simulate

SEEDS = 40

ANY_REPLICATES = partial(Measure, "a relationship replicates", lambda trials: trials.replicated > 0)
ALL_REPLICATE = Measure("all three replicate", lambda trials: trials.planted_replicated == 3, at_least(0.9))


def _few_fit_rows(rows_per_dimension: float) -> Recipe:
    """A fit item gives a row for each of its families and both checkpoints."""
    return Recipe(movement=0.6, fit_items=int(-(-rows_per_dimension * WIDTH // (2 * FAMILIES_AN_ITEM))))


WORLDS = {
    "A constant shift of every answer state": (Recipe(shift=2), ANY_REPLICATES(RARE)),
    "Only the contexts move": (Recipe(movement=0.6), ANY_REPLICATES(RARE)),
    "The same, with 3 pooled fit rows a dimension": (_few_fit_rows(3), ANY_REPLICATES(RARE)),
    "The same, with 1.5, and no floor on them": (_few_fit_rows(1.5), ANY_REPLICATES()),
    "Three relationships of 0.5 sd": (Recipe(movement=0.3, planted=3), ALL_REPLICATE),
}


def fallback_trial(recipe: Recipe, seed: int) -> Outcomes:
    """The floor on fit rows is lifted, since these trials are its evidence."""
    world = simulate(recipe, seed)
    run = Memory(world, seed, relationships={"rows_per_dimension": 0})
    pairs = run.run("maps", "screen", "candidates", "relationships").table(RELATIONSHIPS)
    return {
        "replicated": pairs.replicated.sum(),
        "planted_replicated": world.truth.merge(pairs).replicated.sum(),
    }
