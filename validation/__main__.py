"""Runs the validation, writes its results, and lists the targets that it missed."""

import argparse
import sys
from pathlib import Path

import pandas as pd

from mapdiff.codehash import analysis_hash, library_versions
from mapdiff.errors import Refusal
from mapdiff.files import digest, file_sha256, json_bytes, write_atomic
from mapdiff.progress import console
from mapdiff.record.ledger import now
from mapdiff.record.table_io import load_table, table_bytes
from mapdiff.report.validation_schemas import SCHEMAS
from validation.series import PARTS, TRIAL_COLUMNS, Series, adopt, all_series, waiting

RESULTS = Path(__file__).parent / "results"


def write_results(series: list[Series], cache: Path, folder: Path, *, keep: bool = False) -> pd.DataFrame:
    """Tabulate the trials that have been run, and return the targets.

    With `keep`, a series that has no trials keeps the figures that are recorded in `folder`.
    """
    rows = []
    planted = []
    for one in series:
        trials = one.trials(cache)
        if keep and trials.empty:
            recorded = load_table("validation/targets.csv", folder / "targets.csv")
            rows += recorded[(recorded.part == one.part) & (recorded.truth == one.truth)].to_dict("records")
            continue
        rows += [{"part": one.part, "truth": one.truth} | measure.row(trials) for measure in one.measures]
        if one.part in ("tiny", "smollm2"):
            planted += trials.to_dict("records")
    targets = pd.DataFrame(rows, columns=list(SCHEMAS["targets"].columns))
    for name, table in {"targets": targets, "trials": pd.DataFrame(planted, columns=TRIAL_COLUMNS)}.items():
        write_atomic(folder / f"{name}.csv", table_bytes(f"validation/{name}.csv", table.round(4)))
    about = {"format": 1, "date": now()[:10], "code": analysis_hash(), "versions": library_versions()}
    write_atomic(folder / "about.json", json_bytes(about))
    return targets


def run_trials(series: list[Series], cache: Path) -> None:
    trials = waiting(series, cache)
    for number, (one, seed) in enumerate(trials, 1):
        if one.part != "coverage" or seed == 0:
            console.print(f"[{number}/{len(trials)}] {one.part}: {one.truth}, seed {seed}")
        one.run(cache, seed)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m validation", description=__doc__)
    parser.add_argument("quickstart", type=Path, help="a finished run of the quickstart, with its states")
    parser.add_argument(
        "cache", type=Path, help="where finished trials are kept, for each version of the code"
    )
    parser.add_argument("--only", nargs="*", choices=PARTS, default=PARTS, help="the parts to run")
    parser.add_argument(
        "--keep", action="store_true", help="add to the recorded trials, whatever code ran them"
    )
    arguments = parser.parse_args()
    sources = [file_sha256(path) for path in sorted(Path(__file__).parent.glob("*.py"))]
    cache = arguments.cache / digest([analysis_hash(), sources])[:12]
    series = all_series(arguments.quickstart, cache)
    if arguments.keep:
        adopt(load_table("validation/trials.csv", RESULTS / "trials.csv"), series, cache)
    try:
        run_trials([one for one in series if one.part in arguments.only], cache)
    except Refusal as refusal:
        sys.exit(f"validation: {refusal}")
    targets = write_results(series, cache, RESULTS, keep=arguments.keep)
    counts = targets.dropna(subset="target").status.value_counts()
    console.print(f"Wrote {RESULTS}. Targets: {', '.join(f'{n} {status}' for status, n in counts.items())}.")
    for row in targets[targets.status == "missed"].itertuples():
        console.print(f"Missed: {row.truth}: {row.measure}, {row.target}")


if __name__ == "__main__":
    main()
