"""`mapdiff publish`, to folders and to a hub on loopback."""

import shutil
import subprocess
import sys

import pandas as pd
import pytest
from mock_hub import serving
from studies import HOSTILE, copy_of, edit_plan, mapdiff, refusal, unfinished_copy_of

from mapdiff.cli.publish import _require_fit_for_public
from mapdiff.errors import Refusal
from mapdiff.importers.qwen.layouts import Corpus
from mapdiff.record.ledger import Ledger
from mapdiff.record.prompts import PROMPTS
from mapdiff.record.run import Run
from mapdiff.record.table_io import table_bytes

REPO = ("dataset", "org/record")
TO_HUB = ("--repo", "org/record")


@pytest.fixture
def server(tmp_path):
    with serving(tmp_path / "home") as running:
        yield running


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def record(run):
    return {name: (run / name).read_bytes() for name in ("ledger.jsonl", *Run(run).ledger.files())}


@pytest.mark.parametrize("options", [(), ("--no-states", "--public")])
def test_a_folder_gets_the_record_alone_and_verifies(finished_run, tmp_path, options):
    _, run = copy_of(finished_run, tmp_path / "own")
    (run / "site").mkdir(exist_ok=True)
    (run / "site/index.html").write_text("page")
    assert "The copy verifies" in mapdiff("publish", run, "--to", tmp_path / "a/b", *options)
    copy = contents(tmp_path / "a/b")
    assert copy.pop(".gitattributes").endswith(b"* -text\n")
    card = copy.pop("README.md").decode()
    assert copy == {
        name: c for name, c in record(run).items() if not (options and name.startswith("states/"))
    }
    assert f"\n    Tiny {' '.join(HOSTILE.split())}\n\n    These are random models.\n" in card
    assert "Every verdict was recomputed" in mapdiff("verify", tmp_path / "a/b")


def test_other_work_is_never_overwritten(bundle_run, finished_run, tmp_path, server):
    mapdiff("publish", finished_run, "--to", tmp_path / "other run")
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes/README.md").write_text("mine")
    for name in ("other run", "notes"):
        before = contents(tmp_path / name)
        assert "holds other work" in refusal("publish", bundle_run, "--to", tmp_path / name)
        assert contents(tmp_path / name) == before
        server.repos.clear()
        head = server.add(*REPO, before, private=True)
        assert "holds other work" in refusal("publish", bundle_run, *TO_HUB)
        assert server.repos[REPO].head == head
    assert "in the run itself" in refusal("publish", bundle_run, "--to", bundle_run / "copy")
    assert "either --to" in refusal("publish", bundle_run)
    assert "owner/name" in refusal("publish", bundle_run, "--repo", "record")


def test_an_earlier_copy_is_brought_up_to_date_and_a_later_one_is_kept(bundle_run, tmp_path, server):
    study, run = unfinished_copy_of(bundle_run, tmp_path / "own")
    places = (("--to", tmp_path / "copy"), TO_HUB)
    for place in places:
        mapdiff("publish", run, *place)
    (tmp_path / "copy/README.md").write_text("mine")
    server.add(*REPO, {"README.md": b"mine"})
    edit_plan(study, claims={"behavior_changed": 0.2})
    mapdiff("amend", study, "--reason", "a test", "--yes")
    mapdiff("run", study, "--out", run)
    for place in places:
        mapdiff("publish", run, *place)
        assert "holds other work" in refusal("publish", bundle_run, *place)
    own = {"README.md": b"mine", ".gitattributes": (run / ".gitattributes").read_bytes()}
    assert contents(tmp_path / "copy") == record(run) | own
    assert server.repos[REPO].files == record(run) | {"README.md": b"mine", ".gitattributes": b"\n"}


def test_a_run_that_does_not_verify_is_not_published(bundle_run, tmp_path, server):
    run = shutil.copytree(bundle_run, tmp_path / "run")
    (run / "claims.json").write_text("{}")
    for place in (("--to", tmp_path / "copy"), TO_HUB):
        assert "does not verify" in refusal("publish", run, *place)
    assert not server.repos
    assert not (tmp_path / "copy").exists()


def test_the_command_makes_a_private_dataset_at_hf_endpoint(bundle_run, server):
    before = contents(bundle_run)
    done = subprocess.run(
        [sys.executable, "-m", "mapdiff", "publish", bundle_run, *TO_HUB], capture_output=True, text=True
    )
    repo = server.repos[REPO]
    assert f"private dataset org/record, at revision {repo.head}" in done.stdout
    assert repo.private
    assert repo.files.keys() - record(bundle_run).keys() == {".gitattributes", "README.md"}
    assert repo.files.items() >= record(bundle_run).items()
    assert contents(bundle_run) == before


def test_a_repositorys_visibility_is_never_crossed(bundle_run, server):
    server.add(*REPO, {})
    server.add("dataset", "org/closed", {}, private=True)
    assert "exists and is public" in refusal("publish", bundle_run, *TO_HUB)
    assert "exists and is private" in refusal("publish", bundle_run, "--repo", "org/closed", "--public")
    assert [list(repo.files) for repo in server.repos.values()] == [[".gitattributes"]] * 2
    mapdiff("publish", bundle_run, "--repo", "org/open", "--public")
    assert not server.repos["dataset", "org/open"].private
    server.writable = False
    assert "hf auth login" in refusal("publish", bundle_run, "--repo", "org/not-mine")


@pytest.mark.parametrize(
    "mangle",
    [
        lambda files: files | {"claims.json": b"{}"},
        lambda files: {n: c for n, c in files.items() if "states/" not in n},
    ],
    ids=["altered", "lost"],
)
def test_a_copy_that_the_hub_spoils_is_no_success(bundle_run, server, mangle):
    server.mangle = mangle
    assert "is faulty" in refusal("publish", bundle_run, *TO_HUB)


@pytest.mark.parametrize("leak", [None, "prompt", "messages", "answers", "states"])
def test_nothing_that_exposes_a_private_prompt_is_fit_for_the_public(tmp_path, leak):
    corpus = Corpus(rows=[{"prompt": "my secret", "sha": "0"}], n_train=1, n_val=0, n_test=0)
    prompts = corpus.table([], seed=0, tune_share=0.1)
    prompts = prompts.assign(
        **dict.fromkeys(["style", "topic", "question", "claim", "truth", "answer_pre", "answer_post"])
    )
    if leak in ("prompt", "messages"):
        prompts[leak] = {"prompt": "my secret", "messages": corpus.messages(0)}[leak]
    answers = pd.DataFrame({"id": prompts.id if leak == "answers" else ["open"], "text": "About your secret"})
    answers = answers.assign(
        checkpoint="pre", draw=0, tokens=None, length=1, sinks=0, cut_off=False, empty=False, repeating=False
    )
    files = {
        name: table_bytes(name, t)
        for name, t in {PROMPTS: prompts, "answers/development.parquet": answers}.items()
    }
    files |= {"states/development.safetensors": b""} if leak == "states" else {}
    ledger = Ledger(tmp_path / "ledger.jsonl")
    ledger.append("plan_copied", {}, {name: ledger.hold(name, content) for name, content in files.items()})
    if leak is None:
        assert _require_fit_for_public(Run(tmp_path), files) is None
        return
    with pytest.raises(
        Refusal, match={"answers": "^answers/", "states": "--no-states"}.get(leak, f"^{PROMPTS}")
    ):
        _require_fit_for_public(Run(tmp_path), files)


def test_corrections_travel_from_copy_to_copy_and_none_is_withdrawn(bundle_run, tmp_path, server):
    run = shutil.copytree(bundle_run, tmp_path / "run")
    beside = tmp_path / "run.corrections.txt"
    beside.write_text("First,\nwrapped.")
    mapdiff("publish", run, "--to", tmp_path / "copy")
    mapdiff("publish", tmp_path / "copy", *TO_HUB)
    assert server.repos[REPO].files["corrections.txt"] == b"First, wrapped.\n"
    assert beside.read_text() == "First,\nwrapped." and not (run / "corrections.txt").exists()

    (tmp_path / "copy/corrections.txt").write_text("First, wrapped.\n\nAdded\nto the copy.")
    server.add(*REPO, {"corrections.txt": b"First, wrapped.\n\nAdded\nto the copy."})
    beside.write_text("First, wrapped.\n\nSecond.")
    for place in (("--to", tmp_path / "copy"), TO_HUB):
        mapdiff("publish", run, *place)
    wanted = b"First, wrapped.\n\nAdded\nto the copy.\n\nSecond.\n"
    assert (tmp_path / "copy/corrections.txt").read_bytes() == wanted
    assert server.repos[REPO].files["corrections.txt"] == wanted


def test_a_record_without_weights_verifies_and_can_be_published_again(finished_run, tmp_path, server):
    light = tmp_path / "light"
    for _ in range(2):
        assert "The copy verifies" in mapdiff("publish", finished_run, "--to", light, "--no-weights")
    assert not list(light.rglob("*.safetensors")) and list(finished_run.rglob("*.safetensors"))
    printed = mapdiff("verify", light)
    assert "Every verdict was recomputed" in printed and "frozen/maps.safetensors" in printed
    assert "the copy verifies" in mapdiff("publish", light, *TO_HUB, "--no-weights")
    (light / "rows/relationships.parquet").unlink()
    assert "rows/relationships.parquet is missing" in refusal("verify", light)
