"""A stage's access to its run. Every file and setting read is logged, so that changes make it stale."""

import shutil
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np
import pandas as pd
from safetensors.numpy import load_file, save

from mapdiff.data.turns import with_first_answers
from mapdiff.errors import Refusal
from mapdiff.files import digest, json_bytes, write_atomic
from mapdiff.models.pair import Pair
from mapdiff.plan.schema import Plan
from mapdiff.progress import track
from mapdiff.record import seals
from mapdiff.record.exposure import record_use
from mapdiff.record.ledger import Ledger
from mapdiff.record.prompts import PROMPTS
from mapdiff.record.run import FIRST_ANSWERS, PARTS, Run
from mapdiff.record.table_io import table_bytes
from mapdiff.runner.jobs import Job, Workers
from mapdiff.runner.study import Study
from mapdiff.stats.arrays import Array

T = TypeVar("T")


class _Watched:
    """A plan that notes which of its tables, and which of its thresholds, are read."""

    def __init__(self, section: Any, seen: set[str], prefix: str = "") -> None:
        self._section = section
        self._seen = seen
        self._prefix = prefix

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._section, name)
        if not self._prefix and name in seals.THRESHOLD_TABLES:
            return _Watched(value, self._seen, f"{name}.")
        self._seen.add(self._prefix + name)
        return value

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        return ((name, getattr(self, name)) for name, _ in self._section)


class StageRun(Run):
    def __init__(
        self, study: Study, ledger: Ledger, stage: str, *, heldout: bool, workers: Workers | None = None
    ) -> None:
        super().__init__(ledger.folder, ledger)
        self._study = study
        self.heldout = heldout
        self._work = self.folder / ".work" / stage
        self.workers = workers or Workers(study.models)
        self.base = study.folder
        self.cache = self.folder / ".cache"
        self.inputs: dict[str, str] = {}
        self.settings: set[str] = set()
        self.outputs: dict[str, str] = {}
        self.plan = cast(Plan, _Watched(study.plan, self.settings))

    def study(self, *tables: str) -> Study:
        """The study, logging that these tables of its plan were read."""
        self.settings.update(tables)
        return self._study

    def pair(self) -> Pair | None:
        return self.study("checkpoints", "generation", "seed").pair

    def rng(self, purpose: str) -> np.random.Generator:
        return np.random.default_rng(int(digest([self.plan.seed, purpose]), 16))

    def prompts(self, part: str, *, as_sealed: bool = False) -> pd.DataFrame:
        """The rows of one of `PARTS`, indexed by position in the bank. Held-out rows need the opening."""
        self._guard(part == "heldout")
        self.inputs[PROMPTS] = self.ledger.files()[PROMPTS]
        self._record_use()
        prompts = self._study.prompts[self._study.prompts.split.isin(PARTS[part])]
        if as_sealed or not self._study.plan.first_answer:
            return prompts
        name = FIRST_ANSWERS.format(part)
        return self.kept("asked", [name], lambda: with_first_answers(prompts, self.table(name)))

    def _record_use(self) -> None:
        record_use(self.base, self.ledger, self._study.prompts)

    def design(self) -> pd.DataFrame:
        """Every row's labels, the held-out rows' too. They hold no text, and the plan's seal fixes them."""
        self.inputs[PROMPTS] = self.ledger.files()[PROMPTS]
        return self._study.prompts[["split", "kind", "item", "family"]]

    def path(self, name: str) -> Path:
        self._recorded(name)
        return super().path(name)

    def _recorded(self, name: str) -> str:
        made_after = (e for e in self.ledger.stages().values() if e.data["heldout"])
        self._guard(name == PROMPTS or any(name in entry.files for entry in made_after))
        self.inputs[name] = super()._recorded(name)
        return self.inputs[name]

    def _guard(self, heldout: bool) -> None:
        if heldout and not (self.heldout and seals.is_open(self.ledger)):
            raise Refusal("Held-out rows stay closed until the plan and the candidates are both sealed.")

    def write(self, name: str, content: bytes) -> None:
        self.outputs[name] = self.ledger.hold(name, content)

    def write_table(self, name: str, table: pd.DataFrame) -> None:
        self.write(name, table_bytes(name, table))

    def write_arrays(self, name: str, arrays: dict[str, Array]) -> None:
        self.write(name, _array_bytes(arrays))

    def write_json(self, name: str, value: Any) -> None:
        self.write(name, json_bytes(value))

    def shard(self, name: str, compute: Callable[[], dict[str, Array]]) -> dict[str, Array]:
        """Part of a long stage's work, cached on disk until a seal or an input changes."""
        path = self._shard_path(name)
        if not path.is_file():
            write_atomic(path, _array_bytes(compute()))
        return load_file(path)

    def model_shards(self, jobs: Mapping[str, Job[dict[str, Array]]], label: str) -> list[dict[str, Array]]:
        """As `shard`, for named jobs that run on the workers."""
        paths = {name: self._shard_path(name) for name in jobs}
        new = [name for name, path in paths.items() if not path.is_file()]
        arriving = self.workers.map([jobs[name] for name in new])
        for _ in track(new, label):
            number, arrays = next(arriving)
            write_atomic(paths[new[number]], _array_bytes(arrays))
        return [load_file(path) for path in paths.values()]

    def with_models(self, job: Job[T]) -> T:
        """A short model pass. It too goes to a worker, so that a cluster's driver needs no GPU."""
        [(_, result)] = self.workers.map([job])
        return result

    def _shard_path(self, name: str) -> Path:
        key = digest([seals.plan_entries(self.ledger)[-1].hash, self.inputs, self._study.plain, name])
        return self._work / f"{key}.safetensors"

    def drop_shards(self) -> None:
        shutil.rmtree(self._work, ignore_errors=True)


def _array_bytes(arrays: dict[str, Array]) -> bytes:
    # safetensors writes an array's memory as it lies, which would transpose a view.
    return save({name: np.require(array, requirements="C") for name, array in arrays.items()})
