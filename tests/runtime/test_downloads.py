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
from huggingface_hub import snapshot_download
from mock_hub import serving
from studies import edit_plan, mapdiff, refusal, tiny_study

from mapdiff.data.public import public_file
from mapdiff.errors import Refusal
from mapdiff.files import sha256
from mapdiff.plan.section import Stored
from mapdiff.record.run import Run
from mapdiff.runtime import remote
from mapdiff.runtime.hub import fetch, named_source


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


def test_a_file_in_xet_is_fetched_once_and_stays_for_every_repository_that_shares_it(served):
    hub, weights = served[0], bytes(range(256)) * 1000
    first, second = (
        Stored(repo=repo, revision=hub.add("dataset", repo, {"w.safetensors": weights}))
        for repo in ("org/first", "org/second")
    )
    paths = [
        remote.download(stored, ["w.safetensors"]) / "w.safetensors" for stored in (first, second, first)
    ]
    assert [path.read_bytes() for path in paths] == [weights] * 3
    assert hub.sent == ["w.safetensors"]
    assert paths[0].resolve().name in hub.in_xet and paths[0].resolve().name != sha256(weights)


@pytest.mark.parametrize("filled_by", ["mapdiff", "another program"])
@pytest.mark.parametrize("cut_off_by", ["offline mode", "a dead network"])
def test_a_cached_model_needs_no_network(served, monkeypatch, filled_by, cut_off_by):
    hub, files = served[0], {"config.json": b"{}", "model.safetensors": b"weights"}
    revision = hub.add("model", "org/model", files)
    if filled_by == "mapdiff":
        fetch(named_source("org/model"), Path())
    else:
        snapshot_download("org/model")
    if cut_off_by == "offline mode":
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    else:
        hub.shutdown()
        hub.server_close()
    for name in ("org/model", f"org/model@{revision}"):
        source = named_source(name)
        assert source.revision == revision
        assert (fetch(source, Path()) / "model.safetensors").read_bytes() == b"weights"
    with pytest.raises(Refusal, match="org/other.*network"):
        named_source("org/other")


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
