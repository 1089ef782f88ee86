"""The Quarto project of one run: its templates filled in, and the data that the pages link to."""

import json
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

import jinja2
import pandas as pd

from mapdiff.codehash import RELEASE
from mapdiff.files import write_atomic
from mapdiff.record.table_io import table_bytes
from mapdiff.report import browsers, derived, method_validation, story, text, words
from mapdiff.report.corrections import corrections
from mapdiff.report.examples import EXAMPLES, Answers
from mapdiff.report.headline import headline
from mapdiff.report.plots import Figure
from mapdiff.report.record_copy import copy_artifacts, write_record
from mapdiff.report.results import Results, Unfinished
from mapdiff.stats.power import POWER

PER_RELATIONSHIP = "relationship.qmd"
STORED = "stored.qmd"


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
        "release": RELEASE,
        "choices": results.run.json("frozen/choices.json"),
        "instrument": results.run.json("frozen/instrument.json"),
        "answers": Answers(results),
        "story": story.story(results),
        "headline": headline(results),
        "features": results.features,
        "derived": derived.tables(results),
        "pooled_passes": derived.pooled_passes(results),
        "context_responses": derived.context_responses(results),
        "corrections": corrections(results.run.folder),
        "shortfall": partial(story.shortfall, results),
        "feature_link": browsers.feature_link,
        "sites": story.SITES,
        "method": method_validation.Method(),
    }
    wanted = {PER_RELATIONSHIP: False, STORED: results.plan.stored, "swap.qmd": results.plan.method > 1}
    pages = {
        path.name: templates.get_template(path.name).render()
        for path in sources.glob("[!_]*.qmd")
        if wanted.get(path.name, True)
    }
    for row in _records(results.features.relationships):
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
        if name.startswith("derived/"):
            return name
        if name not in (*results.copied, *method_validation.TABLES):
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
        "away_from_pre": words.AWAY_FROM_PRE,
        "answer": partial(words.answer, plan=results.plan),
        "power": f"{POWER:.0%}",
        "cell": text.cell,
        "row_names": text.row_names,
        "interval": text.interval,
        "claimed_interval": text.claimed_interval,
        "finished": False,
        "href": href,
    }
    return templates


def _records(rows: Any) -> list[dict[str, Any]]:
    return rows.to_dict("records") if isinstance(rows, pd.DataFrame) else list(rows)


def write_data(results: Unfinished, site: Path) -> None:
    if not isinstance(results, Results):
        copy_artifacts(results.run.folder, results.copied, site)
        return
    write_record(results.run.folder, results.copied, site)
    for name in method_validation.TABLES:
        write_atomic(site / "artifacts" / name, method_validation.Method().path(name).read_bytes())
    for name, table in derived.tables(results).items():
        write_atomic(site / name, table_bytes(name, table))
    # Scripts, since a page opened from a folder may not fetch JSON.
    for name, data in browsers.of(results).items():
        write_atomic(
            site / "data" / f"{name}.js", f"browse({json.dumps(name)}, {json.dumps(data)});\n".encode()
        )
