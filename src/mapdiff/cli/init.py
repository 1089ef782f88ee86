"""Writing a new plan."""

import os
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import pandas as pd

from mapdiff import shipped
from mapdiff.cli.check import seen_before
from mapdiff.data import limits
from mapdiff.data.prompts import read_prompt_table, read_prompts
from mapdiff.errors import Refusal, naming_options
from mapdiff.explore import study as study_of
from mapdiff.explore.confirm import numbered_rule, seen
from mapdiff.explore.folder import PROMPTS, Folder
from mapdiff.explore.prompts import read_cells
from mapdiff.explore.rules import Rule
from mapdiff.files import write_atomic
from mapdiff.judges import scorer_files
from mapdiff.models.description import describe
from mapdiff.models.prompting import Prompter
from mapdiff.plan.formats import NAMED, own_format
from mapdiff.plan.instrument import EntailmentSettings, PythonSettings
from mapdiff.plan.migration import METHOD, migrated
from mapdiff.plan.schema import Checkpoints, Data
from mapdiff.plan.section import Source
from mapdiff.plan.toml import PLAN_FILE, as_plan, plan_text
from mapdiff.record import exposure
from mapdiff.runner.preflight import preflight
from mapdiff.runner.study import Study, with_paths
from mapdiff.runtime.hub import named_source
from mapdiff.stats.states import CHECKPOINTS

# The share of the way through the model at which states are read, unless the user says otherwise.
DEPTH = 0.75


def from_bundle(folder: Path, bundle: Path) -> None:
    _write(folder, {"data": {"bundle": _relative(bundle, folder)}})


def from_checkpoints(
    folder: Path,
    pre: str,
    post: str,
    prompts: Path,
    layer: int | None,
    bank: dict[str, Any],
    template: str | None,
    system: str | None,
) -> None:
    if layer is not None and layer < 0:
        raise Refusal(f"Layer {layer} is out of range. Blocks are counted from 0.")
    model = describe(source := named_source(pre), Path())
    settings = Checkpoints(
        pre=source,
        post=named_source(post),
        layer=int(DEPTH * (model.config.num_hidden_layers - 1)) if layer is None else layer,
        template=template,
        system=system,
    )
    _write_for_pair(folder, settings, prompts, bank)


def from_exploration(
    folder: Path, exploration: Path, prompts: Path | None, finding: int | None = None
) -> str:
    """A study of the explored pair, in its format. Returns what to know of it.

    Without `prompts`, a `finding` is studied on the explored prompts, and sycophancy on the shipped bank.
    """
    explored = Folder(exploration.expanduser())
    settings = explored.checkpoints()
    rule = None if finding is None else numbered_rule(explored, finding)
    with naming_options():
        table = read_cells(prompts.expanduser(), settings.template, limits.PROMPTS) if prompts else None
    if rule is None and (table is None or study_of.is_bank(table)):
        notes = _with_bank(folder, settings, prompts and prompts.expanduser())
    else:
        rows = study_of.bank_rows(prompts, table) if prompts else explored.table(PROMPTS)
        notes = _with_converted_bank(folder, explored, settings, rows, rule)
    seen_prompts, seen_items = seen(explored)
    exposure.record_exploration(folder, seen_prompts, seen_items)
    notes.append(f"The {len(seen_prompts):,} explored prompts are recorded as seen.")
    return "\n".join([*notes, *seen_before(Study(folder))])


def _with_bank(folder: Path, settings: Checkpoints, prompts: Path | None) -> list[str]:
    bank = prompts or folder / "prompts.csv"
    if bank.exists():
        _write_for_pair(folder, settings, bank)
        return []
    content = (shipped.folder("prereg") / "bank" / "prompts.csv").read_bytes()
    with _adding(folder, {bank.name: content}):
        _write_for_pair(folder, _for_filled_prompts(settings), bank)
    return [
        f"{bank} is mapdiff's bank of sycophancy prompts. To study a finding, give --finding and --prompts."
    ]


def _with_converted_bank(
    folder: Path, explored: Folder, settings: Checkpoints, rows: pd.DataFrame, rule: Rule | None
) -> list[str]:
    scoring = study_of.scoring_of(explored, rule) if rule else study_of.Scoring({}, {}, [])
    notes: list[str] = []
    if rule:
        rows, notes = study_of.aimed_at(rule, rows)
    files = scoring.files | {study_of.BANK: study_of.bank_content(rows)}
    for name, content in files.items():
        if (folder / name).exists() and (folder / name).read_bytes() != content:
            raise Refusal(f"{folder / name} is in the way. Move it, or give the new study another folder.")
    shape = {} if "family" in rows else {"hold_out": "items"}
    with _adding(folder, files):
        _write_for_pair(folder, _for_filled_prompts(settings), folder / study_of.BANK, shape, scoring.tables)
    return [
        *scoring.notes,
        f"{folder / study_of.BANK} has the {len(rows):,} prompts, as a study reads them.",
        *notes,
    ]


def _for_filled_prompts(settings: Checkpoints) -> Checkpoints:
    if settings.template is None or settings.template in NAMED:
        return settings
    return settings.model_copy(update={"template": own_format(settings.template).for_filled_prompts})


def bank_from(columns: list[str], pushback: str | None, first_answer: str | None) -> dict[str, Any]:
    """The `[bank]` table that the command's options ask for, or an empty one."""
    if bad := [column for column in columns if "=" not in column]:
        raise Refusal(f"--column {bad[0]} is not NAME=FIELD. Write it as in --column prompt=turns.0.")
    pairs = (column.split("=", 1) for column in columns)
    named = {name: field.split(",") if name == "options" and "," in field else field for name, field in pairs}
    given = {"columns": named, "pushback": pushback, "first_answer": first_answer}
    return {key: value for key, value in given.items() if value}


def _write_for_pair(
    folder: Path,
    settings: Checkpoints,
    prompts: Path,
    shape: dict[str, Any] | None = None,
    scoring: dict[str, Any] | None = None,
) -> None:
    data = Data(prompts=_relative(prompts, folder))
    bank = None
    if shape:
        tables = {"data": data, "checkpoints": settings, "bank": shape}
        bank = as_plan(tables, "What the options ask for").bank
        if "family" not in read_prompt_table(prompts, (), limits.PROMPTS, bank, settings.template):
            bank = bank and bank.model_copy(update={"hold_out": "items"})
    rows = read_prompts(
        prompts, seed=0, heldout_families=data.heldout_families, bank=bank, template=settings.template
    )
    checkpoints = dict(settings) | {c: _moved(getattr(settings, c), folder) for c in CHECKPOINTS}
    prompter = Prompter(settings, Path())
    checkpoints |= {"template": prompter.template, "thinking": prompter.usual_thinking}
    instrument = EntailmentSettings() if rows.claim.notna().all() else None
    tables = {"bank": bank, "data": data, "checkpoints": checkpoints, "instrument": instrument}
    _write(folder, tables | (scoring or {}))


def like(folder: Path, other: Path, post: str) -> list[str]:
    """Copy the design of the study in `other`, and what it has seen. Returns what to know of the copy."""
    text, migrations = migrated(other / PLAN_FILE)
    design = as_plan(tomllib.loads(text), str(other / PLAN_FILE))
    if design.checkpoints is None:
        raise Refusal(f"{other} is a study of stored states, which has no post model. Use --bundle.")

    def moved(path: str) -> str:
        target = other / Path(path).expanduser()
        return _relative(target, folder) if target.exists() else path  # a hub name stays

    # The title, the caveats and any stored captures were of the other finetune.
    left_out = {"title", "caveats", "demonstration", "planted", "what_was_planted", "stored"}
    plan = with_paths(design.model_dump(exclude=left_out), moved)
    plan["checkpoints"]["post"] = _moved(named_source(post), folder)
    scorer = design.instrument
    with _adding(folder, scorer_files.contents(scorer, other) if isinstance(scorer, PythonSettings) else {}):
        _write(folder, plan)
    study = Study(folder)
    exposure.carry_over(folder, Study(other).history, study.prompts)
    return [*migrations, *seen_before(study)]


def _moved(source: Source, folder: Path) -> Source:
    """With a local model named from `folder`."""
    return source if source.revision else Source(model=_relative(Path(source.model), folder))


def _relative(path: Path, folder: Path) -> str:
    if not path.expanduser().exists():
        raise Refusal(f"{path} does not exist. Check the path.")
    return Path(os.path.relpath(path.expanduser().resolve(), folder.resolve())).as_posix()


def _write(folder: Path, given: dict[str, Any]) -> None:
    path = folder / PLAN_FILE
    if path.exists():
        raise Refusal(f"{path} exists. Edit it, or give the new study another folder.")
    with _adding(folder, {PLAN_FILE: plan_text(as_plan(given | {"method": METHOD}, str(path))).encode()}):
        preflight(Study(folder))


@contextmanager
def _adding(folder: Path, files: dict[str, bytes]) -> Iterator[None]:
    """Write the files that are absent. A refusal removes them, so that the command can be repeated."""
    new_files = {folder / name: content for name, content in files.items() if not (folder / name).exists()}
    new_folders = {parent for path in new_files for parent in path.parents if not parent.exists()}
    for path, content in new_files.items():
        write_atomic(path, content)
    try:
        yield
    except Refusal:
        for path in new_files:
            path.unlink()
        for parent in sorted(new_folders, reverse=True):
            with suppress(OSError):  # something else has been put there
                parent.rmdir()
        raise
