"""Models, SAEs and stored files from a hub, of which no more is listed or downloaded than is needed."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from mock_hub import serving
from numpy.testing import assert_array_equal
from pydantic import ValidationError
from saes.examples import random_sae, write_folder
from saes.test_other_formats import FIXTURES, write_study_folder
from tiny import tiny_adapter, tiny_pair

from mapdiff.errors import Refusal, naming_options
from mapdiff.files import file_sha256
from mapdiff.judges.dispatch import identity
from mapdiff.models.pair import Pair
from mapdiff.plan.instrument import RubricSettings
from mapdiff.plan.schema import Checkpoints, Generation
from mapdiff.plan.section import Source, Stored
from mapdiff.runtime import hub
from mapdiff.saes.formats import load_sae, sae_files

HERE = Path()
DATA = {
    f"top/{unit}/{name}": (unit + name).encode()
    for unit in "ab"
    for name in ("rows_0.jsonl", "rows_1.jsonl", "x.pt")
}


@pytest.fixture
def server(tmp_path):
    with serving(tmp_path / "home") as running:
        yield running


def test_an_adapter_deep_in_a_repository_is_fetched_alone_at_its_revision(server, tmp_path):
    pre, _ = tiny_pair(tmp_path, "qwen2")
    tiny_adapter(pre, tmp_path / "runs/a/step-20")
    rest = dict.fromkeys(
        ("runs/a/step-20/optimizer.pt", "runs/a/step-20/trainer_state.json", "config.json"), b"{}"
    )
    post = {
        "model": "org/all",
        "revision": server.add("model", "org/all", {"runs": tmp_path / "runs"} | rest),
    }
    server.add("model", "org/all", {"runs/a/step-20/adapter_model.safetensors": b"a later commit"})
    base = {
        "model": "org/base",
        "revision": server.add("model", "org/base", {"": pre, "consolidated.safetensors": b"x"}),
    }

    def capture(pre, post):
        settings = Checkpoints(pre=pre, post=post | {"subfolder": "runs/a/step-20/"}, layer=1, device="cpu")
        pair = Pair(settings, Generation(max_tokens=3), 0, tmp_path)
        return pair.capture(["a"], [pair.prompter.encode('[{"role": "user", "content": "Hi"}]')])

    remote, local = capture(base, post), capture({"model": "pre"}, {"model": "."})
    assert_array_equal(remote["answer_post"], local["answer_post"])
    assert not np.allclose(remote["context_pre"], remote["context_post"])
    assert server.listed == ["", "runs/a/step-20"]
    adapter = [f"runs/a/step-20/adapter_{name}" for name in ("config.json", "model.safetensors")]
    assert sorted(server.sent) == sorted([*adapter, *(path.name for path in pre.iterdir())])
    server.repos.clear()  # what was fetched once needs no hub
    assert_array_equal(capture(base, post)["answer_post"], local["answer_post"])


@pytest.mark.parametrize(
    ("names", "files", "listed"),
    [
        (["a/x.pt"], ["a/x.pt"], []),
        (["b/rows_*.jsonl", "a/x.pt"], ["a/x.pt", "b/rows_0.jsonl", "b/rows_1.jsonl"], ["top/b"]),
        (["*/x.pt"], ["a/x.pt", "b/x.pt"], ["top", "top/a", "top/b"]),
    ],
)
def test_stored_files_are_fetched_by_path_or_glob(server, names, files, listed):
    stored = Stored(repo="org/data", revision=server.add("dataset", "org/data", DATA), subfolder="top")
    folder = hub.fetch_files(stored, names, HERE)
    assert sorted(str(path.relative_to(folder)) for path in folder.glob("*/*")) == files
    assert [(folder / name).read_bytes() for name in files] == [DATA[f"top/{name}"] for name in files]
    assert (len(server.sent), server.listed) == (len(files), listed)
    copy = Stored(repo=str(folder.parent), subfolder="top")
    assert hub.fetch_files(copy, names, HERE) == folder
    with pytest.raises(Refusal, match=r"lacks c/\*, d"):
        hub.fetch_files(copy, [*names, "c/*", "d"], HERE)


@pytest.mark.parametrize(
    ("change", "name", "message"),
    [
        ({}, "a/y.pt", "org/data/top/a/y.pt at revision .* did not serve it .HTTP 404"),
        ({}, "a/*.csv", r"No file matches org/data/top/a/\*.csv"),
        ({"revision": "0" * 40}, "a/x.pt", "at revision 0000.* did not serve it"),
        ({"revision": None}, "a/x.pt", 'Add revision = "[0-9a-f]{40}"'),
        ({"repo_type": "model"}, "a/*", "did not serve it.*hf auth login"),
        ({"repo": "."}, "a/x.pt", "has no subfolder top"),
    ],
)
def test_what_cannot_be_fetched_is_named(server, change, name, message):
    given = {"repo": "org/data", "revision": server.add("dataset", "org/data", DATA), "subfolder": "top"}
    with pytest.raises(Refusal, match=message):
        hub.fetch_files(Stored(**given | change), [name], HERE)


def test_a_hub_that_is_down_is_a_refusal(server):
    server.shutdown()
    server.server_close()
    with pytest.raises(Refusal, match="did not serve it.*network"):
        hub.fetch(Source(model="org/base", revision="0" * 40), HERE)


WRITERS = {
    "saelens": lambda folder: write_folder(folder, random_sae(top_k=3)),
    "study": write_study_folder,
    "dictionary_learning": lambda folder: shutil.copytree(
        FIXTURES / "BatchTopKSAE", folder, dirs_exist_ok=True
    ),
}


@pytest.mark.parametrize("on_hub", [True, False])
@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
def test_every_sae_format_is_fetched_and_held_to_its_hashes(server, tmp_path, write, on_hub):
    (folder := tmp_path / "saes/one").mkdir(parents=True)
    write(folder)
    [weights] = [*folder.glob("*.safetensors"), *folder.glob("*.pt")]
    revision = server.add(
        "model", "org/saes", {"one": folder, "one/sparsity.safetensors": b"x", "two/ae.pt": b"x"}
    )
    where = {
        "repo": "org/saes" if on_hub else "saes",
        "repo_type": "model",
        "revision": revision,
        "subfolder": "one",
    }
    fetched = hub.fetch_sae(Stored(**where, sha256={weights.name: file_sha256(weights)}), tmp_path)
    assert sae_files(load_sae(fetched)) == sae_files(load_sae(folder))
    assert len(server.sent) == 2 * on_hub
    for name, message in {weights.name: "and the plan pins 0000", "other.pt": "hash for other.pt"}.items():
        with pytest.raises(Refusal, match=message):
            hub.fetch_sae(Stored(**where, sha256={name: "0" * 64}), tmp_path)


def test_a_folder_without_a_model_or_an_sae_is_refused(server):
    where = {"revision": server.add("model", "org/data", DATA), "subfolder": "top/a"}
    with pytest.raises(Refusal, match="holds no SAE"):
        hub.fetch_sae(Stored(repo="org/data", repo_type="model", **where), HERE)
    with pytest.raises(Refusal, match="holds no model"):
        hub.fetch(Source(model="org/data", **where), HERE)


def test_a_trainers_repository_is_refused_with_a_name_that_works(server):
    server.add("model", "org/run", {"README.md": b"", "checkpoint-5/adapter_config.json": b"{}"})
    with pytest.raises(Refusal, match="such as org/run/checkpoint-5"), naming_options():
        hub.fetch(hub.named_source("org/run"), HERE)
    assert (hub.fetch(hub.named_source("org/run/checkpoint-5"), HERE) / "adapter_config.json").is_file()


@pytest.mark.parametrize("subfolder", ["../up", "/root", "", "a\\b"])
def test_a_subfolder_stays_inside(subfolder):
    with pytest.raises(ValidationError, match="path inside"):
        Source(model="m", subfolder=subfolder)


def test_a_judges_subfolder_is_part_of_its_identity():
    judges = (Source(model="org/j", revision="0" * 40, subfolder=subfolder) for subfolder in (None, "a", "b"))
    assert len({identity(RubricSettings(judge=judge), HERE).partition("#")[2] for judge in judges}) == 3
