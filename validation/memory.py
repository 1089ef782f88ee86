"""Running a study's real stages with their files held in memory.

The run folder and its checks take half of a small study's time. Nothing here guards the held-out rows, so
stages always run in the pipeline's order.
"""

from collections.abc import Callable, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any, Self, cast

import pandas as pd

from mapdiff.files import write_atomic
from mapdiff.method.names import PAIR_NAMES
from mapdiff.method.pipeline import PIPELINE
from mapdiff.plan.schema import METHOD, Plan
from mapdiff.plan.toml import as_plan
from mapdiff.record.history import add_seal, open_history
from mapdiff.record.prompts import PROMPTS
from mapdiff.record.run import PARTS, Run
from mapdiff.record.table_io import schema_of
from mapdiff.runner.jobs import Job, Workers
from mapdiff.runner.stage_run import StageRun
from mapdiff.runner.study import Study
from mapdiff.saes.formats import sae_files
from mapdiff.stats.arrays import Array
from mapdiff.stats.states import CHECKPOINTS
from validation.worlds import World

CELLS = [f"{kind}_{c}" for kind in ("context", "answer") for c in CHECKPOINTS]


class _InMemory(StageRun):
    def __init__(self, plan: Plan, prompts: pd.DataFrame) -> None:
        self.plan = plan
        self._scratch = TemporaryDirectory()
        self.folder = Path(self._scratch.name)
        self.memory = {}
        self._prompts = prompts
        self._held: dict[str, Any] = {PROMPTS: prompts}
        self.write_table(PAIR_NAMES, pd.DataFrame())  # names decide nothing, so their stage can be left out

    def run(self, *stages: str) -> Self:
        for name in sorted(stages, key=list(PIPELINE.stages).index):
            stage = PIPELINE.stages[name]
            self.heldout = stage in PIPELINE.after_freeze
            stage.work(self, *stage.arguments)
        return self

    def prompts(self, part: str, *, as_sealed: bool = False) -> pd.DataFrame:
        return self._prompts[self._prompts.split.isin(PARTS[part])]

    def design(self) -> pd.DataFrame:
        return self._prompts

    def write(self, name: str, content: bytes) -> None:
        write_atomic(self.folder / name, content)

    def write_table(self, name: str, table: pd.DataFrame) -> None:
        if table.empty:
            kinds = {key: str(column.dtype) for key, column in schema_of(name).columns.items()}
            table = pd.DataFrame(columns=list(kinds)).astype(kinds)
        self._held[name] = table.reset_index(drop=True)

    def write_arrays(self, name: str, arrays: dict[str, Array]) -> None:
        self._held[name] = arrays

    def write_json(self, name: str, value: Any) -> None:
        self._held[name] = value

    def _recorded(self, name: str) -> str:
        return name

    def sha256(self, name: str) -> str:
        return ""

    def has(self, name: str) -> bool:
        return name in self._held

    def table(self, name: str) -> pd.DataFrame:
        return self._held[name].copy()

    def arrays(self, name: str) -> dict[str, Array]:
        return dict(self._held[name])

    def json(self, name: str) -> Any:
        return self._held[name]

    def shard(self, name: str, compute: Callable[[], dict[str, Array]]) -> dict[str, Array]:
        return compute()


class StudyInMemory(_InMemory):
    """A study of two checkpoints. The files of an `earlier` run of it stand until they are replaced."""

    def __init__(self, study: Study, earlier: Run | None = None) -> None:
        super().__init__(study.plan, study.prompts)
        self._study = study
        self.base = study.folder
        self.cache = self.folder / "cache"
        self.workers = Workers(study.models)
        self.settings = set()
        with open_history(self.folder) as self.ledger:  # a scorer is held to the seal
            add_seal(self.ledger, "plan_sealed", study.seal, None, method=METHOD)
        if earlier:
            readers = {".csv": earlier.table, ".parquet": earlier.table, ".json": earlier.json}
            for name in earlier.ledger.files():
                if name.endswith(".safetensors"):
                    self._held[name] = earlier.arrays(name)
                elif read := readers.get(Path(name).suffix):
                    self._held[name] = read(name)

    def model_shards(self, jobs: Mapping[str, Job[dict[str, Array]]], label: str) -> list[dict[str, Array]]:
        return [self.with_models(job) for job in jobs.values()]


class StatesInMemory(_InMemory):
    """A bundle of `states`, each [prompts, width], under the default plan but for the keys in `tables`."""

    def __init__(
        self, prompts: pd.DataFrame, states: dict[str, Array], seed: int, **tables: dict[str, Any]
    ) -> None:
        data = {"bundle": "in memory", "exact_scores": True}
        super().__init__(
            as_plan({"method": METHOD, "seed": seed, "data": data, **tables}, "a bundle's plan"), prompts
        )
        self.ledger = cast(Any, SimpleNamespace(files=dict))
        for part in PARTS:
            rows = self.prompts(part).index
            self.write_arrays(f"states/{part}.safetensors", {cell: states[cell][rows] for cell in CELLS})

    def study(self, *tables: str) -> Any:
        return SimpleNamespace(pair=None, plan=self.plan, supplied_sae=lambda _kind: None)


class Memory(StatesInMemory):
    """A simulated bundle, with its true SAEs and its scores."""

    def __init__(self, world: World, seed: int, **tables: dict[str, Any]) -> None:
        prompts = world.prompts.reindex(columns=world.prompts.columns.union(["topic", "style"]))
        states = {cell: getattr(world.states, cell) for cell in CELLS}
        super().__init__(prompts.assign(prompt="", private=False), states, seed, **tables)
        self.write_json("frozen/instrument.json", {"identity": "simulation", "record": None})
        for kind, sae in world.saes._asdict().items():
            for name, content in sae_files(sae).items():
                self.write(f"saes/{kind}/{name}", content)
        for part in PARTS:
            rows = self.prompts(part)
            keys = {c: pd.DataFrame({"id": rows.id, "checkpoint": c, "draw": 0}) for c in CHECKPOINTS}
            scores = [keys[c].assign(score=score[rows.index]) for c, score in world.scores.items()]
            self.write_table(f"judgments/{part}.parquet", pd.concat(scores))
            self.write_table(f"answers/{part}.parquet", pd.concat(keys.values()).assign(text=None))
        self.write_table("tables/discovery/map_fit.csv", pd.DataFrame())
        # With no models, these only record that there are no arms.
        self.run("swap", "hybrid-gate", "heldout-swap")
