"""Model passes on a real Ray cluster of two nodes, on loopback."""

import errno
import os
import secrets
import shutil
import signal
import socket
import sys
import tempfile
from collections import Counter
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import pytest
from studies import edit_plan, mapdiff, refusal, results, tiny_study, unfinished_copy_of

from mapdiff.errors import Refusal
from mapdiff.record.run import Run
from mapdiff.runner import freeze, ray_cluster
from mapdiff.runner.jobs import Models
from mapdiff.runner.ray_worker import environment, portable
from mapdiff.runner.study import Study

NO_MODELS = Models(None, None, Path())


@pytest.fixture(scope="module")
def spied(tmp_path_factory):
    """The folder of the workers' notes."""
    return tmp_path_factory.mktemp("spy")


@pytest.fixture(scope="module")
def spy(spied):
    """It is imported late, as Ray reads the settings that keep it on loopback when it is imported."""
    ray_cluster.import_ray()
    import spy

    # Ray's sockets need a shorter path than pytest's.
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as short:
        patch.setenv("RAY_TMPDIR", short)
        patch.setenv("RAY_AUTH_TOKEN", secrets.token_hex())  # or Ray writes one into the home folder
        patch.setenv("PYTHONPATH", str(Path(__file__).parents[1]), prepend=os.pathsep)
        patch.setenv(spy.FOLDER, str(spied))
        yield spy


@pytest.fixture(scope="module")
def address(spy):
    from ray.cluster_utils import Cluster

    nodes = Cluster()
    quiet = {"node_ip_address": "127.0.0.1", "include_log_monitor": False, "no_monitor": True}
    try:
        with ray_cluster.without_api_server():
            for _ in range(2):
                nodes.add_node(num_cpus=1, **quiet)
        yield nodes.address
    finally:
        nodes.shutdown()


@pytest.fixture(scope="module")
def spread(address, spy, spied, tmp_path_factory):
    """The tiny study again, on workers that take notes. One of them is killed."""
    study, again = tiny_study(tmp_path_factory.mktemp("spread")), tmp_path_factory.mktemp("outcome")
    mapdiff("lock", study)
    real_open = freeze.open_heldout
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ray_cluster, "Worker", spy.Spy)
        patch.setattr(
            freeze, "open_heldout", lambda *arguments: real_open(*arguments) or (spied / "opened").touch()
        )
        patch.setattr("mapdiff.models.weights.load_model", None)  # the driver loads neither checkpoint
        printed = mapdiff("run", study, "--out", again, "--ray-address", address)
    return Study(study), again, printed, partial(_of, spy.notes(spied))


def _of(notes, event):
    return [note for note in notes if note["event"] == event]


@pytest.fixture
def one_worker(monkeypatch):
    monkeypatch.setattr(ray_cluster, "places", lambda *_: [{"num_cpus": 1}])


@pytest.fixture
def started(address):
    with ExitStack() as stack:
        workers = ray_cluster.Cluster(NO_MODELS, address, stack)
        workers.start()
        yield workers


def test_the_results_equal_the_local_ones_byte_for_byte(spread, finished_run):
    assert results(spread[1]) == results(finished_run)
    assert "verifies" in mapdiff("verify", spread[1])


def test_a_killed_worker_costs_only_the_shard_in_its_hands(spread):
    _, _, printed, notes = spread
    assert len(notes("died")) == 1 == printed.count("A Ray worker died")
    captures = [n for n in notes("sent") if n["job"] == "_capture" and not n["opened"]]
    assert len(captures) == 3 + 1


def test_both_nodes_work_and_each_worker_loads_each_model_once(spread):
    _, run, _, notes = spread
    loads = Counter((note["pid"], note["model"]) for note in notes("loaded"))
    assert set(loads.values()) == {1} and {model for _, model in loads} == {"pre", "post", "nli"}
    stages = {name: entry.data.get("workers") for name, entry in Run(run).ledger.stages().items()}
    assert len({worker["node"] for worker in stages["capture"]}) == 2
    assert sum(worker["shards"] for worker in stages["capture"]) == 3
    assert {stages[name][0]["device"] for name in ("judge", "swap", "intervene", "restore")} == {"cpu"}
    assert not stages["maps"]


def test_workers_get_heldout_rows_only_after_the_opening(spread):
    study, _, _, notes = spread
    heldout = study.prompts.query("split == 'heldout'")
    for signs in (heldout.prompt, [repr(study.pair.prompter.encode(m)) for m in heldout.messages]):
        holding = [note for note in notes("sent") if any(sign in note["text"] for sign in signs)]
        assert holding and all(note["opened"] for note in holding)


def test_workers_read_only_the_models_and_learn_of_no_other_folder(spread):
    study, run, _, notes = spread
    assert {Path(n["path"]).relative_to(study.folder.parent).parts[0] for n in notes("read")} == {
        "pre",
        "post",
        "nli",
    }
    sent = "".join(note["text"] for note in notes("sent"))
    # A pickled path is a list of its parts.
    assert study.folder.parent.name in sent and run.name not in sent and f"/{study.folder.name}" not in sent


def test_errors_on_a_worker_reach_the_user(one_worker, started, spy):
    for error, kind, message in [
        (Refusal("One row\ndoes not fit."), Refusal, "^One row\ndoes not fit.$"),
        (OSError(errno.ENOSPC, "No space"), Refusal, "^On a Ray worker: .*No space"),
        (KeyError("a fault"), KeyError, "a fault"),
    ]:
        with pytest.raises(kind, match=message):
            list(started.map([partial(spy.fail, error=error)]))


def test_a_shard_that_kills_every_worker_is_given_up(started, spy, spied, monkeypatch):
    monkeypatch.setattr(ray_cluster, "TRIES", 2)
    for _, (pid, *_) in list(started.map([spy.whereabouts] * 2)):
        os.kill(pid, signal.SIGKILL)
    assert len(list(started.map([spy.whereabouts]))) == 1  # those that died while idle do not count
    (spied / "notes").write_text("")
    with pytest.raises(Refusal, match="2 Ray workers in turn died on one shard"):
        list(started.map([spy.die]))
    assert len(spy.notes(spied, "died")) == 2


def test_a_worker_with_other_code_or_libraries_is_refused(one_worker, address, spy, monkeypatch):
    monkeypatch.setattr(ray_cluster, "Worker", spy.Outdated)
    differs = r"differs in the analysis code \(0{16}, against \w+ here\), torch \(1.0, against"
    with ExitStack() as stack, pytest.raises(Refusal, match=differs):
        ray_cluster.Cluster(NO_MODELS, address, stack).start()


def test_a_local_models_files_are_part_of_a_workers_environment(tmp_path):
    models = portable(Study(tiny_study(tmp_path)).models)
    before = environment(models)
    shutil.copy(tmp_path / "pre/model.safetensors", tmp_path / "post")
    shutil.rmtree(tmp_path / "nli")
    changed = {name for name, _ in before.items() ^ environment(models).items()}
    assert changed == {f"the files of {tmp_path / name}" for name in ("post", "nli")}


def test_a_plan_for_cuda_is_refused_by_a_cluster_without_it(address, tmp_path):
    study, run = tiny_study(tmp_path), tmp_path / "run"
    edit_plan(study, checkpoints={"device": "cuda"})
    mapdiff("lock", study)
    assert "the Ray cluster has no GPU" in refusal("run", study, "--out", run, "--ray-address", address)


def test_resources_that_never_come_free_are_refused(address, monkeypatch):
    monkeypatch.setattr(ray_cluster, "places", lambda *_: [{"num_cpus": 2}])
    monkeypatch.setattr(ray_cluster, "START_SECONDS", 0.2)
    with ExitStack() as stack, pytest.raises(Refusal, match="No Ray worker started"):
        ray_cluster.Cluster(NO_MODELS, address, stack).start()


def test_there_is_a_worker_for_each_gpu_or_else_for_each_machine():
    def nodes(*resources):
        return [{"Alive": True, "Resources": r} for r in resources] + [
            {"Alive": False, "Resources": {"GPU": 8}}
        ]

    mixed = nodes({"CPU": 4.0}, {"CPU": 16.0, "GPU": 2.0}, {"GPU": 1.0})
    for asked in ({"auto"}, {"cuda"}, {"cpu", "cuda"}, set()):
        assert ray_cluster.places(mixed, asked) == [{"num_gpus": 1, "num_cpus": 0}] * 3
    assert ray_cluster.places(mixed, {"cpu"}) == [{"num_cpus": 16}, {"num_cpus": 4}]
    assert ray_cluster.places(nodes({"CPU": 4.0}), {"auto"}) == [{"num_cpus": 4}]
    with pytest.raises(Refusal, match="no CPU or GPU"):
        ray_cluster.places(nodes({"memory": 1e9}), {"auto"})


def test_local_starts_a_cluster_on_loopback_that_reports_nothing(spy, monkeypatch):
    ray = ray_cluster.import_ray()
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "1")
    monkeypatch.setenv("RAY_OVERRIDE_RESOURCES", '{"CPU": 1, "GPU": 0}')
    with ExitStack() as stack:
        workers = ray_cluster.Cluster(NO_MODELS, "local", stack)
        workers.start()
        [(_, (pid, host, reporting))] = workers.map([spy.whereabouts])
        processes = dict(ray._private.worker.global_worker.node.live_processes())
    assert pid != os.getpid() and (host, reporting) == ("127.0.0.1", "0")
    assert "raylet" in processes and "dashboard" not in processes
    assert all(process.wait(30) is not None for process in processes.values())


def test_bad_addresses_and_a_missing_ray_are_refused(spy, tmp_path, monkeypatch):
    study = tiny_study(tmp_path)
    mapdiff("lock", study)
    on = partial(refusal, "run", study, "--out", tmp_path / "again", "--ray-address")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        port = closed.getsockname()[1]
        assert f"No Ray cluster can be joined at 127.0.0.1:{port}" in on(f"127.0.0.1:{port}")
        for malformed in ("", "auto", f":{port}", "127.0.0.1:99999", f"ray://127.0.0.1:{port}"):
            assert "HOST:PORT" in on(malformed)
    monkeypatch.setitem(sys.modules, "ray", None)
    assert "pip install 'mapdiff[ray]'" in on("local")
    assert not Run(tmp_path / "again").ledger.stages()


def test_a_study_without_models_needs_no_ray(bundle_run, tmp_path, monkeypatch):
    study, run = unfinished_copy_of(bundle_run, tmp_path)
    monkeypatch.setitem(sys.modules, "ray", None)
    assert "no work for Ray's workers" in mapdiff("run", study, "--out", run, "--ray-address", "local")
