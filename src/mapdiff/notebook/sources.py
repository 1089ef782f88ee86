"""One interface to the two kinds of folder that `open_run` opens."""

import tomllib
from functools import cached_property
from pathlib import Path

import pandas as pd

import mapdiff.method.pipeline  # noqa: F401 (it registers every table's schema)
from mapdiff.errors import Refusal
from mapdiff.explore import folder as explored
from mapdiff.legacy import open_record
from mapdiff.method.features.codes import Saes
from mapdiff.method.features.saes import load_saes
from mapdiff.method.maps.fit import MapPair, load_maps, maps_from_arrays
from mapdiff.models.pair import Pair
from mapdiff.plan.formats import as_released
from mapdiff.plan.schema import Checkpoints, Generation
from mapdiff.record import seals
from mapdiff.record.run import PARTS, PLAN_COPY
from mapdiff.runtime import hub
from mapdiff.saes.formats import load_sae
from mapdiff.stats.arrays import Array
from mapdiff.stats.states import CHECKPOINTS

Rows = tuple[
    pd.DataFrame, pd.DataFrame, dict[str, Array]
]  # prompts, answers, and states in the prompts' order


class StudyRun:
    def __init__(self, folder: Path, study: Path | None) -> None:
        self._run = open_record(folder)
        self._study = study
        self.table = self._run.table
        self.files = [name for name in self._run.ledger.files() if (folder / name).is_file()]

    def maps(self) -> MapPair:
        return load_maps(self._run)

    def saes(self) -> Saes:
        return load_saes(self._run)

    def rows(self) -> Rows:
        """Those that are not held out."""
        prompts = self._run.asked()
        states = "states/development.safetensors"
        if states not in self.files:
            raise Refusal(
                f"{self._run.folder} lacks {states}, which names need. Open the whole run, not its record."
            )
        prompts = prompts[prompts.split.isin(PARTS["development"])]
        public = prompts.assign(prompt=prompts.prompt.mask(prompts.private))
        return public, self.table("answers/development.parquet"), self._run.arrays(states)

    @cached_property
    def pair(self) -> Pair:
        seal = seals.latest_plan(self._run.ledger)
        if not seal.plan["checkpoints"]:
            raise Refusal(f"{self._run.folder} is a run on stored states, which has no models to prompt.")
        # The seal has every default, and the plan has the whole paths. An old plan may fail today's schema.
        written = tomllib.loads(self._run.path(PLAN_COPY).read_text("utf-8-sig"))
        settings = seal.plan["checkpoints"] | written["checkpoints"]
        if seal.is_old:
            settings["template"] = as_released(settings["template"])
        checkpoints = Checkpoints(**settings)
        near = (place / seal.study for place in (self._run.folder.parent, Path()))
        base = self._study or next(filter(Path.is_dir, near), Path())
        sealed = seal.inputs.get("checkpoints", {})
        present = {
            f"{c}/{name}": hash_
            for c in CHECKPOINTS
            if (folder := hub.local_folder(getattr(checkpoints, c), base))
            for name, hash_ in hub.folder_hashes(folder, sealed.values()).items()
        }
        if present != sealed:
            raise Refusal(
                f"The plan's models, looked for from {base.resolve()}, are absent or not those that were "
                "sealed. Give the study's folder: open_run(RUN, study=STUDY)."
            )
        return Pair(checkpoints, Generation(**seal.plan["generation"]), seal.plan["seed"], base)


class Exploration:
    def __init__(self, folder: explored.Folder) -> None:
        self._folder = folder
        self._record = folder.finished()
        self.table = folder.table
        self.files = list(folder.tables)

    @cached_property
    def pair(self) -> Pair:
        settings = self._folder.checkpoints()
        # Format 1 kept only an answer's first line in this format, and does not state it.
        first_line = self._record.format == 1 and settings.template == "plain"
        generation = self._record.generation.model_copy(update={"stop_at_newline": first_line})
        return Pair(settings, generation, 0, self._folder.path)

    def maps(self) -> MapPair:
        return maps_from_arrays(self._folder.arrays(explored.MAPS))

    def saes(self) -> Saes:
        return Saes(*(load_sae(self._folder.sae_folder(kind)) for kind in Saes._fields))

    def rows(self) -> Rows:
        return (
            self.table(explored.PROMPTS),
            self.table(explored.ANSWERS),
            self._folder.arrays(explored.STATES),
        )
