"""Rewriting the plan of an earlier method as one of the live method, with its comments kept."""

from collections.abc import Iterator, MutableMapping
from pathlib import Path
from typing import Any, get_args

import tomlkit
from pydantic import ValidationError

from mapdiff.plan.analysis import Arm
from mapdiff.plan.formats import as_released
from mapdiff.plan.schema import METHOD, Plan
from mapdiff.plan.toml import read_toml


def migrated(path: Path, *, sealed: bool = False) -> tuple[str, list[str]]:
    """The plan's new text, and a sentence for each change. A `sealed` plan keeps its prompts' format."""
    read_toml(path)  # refuses a file that cannot be read
    plan = tomlkit.parse(path.read_text(encoding="utf-8-sig"))
    changes = []
    if plan.get("method") != METHOD:
        plan["method"] = METHOD
        changes.append(f"Set method = {METHOD}.")
    if sealed and "checkpoints" in plan and plan["checkpoints"].get("template", "chat") == "chat":
        plan["checkpoints"]["template"] = as_released("chat")
        changes.append('Set checkpoints.template = "pre_chat", the format that was sealed.')
    instrument = plan.get("instrument", {})
    if instrument.get("kind") == "factual":
        instrument["kind"] = "entailment"
        changes.append('Set instrument.kind = "entailment", in place of "factual".')
        # They name the other instrument's model and its validation.
        changes += [_drop(plan, ["instrument", key]) for key in ("nli", "record") if key in instrument]
    edits = plan.get("intervention", {})
    if dropped := [arm for arm in edits.get("arms", ()) if arm not in get_args(Arm)]:
        edits["arms"] = [arm for arm in edits["arms"] if arm not in dropped]
        changes.append(f"Dropped {', '.join(dropped)} from intervention.arms.")
    # These were changes in score, and are now shares of the change.
    changes += [
        _drop(plan, ["claims", key]) for key in ("intervention", "restore") if key in plan.get("claims", {})
    ]
    changes += [_drop(plan, location) for location in _unknown_keys(plan.unwrap())]
    return tomlkit.dumps(plan), changes


def _unknown_keys(plan: dict[str, Any]) -> Iterator[list[str]]:
    try:
        Plan.model_validate(plan)
    except ValidationError as error:
        for problem in error.errors():
            table, *rest = map(str, problem["loc"] or [""])
            if problem["type"] == "extra_forbidden":
                # pydantic puts an instrument's kind between the table and the key.
                yield [table, *(rest[1:] if table == "instrument" else rest)]


def _drop(plan: MutableMapping[str, Any], location: list[str]) -> str:
    *tables, key = location
    for table in tables:
        plan = plan[table]
    del plan[key]
    return f"Dropped {'.'.join(location)}."
