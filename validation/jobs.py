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
from mapdiff.record.run import Run
from mapdiff.record.table_io import load_table, table_bytes
from validation import controls, re_encoded
from validation.result_rows import OUTCOMES, TARGETS
from validation.trials import all_trials, outcomes

SEEDS_A_JOB = 20


@dataclass(frozen=True)
class Job:
    table: str  # its schema
    path: Path
    work: Callable[[], pd.DataFrame]

    def run(self) -> None:
        write_atomic(self.path, table_bytes(self.table, self.work()))

    def result(self) -> pd.DataFrame:
        return load_table(self.table, self.path)


def all_jobs(quickstart: Path, cache: Path) -> list[Job]:
    """The controls are long, and come first and last, so that short jobs fill the gaps."""
    sources = [file_sha256(path) for path in sorted(Path(__file__).parent.glob("*.py"))]
    context_sae = Run(quickstart).sha256("saes/context/sae_weights.safetensors")
    folder = cache / digest([analysis_hash(), sources, context_sae])[:12]

    studies = {
        name: partial(controls.run_control, name, folder / name, quickstart) for name in controls.CONTROLS
    }
    studies["re_encoded"] = partial(re_encoded.run_control, folder / "re_encoded")
    long_jobs = [Job(TARGETS, folder / f"{name}.csv", study) for name, study in studies.items()]

    short_jobs = []
    for world, trial in all_trials(quickstart).items():
        for first in range(0, trial.seeds, SEEDS_A_JOB):
            seeds = range(first, min(first + SEEDS_A_JOB, trial.seeds))
            work = partial(outcomes, world, trial.study, seeds)
            short_jobs.append(Job(OUTCOMES, folder / f"{world} {first}.parquet", work))
    return [long_jobs[0], *short_jobs, *long_jobs[1:]]


def run_all(jobs: list[Job], processes: int | None) -> None:
    waiting = [job for job in jobs if not job.path.is_file()]
    with ProcessPoolExecutor(processes, get_context("spawn")) as pool:
        done = as_completed([pool.submit(job.run) for job in waiting])
        try:
            for _ in track(waiting, "validating"):
                next(done).result()
        finally:
            pool.shutdown(cancel_futures=True)
