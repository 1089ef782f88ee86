"""Downloads that go wrong, and a run's downloads coming first."""

import functools
import hashlib
import io
import shutil
import subprocess
import tarfile
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from mock_hub import serving
from studies import edit_plan, mapdiff, refusal, tiny_study

from mapdiff.errors import Refusal
from mapdiff.inputs.public import public_file
from mapdiff.plan.section import Stored
from mapdiff.runtime import remote
from mapdiff.store.run import Run


@pytest.fixture
def served(tmp_path):
    with serving(tmp_path / "home") as hub:
        yield hub, Stored(repo="org/data", revision=hub.add("dataset", "org/data", {"a.bin": b"abc"}))


def test_a_rate_limit_is_waited_out_and_one_that_lasts_is_a_refusal(served, monkeypatch):
    hub, stored = served
    monkeypatch.setattr("time.sleep", lambda _: None)
    hub.limited = 10_000
    with pytest.raises(Refusal, match="HTTP 429"):
        remote.sizes(stored, ["*"])
    for request in (remote.sizes, remote.download):
        for names in (["a.bin"], ["*"]):
            hub.limited = 3
            assert request(stored, names)
    assert (remote.cached(stored) / "a.bin").read_bytes() == b"abc"


def test_a_failed_xet_transfer_is_a_refusal(served, monkeypatch):
    def fail(**_):
        raise RuntimeError("Data processing error: CAS service error")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", fail)
    with pytest.raises(Refusal, match="CAS service error.*HF_HUB_DISABLE_XET"):
        remote.download(served[1], ["a.bin"])


def test_a_file_that_arrives_damaged_is_not_kept(served):
    hub, stored = served
    hub.tags["a.bin"] = hashlib.sha256(b"abd").hexdigest()
    with pytest.raises(Refusal, match="arrived damaged"):
        remote.download(stored, ["a.bin"])
    hub.tags["a.bin"] = hashlib.sha256(b"abc").hexdigest()
    assert (remote.download(stored, ["a.bin"]) / "a.bin").read_bytes() == b"abc"


def test_a_run_fetches_its_judge_first_and_does_not_start_without_disk(served, tmp_path, monkeypatch):
    hub, study, run = served[0], tiny_study(tmp_path), tmp_path / "run"
    revision = hub.add("model", "org/nli", {"": tmp_path / "nli"})
    edit_plan(study, instrument={"nli": {"model": "org/nli", "revision": revision}})
    mapdiff("lock", study)
    with monkeypatch.context() as patch:
        patch.setattr(
            shutil, "disk_usage", lambda _, real=shutil.disk_usage: real(tmp_path)._replace(free=1000)
        )
        assert "Free some space" in refusal("run", study, "--out", run)
    assert "model.safetensors" not in hub.sent and not Run(run).ledger.stages()
    mapdiff("run", study, "--out", run, "--until", "instrument")
    assert "model.safetensors" in hub.sent


@pytest.mark.parametrize(("archived", "mirrored"), [(b"right", b"other"), (b"other", b"right")])
def test_a_public_file_comes_from_an_archive_or_else_from_a_mirror(tmp_path, archived, mirrored):
    with tarfile.open(tmp_path / "all.tar", "w") as archive:
        member = tarfile.TarInfo("set/a.csv")
        member.size = len(archived)
        archive.addfile(member, io.BytesIO(archived))
    (tmp_path / "a.csv").write_bytes(mirrored)
    handler = functools.partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url, pinned = f"http://127.0.0.1:{server.server_port}", hashlib.sha256(b"right").hexdigest()
        found = public_file(f"{url}/all.tar#set/a.csv", pinned, "set", tmp_path, None, "", [f"{url}/a.csv"])
        server.shutdown()
    assert found == b"right" == (tmp_path / "set/a.csv").read_bytes()


def test_make_says_at_once_if_python_is_too_old(tmp_path):
    for name in ("Makefile", "pyproject.toml", "requirements.txt"):
        shutil.copy(Path(__file__).parents[2] / name, tmp_path)
    done = subprocess.run(["make", "PYTHON=false"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode and "needs Python 3.11" in done.stderr and not (tmp_path / ".venv").exists()
