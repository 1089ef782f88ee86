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
from mapdiff.record.ledger import now
from mapdiff.record.run import Run
from mapdiff.record.table_io import table_bytes
from validation.jobs import all_jobs, run_all
from validation.quickstart import quickstart_results
from validation.result_rows import ABOUT, OUTCOMES, RESULTS, TARGETS
from validation.summary import by_world, targets


def validate(quickstart: Path, cache: Path, processes: int) -> pd.DataFrame:
    jobs = all_jobs(quickstart, cache)
    run_all(jobs, processes)
    outcomes = pd.concat(job.result() for job in jobs if job.table == OUTCOMES)
    controls = [job.result() for job in jobs if job.table == TARGETS]
    results = pd.concat([targets(by_world(outcomes)), *controls, quickstart_results(Run(quickstart))])
    for name, table in {OUTCOMES: outcomes, TARGETS: results}.items():
        write_atomic(RESULTS / Path(name).name, table_bytes(name, table))
    about = {"format": 1, "date": now()[:10], "code": analysis_hash(), "versions": library_versions()}
    write_atomic(RESULTS / ABOUT, json_bytes(about))
    return results


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m validation", description=__doc__)
    parser.add_argument("quickstart", type=Path, help="a finished run of the quickstart, with its states")
    parser.add_argument("cache", type=Path, help="where finished work is kept")
    parser.add_argument(
        "--jobs", type=int, default=min(os.cpu_count() or 1, 4), help="processes, up to 5 GB each"
    )
    arguments = parser.parse_args()
    try:
        rows = validate(arguments.quickstart, arguments.cache, arguments.jobs)
    except Refusal as refusal:
        sys.exit(f"validation: {refusal}")
    missed = rows[rows.status == "missed"]
    console.print(f"Wrote {RESULTS}. Targets met: {(rows.status == 'met').sum()}. Missed: {len(missed)}.")
    for row in missed.itertuples():
        console.print(f"Missed: {row.control}: {row.measure}, {row.target}")


if __name__ == "__main__":
    main()
