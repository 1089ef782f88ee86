"""Whole studies on simulated bundles, through the command, under the default plan."""

import os
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from mapdiff.method.test.heldout import RELATIONSHIPS
from mapdiff.record.run import Run
from validation.benchmarks.bundles import PLANTED, write_bundle
from validation.benchmarks.figures import Figure, peak_rate, timed

MAPDIFF = (sys.executable, "-m", "mapdiff")
COUNTED = (sys.executable, "-m", "validation.benchmarks.counted")


class Cost(NamedTuple):
    seconds: float
    gigabytes: float
    stages: dict[str, float]
    planted: int  # how many of the planted relationships replicated
    multiplications: int


def apart(work: Callable[..., Any], *arguments: Any) -> Any:
    """Run `work` in a new process, so that this one stays small: children inherit its peak memory."""
    with ProcessPoolExecutor(1, mp_context=get_context("spawn")) as pool:
        return pool.submit(work, *arguments).result()


def run_measured(arguments: list[str]) -> tuple[float, float]:
    """A command's seconds, and its peak of memory in GB."""
    (_, status, usage), seconds = timed(
        lambda: os.wait4(os.posix_spawn(arguments[0], arguments, os.environ), 0)
    )
    if status:
        raise subprocess.CalledProcessError(status, arguments)
    unit = 1 if sys.platform == "darwin" else 1024
    return seconds, usage.ru_maxrss * unit / 1e9


def run_study(rows: int, width: int, features: int, top_k: int | None = None) -> Cost:
    with TemporaryDirectory() as scratch:
        bundle, study, out = (Path(scratch) / name for name in ("bundle", "study", "run"))
        apart(write_bundle, bundle, rows, width, features, top_k)
        for command in (["init", study, "--bundle", bundle], ["lock", study]):
            subprocess.run([*MAPDIFF, *map(str, command)], check=True, stdout=subprocess.DEVNULL)
        tally = Path(scratch) / "multiplications"
        seconds, gigabytes = run_measured([*COUNTED, str(tally), "run", str(study), "--out", str(out)])
        run = Run(out)
        stages = {name: entry.data["seconds"] for name, entry in run.ledger.stages().items()}
        pairs = run.table(RELATIONSHIPS).query(f"answer_feature == context_feature + {PLANTED}")
        return Cost(seconds, gigabytes, stages, int(pairs.replicated.sum()), int(tally.read_text()))


def bundle(
    rows: int = 16_400, width: int = 3584, features: int = 32768, top_k: int | None = None
) -> list[Figure]:
    cost = run_study(rows, width, features, top_k)
    slowest = sorted(cost.stages.items(), key=lambda stage: -stage[1])[:5]
    return [
        Figure("seconds", cost.seconds),
        *(Figure(f"seconds of {name}", seconds) for name, seconds in slowest),
        Figure("planted relationships that replicated", cost.planted, at_least=PLANTED),
        Figure("share of the processor's peak", 2 * cost.multiplications / cost.seconds / peak_rate()),
        Figure("GB at the peak", cost.gigabytes, at_most=12),
    ]


def rows(usual: int = 4000, width: int = 576, features: int = 8192) -> list[Figure]:
    """Benchmark how time grows with rows. Start-up is left out, since it would flatter the ratio."""
    small, large = (run_study(count, width, features) for count in (usual, 10 * usual))
    before, after = (sum(cost.stages.values()) for cost in (small, large))
    return [
        Figure("seconds at the usual size", before),
        Figure("seconds at ten times the rows", after),
        Figure("time against the usual size", after / before, at_most=11),
        Figure("GB at the usual size", small.gigabytes),
        Figure("GB at ten times the rows", large.gigabytes),
    ]


def start() -> list[Figure]:
    figures = []
    with TemporaryDirectory() as scratch:
        bundle, study, out = (str(Path(scratch) / name) for name in ("bundle", "study", "run"))
        write_bundle(Path(bundle), 400, 32, 256)
        for command in (
            ["init", study, "--bundle", bundle],
            ["lock", study],
            ["run", study, "--out", out],
        ):
            subprocess.run([*MAPDIFF, *command], check=True, capture_output=True)
        for command in (["--help"], ["status", out, "--study", study]):
            traced = [sys.executable, "-X", "importtime", *MAPDIFF[1:], *command]
            done, seconds = timed(partial(subprocess.run, traced, check=True, capture_output=True, text=True))
            modules = [line.rpartition("|")[2].strip() for line in done.stderr.splitlines()]
            figures += [
                Figure(f"seconds of {command[0]}", seconds),
                Figure(f"imports of torch by {command[0]}", modules.count("torch"), at_most=0),
            ]
    return figures
