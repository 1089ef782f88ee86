"""An exploration's folder: what was explored, and its tables and arrays."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

import numpy as np
import pandas as pd
from filelock import FileLock, Timeout
from pydantic import ValidationError
from safetensors import SafetensorError
from safetensors.numpy import load_file, save

from mapdiff.errors import Refusal
from mapdiff.files import file_sha256, json_bytes, write_atomic
from mapdiff.maths.arrays import Array
from mapdiff.plan.schema import Checkpoints, Generation
from mapdiff.plan.section import Section
from mapdiff.store.table_io import load_table, table_bytes

RECORD = "exploration.json"
PROMPTS, ANSWERS = "prompts.jsonl", "answers.parquet"
FORMATS, LAYERS = "tables/formats.csv", "tables/layers.csv"
OVERALL, FINDINGS, EXAMPLES = "tables/overall.csv", "tables/findings.csv", "tables/examples.csv"
TABLES = (PROMPTS, ANSWERS, FORMATS, LAYERS, OVERALL, FINDINGS, EXAMPLES)
MAPS, STATES = "maps.safetensors", "states.safetensors"
OUTPUTS = (*TABLES, MAPS, STATES, "saes")


class Record(Section):
    format: Literal[1] = 1
    kind: Literal["exploratory"] = "exploratory"
    inputs: dict[str, str]  # a hash of each input
    checkpoints: Checkpoints
    generation: Generation
    notes: list[str] = []
    finished: str | None = None  # a hash of the code and options that made the findings


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path

    @property
    def exists(self) -> bool:
        return (self.path / RECORD).is_file()

    @property
    def record(self) -> Record:
        if not self.exists:
            raise Refusal(f"{self.path} is not an exploration: it has no {RECORD}. Run `mapdiff explore`.")
        try:
            return Record.model_validate_json((self.path / RECORD).read_bytes())
        except ValidationError as error:
            raise Refusal(
                f"{self.path / RECORD} is damaged, or from a later mapdiff ({error.errors()[0]['msg']}). "
                "Upgrade mapdiff, or explore into a new folder."
            ) from None

    @property
    def is_whole(self) -> bool:
        return all((self.path / name).exists() for name in OUTPUTS)

    def check_can_hold(self, inputs: dict[str, str]) -> None:
        """Refuse to overwrite a finished exploration of other inputs, or anyone else's files."""
        if not self.exists:
            if held := [name for name in (*OUTPUTS, "tables", "site") if (self.path / name).exists()]:
                raise Refusal(f"{self.path} already holds {held[0]}. Give another folder as --out.")
        elif self.record.finished and (other := [k for k in inputs if inputs[k] != self.record.inputs[k]]):
            raise Refusal(
                f"{self.path} holds an exploration that differs in --{other[0]}. "
                "Give another folder as --out, or delete that one."
            )

    def finished(self) -> Record:
        if not (record := self.record).finished:
            raise Refusal(f"The exploration in {self.path} was stopped. Repeat its command to finish it.")
        return record

    def write_record(self, record: Record) -> None:
        write_atomic(self.path / RECORD, json_bytes(record.model_dump(mode="json")))

    def hashes(self) -> dict[str, str]:
        return {name: file_sha256(self.path / name) for name in TABLES}

    def table(self, name: str) -> pd.DataFrame:
        return load_table(f"exploration/{name}", self.path / name)

    def write_table(self, name: str, table: pd.DataFrame) -> None:
        write_atomic(self.path / name, table_bytes(f"exploration/{name}", table))

    def arrays(self, name: str) -> dict[str, Array]:
        return load_file(self.path / name)

    def write_arrays(self, name: str, arrays: dict[str, Array]) -> None:
        write_atomic(self.path / name, save({key: np.ascontiguousarray(own) for key, own in arrays.items()}))

    def cached(self, name: str, make: Callable[[], dict[str, Array]]) -> dict[str, Array]:
        """The arrays `cache/NAME`, made if they are absent or damaged. `name` must identify their inputs."""
        try:
            return self.arrays(f"cache/{name}.safetensors")
        except (FileNotFoundError, SafetensorError):
            self.write_arrays(f"cache/{name}.safetensors", arrays := make())
            return arrays

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        try:
            with FileLock(self.path / ".run.lock", timeout=0):
                yield
        except Timeout:
            raise Refusal(f"Another mapdiff is working in {self.path}. Wait for it, or stop it.") from None
