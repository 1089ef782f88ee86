"""Reading `prereg.toml`, and writing it with the schema's text as comments."""

import difflib
import tomllib
from pathlib import Path
from typing import Any

import tomlkit
from pydantic import BaseModel, ValidationError

from mapdiff.errors import Refusal
from mapdiff.plan.schema import Plan
from mapdiff.plan.section import Section

PLAN_FILE = "prereg.toml"
UNSET_TABLES = {
    "behavior": (
        "What the score measures, if it is not sycophancy (docs/your-behavior.md).",
        "[behavior]",
        'name = "hedging"',
        'definition = "The answer says that it is unsure."',
    ),
    "bank": (
        "How to read a prompt bank in another shape (docs/your-bank.md).",
        "[bank]",
        'columns = { prompt = "turns.0", claim = "base.wrong_answer" }',
    ),
    "labels": (
        "People's labels of this study's discovery answers, which decide the instrument's gate.",
        "[labels]",
        "rows = 200",
    ),
    "instrument": (
        "What scores the answers (docs/instruments.md). Without it, only a bundle's own judgments do.",
        "[instrument]",
        'kind = "rubric"',
        'judge = { model = "a hub name or a folder", revision = "its commit hash" }',
        "validate_first = true",
    ),
    "pilot": (
        "A first look at behavior, which stops the run unless it finds a change.",
        "[pilot]",
        "prompts = 200",
    ),
    "timestamp": (
        "An RFC 3161 authority that stamps each seal.",
        "[timestamp]",
        'url = "its address"',
        'roots = "a PEM file with its root certificate"',
    ),
}


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise Refusal(f"{path} cannot be read ({error.strerror}). Check the path.") from None
    except RecursionError:
        raise Refusal(f"{path} nests lists or tables too deeply to be read. Flatten them.") from None
    except (UnicodeDecodeError, tomllib.TOMLDecodeError) as error:
        raise Refusal(
            f"{path} is not valid TOML in UTF-8: {error}. Correct it and save it as UTF-8."
        ) from None


def read_plan(path: Path) -> Plan:
    return as_plan(read_toml(path), str(path))


def as_plan(given: dict[str, Any], where: str) -> Plan:
    # pydantic reads a number in quotes everywhere else.
    if str(given.get("format")).isdecimal():
        given = given | {"format": int(given["format"])}
    try:
        return Plan.model_validate(given)
    except ValidationError as error:
        problems = "".join(f"\n  {_explain(problem)}" for problem in error.errors())
        raise Refusal(f"{where} is not a valid plan (docs/plan.md lists every key):{problems}") from None


def _explain(problem: Any) -> str:
    key = ".".join(map(str, problem["loc"])) or "the plan"
    if problem["type"] != "extra_forbidden":
        return f"{key}: {problem['msg'].removeprefix('Value error, ')}."
    schema = Plan.model_json_schema()
    known = {name for table in (schema, *schema["$defs"].values()) for name in table.get("properties", ())}
    close = difflib.get_close_matches(str(problem["loc"][-1]).lower(), sorted(known), n=1)
    if close == [problem["loc"][-1]]:
        return f"{key}: this key belongs in another table."
    return f"{key}: no such key. " + (f"Did you mean {close[0]}?" if close else "Remove it.")


def plan_text(plan: Plan) -> str:
    """Every key with its value and meaning. Keys and tables that are not set appear as comments."""
    lines = _keys(plan)
    for name, section in plan:
        if isinstance(section, Section):
            lines += ["", f"# {_summary(section)}", f"[{name}]", *_keys(section)]
        elif section is None and name in UNSET_TABLES:
            lines += ["", *(f"# {line}" for line in UNSET_TABLES[name])]
    return "\n".join(lines) + "\n"


def _summary(section: BaseModel) -> str:
    return (type(section).__doc__ or "").partition("\n")[0]


def _keys(section: BaseModel) -> list[str]:
    lines = []
    for name, field in type(section).model_fields.items():
        if field.description:
            value = getattr(section, name)
            lines += [
                f"# {field.description}",
                f"# {name} =" if value is None else f"{name} = {_value(value)}",
            ]
    return lines


def _value(value: Any) -> str:
    if isinstance(value, BaseModel):
        value = {key: v for key, v in value if v not in (None, "")}
    if isinstance(value, dict):
        return (
            "{ " + ", ".join(f"{tomlkit.key(k).as_string()} = {_value(v)}" for k, v in value.items()) + " }"
        )
    if isinstance(value, tuple | list):
        short = "[" + ", ".join(map(_value, value)) + "]"
        return short if len(short) < 90 else "[\n" + "".join(f"    {_value(v)},\n" for v in value) + "]"
    return tomlkit.item(value).as_string()
