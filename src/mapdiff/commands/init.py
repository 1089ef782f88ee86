"""Writing a new plan."""

import os
from pathlib import Path
from typing import Any

from mapdiff import shipped
from mapdiff.commands.check import seen_before
from mapdiff.engine.preflight import preflight
from mapdiff.engine.study import Study, with_paths
from mapdiff.errors import Refusal
from mapdiff.exploration.folder import PROMPTS, Folder
from mapdiff.files import write_atomic
from mapdiff.inputs import limits
from mapdiff.inputs.prompts import read_prompt_table, read_prompts
from mapdiff.instruments import scorer
from mapdiff.maths.states import CHECKPOINTS
from mapdiff.models.description import describe
from mapdiff.models.prompting import Prompter
from mapdiff.plan.instrument import EntailmentSettings, FactualSettings, PythonSettings
from mapdiff.plan.schema import Checkpoints, Data
from mapdiff.plan.section import Source
from mapdiff.plan.toml import PLAN_FILE, as_plan, plan_text
from mapdiff.prereg import exposure
from mapdiff.runtime.hub import named_source

# The share of the way through the model at which states are read, unless the user says otherwise.
DEPTH = 0.75
INSTRUMENTS = {1: FactualSettings(), 2: EntailmentSettings()}  # by method, for a bank with claims


def from_bundle(folder: Path, bundle: Path, method: int) -> None:
    _write(folder, {"method": method, "data": {"bundle": _relative(bundle, folder)}})


def from_checkpoints(
    folder: Path, pre: str, post: str, prompts: Path, layer: int | None, method: int, bank: dict[str, Any]
) -> None:
    if layer is not None and layer < 0:
        raise Refusal(f"Layer {layer} is out of range. Blocks are counted from 0.")
    model = describe(source := named_source(pre), Path())
    settings = Checkpoints(
        pre=source,
        post=named_source(post),
        layer=int(DEPTH * (model.config.num_hidden_layers - 1)) if layer is None else layer,
        template="chat" if model.template else "plain",
    )
    _write_for_pair(folder, settings, prompts, method, bank)


def from_exploration(folder: Path, found: Path, prompts: Path | None, method: int) -> str:
    """Without `prompts`, the study gets a copy of the shipped sycophancy bank. Returns what to know of it."""
    explored = Folder(found.expanduser())
    settings, seen = explored.checkpoints(), explored.table(PROMPTS).prompt
    said, bank = (
        [f"The {len(seen):,} explored prompts are recorded as seen."],
        prompts or folder / "prompts.csv",
    )
    if not (prompts or bank.exists() or (folder / PLAN_FILE).exists()):
        write_atomic(bank, (shipped.folder("prereg") / "quickstart" / "prompts.csv").read_bytes())
        said.append(f"{bank} is mapdiff's bank of sycophancy prompts. Replace it to test something else.")
    _write_for_pair(folder, settings, bank, method)
    exposure.record_exploration(folder, seen)
    return "\n".join([*said, *seen_before(Study(folder))])


def bank_from(columns: list[str], pushback: str | None, first_answer: str | None) -> dict[str, Any]:
    """The `[bank]` table that the command's options ask for, or an empty one."""
    if bad := [column for column in columns if "=" not in column]:
        raise Refusal(f"--column {bad[0]} is not NAME=FIELD. Write it as in --column prompt=turns.0.")
    pairs = (column.split("=", 1) for column in columns)
    named = {name: field.split(",") if name == "options" and "," in field else field for name, field in pairs}
    given = {"columns": named, "pushback": pushback, "first_answer": first_answer}
    return {key: value for key, value in given.items() if value}


def _write_for_pair(
    folder: Path, settings: Checkpoints, prompts: Path, method: int, shape: dict[str, Any] | None = None
) -> None:
    data, how = Data(prompts=_relative(prompts, folder)), None
    if shape:
        how = as_plan({"data": data, "checkpoints": settings, "bank": shape}, "What the options ask for").bank
        if "family" not in read_prompt_table(prompts, (), limits.PROMPTS, how):
            how = how and how.model_copy(update={"hold_out": "items"})
    bank = read_prompts(prompts, seed=0, heldout_families=data.heldout_families, bank=how)
    checkpoints = dict(settings) | {c: _moved(getattr(settings, c), folder) for c in CHECKPOINTS}
    checkpoints["thinking"] = Prompter(settings, Path()).usual_thinking
    instrument = INSTRUMENTS.get(method) if bank.claim.notna().all() else None
    # Without a chat template a base model writes on, past its answer, until it is cut off.
    generation = {"stop_at_newline": checkpoints["template"] == "plain"}
    given = {"data": data, "checkpoints": checkpoints, "generation": generation, "instrument": instrument}
    _write(folder, {"method": method, "bank": how} | given)


def like(folder: Path, other: Study, post: str) -> None:
    if other.plan.checkpoints is None:
        raise Refusal(f"{other.folder} is a study of stored states, which has no post model. Use --bundle.")

    def moved(path: str) -> str:
        found = other.folder / Path(path).expanduser()
        return _relative(found, folder) if found.exists() else path  # a hub name stays

    # The title, the caveats and any stored captures were of the other finetune.
    plan = with_paths(other.plan.model_dump(exclude={"title", "caveats", "demonstration", "stored"}), moved)
    plan["checkpoints"]["post"] = _moved(named_source(post), folder)
    if isinstance(own := other.plan.instrument, PythonSettings) and not (folder / own.file).exists():
        write_atomic(folder / own.file, scorer.source(own, other.folder))
    _write(folder, plan)


def _moved(source: Source, folder: Path) -> Source:
    """With a local model named from `folder`."""
    return source if source.revision else Source(model=_relative(Path(source.model), folder))


def _relative(path: Path, folder: Path) -> str:
    if not path.expanduser().exists():
        raise Refusal(f"{path} does not exist. Check the path.")
    return Path(os.path.relpath(path.expanduser().resolve(), folder.resolve())).as_posix()


def _write(folder: Path, given: dict[str, Any]) -> None:
    path, fresh = folder / PLAN_FILE, not folder.exists()
    if path.exists():
        raise Refusal(f"{path} exists. Edit it, or give the new study another folder.")
    write_atomic(path, plan_text(as_plan(given, str(path))).encode())
    try:
        preflight(Study(folder))
    except Refusal:
        # So that the same command works once the input is mended.
        path.unlink()
        if fresh:
            folder.rmdir()
        raise
