"""Reading a run folder."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import pandas as pd
from filelock import FileLock, Timeout
from safetensors.numpy import load_file

from mapdiff.data.turns import with_first_answers
from mapdiff.errors import Refusal
from mapdiff.files import file_sha256
from mapdiff.record.ledger import Ledger
from mapdiff.record.prompts import PROMPTS
from mapdiff.record.table_io import Schema, load_table
from mapdiff.stats.arrays import Array

LEDGER_FILE = "ledger.jsonl"
PLAN_COPY = "plan/prereg.toml"
CLAIMS = "claims.json"
FIRST_ANSWERS = "answers/first-{}.parquet"
SCORER_COPY = "frozen/scorer.txt"  # as text, so that nothing that opens a run can import it
IMPORT_CHECKS = "tables/import_checks.csv"
RECAPTURE_CHECKS = "tables/recapture_checks.csv"
SITE_COPY = "site-copy.txt"  # marks a copy that holds only the files for a site
SITE_TYPES = (".csv", ".json", ".jsonl", ".toml", ".parquet", ".tsr", ".pem", ".md", ".txt")
# A run stores its answers, scores and states in two parts. These are the splits in each.
PARTS = {"development": ("fit", "tune", "discovery"), "heldout": ("heldout",)}
JUDGED_SPLITS = ("discovery", "heldout")

T = TypeVar("T")


def can_be_rebuilt(name: str) -> bool:
    """Whether a published record may leave the file out: the models, or the bundle, give it again."""
    return name.startswith("states/")


def is_for_site(name: str) -> bool:
    """Weights are too large to publish with a site, and the labels' key would unblind a labeller."""
    return name.endswith(SITE_TYPES) and not name.startswith(("states/", "labels/"))


class Run:
    """Every read checks the file against the ledger, and a table against its schema."""

    def __init__(self, folder: Path, ledger: Ledger | None = None) -> None:
        self.folder = folder
        self.ledger = ledger or Ledger(folder / LEDGER_FILE)
        self.memory: dict[tuple[str, ...], Any] = {}
        if not self.ledger.entries:
            raise Refusal(f"{folder} is not a run: it has no {LEDGER_FILE}. Make one with `mapdiff run`.")

    def has(self, name: str) -> bool:
        return name in self.ledger.files()

    def fault(self, name: str) -> str | None:
        """Why the file cannot be trusted, if it cannot."""
        path = self.folder / name
        if not (accepted := self.ledger.accepted_hashes(name)):
            return "has not been made yet"
        if not path.is_file():
            return "is missing"
        return None if file_sha256(path) in accepted else "was altered after it was recorded"

    def path(self, name: str) -> Path:
        if fault := self.fault(name):
            raise Refusal(f"{self.folder / name} {fault}. Restore it, or run the study again.")
        return self.folder / name

    def sha256(self, name: str) -> str:
        self.path(name)
        return self.ledger.files()[name]

    def kept(self, what: str, names: Sequence[str], make: Callable[[], T]) -> T:
        """The result of `make`, cached in memory by the hashes of the files `names` that it reads."""
        key = (what, *map(self._recorded, names))
        if key not in self.memory:
            self.memory[key] = make()
        return self.memory[key]

    def _recorded(self, name: str) -> str:
        return self.ledger.files().get(name, "")

    def table(self, name: str) -> pd.DataFrame:
        return load_table(name, self.path(name), self.schema_of(name))

    def schema_of(self, name: str) -> Schema:
        """None for the registered schema. A run of an older format has its own."""
        return None

    def asked(self) -> pd.DataFrame:
        """The prompts, with the first answers that have been generated so far in their places."""
        prompts = self.table(PROMPTS)
        for name in filter(self.has, map(FIRST_ANSWERS.format, PARTS)):
            prompts = with_first_answers(prompts, self.table(name))
        return prompts

    def arrays(self, name: str) -> dict[str, Array]:
        return load_file(self.path(name))

    def json(self, name: str) -> Any:
        return json.loads(self.path(name).read_bytes())


@contextmanager
def exclusive(folder: Path) -> Iterator[Ledger]:
    """The run's ledger, for writing. The system drops the lock when its process dies."""
    lock = FileLock(folder / ".run.lock", timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise Refusal(f"Another mapdiff is working in {folder}. Wait for it, or stop it.") from None
    try:
        ledger = Ledger(folder / LEDGER_FILE)
        ledger.settle()
        yield ledger
    finally:
        lock.release()
