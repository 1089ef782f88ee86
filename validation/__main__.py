"""Runs the validation, writes its results, and lists the targets that it missed."""

import argparse
import os
import sys
from pathlib import Path

import pandas as pd

from mapdiff.codehash import analysis_hash, library_versions
from mapdiff.errors import Refusal
from mapdiff.files import json_bytes, write_atomic
from mapdiff.progress import console
from mapdiff.store.ledger import now
from mapdiff.store.run import Run
from mapdiff.store.table_io import table_bytes
from validation import summary
from validation.jobs import OUTCOMES, PLANTED, jobs, run_all
from validation.method2 import summary as summary2
from validation.method2.quickstart import of_quickstart
from validation.real_contexts import real_contexts

RESULTS = Path(__file__).parent / "results"


def validate(quickstart: Path, cache: Path, processes: int, method: int) -> pd.DataFrame:
    every = jobs(quickstart, cache, method)
    run_all(every, processes)
    outcomes, planted = (
        pd.concat(j.result() for j in every if j.table == name) for name in (OUTCOMES, PLANTED)
    )
    worlds = summary.by_world(outcomes)
    if method == 1:
        targets, heldout = summary.targets(worlds), real_contexts(Run(quickstart)).splits["heldout"]
        tables = {
            OUTCOMES: outcomes,
            PLANTED: planted,
            "validation/targets.csv": targets,
            "validation/recovery.csv": summary.recovery(worlds, len(heldout)),
            "validation/power.csv": summary.power(worlds),
        }
    else:
        targets, planted = (
            None,
            pd.concat([summary2.targets(worlds), planted, of_quickstart(Run(quickstart))]),
        )
        tables = {"validation/method2_outcomes.parquet": outcomes, "validation/method2.csv": planted}
    for name, table in tables.items():
        write_atomic(RESULTS / Path(name).name, table_bytes(name, table))
    about = {"format": 1, "date": now()[:10], "code": analysis_hash(), "versions": library_versions()}
    write_atomic(RESULTS / ("about.json" if method == 1 else "method2_about.json"), json_bytes(about))
    return pd.concat([targets, planted.rename(columns={"control": "world"})])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m validation", description=__doc__)
    parser.add_argument("quickstart", type=Path, help="a finished run of the quickstart, with its states")
    parser.add_argument("cache", type=Path, help="where finished work is kept")
    parser.add_argument(
        "--jobs", type=int, default=min(os.cpu_count() or 1, 4), help="processes, up to 5 GB each"
    )
    parser.add_argument("--method", type=int, choices=(1, 2), help="validate this version alone")
    given = parser.parse_args()
    try:
        methods = [given.method] if given.method else [1, 2]
        rows = pd.concat(validate(given.quickstart, given.cache, given.jobs, method) for method in methods)
    except Refusal as refusal:
        sys.exit(f"validation: {refusal}")
    missed = rows[rows.status == "missed"]
    console.print(f"Wrote {RESULTS}. Targets met: {(rows.status == 'met').sum()}. Missed: {len(missed)}.")
    for row in missed.itertuples():
        console.print(f"Missed: {row.world}: {row.measure}, {row.target}")


if __name__ == "__main__":
    main()
