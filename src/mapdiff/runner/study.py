"""A study folder as it is now: its plan, its prompts, and the files that they name."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from mapdiff.codehash import RELEASE, analysis_hash
from mapdiff.commit import source_commit
from mapdiff.data import bundle
from mapdiff.data.judgments import judgments_file, read_judgments
from mapdiff.data.prompts import read_prompts
from mapdiff.errors import Refusal
from mapdiff.files import digest, file_sha256, input_sha256, sha256
from mapdiff.importers.interface import Importer
from mapdiff.importers.qwen.importer import QwenImporter
from mapdiff.judges import scorer_files
from mapdiff.judges.dispatch import identity
from mapdiff.judges.validation_record import Record, find_record, read_record
from mapdiff.models.pair import Pair, probes_of
from mapdiff.plan.hypotheses import HYPOTHESES, worded
from mapdiff.plan.instrument import PythonSettings
from mapdiff.plan.schema import Plan
from mapdiff.plan.section import Stored
from mapdiff.plan.toml import PLAN_FILE, read_plan
from mapdiff.record import exposure
from mapdiff.record.history import HISTORY_FILE
from mapdiff.record.ledger import Ledger
from mapdiff.record.prompts import PROMPTS
from mapdiff.record.run import PARTS
from mapdiff.record.seals import PlanSeal, latest_plan, plan_entries
from mapdiff.record.table_io import table_bytes, validated
from mapdiff.runner.jobs import Models
from mapdiff.runtime import hub
from mapdiff.stats.arrays import Array

PATH_KEYS = {"prompts", "bundle", "judgments_record", "model", "record", "context", "answer", "roots", "repo"}


@dataclass(frozen=True)
class Study:
    folder: Path
    plain: bool = field(default=False, kw_only=True)  # without mapdiff's speed-ups

    @cached_property
    def plan(self) -> Plan:
        return read_plan(self.folder / PLAN_FILE)

    @property
    def history(self) -> Ledger:
        """For reading. `open_history` locks it for writing."""
        return Ledger(self.folder / HISTORY_FILE)

    def leak(self) -> str | None:
        """Why the held-out rows are not new, if they are not."""
        history = self.history
        return exposure.leak(history, self.seal, self.prompts) if history.entries else None

    def resolve(self, path: str) -> Path:
        """A path that the plan names, which must exist."""
        resolved = self.folder / Path(path).expanduser()
        if not resolved.exists():
            raise Refusal(
                f"{self.folder / PLAN_FILE} names {path}, and {resolved} does not exist. Correct the path."
            )
        return resolved

    @cached_property
    def bundle(self) -> Path | None:
        return self.resolve(self.plan.data.bundle) if self.plan.data.bundle else None

    @cached_property
    def prompts(self) -> pd.DataFrame:
        data = self.plan.data
        path = bundle.prompts_file(self.bundle) if self.bundle else self.resolve(str(data.prompts))
        prompts = read_prompts(
            path,
            seed=self.plan.seed,
            heldout_families=data.heldout_families,
            bank=self.plan.bank,
            template=self.plan.checkpoints.template if self.plan.checkpoints else None,
        )
        prompts = prompts.assign(private=False)
        if self.plan.stored:
            prompts = pd.concat([prompts, self.importer.prompts(prompts.prompt)])
        return validated(PROMPTS, prompts)

    @cached_property
    def importer(self) -> Importer:
        return QwenImporter(self.plan, self.folder)

    def stored_positions(self, ids: pd.Series) -> Array:
        """Where these private prompts are in the importer's states."""
        return pd.Index(self.prompts.id[self.prompts.private]).get_indexer(ids)

    def downloads(self) -> list[tuple[Stored, list[str]]]:
        """The stored captures and SAEs, each with the names of its files, or a glob for them."""
        stored = self.plan.stored
        saes = (self.plan.saes.context, self.plan.saes.answer)
        captures = [(stored.source, stored.names())] if stored else []
        return captures + [(sae, ["*"]) for sae in saes if isinstance(sae, Stored)]

    @cached_property
    def pair(self) -> Pair | None:
        if not (plan := self.plan).checkpoints:
            return None
        return Pair(
            plan.checkpoints,
            plan.generation,
            plan.seed,
            self.folder,
            plain=self.plain,
            probes=self._probes,
            swaps=plan.twin.enabled and plan.swap.enabled,
        )

    @property
    def _probes(self) -> tuple[str, ...]:
        """None of them is held out. A fault in the prompts is reported where they are read."""
        try:
            rows = self.prompts[self.prompts.split.isin(PARTS["development"]) & ~self.prompts.private]
        except Refusal:
            return ()
        return probes_of(rows.messages.tolist())

    @property
    def layer(self) -> int | None:
        return self.plan.checkpoints.layer if self.plan.checkpoints else None

    @property
    def models(self) -> Models:
        return Models(self.pair, self.plan.instrument, self.folder)

    @cached_property
    def judgments(self) -> Path | None:
        """The bundle's own judgments. An instrument in the plan takes their place."""
        return judgments_file(self.bundle) if self.bundle and not self.plan.instrument else None

    @cached_property
    def given_judgments(self) -> pd.DataFrame | None:
        return read_judgments(self.judgments, self.prompts) if self.judgments else None

    @cached_property
    def record(self) -> Record | None:
        """The validation record that exists before the study runs."""
        if self.plan.data.judgments_record:
            return read_record(self.resolve(self.plan.data.judgments_record))
        settings = self.plan.instrument
        made_before = settings and settings.sources and not settings.validate_first
        return find_record(settings, self.folder) if settings and made_before else None

    def supplied_sae(self, kind: str) -> Path | None:
        if named := getattr(self.plan.saes, kind):
            return (
                hub.fetch_sae(named, self.folder, self.layer)
                if isinstance(named, Stored)
                else self.resolve(named)
            )
        return self.bundle / f"{kind}_sae" if self.bundle and (self.bundle / f"{kind}_sae").is_dir() else None

    @cached_property
    def seal(self) -> PlanSeal:
        """The seal that the study would get now."""
        return PlanSeal(
            study=self.folder.resolve().name,
            release=RELEASE,
            commit=source_commit(),
            code=analysis_hash(),
            plan_sha256=file_sha256(self.folder / PLAN_FILE),
            prompts_sha256=sha256(table_bytes(PROMPTS, self.prompts)),
            inputs={table: hashes for table, hashes in self._inputs().items() if hashes},
            hypotheses=worded(HYPOTHESES, self.plan),
            plan=with_paths(self.plan.model_dump(mode="json"), _portable),
        )

    def _inputs(self) -> dict[str, dict[str, str]]:
        plan = self.plan
        history = self.history
        earlier = latest_plan(history).inputs if plan_entries(history) else {}
        sealed = {hash_ for hashes in earlier.values() for hash_ in hashes.values()}
        inputs: dict[str, dict[str, str]] = {
            table: {} for table in ("data", "checkpoints", "stored", "instrument", "saes")
        }
        for path in (self.bundle and self.bundle / bundle.STATES, self.judgments):
            if path and path.is_file():
                inputs["data"][path.stem] = input_sha256(path, sealed)
        if plan.instrument:
            inputs["instrument"]["identity"] = identity(plan.instrument, self.folder)
        if isinstance(plan.instrument, PythonSettings):
            beside = scorer_files.hashes(plan.instrument, self.folder)
            inputs["instrument"] |= {f"scorer/{name}": hash_ for name, hash_ in beside.items()}
        if self.record:
            inputs["instrument"]["record"] = digest(self.record.model_dump(mode="json"))
        # Files on the hub are sealed by their revision.
        if plan.stored and (folder := hub.local_folder(plan.stored.source, self.folder)):
            present = (name for name in plan.stored.names() if (folder / name).is_file())
            inputs["stored"] = {name: input_sha256(folder / name, sealed) for name in present}
        for kind in ("context", "answer"):
            sae = getattr(plan.saes, kind)
            folder = (
                hub.local_folder(sae, self.folder) if isinstance(sae, Stored) else self.supplied_sae(kind)
            )
            if folder:
                files = hub.local_sae_files(folder, self.layer).items()
                inputs["saes"] |= {f"{kind}/{name}": input_sha256(path, sealed) for name, path in files}
        for table, key in (("checkpoints", "pre"), ("checkpoints", "post"), ("saes", "embedder")):
            source = getattr(getattr(plan, table), key, None)
            if source and (folder := hub.local_folder(source, self.folder)):
                inputs[table] |= {
                    f"{key}/{name}": hash_ for name, hash_ in hub.folder_hashes(folder, sealed).items()
                }
        return inputs


def with_paths(value: Any, change: Callable[[str], str], key: str = "") -> Any:
    """A dumped plan, with `change` applied to everything in it that may be a path."""
    if isinstance(value, dict):
        return {name: with_paths(inner, change, name) for name, inner in value.items()}
    return change(value) if key in PATH_KEYS and isinstance(value, str) else value


def _portable(path: str) -> str:
    """Seals hold no absolute path. The files are sealed by their hashes."""
    return Path(path).name if Path(path).expanduser().is_absolute() else path
