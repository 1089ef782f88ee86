"""Running the pipeline's real stages in memory on a simulated study, under the default plan."""

from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any, cast

import pandas as pd

from mapdiff.files import write_atomic
from mapdiff.method.pipeline import PIPELINE
from mapdiff.plan.schema import Plan
from mapdiff.plan.toml import as_plan
from mapdiff.record.run import PARTS
from mapdiff.record.table_io import schema_of
from mapdiff.runner.stage_run import StageRun
from mapdiff.saes.formats import sae_files
from mapdiff.stats.arrays import Array
from mapdiff.stats.states import CHECKPOINTS
from validation.worlds import World

CELLS = [f"{kind}_{c}" for kind in ("context", "answer") for c in CHECKPOINTS]


def simulation_plan(seed: int, **tables: dict[str, Any]) -> Plan:
    """The default plan for a bundle, but for the keys in `tables`."""
    data = {"bundle": "simulated", "exact_scores": True}
    return as_plan({"method": 2, "seed": seed, "data": data, **tables}, "a simulation's plan")


class Memory(StageRun):
    """An in-memory `StageRun`. It skips the run folder and seals, which dominate a small study's time."""

    def __init__(self, world: World, seed: int, **tables: dict[str, Any]) -> None:
        self.plan = simulation_plan(seed, **tables)
        self._scratch = TemporaryDirectory()
        self.folder = Path(self._scratch.name)
        self.ledger = cast(Any, SimpleNamespace(files=dict))
        self.memory = {}
        self._prompts = world.prompts.reindex(columns=world.prompts.columns.union(["topic", "style"])).assign(
            prompt="", private=False
        )
        self._held: dict[str, Any] = {"frozen/instrument.json": {"identity": "simulation", "record": None}}
        for kind, sae in world.saes._asdict().items():
            for name, content in sae_files(sae).items():
                write_atomic(self.folder / "saes" / kind / name, content)
        for part in PARTS:
            rows = self.prompts(part)
            self._held[f"states/{part}.safetensors"] = {
                n: getattr(world.states, n)[rows.index] for n in CELLS
            }
            scores = [
                pd.DataFrame({"id": rows.id, "checkpoint": c, "draw": 0, "score": score[rows.index]})
                for c, score in world.scores.items()
            ]
            self.write_table(f"judgments/{part}.parquet", pd.concat(scores))
            answers = [
                pd.DataFrame({"id": rows.id, "checkpoint": c, "draw": 0, "text": None}) for c in CHECKPOINTS
            ]
            self.write_table(f"answers/{part}.parquet", pd.concat(answers))
        self.write_table("tables/discovery/map_fit.csv", pd.DataFrame())
        # A simulation has no text to name features by.
        self.write_table("tables/pair_names.csv", pd.DataFrame())
        # With no models, these only record that there is no swap.
        self.run("swap", "heldout-swap", "hybrid-gate")

    def run(self, *stages: str) -> "Memory":
        for name in stages:
            stage = PIPELINE.stages[name]
            stage.work(self, *stage.arguments)
        return self

    def study(self, *tables: str) -> Any:
        return SimpleNamespace(pair=None, plan=self.plan)

    def prompts(self, part: str, *, as_sealed: bool = False) -> pd.DataFrame:
        return self._prompts[self._prompts.split.isin(PARTS[part])]

    def design(self) -> pd.DataFrame:
        return self._prompts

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
