"""The Qwen plan in miniature, with every file on a loopback hub: checked, previewed and published."""

import pytest
from importers.test_rehearsal import SHARD, pristine, root, study  # noqa: F401
from mock_hub import serving
from stored import PRIVATE, read_toml
from studies import mapdiff, refusal
from tomlkit import dumps

LARGE = (".safetensors", ".pt", ".jsonl")


@pytest.fixture
def server(tmp_path):
    with serving(tmp_path / "home") as running:
        yield running


def move_to(server, folder):
    plan = read_toml(folder / "prereg.toml")
    del plan["review"]
    models = (plan["checkpoints"]["pre"], plan["checkpoints"]["post"], plan["instrument"]["judge"])
    places = [("model", "model", source) for source in (*models, plan["saes"]["embedder"])]
    places += [
        ("dataset", "repo", s)
        for s in (plan["stored"]["source"], plan["saes"]["context"], plan["saes"]["answer"])
    ]
    for kind, key, source in places:
        name = source[key].replace("..", "org")
        server.repos.pop((kind, name), None)
        source |= {"revision": server.add(kind, name, {"": folder / source[key]}), key: name}
    return dumps(plan)


def test_check_names_every_stored_file_that_the_hub_lacks(study, server):  # noqa: F811
    gone = [SHARD, "corpus_capture/base_content/pooled.pt"]
    for name in gone:
        (root(study) / name).unlink()
    (study / "prereg.toml").write_text(move_to(server, study), "utf-8")
    faults = refusal("check", study)
    assert f"lacks {gone[1]}, {gone[0]}." in faults
    assert f"pilot {2 * 2 * 64}" in faults  # checkpoints, draws, prompts


def test_a_preview_needs_no_weights_and_is_published_without_its_private_prompts(study, server):  # noqa: F811
    (study / "prereg.toml").write_text(move_to(server, study), "utf-8")
    run = study.parent / "run"
    printed = mapdiff("check", study, "--out", run)
    assert printed.count("download ") == 6
    assert all(part in printed for part in ("validation ", "pilot ", "answers ", "edits "))
    assert not [path for path in server.sent if path.endswith(LARGE)]

    mapdiff("lock", study)
    mapdiff("run", study, "--out", run, "--until", "preview")
    assert not [path for path in server.sent if path.endswith("model.safetensors")]
    assert not [path for path in server.listed if path.endswith("**")]
    assert "--no-states" in refusal("publish", run, "--repo", "org/open", "--public")
    assert ("dataset", "org/open") not in server.repos
    mapdiff("publish", run, "--repo", "org/open", "--public", "--no-states")
    published = server.repos["dataset", "org/open"].files
    assert "tables/import_checks.csv" in published
    assert not [name for name, content in published.items() if PRIVATE.encode() in content]
