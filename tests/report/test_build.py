"""When a site is built, kept or refused, and how it is served."""

import html
import json
import shutil
import signal
import socket
import subprocess
import sys
from http.client import HTTPConnection

import pytest
from studies import copy_of, edit_plan, mapdiff, refusal

from mapdiff.errors import Refusal
from mapdiff.files import json_bytes
from mapdiff.record.history import mirror, open_history
from mapdiff.record.run import Run
from mapdiff.report import figures, quarto
from mapdiff.report.build import build
from mapdiff.report.serve import serve


@pytest.fixture
def run(site, tmp_path):
    return copy_of(site.parent, tmp_path)[1]


@pytest.fixture
def renders(monkeypatch):
    """In place of Quarto, which is slow: the front page is its own source."""
    made = []

    def render(program, project):
        (project / "_site").mkdir()
        made.append(shutil.copyfile(project / "index.qmd", project / "_site" / "index.html"))

    monkeypatch.setattr(quarto, "render", render)
    monkeypatch.setattr(figures, "save", lambda drawn, folder: None)
    return made


def record(run, stage, name, content):
    """Change a file as its stage would, so that the ledger still vouches for it."""
    ledger = Run(run).ledger
    entry = ledger.stages()[stage]
    ledger.append("stage", entry.data, entry.files | {name: ledger.hold(name, content)})


def record_claims(run, change):
    decided = json.loads((run / "claims.json").read_bytes())
    change(decided["claims"])
    record(run, "claims", "claims.json", json_bytes(decided))


def test_a_changed_result_changes_the_page(run, renders):
    record_claims(run, lambda claims: claims[0].update(verdict="no_effect"))
    assert "Any average change" in build(run).read_text("utf-8")
    assert not list(run.glob(".site*"))


def test_the_front_page_takes_links_as_text(run, renders):
    mapdiff("report", run, "--link", "<b>Older</b>=../old/index.html?a=1", "--link", "Home=https://x.test")
    page = (run / "site/index.html").read_text("utf-8")
    links = html.unescape(page)
    assert 'href="../old/index.html?a=1">' in links and 'href="https://x.test">Home</a>' in links
    assert "<b>Older" not in page
    for link in ("no address", "=../old", "Run=javascript:alert(1)"):
        assert "is not TEXT=URL" in refusal("report", run, "--link", link)


def test_a_new_site_replaces_only_what_mapdiff_wrote(run, renders):
    users_files = ["site/CNAME", "site/figures/mine.svg", ".site-old/notes", ".site-new/notes"]
    for name in users_files:
        (run / name).parent.mkdir(exist_ok=True)
        (run / name).write_text("mine")
    (run / "site/artifacts/claims.json").unlink()
    for _ in range(2):
        build(run)
    assert all((run / name).read_text() == "mine" for name in users_files)
    assert (run / "site/artifacts/claims.json").is_file() and not (run / "site/plan.html").exists()


def test_someone_elses_site_is_never_overwritten(run, renders):
    shutil.rmtree(run / "site")
    (run / "site").mkdir()
    (run / "site/index.html").write_text("mine")
    with pytest.raises(Refusal, match="did not write .*index.html"):
        build(run)
    assert (run / "site/index.html").read_text() == "mine"


def test_corrections_are_on_the_front_page_and_travel_in_the_zip(run, renders, tmp_path):
    run.with_name("run.corrections.txt").write_text("One family\nwas misjudged.")
    assert "One family was misjudged" in build(run).read_text("utf-8")
    download = shutil.copy(run / "site/record.zip", tmp_path / "download.zip")
    for copy in (download, run / "site/artifacts"):
        assert "Correction: One family was misjudged." in mapdiff("verify", copy)
    mapdiff("publish", run / "site/artifacts", "--to", tmp_path / "again")
    assert "Correction: One family was misjudged." in mapdiff("verify", tmp_path / "again")


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda run: (run / "tables/terms.csv").unlink(), "terms.csv is missing"),
        (lambda run: (run / "tables/terms.csv").write_text("x"), "terms.csv was altered"),
        (
            lambda run: record(run, "behavior", "tables/behavior.csv", b"x"),
            "claims.json is stale: tables/behavior.csv changed",
        ),
        (lambda run: record_claims(run, list.pop), "claims has 5 entries"),
        (lambda run: record_claims(run, lambda claims: claims[0].update(sha256="0")), "sha256 is '0'"),
    ],
)
def test_missing_or_stale_evidence_is_refused(run, damage, cause):
    damage(run)
    with pytest.raises(Refusal, match=cause):
        mapdiff("report", run)


def test_claims_from_before_an_amendment_are_refused(bundle_run, tmp_path):
    study, run = copy_of(bundle_run, tmp_path)
    edit_plan(study, claims={"behavior_changed": 0.3})
    mapdiff("amend", study, "--yes", "--reason", "A larger effect.")
    with open_history(study) as history:  # as release 0.1.0 did, before it went on in a finished run
        mirror(history, Run(run).ledger)
    with pytest.raises(Refusal, match="does not verify"):
        mapdiff("report", run)


def test_a_missing_or_failing_quarto_is_refused_and_the_old_site_stays(run, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path / "nothing"))
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
    with pytest.raises(Refusal, match="needs Quarto.*make setup"):
        build(run)
    (tmp_path / "quarto").write_text("#!/bin/sh\necho out of order >&2\nexit 1\n")
    (tmp_path / "quarto").chmod(0o755)
    with pytest.raises(Refusal, match="out of order"):
        build(run)
    assert (run / "site" / "index.html").is_file()


def test_serve_prints_urls_and_serves_only_the_site(site):
    script = (
        "import signal, sys, pathlib; from mapdiff.report.serve import serve;"
        "signal.signal(signal.SIGINT, signal.default_int_handler); serve(pathlib.Path(sys.argv[1]), port=0)"
    )
    with subprocess.Popen([sys.executable, "-c", script, site.parent], stdout=subprocess.PIPE) as server:
        try:
            report, figure = (server.stdout.readline().decode().split("/", 3) for _ in range(2))
            assert report[2].startswith("127.0.0.1:")
            for path, status in {"": 200, figure[3].strip(): 200, "../ledger.jsonl": 404}.items():
                connection = HTTPConnection(report[2])
                connection.request("GET", f"/{path}")
                assert connection.getresponse().status == status
                connection.close()
        finally:
            server.send_signal(signal.SIGINT)
    assert server.returncode == 0


def test_serve_refuses_a_run_without_a_site_and_a_port_in_use(site, tmp_path):
    with pytest.raises(Refusal, match="mapdiff report"):
        serve(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(Refusal, match="another port"):
        serve(site.parent, port=taken.getsockname()[1])
