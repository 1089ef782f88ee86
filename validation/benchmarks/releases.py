"""The quickstart's commands against the first release's, which is taken from this repository's history."""

import os
import subprocess
import tarfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd

from mapdiff.plan.toml import read_plan
from validation.benchmarks.analyses import MAPDIFF
from validation.benchmarks.figures import Figure, timed

ROOT, FIRST_RELEASE = Path(__file__).parents[2], "1a6a0ea"
QUICKSTART = Path("prereg", "quickstart")


@contextmanager
def _checkouts() -> Iterator[tuple[Path, Path]]:
    """Copies of the last commit and of the first release."""
    with TemporaryDirectory() as scratch:
        ours, first = Path(scratch, "ours"), Path(scratch, "first")
        for checkout, commit in ((ours, "HEAD"), (first, FIRST_RELEASE)):
            archive = subprocess.check_output(["git", "archive", commit], cwd=ROOT)
            with tarfile.open(fileobj=BytesIO(archive)) as files:
                files.extractall(checkout, filter="data")
            _seconds(checkout, ["check", "quickstart"])  # compiles the source, and fetches the configs
        yield ours, first


def _seconds(checkout: Path, command: Sequence[str]) -> float:
    own = os.environ | {"PYTHONPATH": str(checkout / "src")}
    run = [*MAPDIFF, *command]
    return timed(lambda: subprocess.run(run, cwd=checkout, env=own, check=True, stdout=subprocess.DEVNULL))[1]


def setup() -> list[Figure]:
    pair, figures = read_plan(ROOT / QUICKSTART / "prereg.toml").checkpoints, []
    assert pair
    pre, post = (f"{source.model}@{source.revision}" for source in (pair.pre, pair.post))
    init = ["init", "new", "--pre", pre, "--post", post, "--prompts", str(QUICKSTART / "prompts.csv")]
    with _checkouts() as checkouts:
        for command in (init, ["check", "quickstart"], ["lock", "quickstart"]):
            ours, first = (_seconds(checkout, command) for checkout in checkouts)
            figures += [
                Figure(f"seconds of {command[0]}", ours),
                Figure(f"time of {command[0]} against {FIRST_RELEASE}", ours / first, at_most=1 / 3),
            ]
    return figures


def make() -> list[Figure]:
    """What `make` does after its setup. Run both once before, or the downloads are timed too."""
    commands = [["lock", "quickstart"], ["run", "quickstart", "--out", "run"], ["report", "run"]]
    with _checkouts() as checkouts:
        ours, first = (sum(_seconds(checkout, command) for command in commands) for checkout in checkouts)
        prompts = [len(pd.read_csv(checkout / QUICKSTART / "prompts.csv")) for checkout in checkouts]
    return [
        Figure("seconds", ours),
        Figure(f"time against {FIRST_RELEASE}", ours / first, at_most=1),
        Figure("prompts", prompts[0], at_least=prompts[1]),
    ]
