"""Reading an exploration's folder: what was explored, and its tables and arrays."""

from pathlib import Path
from typing import Literal

import pandas as pd
from pydantic import ValidationError
from safetensors.numpy import load_file

from mapdiff.data.splits import normalised
from mapdiff.errors import Refusal
from mapdiff.explore.outputs import LEDGER, Outputs
from mapdiff.explore.schemas import SCHEMAS
from mapdiff.files import digest
from mapdiff.plan.formats import as_released
from mapdiff.plan.schema import Checkpoints, Generation
from mapdiff.plan.section import Section, Source
from mapdiff.record.table_io import load_table, table_bytes
from mapdiff.runtime import hub
from mapdiff.stats.arrays import Array
from mapdiff.stats.states import CHECKPOINTS

RECORD = "exploration.json"
PROMPTS = "prompts.jsonl"
ANSWERS = "answers.parquet"
WHOLE = "whole_answers.parquet"
SCORES = "scores.parquet"
RESPONSES = "responses.parquet"
SIZE = "tables/size.csv"
WORDS = "tables/words.csv"
SAMPLES = "tables/samples.csv"
BEHAVIORS = "tables/behaviors.csv"
FORMATS = "tables/formats.csv"  # only in format 1
LAYERS = "tables/layers.csv"
OVERALL = "tables/overall.csv"
FINDINGS = "tables/findings.csv"
EXAMPLES = "tables/examples.csv"
PROBES = "probes.safetensors"
MAPS = "maps.safetensors"
STATES = "states.safetensors"
_OF_EVERY_FORMAT = (PROMPTS, ANSWERS, LAYERS, OVERALL, FINDINGS, EXAMPLES)
TABLES = (SIZE, WORDS, SAMPLES, BEHAVIORS, SCORES, WHOLE, RESPONSES, *_OF_EVERY_FORMAT)
SAES = {
    kind: (f"saes/{kind}/cfg.json", f"saes/{kind}/sae_weights.safetensors") for kind in ("context", "answer")
}
RESULTS = (RECORD, *TABLES, PROBES, MAPS, STATES, *SAES["context"], *SAES["answer"])
RESULTS_STAGE = "results"


class Record(Section):
    """Format 1 has no ledger beside it, and names local models by absolute paths."""

    format: Literal[1, 2] = 2
    kind: Literal["exploratory"] = "exploratory"
    inputs: dict[str, str]  # the hashes of pre, post and the prompts
    checkpoints: Checkpoints  # local models are relative to the exploration
    generation: Generation
    notes: list[str] = []
    command: str = ""
    format_name: str = ""
    example_id: str = ""
    example_text: str = ""  # exactly what the models read for that prompt
    example_answers: dict[str, str] = {}  # by checkpoint
    sampled_answers: dict[str, dict[str, str]] = {}  # to a few random prompts, by id and checkpoint
    surveyed: tuple[int, ...] = ()  # the blocks whose states a probe reads
    whole_tokens: int = 0
    scorer: str | None = None  # FILE:FUNCTION, relative to the exploration
    finished: str | None = None  # a hash of the code and options that made the findings


def model_hash(source: Source, base: Path) -> str:
    """The hash of a local model's files, or of a hub model's name and revision."""
    folder = hub.local_folder(source, base)
    return digest(hub.folder_hashes(folder) if folder else source.model_dump())


def table_content(name: str, table: pd.DataFrame) -> bytes:
    return table_bytes(name, table, SCHEMAS[Path(name).stem])


class Folder:
    """Every read checks the file against the ledger, and a table against its schema."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @property
    def exists(self) -> bool:
        return (self.path / RECORD).is_file() or (self.path / LEDGER).is_file()

    @property
    def has_ledger(self) -> bool:
        return (self.path / LEDGER).is_file()

    @property
    def tables(self) -> tuple[str, ...]:
        return TABLES if self.finished().format > 1 else (*_OF_EVERY_FORMAT, FORMATS)

    def has(self, name: str) -> bool:
        return name in self.tables

    def finished(self) -> Record:
        """The record of the exploration, which must have finished."""
        if not self.exists:
            raise Refusal(f"{self.path} is not an exploration: it has no {RECORD}. Run `mapdiff explore`.")
        try:
            record = Record.model_validate_json(self.file(RECORD).read_bytes())
        except ValidationError as error:
            raise Refusal(
                f"{self.path / RECORD} is damaged, or from a later mapdiff ({error.errors()[0]['msg']}). "
                "Upgrade mapdiff, or explore into a new folder."
            ) from None
        if record.format > 1 and not self.has_ledger:
            raise Refusal(f"{self.path / LEDGER} is missing. Restore it, or explore into a new folder.")
        if not record.finished:
            raise Refusal(f"An earlier mapdiff left {self.path} unfinished. Explore into a new folder.")
        if record.format == 1:
            template = as_released(str(record.checkpoints.template))
            return record.model_copy(
                update={"checkpoints": record.checkpoints.model_copy(update={"template": template})}
            )
        return record

    def file(self, name: str) -> Path:
        """The path of a result, which must be as it was written."""
        path = self.path / name
        if not self.has_ledger:
            if not path.is_file():
                raise Refusal(f"{path} is missing. Restore it, or explore into a new folder.")
            return path
        outputs = Outputs(self.path)
        if RESULTS_STAGE not in outputs.ledger.stages():
            raise Refusal(f"The exploration in {self.path} was stopped. Repeat its command to finish it.")
        if name not in outputs.ledger.files() and name in RESULTS:
            raise Refusal(
                f"{self.path} has no states, maps or SAEs, since one checkpoint answered too few prompts. "
                "Explore with another --template, or other --prompts."
            )
        if outputs.read(name) is None:
            raise Refusal(f"{path} is missing or was changed. Repeat `mapdiff explore` to make it again.")
        return path

    def table(self, name: str) -> pd.DataFrame:
        return load_table(name, self.file(name), SCHEMAS[Path(name).stem])

    def arrays(self, name: str) -> dict[str, Array]:
        return load_file(self.file(name))

    def sae_folder(self, kind: str) -> Path:
        paths = [self.file(name) for name in SAES[kind]]
        return paths[0].parent

    def named_items(self) -> list[str]:
        """The items that the user's file gave to the explored prompts, without those that were made up."""
        prompts = self.table(PROMPTS)
        if self.finished().format == 1:
            return sorted(set(prompts.item[prompts.item != prompts.prompt.map(normalised)]))
        return sorted({item for items in prompts.named_items for item in items.splitlines()})

    def checkpoints(self) -> Checkpoints:
        """The pair, layer and prompt format, with local models checked by hash and named absolutely."""
        record = self.finished()
        sources = {
            checkpoint: self._verified(getattr(record.checkpoints, checkpoint), record.inputs[checkpoint])
            for checkpoint in CHECKPOINTS
        }
        return record.checkpoints.model_copy(update=sources)

    def _verified(self, source: Source, explored_hash: str) -> Source:
        if source.revision:
            return source
        folder = self.path.resolve()
        recorded = (folder / source.model).resolve()
        for place in (recorded, folder.with_name(recorded.name)):
            candidate = source.model_copy(update={"model": str(place)})
            if model_hash(candidate, folder) == explored_hash:
                return candidate
        fault = "has changed since" if recorded.is_dir() else "is no longer where it was when"
        raise Refusal(
            f"The model {recorded} {fault} it was explored. Put the explored model there, or beside "
            f"{self.path} under the name {recorded.name}, or explore into a new folder."
        )
