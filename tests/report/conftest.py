import html
import os
import re
import shutil

import pytest
from studies import HOSTILE, edit_plan, mapdiff, unfinished_copy_of

from mapdiff import shipped
from mapdiff.record.run import Run
from mapdiff.report import browsers, figures, pages
from mapdiff.report.build import build
from mapdiff.report.results import Results


@pytest.fixture(scope="session")
def site(finished_run, tmp_path_factory):
    """The one site that Quarto renders: the tiny run, amended after its opening and then reviewed."""
    folder = tmp_path_factory.mktemp("site [1] é")
    study, run = unfinished_copy_of(finished_run, folder)
    edit_plan(study, caveats=[HOSTILE], claims={"behavior_changed": 0.2})
    mapdiff("amend", study, "--yes", "--reason", HOSTILE)
    mapdiff("run", study, "--out", run)
    (folder / "findings.md").write_text(f"```\n{HOSTILE}", encoding="utf-8")
    mapdiff("review", study, "--run", run, "--import", folder / "findings.md", "--reviewer", "<i>A</i>")
    shutil.rmtree(run / "states")  # as in a published record
    return build(run).parent


@pytest.fixture(scope="module")
def chromium():
    program = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if program is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Chromium is not installed")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def page(chromium):
    """A phone with no network. Any error, dialog or failed request fails the test."""
    page = chromium.new_page(viewport={"width": 360, "height": 740}, is_mobile=True, offline=True)
    faults = []
    page.on("console", lambda message: message.type == "error" and faults.append(message.text))
    page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
    page.on("pageerror", lambda error: faults.append(error))
    page.on("requestfailed", lambda request: faults.append(request.url))
    yield page
    page.close()
    assert faults == []


@pytest.fixture
def words_of(tmp_path):
    """The text of each page and the figures of a run, without the time that Quarto takes."""

    def read(run):
        results, project = run if isinstance(run, Results) else Results(Run(run)), tmp_path / "project"
        project.mkdir(exist_ok=True)
        drawn = figures.of(results)
        pages.write(results, drawn, shipped.folder("quarto_report"), project, {})
        browsers.of(results)
        texts = {p.stem: re.sub("<[^>]*>", "", p.read_text("utf-8")) for p in project.glob("*.qmd")}
        return {name: " ".join(html.unescape(text).split()) for name, text in texts.items()}, drawn

    return read
