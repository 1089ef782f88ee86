"""When a site is built, kept or refused, and how it is served."""

import json
import shutil
import signal
import socket
import subprocess
import sys
from http.client import HTTPConnection

import pytest
from studies import copy_of, edit_plan, mapdiff

from mapdiff import shipped
from mapdiff.errors import Refusal
from mapdiff.files import json_bytes
from mapdiff.prereg.history import mirror, open_history
from mapdiff.report import figures, quarto
from mapdiff.report.build import build
from mapdiff.report.serve import serve
from mapdiff.store.run import Run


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


def test_a_current_site_is_kept_without_loading_anything_heavy(run):
    script = (
        "import sys, pathlib; from mapdiff.report.build import build; build(pathlib.Path(sys.argv[1]));"
        "print({'matplotlib', 'torch', 'mapdiff.stages'} & set(sys.modules))"
    )
    before = (run / "site" / "index.html").stat().st_ino
    assert subprocess.check_output([sys.executable, "-c", script, run], text=True).strip() == "set()"
    assert (run / "site" / "index.html").stat().st_ino == before


def test_a_changed_result_changes_the_page(run, renders):
    record_claims(run, lambda claims: claims[0].update(n=777))
    assert "<dd>777 <small>" in build(run).read_text("utf-8")
    assert not list(run.glob(".site*"))


def test_a_damaged_site_or_a_changed_source_is_rebuilt(run, renders, tmp_path, monkeypatch):
    (run / "site" / "artifacts" / "claims.json").unlink()
    build(run)
    build(run)
    assert len(renders) == 1 and (run / "site" / "artifacts" / "claims.json").is_file()
    sources = shutil.copytree(shipped.folder("quarto_report"), tmp_path / "sources")
    (sources / "assets" / "report.css").write_text("p {}")
    real = shipped.folder
    monkeypatch.setattr(shipped, "folder", lambda name: sources if name == "quarto_report" else real(name))
    assert build(run).with_name("assets").joinpath("report.css").read_text() == "p {}"


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda run: (run / "tables/terms.csv").unlink(), "terms.csv is missing"),
        (lambda run: (run / "tables/terms.csv").write_text("x"), "terms.csv was altered"),
        (
            lambda run: record(run, "behavior", "tables/behavior.csv", b"x"),
            "claims.json is stale: tables/behavior.csv changed",
        ),
        (lambda run: record_claims(run, list.pop), "claims has 4 entries"),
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
    mapdiff("amend", study, "--reason", "A larger effect.")
    with open_history(study) as history:  # as release 0.1.0 did, before it went on in a finished run
        mirror(history, Run(run).ledger)
    with pytest.raises(Refusal, match="does not verify"):
        mapdiff("report", run)


def test_a_missing_or_failing_quarto_is_refused_and_the_old_site_stays(run, tmp_path, monkeypatch):
    (run / "site" / "plan.html").unlink()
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
