"""Run the benchmarks, each in a process of its own, and show every figure beside its target."""

import argparse
import os
import platform
from importlib import import_module
from pathlib import Path

import numpy as np
import pandas as pd
import pandera.pandas as pa
from rich.console import Console
from rich.table import Table

from mapdiff.files import write_atomic
from validation.benchmarks.analyses import apart
from validation.benchmarks.figures import Figure, processor

# The module that holds a benchmark, as a function of the same name. Only its own process imports it.
QUICK = {
    **dict.fromkeys(("capture", "swap", "patch", "long"), "generation"),
    "step": "decoding",
    "conv1d": "products",
    "bfloat16": "products",
    "vocabulary": "vocabulary",
    "start": "analyses",
}
BENCHMARKS = QUICK | {  # each of these takes minutes, and runs only if it is named
    "intervention": "generation",
    "maps": "algebra",
    "screen": "algebra",
    "bundle": "analyses",
    "rows": "analyses",
}
SCHEMA = pa.DataFrameSchema(
    {name: pa.Column(str) for name in ("benchmark", "name")}
    | {name: pa.Column(float, nullable=True) for name in ("value", "at_least", "at_most")},
    strict=True,
    coerce=True,
)


def measure(name: str) -> list[Figure]:
    return getattr(import_module(f"validation.benchmarks.{BENCHMARKS[name]}"), name)()


def missed(figures: pd.DataFrame) -> pd.Series:
    return ~figures.value.between(figures.at_least.fillna(-np.inf), figures.at_most.fillna(np.inf))


def shown(figures: pd.DataFrame) -> Table:
    table = Table("Figure", "Value", "Target", "", title=figures.benchmark.iloc[0], title_justify="left")
    for row, fell_short in zip(figures.itertuples(), missed(figures), strict=True):
        bounds = {"≥": row.at_least, "≤": row.at_most}
        target = ", ".join(f"{sign} {bound:g}" for sign, bound in bounds.items() if pd.notna(bound))
        table.add_row(row.name, f"{row.value:.4g}", target, "MISSED" if fell_short else "met" * bool(target))
    return table


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m validation.benchmarks", description=__doc__)
    parser.add_argument("out", type=Path, help="the folder that gets one table for each benchmark")
    parser.add_argument("names", nargs="*", help=f"some of: {', '.join(BENCHMARKS)}")
    parser.add_argument("--strict", action="store_true", help="fail if a target is missed")
    arguments = parser.parse_args()
    console = Console(markup=False)
    misses = 0
    if unknown := set(arguments.names) - set(BENCHMARKS):
        parser.error(f"there is no benchmark {min(unknown)!r}. They are: {', '.join(BENCHMARKS)}")
    console.print(
        f"{processor()}, {platform.platform()}, {os.cpu_count()} cores. Run nothing else meanwhile."
    )
    for name in arguments.names or QUICK:
        figures = SCHEMA.validate(pd.DataFrame(apart(measure, name)).assign(benchmark=name))
        write_atomic(arguments.out / f"{name}.csv", figures.to_csv(index=False).encode())
        console.print(shown(figures))
        misses += missed(figures).sum()
    console.print(f"Targets missed: {misses}. The figures are in {arguments.out}.")
    if misses and arguments.strict:
        raise SystemExit(1)
