"""What a study takes from the hub, and whether the disk has room for that and for the run."""

import shutil
from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from mapdiff.cli.costs import Costs
from mapdiff.judges.dispatch import model_of
from mapdiff.plan.section import Source, Stored
from mapdiff.runner.preflight import KINDS, Faults, Sizes
from mapdiff.runner.study import Study
from mapdiff.runtime import hub, remote
from mapdiff.runtime.hub import as_stored, model_files, sae_files


class Download(NamedTuple):
    bytes: int
    cached: int


def fetch_all(study: Study, out: Path, sizes: Sizes, with_models: bool) -> None:
    """Download everything before any work, unless the disk lacks room for that and for the run."""
    faults = Faults()
    downloads = from_hub(study, faults, with_models)
    list(disk(out, Costs(study, sizes).run_bytes(sae_bytes(study, downloads)), downloads, faults))
    faults.refuse()
    for source in _models(study) if with_models else ():
        hub.fetch(source, study.folder)


def _models(study: Study) -> list[Source]:
    plan = study.plan
    pair = [plan.checkpoints.pre, plan.checkpoints.post] if plan.checkpoints else []
    return [
        *pair,
        *filter(None, [model_of(plan.instrument) if plan.instrument else None, plan.saes.embedder]),
    ]


def from_hub(study: Study, faults: Faults, with_models: bool = True) -> dict[str, Download]:
    """What comes from the hub. Only names and sizes are asked for."""
    models = _models(study) if with_models else []
    wanted: list[tuple[Source | Stored, list[str]]] = [(model, []) for model in models]
    downloads = {}
    for where, names in [*wanted, *study.downloads()]:
        if download := faults.of(partial(_measure, study, where, names)):
            downloads[_label(where)] = download
    return downloads


def _measure(study: Study, where: Source | Stored, names: list[str]) -> Download | None:
    """None for a local folder."""
    plan = study.plan
    stored = as_stored(where)
    is_sae = where in (plan.saes.context, plan.saes.answer)
    if hub.local_folder(where, study.folder):
        # A capture that is missing from a folder is for the import to judge, if it may capture afresh.
        if not is_sae and names and plan.stored and plan.stored.on_failure == "stop":
            hub.fetch_files(stored, names, study.folder)
        return None
    if isinstance(where, Source):
        names = model_files(where)
    elif is_sae:
        names = sae_files(where, study.layer)
    sizes = remote.sizes(stored, names)
    cached = (size for name, size in sizes.items() if (remote.cached(stored) / name).is_file())
    return Download(sum(sizes.values()), sum(cached))


def _label(where: Source | Stored) -> str:
    return f"{hub.name_of(where)}@{(where.revision or '')[:8]}"


def sae_bytes(study: Study, downloads: dict[str, Download]) -> int:
    total = 0
    for kind in KINDS:
        sae = getattr(study.plan.saes, kind)
        if isinstance(sae, Stored) and _label(sae) in downloads:
            total += downloads[_label(sae)].bytes
        elif folder := Faults().of(
            partial(hub.local_folder, sae, study.folder)
            if isinstance(sae, Stored)
            else partial(study.supplied_sae, kind)
        ):
            total += sum(path.stat().st_size for path in hub.local_sae_files(folder, study.layer).values())
    return total


def disk(out: Path, run_bytes: float, downloads: dict[str, Download], lacking: Faults) -> Iterator[str]:
    from huggingface_hub import constants

    # While a stage ends, its shards lie beside its files. A resumed run already holds a part.
    held = sum(path.stat().st_size for path in out.rglob("*") if path.is_file())
    to_download = sum(download.bytes - download.cached for download in downloads.values())
    needs = [
        ("downloads", Path(constants.HF_HUB_CACHE), to_download),
        ("the run", out, max(1.5 * run_bytes - held, 0)),
    ]
    taken: Counter[int] = Counter()
    for what, folder, size in needs:
        if not size:
            continue
        there = next(path for path in (folder.resolve(), *folder.resolve().parents) if path.exists())
        free = shutil.disk_usage(there).free
        volume = there.stat().st_dev
        taken[volume] += int(size)
        yield f"disk      {sized(size):>8}  for {what}, in {folder} ({sized(free)} free)"
        if taken[volume] > free:
            lacking.add(
                f"The disk of {folder} has {sized(free)} free, and needs {sized(taken[volume])}. Free some "
                "space, or use another volume: VOLUME= for make, or HF_HUB_CACHE and --out."
            )


def sized(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"
