"""The validation as parallel jobs, whose results are cached under a hash of the code."""

from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import dataclass
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import pandas as pd

from mapdiff.codehash import analysis_hash
from mapdiff.files import digest, file_sha256, write_atomic
from mapdiff.progress import track
from mapdiff.store.run import Run
from mapdiff.store.table_io import load_table, table_bytes
from validation.coverage import coverage
from validation.method2 import controls, re_encoded, smollm2, summary
from validation.planted import run_control
from validation.trials import SIMULATED, Figures, outcomes, real_trials

OUTCOMES, PLANTED = "validation/outcomes.parquet", "validation/planted.csv"
SEEDS_A_JOB, COVERAGE_SEEDS = 20, 2000
SOURCES = {
    "coverage": ("worlds", "coverage"),
    "simulated": ("worlds", "memory", "trials"),
    "real": ("worlds", "memory", "trials", "real_contexts"),
    "planted": ("edits", "planted", "planted_studies"),
    "swap": ("worlds", "memory", "trials", "real_contexts", "method2/worlds", "method2/summary"),
    "controls": ("edits", "planted", "planted_studies", "method2/controls"),
    "re_encoded": ("method2/re_encoded",),
    "smollm2": ("method2/smollm2",),
}
ON_QUICKSTART = ("real", "planted", "swap", "controls")


@dataclass(frozen=True)
class Job:
    table: str  # its schema
    path: Path
    work: Callable[[], pd.DataFrame]

    def run(self) -> None:
        write_atomic(self.path, table_bytes(self.table, self.work()))

    def result(self) -> pd.DataFrame:
        return load_table(self.table, self.path)


def jobs(quickstart: Path, cache: Path, method: int) -> list[Job]:
    """The planted controls are long, and come first and last, so that short jobs fill the gaps."""
    contexts = Run(quickstart).sha256("saes/context/sae_weights.safetensors")

    def folder(part: str) -> Path:
        sources = [file_sha256(Path(__file__).parent / f"{name}.py") for name in SOURCES[part]]
        key = digest([analysis_hash(), sources, contexts * (part in ON_QUICKSTART)])
        return cache / f"{part}-{key[:12]}"

    def planted(part: str, name: str, control: Callable[[str, Path, Path], pd.DataFrame]) -> Job:
        own = folder(part) / name
        return Job(PLANTED, own / "planted.csv", partial(control, name, own, quickstart))

    work: list[tuple[str, str, Callable[[int], Figures], int]]
    if method == 1:
        long = [planted("planted", n, run_control) for n in ("relationship", "same_model", "constant_shift")]
        work = [("coverage", "coverage", coverage, COVERAGE_SEEDS)]
        for part, trials in {"real": real_trials(quickstart), "simulated": SIMULATED}.items():
            work += [(part, name, trial, trial.seeds) for name, trial in trials.items()]
    else:
        long = [planted("controls", name, controls.run_control) for name in controls.CONTROLS]
        for part, control in {"smollm2": smollm2.precision, "re_encoded": re_encoded.control}.items():
            long += [Job(PLANTED, folder(part) / "planted.csv", partial(control, folder(part)))]
        work = [("swap", name, *own) for name, own in summary.trials(quickstart).items()]
    seeded = [
        Job(OUTCOMES, folder(part) / f"{name} {first}.parquet", partial(outcomes, name, trial, seeds))
        for part, name, trial, count in work
        for first in range(0, count, SEEDS_A_JOB)
        for seeds in [range(first, min(first + SEEDS_A_JOB, count))]
    ]
    return [long[0], *seeded, *long[1:]]


def run_all(every: list[Job], processes: int | None) -> None:
    waiting = [job for job in every if not job.path.is_file()]
    with ProcessPoolExecutor(processes, get_context("spawn")) as pool:
        done = as_completed([pool.submit(job.run) for job in waiting])
        try:
            for _ in track(waiting, "validating"):
                next(done).result()
        finally:
            pool.shutdown(cancel_futures=True)
