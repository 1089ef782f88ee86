"""Method 2's trials, and the rows of their results."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import pandas as pd

from mapdiff.maths.power import POWER
from mapdiff.rules.method1.paths import POWER as POWER_TABLE
from mapdiff.rules.method2 import claims
from mapdiff.rules.method2.paths import SWAPPED, TEST
from mapdiff.store.run import PARTS
from validation.memory import Memory
from validation.method2.controls import COLUMNS
from validation.method2.worlds import trial
from validation.planted import Row, row_of
from validation.summary import RARE, Target, rate
from validation.trials import FEW_SCORES, Figures
from validation.worlds import Recipe, simulate

NULLS = {
    ("linear", 0): "One linear map",
    ("nonlinear", 0.1): "One map, a tenth of it nonlinear",
    ("nonlinear", 2): "One map, with a nonlinear part twice as large as the linear",
    ("reader", 1): "Only the reader changes, by 1 sd",
    ("undone", 1): "The writer undoes all of the reader’s change",
}
RECOVERY = {0.5: 0.9, 0.25: 0.6}  # planted slope to target
GAINS = {
    "few scores": (FEW_SCORES, "Method 1’s world with a planted gain and few scores"),
    # Only context movement can mislead the account that does not use ΔM.
    "gain": (replace(FEW_SCORES, movement=0.6, drive=0.3), "The same with more context movement and drive"),
}
NULL_SEEDS, PLANTED_SEEDS, GAIN_SEEDS = 200, 50, 100


def gain(recipe: Recipe, seed: int) -> Figures:
    """A simulated study, as a bundle under method 2."""
    run = Memory(simulate(recipe, seed), seed, method=2)
    run.write_json(TEST, {"slope": "adjusted"})
    for part in PARTS:
        run.write_table(SWAPPED.format(part), pd.DataFrame())
    run.run("maps", "screen", "candidates", "account", "readouts", "power", "baselines")
    found = claims.predictions(run, run.plan, run.prompts("heldout"))["beats_baselines"]
    detectable = run.table(POWER_TABLE).set_index("claim").detectable["beats_baselines"]
    return {"supported": float(found.verdict == "supported"), "gain": found.value, "detectable": detectable}


def trials(quickstart: Path) -> dict[str, tuple[Callable[[int], Figures], int]]:
    """Each trial by name, with its number of seeds."""
    seeds = {("writer", size): PLANTED_SEEDS for size in RECOVERY} | dict.fromkeys(NULLS, NULL_SEEDS)
    real = {_name(*world): (partial(trial, quickstart, *world), count) for world, count in seeds.items()}
    return real | {f"swap {name}": (partial(gain, own[0]), GAIN_SEEDS) for name, own in GAINS.items()}


def _name(kind: str, amount: float) -> str:
    return f"swap {kind} {amount:g}"


def targets(worlds: dict[str, pd.DataFrame]) -> pd.DataFrame:
    return pd.DataFrame(_rows(worlds), columns=["control", *COLUMNS])


def _rows(worlds: dict[str, pd.DataFrame]) -> Iterator[Row]:
    for world, title in NULLS.items():
        yield _rate(title, "studies with a false relationship", worlds[_name(*world)].any_replicated, RARE)
    for size, least in RECOVERY.items():
        title, found = f"Three writer relationships of {size:g} sd", worlds[_name("writer", size)]
        yield _rate(title, "those that replicate", found.recovered, Target(f"at least {least:.0%}", least))
        yield _rate(title, "those that are frozen", found.frozen, None)
        yield _rate(title, "those whose writer slope passes, with Holm’s correction", found.in_writer, None)
    for name, (_, title) in GAINS.items():
        found, power = worlds[f"swap {name}"], Target(f"at least {POWER:.0%}", POWER)
        yield _rate(title, "beats_baselines is supported", found.supported, power)
        yield row_of(
            "the mean held-out gain",
            f"{found.gain.mean():.3f}",
            None,
            True,
            control=title,
            value=found.gain.mean(),
            detectable=found.detectable.median(),
        )
        if (within := found.detectable <= found.gain.mean()).any():
            yield _rate(title, "supported, where that gain is detectable", found.supported[within], power)


def _rate(title: str, measure: str, shares: pd.Series, target: Target | None) -> Row:
    found = rate(shares)
    met = target is None or target.least <= found["rate"] <= target.most
    figures = {f"value{end}": found[f"rate{end}"] for end in ("", "_low", "_high")}
    result = f"{found['rate']:.1%} in {found['studies']} studies"
    return row_of(measure, result, target.words if target else None, met, control=title, **figures)
