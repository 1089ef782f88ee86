"""The Quarto project of one run: its templates filled in, and the data that the pages link to."""

import json
import shutil
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

import jinja2
import pandas as pd

from mapdiff.files import write_atomic
from mapdiff.maths.power import POWER
from mapdiff.report import method_validation, story, text, words
from mapdiff.report.examples import EXAMPLES, Answers
from mapdiff.report.plots import Figure
from mapdiff.report.results import Results, Unfinished
from mapdiff.rules.method1.paths import ROBUSTNESS
from mapdiff.store.table_io import table_bytes

PER_RELATIONSHIP = "relationship.qmd"
STORED = "stored.qmd"
SHORTLIST = {
    "Context feature": "context_feature",
    "Answer feature": "answer_feature",
    "Screen score": "score",
    "S": "sensitivity",
    "Stability": "stability",
    "Raw slope": "raw",
    "Adjusted": "adjusted",
    "Gated": "gated",
    "p": "p",
}


def write(results: Unfinished, figures: dict[str, Figure], sources: Path, project: Path) -> None:
    templates = _environment(results, figures, sources)
    if isinstance(results, Results):
        pages = _every_page(results, templates, sources)
    else:
        pages = {"index.qmd": templates.get_template(STORED).render(finished=False)}
    for name, page in pages.items():
        (project / name).write_text(page.lstrip(), encoding="utf-8")


def _every_page(results: Results, templates: jinja2.Environment, sources: Path) -> dict[str, str]:
    templates.globals |= {
        "finished": True,
        "choices": results.run.json("frozen/choices.json"),
        "instrument": results.run.json("frozen/instrument.json"),
        "answers": Answers(results),
        "story": story.story(results) if results.plan.method > 1 else {},
        "sites": story.SITES,
        "method": method_validation.Method(),
    }
    wanted = {PER_RELATIONSHIP: False, STORED: results.plan.stored, "swap.qmd": results.plan.method > 1}
    pages = {
        path.name: templates.get_template(path.name).render()
        for path in sources.glob("[!_]*.qmd")
        if wanted.get(path.name, True)
    }
    for row in _records(results.table("relationships")):
        page = templates.get_template(PER_RELATIONSHIP).render(this=row)
        pages[f"relationship-{row['relationship']}.qmd"] = page
    return pages


def environment(sources: Path) -> jinja2.Environment:
    """Templates in which every printed value stays text."""
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(sources),
        autoescape=True,
        finalize=text.literal,
        undefined=jinja2.StrictUndefined,
    )
    templates.filters |= {"label": words.label, "records": _records, "exact": "{:g}".format}
    return templates


def _environment(results: Unfinished, figures: dict[str, Figure], sources: Path) -> jinja2.Environment:
    def href(name: str) -> str:
        if name not in (*results.copied, ROBUSTNESS, *method_validation.TABLES):
            raise LookupError(f"a page links to {name}, which the site does not hold")
        return f"artifacts/{quote(name)}"

    templates = environment(sources)
    templates.globals |= {
        "results": results,
        "plan": results.plan,
        "table": results.table,
        "figures": figures,
        "examples": EXAMPLES,
        "questions": words.questions(results.plan),
        "terms": results.terms,
        "gates": words.GATES,
        "answer": partial(words.answer, plan=results.plan),
        "power": f"{POWER:.0%}",
        "cell": text.cell,
        "interval": text.interval,
        "href": href,
    }
    return templates


def _records(rows: Any) -> list[dict[str, Any]]:
    return rows.to_dict("records") if isinstance(rows, pd.DataFrame) else list(rows)


def copy_artifacts(folder: Path, names: Iterable[str], site: Path) -> None:
    for name in names:
        copy = site / "artifacts" / name
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(folder / name, copy)


def write_data(results: Unfinished, site: Path) -> None:
    copy_artifacts(results.run.folder, results.copied, site)
    if not isinstance(results, Results):
        return
    for name in method_validation.TABLES:
        write_atomic(site / "artifacts" / name, method_validation.Method().path(name).read_bytes())
    if ROBUSTNESS not in results.files:
        write_atomic(site / "artifacts" / ROBUSTNESS, table_bytes(ROBUSTNESS, results.robustness))
    answers = Answers(results)
    browsers = {
        "answers": answers.own_browser(),
        "edited": answers.edited_browser(),
        "shortlist": _shortlist(results),
    }
    # Scripts, since a page opened from a folder may not fetch JSON.
    for name, data in browsers.items():
        write_atomic(
            site / "data" / f"{name}.js", f"browse({json.dumps(name)}, {json.dumps(data)});\n".encode()
        )


def _shortlist(results: Results) -> dict[str, Any]:
    chosen = results.read("frozen/candidates.csv")
    frozen = set(zip(chosen.context_feature, chosen.answer_feature, strict=True))
    rows, columns = [], SHORTLIST | ({"Writer": "writer", "Reader": "reader"} if results.swapped else {})
    for row in _records(results.table("shortlist")):
        flags = [row["stable"], row["passes"], row["tracks_behavior"], row["echo"]]
        flags.append((row["context_feature"], row["answer_feature"]) in frozen)
        cells = [text.cell(row, column) for column in columns.values()]
        rows.append({"cells": cells, "groups": [text.show(flag) for flag in flags]})
    filters = ["Stable", "Passes before the freeze", "Tracks behavior", "Echo of a larger pair", "Frozen"]
    return {"columns": list(columns), "filters": filters, "rows": rows, "prose": False}
