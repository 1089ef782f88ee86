"""One page for a record of an earlier release: its claims, gates, tables, answers, seals and corrections."""

import json
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import jinja2
import pandas as pd
from markupsafe import Markup, escape

from mapdiff.files import write_atomic
from mapdiff.legacy import OldRun
from mapdiff.legacy.standing import amended_parts, standing
from mapdiff.record import seals
from mapdiff.record.run import CLAIMS, LEDGER_FILE, PLAN_COPY, is_for_site
from mapdiff.report import build, text
from mapdiff.report.corrections import corrections
from mapdiff.report.record_copy import copy_artifacts, write_record

TEMPLATE = "archive.html"
ANSWER_FILTERS = ("split", "family", "checkpoint", "reader", "writer", "condition", "task")
ANSWER_FLAGS = ("cut_off", "empty", "repeating")
ROW_FILTERS = (*ANSWER_FILTERS, "kind", "relationship", "predictor", "sae")


def page(run: OldRun) -> Path:
    """Write the run's site, and return its one page. It needs no Quarto."""
    return build.write_site(run.folder, partial(_render, run))


def _render(run: OldRun, sources: Path, project: Path) -> Path:
    site = project / "_site"
    finished = run.has(CLAIMS)
    if finished:
        copied = [LEDGER_FILE, *sorted(filter(is_for_site, run.ledger.files()))]
        write_record(run.folder, copied, site)
    else:  # its study may go on, so no prompt, answer or held-out result is shown
        early_stages = (entry for entry in run.ledger.stages().values() if not entry.data["heldout"])
        copied = sorted(name for entry in early_stages for name in entry.files if name.endswith(".csv"))
        copy_artifacts(run.folder, copied, site)

    row_tables = [name for name in copied if name.endswith((".parquet", ".jsonl")) and name != LEDGER_FILE]
    browsable = [_write_rows(run, name, f"data/{number}.js", site) for number, name in enumerate(row_tables)]
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(sources),
        autoescape=True,
        finalize=lambda value: value if isinstance(value, Markup) else escape(_shown(value)),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    html = templates.get_template(TEMPLATE).render(
        run=run,
        plan=run.plan,
        seal=seals.latest_plan(run.ledger),
        decided=run.json(CLAIMS) if finished else None,
        warning=standing(run).warning,
        corrections=corrections(run.folder),
        history=list(_history(run)),
        plan_text=run.path(PLAN_COPY).read_text("utf-8"),
        copied=copied,
        tables={name: _cells(run.table(name)) for name in copied if name.endswith(".csv")},
        browsable=[table for table in browsable if table["rows"]],
        zip=zip,
        claimed_interval=text.claimed_interval,
    )
    write_atomic(site / "index.html", html.encode())
    return site


def _shown(value: Any) -> str:
    return text.printable(text.show(value))


def _cells(table: pd.DataFrame) -> dict[str, list[tuple[str, ...]]]:
    """By column, the text of each row's value, and of its interval if it has one."""
    estimates = [name for name in table.select_dtypes("float") if f"{name}_low" in table]
    ends = {f"{name}_{end}" for name in estimates for end in ("low", "high")}
    cells: dict[str, list[tuple[str, ...]]] = {}
    for name in (name for name in table if name not in ends):
        if name in estimates:
            intervals = table[[name, f"{name}_low", f"{name}_high"]].to_numpy()
            cells[name] = [(text.MISSING,) if pd.isna(row[0]) else text.estimate(*row) for row in intervals]
        else:
            show = cache(str if name.endswith("feature") else _shown)  # an index takes no thousands separator
            cells[name] = [(show(value),) for value in table[name].tolist()]
    return cells


def _write_rows(run: OldRun, name: str, script: str, site: Path) -> dict[str, Any]:
    """Write a table as a script for assets/browse.js: a page opened from a folder may not fetch JSON."""
    table = run.table(name)
    has_answers = "text" in table
    data = _answers(run, name, table) if has_answers else _rows(table)
    write_atomic(site / script, f'browse("rows", {json.dumps(data, separators=(",", ":"))});\n'.encode())
    return {"name": name, "script": script, "rows": len(table), "has_answers": has_answers}


def _rows(table: pd.DataFrame) -> dict[str, Any]:
    cells = _cells(table)
    filters = [name for name in ROW_FILTERS if name in table]
    rows = [
        {"cells": row, "groups": [cells[name][number][0] for name in filters]}
        for number, row in enumerate(zip(*cells.values(), strict=True))
    ]
    return {
        "columns": list(cells),
        "filters": list(map(str.capitalize, filters)),
        "rows": rows,
        "prose": False,
    }


def _answers(run: OldRun, name: str, answers: pd.DataFrame) -> dict[str, Any]:
    """Each answer beside its prompt. The answers to one prompt are adjacent, in their stored order."""
    judgments = name.replace("answers", "judgments")
    if judgments != name and run.has(judgments):
        scores = run.table(judgments)[["id", "checkpoint", "draw", "score"]]
        answers = answers.merge(scores, how="left")
    answers = answers.merge(run.asked()[["id", "prompt", "split", "family"]], on="id")
    filters = [column for column in ANSWER_FILTERS if column in answers]
    rows = []
    for row in answers.sort_values("id", kind="stable").to_dict("records"):
        prompt = [_shown(row["prompt"]), _shown(row["id"])]
        answer = ["" if pd.isna(row["text"]) else _shown(row["text"]), ", ".join(_answer_notes(row))]
        rows.append({"cells": [prompt, answer], "groups": [_shown(row[column]) for column in filters]})
    return {
        "columns": ["Prompt", "Answer"],
        "filters": [name.capitalize() for name in filters],
        "rows": rows,
        "prose": True,
    }


def _answer_notes(row: dict[str, Any]) -> Iterator[str]:
    if "reader" in row:
        yield f"{row['reader']} reads, {row['writer']} writes"
    else:
        yield row.get("condition", row["checkpoint"])
    if row["draw"]:
        yield f"draw {row['draw']}"
    yield "no score" if pd.isna(row.get("score")) else f"score {row['score']:.2f}"
    yield from (flag.replace("_", " ") for flag in ANSWER_FLAGS if row.get(flag))
    if pd.isna(row["text"]):
        yield "text not given"


def _history(run: OldRun) -> Iterator[dict[str, Any]]:
    """Each seal, opening and review in order, with what an amendment changed and what a review found."""
    ledger = run.ledger
    previous_plan = None
    for entry in ledger.find("plan_sealed", "amended", "candidates_sealed", "opened", "reviewed"):
        notes = []
        findings = ""
        if entry.data.get("run", seals.run_id(ledger)) != seals.run_id(ledger):
            notes.append("By another run of this study.")
        if entry.event in ("plan_sealed", "amended"):
            plan = seals.read_seal(ledger, entry, seals.PlanSeal)
            if previous_plan:
                changed = ", ".join(amended_parts(previous_plan, plan)) or "comments"
                notes.append(f"Changed: {changed}. Reason: {plan.reason}")
            previous_plan = plan
        if entry.event == "reviewed":
            reviewer = entry.data.get("reviewer")
            notes.append(f"Of the {entry.data['of']}, " + (f"by {reviewer}." if reviewer else "waived."))
            findings = "\n".join(run.path(name).read_text("utf-8", "replace") for name in entry.files)
        yield {
            "event": entry.event.replace("_", " "),
            "time": text.when(entry.time),
            "notes": notes,
            "files": entry.files,
            "findings": findings,
        }
