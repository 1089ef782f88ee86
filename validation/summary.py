"""The trials' rates over their seeds, against their targets."""

from collections.abc import Iterator

import pandas as pd

from mapdiff.stats.power import POWER
from validation.result_rows import Row, Target, at_least, rate_row, reported, result_table
from validation.trials import GAINS, NULLS, RECOVERY, world_name

# 16 of 200: a true rate of 5% goes over that in 2% of runs.
RARE = Target("at most 5%", most=0.08)


def by_world(outcomes: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """For each world, a table with a row for each seed and a column for each outcome."""
    return {
        str(world): rows.pivot(index="seed", columns="figure", values="value")
        for world, rows in outcomes.groupby("world", sort=False)
    }


def targets(worlds: dict[str, pd.DataFrame]) -> pd.DataFrame:
    tables = []
    for world, title in NULLS.items():
        false = worlds[world_name(*world)].any_replicated
        tables.append(result_table(title, [rate_row("studies with a false relationship", false, RARE)]))
    for slope, least in RECOVERY.items():
        rows = _recovery(worlds[world_name("writer", slope)], at_least(least))
        tables.append(result_table(f"Three writer relationships of {slope:g} sd", rows))
    for name, (_, title) in GAINS.items():
        tables.append(result_table(title, _gain(worlds[name])))
    return pd.concat(tables, ignore_index=True)


def _recovery(studies: pd.DataFrame, target: Target) -> Iterator[Row]:
    yield rate_row("those that replicate", studies.recovered, target)
    yield rate_row("those that are frozen", studies.frozen)
    yield rate_row("those whose writer slope passes, with Holm’s correction", studies.in_writer)


def _gain(studies: pd.DataFrame) -> Iterator[Row]:
    gain = studies.gain.mean()
    yield rate_row("beats_baselines is supported", studies.supported, at_least(POWER))
    yield reported(
        "the mean held-out gain", f"{gain:.3f}", value=gain, detectable=studies.detectable.median()
    )
    powered = studies.supported[studies.detectable <= gain]
    if len(powered):
        yield rate_row("supported, where that gain is detectable", powered, at_least(POWER))
