"""An exploration as one page."""

from functools import partial
from pathlib import Path
from typing import Any

from mapdiff.explore import folder as files
from mapdiff.explore.account import Account
from mapdiff.explore.folder import Folder
from mapdiff.report import build, quarto

PAGE = "_exploration.qmd"


def page(folder: Folder) -> Path:
    """Render `site/index.html`."""
    return build.write_site(folder.path, partial(_render, Account.of(folder), quarto.find()))


def _examples(account: Account, finding: Any) -> list[dict[str, Any]]:
    prompts = account.tables[files.PROMPTS].set_index("id").prompt
    answers = account.tables[files.ANSWERS].set_index(["id", "checkpoint"])
    examples = account.tables[files.EXAMPLES]
    return [
        {
            "prompt": prompts[name],
            "answers": {
                row.Index: {"text": row.text + "…" * row.cut_off, "note": ""}
                for row in answers.loc[name].itertuples()
            },
        }
        for name in examples.id[examples["rank"] == finding.rank]
    ]


def _render(account: Account, program: str, sources: Path, project: Path) -> Path:
    from mapdiff.report import pages, plots  # matplotlib is slow to import

    figure = plots.layer_curve(account.tables[files.LAYERS], files.LAYERS)
    templates = pages.environment(sources)
    templates.globals |= {"summary": account, "files": files, "examples_of": partial(_examples, account)}
    templates.globals |= {
        "href": "artifacts/{}".format,
        "tables": list(account.tables),
        "figures": {"layers": figure},
    }
    (project / "index.qmd").write_text(templates.get_template(PAGE).render().lstrip(), encoding="utf-8")
    quarto.render(program, project)
    rendered = project / "_site"
    (rendered / "figures").mkdir()
    figure.save(rendered / "figures" / "layers.svg")
    pages.copy_artifacts(account.path, list(account.tables), rendered)
    return rendered
