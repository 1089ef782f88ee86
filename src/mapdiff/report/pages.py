"""The Quarto project of one run: its templates filled in, and the data that the pages link to."""

import json
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import quote

import jinja2

from mapdiff.codehash import RELEASE
from mapdiff.files import write_atomic
from mapdiff.method.patch.conditions import ARMS
from mapdiff.report import browsers, findings, grounds, method_validation, story, text, words
from mapdiff.report.corrections import corrections
from mapdiff.report.examples import EXAMPLES, Answers
from mapdiff.report.plots import Figure
from mapdiff.report.record_copy import copy_artifacts, write_record
from mapdiff.report.results import Results, Unfinished
from mapdiff.report.templates import environment
from mapdiff.stats.power import POWER

PER_RELATIONSHIP = "relationship.qmd"
STORED = "stored.qmd"


def write(
    results: Unfinished, figures: dict[str, Figure], sources: Path, project: Path, links: Mapping[str, str]
) -> None:
    templates = _environment(results, figures, sources)
    templates.globals["links"] = links
    if isinstance(results, Results):
        pages = _every_page(results, templates, sources)
    else:
        pages = {"index.qmd": templates.get_template(STORED).render(finished=False)}
    for name, page in pages.items():
        (project / name).write_text(page.lstrip(), encoding="utf-8")


def _every_page(results: Results, templates: jinja2.Environment, sources: Path) -> dict[str, str]:
    relationships = findings.relationships(results)
    templates.globals |= {
        "finished": True,
        "release": RELEASE,
        "story": story,
        "grounds": grounds,
        "strongest": findings.strongest(results)["relationship"] if relationships[1:] else None,
        "relationships": relationships,
        "deciding_slopes": findings.deciding_slopes(results),
        "edits": ARMS,
        "answers": Answers(results),
        "examples": EXAMPLES,
        "corrections": corrections(results.run.folder),
        "feature_link": browsers.feature_link,
        "power": text.percent(POWER),
        "validation": method_validation.MethodValidation(),
        "validation_parts": method_validation.PARTS,
    }
    left_out = {PER_RELATIONSHIP} if results.plan.stored else {PER_RELATIONSHIP, STORED}
    names = (path.name for path in sources.glob("[!_]*.qmd") if path.name not in left_out)
    pages = {name: templates.get_template(name).render() for name in names}
    for relationship in relationships:
        page = templates.get_template(PER_RELATIONSHIP).render(relationship=relationship)
        pages[f"relationship-{relationship.number}.qmd"] = page
    return pages


def _environment(results: Unfinished, figures: dict[str, Figure], sources: Path) -> jinja2.Environment:
    def href(name: str) -> str:
        if name not in (*results.copied, *method_validation.TABLES):
            raise LookupError(f"a page links to {name}, which the site does not hold")
        return f"artifacts/{quote(name)}"

    templates = environment(sources)
    templates.globals |= {
        "results": results,
        "plan": results.plan,
        "table": results.table,
        "figures": figures,
        "terms": results.terms,
        "words": words,
        "cell": text.cell,
        "row_names": text.row_names,
        "interval": text.interval,
        "claimed_interval": text.claimed_interval,
        "finished": False,
        "href": href,
    }
    return templates


def write_data(results: Unfinished, site: Path) -> None:
    if not isinstance(results, Results):
        copy_artifacts(results.run.folder, results.copied, site)
        return
    write_record(results.run.folder, results.copied, site)
    for name in method_validation.TABLES:
        write_atomic(site / "artifacts" / name, method_validation.MethodValidation().path(name).read_bytes())
    # Scripts, since a page opened from a folder may not fetch JSON.
    for name, data in browsers.of(results).items():
        write_atomic(
            site / "data" / f"{name}.js", f"browse({json.dumps(name)}, {json.dumps(data)});\n".encode()
        )
