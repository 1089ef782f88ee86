"""Trials: simulate a study from a seed, run the stages that it needs, and record its outcomes."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from mapdiff.method.predict.heldout import prediction_outcomes as predictions
from validation.memory import Memory
from validation.swap_worlds import quickstart_study
from validation.worlds import Recipe, simulate

NULLS = {
    ("linear", 0): "One linear map",
    ("nonlinear", 0.1): "One map, a tenth of it nonlinear",
    ("nonlinear", 2): "One map, with a nonlinear part twice as large as the linear",
    ("reader", 1): "Only the reader changes, by 1 sd",
    ("undone", 1): "The writer undoes all of the reader’s change",
}
RECOVERY = {0.5: 0.9, 0.25: 0.6}  # a planted slope, and the share of such relationships that should replicate
FEW_SCORES = Recipe(
    movement=0.3, shift=3, planted=8, converge=True, drive=0.2, size=2, scored=0.06, score_noise=0.15
)
GAINS = {
    "swap few scores": (FEW_SCORES, "Method 1’s world with a planted gain and few scores"),
    # Only context movement can mislead the account that does not use ΔM.
    "swap gain": (
        replace(FEW_SCORES, movement=0.6, drive=0.3),
        "The same with more context movement and drive",
    ),
}
NULL_SEEDS = 200
PLANTED_SEEDS = 50
GAIN_SEEDS = 100


class Trial(NamedTuple):
    study: Callable[[int], dict[str, float]]  # from a seed to its outcomes
    seeds: int


def world_name(kind: str, amount: float) -> str:
    return f"swap {kind} {amount:g}"


def all_trials(quickstart: Path) -> dict[str, Trial]:
    seeds = {("writer", slope): PLANTED_SEEDS for slope in RECOVERY} | dict.fromkeys(NULLS, NULL_SEEDS)
    on_real_contexts = {
        world_name(kind, amount): Trial(partial(quickstart_study, quickstart, kind, amount), count)
        for (kind, amount), count in seeds.items()
    }
    simulated = {name: Trial(partial(gain_study, recipe), GAIN_SEEDS) for name, (recipe, _) in GAINS.items()}
    return on_real_contexts | simulated


def gain_study(recipe: Recipe, seed: int) -> dict[str, float]:
    """What the account adds to the best baseline, in a simulated bundle."""
    run = Memory(simulate(recipe, seed), seed)
    run.run("maps", "screen", "candidates", "account", "readouts", "power", "baselines")
    outcome = predictions(run, run.plan, run.prompts("heldout"))["beats_baselines"]
    detectable = run.table("tables/power.csv").set_index("claim").detectable["beats_baselines"]
    return {
        "supported": float(outcome.verdict == "supported"),
        "gain": outcome.value,
        "detectable": detectable,
    }


def outcomes(world: str, study: Callable[[int], dict[str, float]], seeds: range) -> pd.DataFrame:
    rows = [(world, seed, figure, value) for seed in seeds for figure, value in study(seed).items()]
    return pd.DataFrame(rows, columns=["world", "seed", "figure", "value"])
