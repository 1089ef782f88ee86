"""An exploration from its inputs to its folder. Nothing is written until the inputs are accepted."""

import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pandas as pd

from mapdiff.codehash import hash_of, imported_by
from mapdiff.errors import Refusal
from mapdiff.explore.analysis import analyse
from mapdiff.explore.folder import (
    FORMATS,
    RECORD,
    RESULTS,
    RESULTS_STAGE,
    Folder,
    Record,
    model_hash,
    table_content,
)
from mapdiff.explore.formats import TRIAL, choose_format, tried_prompts
from mapdiff.explore.outputs import Outputs
from mapdiff.explore.prompts import prompts_hash
from mapdiff.explore.survey import Cache, Surveyor, surveyed_layers
from mapdiff.files import digest, json_bytes
from mapdiff.models.pair import Pair, probes_of
from mapdiff.plan.schema import Checkpoints, Generation
from mapdiff.plan.section import Source
from mapdiff.record.run import LEDGER_FILE
from mapdiff.runtime import hub
from mapdiff.stats.arrays import Array
from mapdiff.stats.states import CHECKPOINTS

FEWEST_ANSWERED = 4  # items in each half


def explore(
    folder: Folder, settings: Checkpoints, max_tokens: int, prompts: pd.DataFrame, layer: int | None = None
) -> None:
    """Write every result, unless the same inputs, options and code have done so and the files are intact."""
    models = {c: model_hash(getattr(settings, c), Path()) for c in CHECKPOINTS}
    inputs = models | {"prompts": prompts_hash(prompts)}
    if folder.exists and not folder.has_ledger:
        _require_same_exploration(folder, inputs, settings, max_tokens, layer)
        return

    outputs = Outputs(folder.path)
    _require_usable(outputs, inputs, settings)
    code = hash_of(imported_by(__name__))
    sources = {c: _relative(getattr(settings, c), folder.path) for c in CHECKPOINTS}
    places = [source.model for source in sources.values()]
    version = digest([code, places, settings.dtype, max_tokens, layer])
    if _is_current(outputs, version):
        return

    cache = Cache(outputs, [code, models])
    surveyor, formats = choose_format(_surveyor(settings, max_tokens, prompts, layer, cache), prompts)
    tried = tried_prompts(prompts)
    if not _enough_answered(tried, surveyor.survey(tried, TRIAL)):
        # Only all of the answers can settle it, so they too are kept in memory.
        _require_answered(prompts, surveyor.survey(prompts, "answering"))

    with outputs.writing():
        _require_usable(outputs, inputs, settings)  # another process may have finished here meanwhile
        cache.start_writing()
        pair, contents = analyse(surveyor, prompts, surveyor.survey(prompts, "answering"), layer)
        record = Record(
            inputs=inputs,
            checkpoints=pair.settings.model_copy(update=sources),
            generation=pair.generation,
            notes=pair.prompter.notes,
            finished=version,
        )
        contents[FORMATS] = table_content(FORMATS, formats)
        contents[RECORD] = json_bytes(record.model_dump(mode="json"))
        outputs.write(RESULTS_STAGE, {"inputs": inputs, "version": version}, contents)


def _require_usable(outputs: Outputs, inputs: dict[str, str], settings: Checkpoints) -> None:
    """Refuse a folder that is a model's, a run's or another exploration's, or has a file in the way."""
    folder = outputs.folder
    for checkpoint in CHECKPOINTS:
        if hub.local_folder(getattr(settings, checkpoint), Path()) == folder.resolve():
            raise Refusal(f"{folder} is the folder of --{checkpoint}. Give another folder as --out.")
    if (folder / LEDGER_FILE).exists():
        raise Refusal(f"{folder} holds a study's run. Give another folder as --out.")
    if finished := outputs.ledger.stages().get(RESULTS_STAGE):
        _refuse_differences(folder, finished.data["inputs"], inputs)
    outputs.require_room([*RESULTS, "cache/batch"])  # `cache` must be a folder


def _require_same_exploration(
    folder: Folder, inputs: dict[str, str], settings: Checkpoints, max_tokens: int, layer: int | None
) -> None:
    """Without a ledger nothing shows which files are mapdiff's, so the folder is only ever read."""
    record = folder.finished()
    options = {"dtype": settings.dtype, "max-tokens": max_tokens}
    if layer is not None:
        options["layer"] = layer
    stored_options = {
        "dtype": record.checkpoints.dtype,
        "max-tokens": record.generation.max_tokens,
        "layer": record.checkpoints.layer,
    }
    _refuse_differences(folder.path, record.inputs | stored_options, inputs | options)


def _refuse_differences(folder: Path, stored: Mapping[str, object], given: Mapping[str, object]) -> None:
    for option, value in given.items():
        if stored[option] != value:
            raise Refusal(
                f"{folder} holds an exploration that differs in --{option}. "
                "Give another folder as --out, or delete that one."
            )


def _is_current(outputs: Outputs, version: str) -> bool:
    finished = outputs.ledger.stages().get(RESULTS_STAGE)
    if finished is None or finished.data["version"] != version:
        return False
    return all(outputs.read(name) is not None for name in finished.files)


def _relative(source: Source, folder: Path) -> Source:
    """With a local model named from `folder`."""
    if source.revision:
        return source
    path = os.path.relpath(Path(source.model).resolve(), folder.resolve())
    return source.model_copy(update={"model": Path(path).as_posix()})


def _surveyor(
    settings: Checkpoints, max_tokens: int, prompts: pd.DataFrame, layer: int | None, cache: Cache
) -> Surveyor:
    """Checks the pair and the layer, with no weights loaded."""
    settings = settings.model_copy(update={"layer": layer or 0, "template": "plain"})
    pair = Pair(
        settings, Generation(max_tokens=max_tokens), 0, Path(), probes=probes_of(list(prompts.messages))
    )
    for source in (settings.pre, settings.post):
        hub.require_weights(source, Path())
    return Surveyor(pair, surveyed_layers(pair.prompter.config.num_hidden_layers, layer), cache)


def _answered(arrays: dict[str, Array], checkpoint: str) -> Array:
    return np.asarray(np.isfinite(arrays[f"answer_{checkpoint}"]).all((1, 2)))


def _enough_answered(prompts: pd.DataFrame, arrays: dict[str, Array]) -> bool:
    answered = prompts[_answered(arrays, "pre") & _answered(arrays, "post")]
    return all(
        answered.item[answered.half == half].nunique() >= FEWEST_ANSWERED for half in ("search", "test")
    )


def _require_answered(prompts: pd.DataFrame, arrays: dict[str, Array]) -> None:
    if not _enough_answered(prompts, arrays):
        raise Refusal(
            f"Of {len(prompts):,} prompts, pre answered {_answered(arrays, 'pre').sum():,} and post "
            f"{_answered(arrays, 'post').sum():,}, which leaves too few to compare. Give prompts that both "
            "checkpoints can answer. For a model that reasons before it replies, raise --max-tokens."
        )
