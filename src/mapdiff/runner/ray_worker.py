"""What a Ray worker is given, and what it must have in common with the driver."""

import os
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import TypeVar

from mapdiff.codehash import analysis_hash, library_versions
from mapdiff.files import digest
from mapdiff.judges.dispatch import model_of
from mapdiff.plan.section import Section, Source
from mapdiff.runner.jobs import Job, Models
from mapdiff.runtime import hub
from mapdiff.runtime.cuda import choose_device

T = TypeVar("T")
S = TypeVar("S", bound=Section)

NOWHERE = Path(os.devnull)  # no hub name is a folder under it
MODEL_LIBRARIES = ("peft", "tokenizers")


def portable(models: Models) -> Models:
    """A copy to send to a worker: nothing loaded, and no path to the study with its held-out rows."""
    pair = models.checkpoints
    instrument = models.instrument
    return Models(
        pair and replace(pair, settings=_absolute(pair.settings, models.base), base=NOWHERE),
        _absolute(instrument, models.base) if instrument and model_of(instrument) else None,
        NOWHERE,
    )


def _absolute(table: S, base: Path) -> S:
    local = {
        key: source.model_copy(update={"model": str(folder.resolve()), "subfolder": None})
        for key, source in table
        if isinstance(source, Source) and (folder := hub.local_folder(source, base))
    }
    return table.model_copy(update=local)


def _tables(models: Models) -> list[Section]:
    return [table for table in (models.checkpoints and models.pair.settings, models.instrument) if table]


def devices_asked(models: Models) -> set[str]:
    return {device for table in _tables(models) if (device := getattr(table, "device", None))}


def environment(models: Models) -> dict[str, str]:
    """Hashes and versions of the code, libraries and local models, which all machines must share."""
    versions = {"the analysis code": analysis_hash()[:16], **library_versions()}
    versions |= {name: version(name) for name in MODEL_LIBRARIES}
    sources = (value for table in _tables(models) for _, value in table if isinstance(value, Source))
    for source in sources:  # a model on the hub is pinned by its revision
        if folder := hub.local_folder(source, models.base):
            versions[f"the files of {folder}"] = digest(hub.folder_hashes(folder))[:16]
    return versions


class Worker:
    def __init__(self, models: Models) -> None:
        self._models = models

    def describe(self) -> tuple[dict[str, str], dict[str, str]]:
        """Its environment, and its node and device. A record may be published, so no host is named."""
        import ray

        device = "cpu"
        if ray.get_gpu_ids():
            import torch

            if choose_device("cuda" if "cuda" in devices_asked(self._models) else "auto") == "cuda":
                device = torch.cuda.get_device_name()
        return environment(self._models), {
            "node": ray.get_runtime_context().get_node_id()[:8],
            "device": device,
        }

    def run(self, job: Job[T]) -> T:
        return job(self._models)
