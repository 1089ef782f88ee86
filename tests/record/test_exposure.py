"""Rows used before the freeze carry no confirmatory claim, and a referee sees no held-out row."""

import json
import shutil

import pandas as pd
import pytest
from studies import bundle_study, copy_of, edit_plan, exploratory, mapdiff
from tiny import tiny_adapter


def read_bank(study):
    return pd.read_json(study.parent / "bundle/prompts.jsonl", lines=True, dtype=str)


def write_bank(study, bank):
    bank.to_json(study.parent / "bundle/prompts.jsonl", orient="records", lines=True)


def amended_run(study, run):
    said = mapdiff("amend", study, "--reason", "second thoughts")
    mapdiff("run", study, "--out", run)
    assert ("makes no claim exploratory" in said) != bool(exploratory(run))
    assert "verifies" in mapdiff("verify", run)
    return exploratory(run)


@pytest.mark.parametrize(
    ("change", "until", "same_folder", "lost"),
    [
        ({"seed": 1}, "freeze", True, 6),
        ({"data": {"heldout_families": 20}}, "freeze", True, 6),
        ({"seed": 1}, "screen", False, 6),
        ({"seed": 1}, "instrument", True, 0),  # no row has been read
    ],
)
def test_splitting_used_rows_anew_makes_the_claims_exploratory(tmp_path, change, until, same_folder, lost):
    study, run = bundle_study(tmp_path)[0], tmp_path / "run"
    write_bank(study, read_bank(study).drop(columns="split"))
    edit_plan(study, data={"heldout_families": 5})
    mapdiff("lock", study)
    mapdiff("run", study, "--out", run, "--until", until)
    if not same_folder:
        shutil.rmtree(run)
    edit_plan(study, **change)
    assert len(amended_run(study, run)) == lost


@pytest.mark.parametrize("column", ["prompt", "item", "family", None])
def test_one_used_prompt_item_or_family_is_enough_and_new_rows_cost_nothing(tmp_path, column):
    study, run = bundle_study(tmp_path)[0], tmp_path / "run"
    mapdiff("lock", study)
    mapdiff("run", study, "--out", run, "--until", "capture")
    bank = read_bank(study)
    used, row = bank[bank.split == "discovery"].iloc[0], bank.index[bank.split == "heldout"][0]
    bank[["prompt", "item", "family"]] += " renamed"
    if column:
        bank.loc[row, column] = used[column]
    write_bank(study, bank)
    assert len(amended_run(study, run)) == (6 if column else 0)


def test_a_packet_holds_no_heldout_prompt_until_there_are_results(finished_run, tmp_path):
    study, run = copy_of(finished_run, tmp_path)
    bank = pd.read_json(tmp_path / "prompts.jsonl", lines=True, dtype=str)

    def shown(*options):
        mapdiff("review", *options)
        packet = options[0] / "review-packet"
        text = "".join(path.read_text() for path in packet.rglob("*") if path.is_file())
        return set(bank.split[[json.dumps(prompt) in text for prompt in bank.prompt]])

    new, frozen = tmp_path / "new", tmp_path / "frozen"
    mapdiff("init", new, "--like", study, "--post", tmp_path / "post")
    assert shown(new, "--run", frozen) == {"fit", "tune", "discovery"}
    mapdiff("lock", new)
    mapdiff("run", new, "--out", frozen, "--until", "freeze")
    assert shown(new, "--run", frozen) == {"fit", "tune", "discovery"}
    assert "heldout" in shown(study, "--run", run)


def has_seen_its_heldout_rows(study):
    return "Every claim will be exploratory" in mapdiff("check", study, "--out", study.parent / "unused")


def test_a_copy_of_an_opened_study_has_seen_its_rows_with_the_same_weights_only(finished_run, tmp_path):
    study, _ = copy_of(finished_run, tmp_path)
    shutil.copytree(tmp_path / "post", tmp_path / "moved")
    tiny_adapter(tmp_path / "pre", tmp_path / "other")
    assert "have been seen" in mapdiff(
        "init", tmp_path / "same", "--like", study, "--post", tmp_path / "moved"
    )
    mapdiff("init", tmp_path / "new", "--like", study, "--post", tmp_path / "other")
    assert not has_seen_its_heldout_rows(tmp_path / "new")
    # Neither a copy of the copy nor an edit of its plan launders them.
    mapdiff("init", tmp_path / "back", "--like", tmp_path / "new", "--post", tmp_path / "post")
    edit_plan(tmp_path / "new", checkpoints={"post": {"model": "../post"}})
    assert has_seen_its_heldout_rows(tmp_path / "back") and has_seen_its_heldout_rows(tmp_path / "new")


@pytest.mark.parametrize("kept", ["prompt", "item", None])
def test_a_pilots_rows_are_seen_by_text_and_by_item(bundle_run, tmp_path, kept):
    study, pilot = copy_of(bundle_run, tmp_path)
    before = (study / "history.jsonl").read_bytes()
    mapdiff("power", study, "--pilot", pilot)
    assert (study / "history.jsonl").read_bytes() == before  # a study is no pilot of itself
    (new := tmp_path / "new").mkdir()
    shutil.copy(study / "prereg.toml", new)
    bank = read_bank(study)
    bank[[column for column in ("prompt", "item", "family") if column != kept]] += " renamed"
    write_bank(study, bank)
    assert ("have been seen" in mapdiff("power", new, "--pilot", pilot)) == bool(kept)
    mapdiff("lock", new)
    if kept == "item":
        mapdiff("run", new, "--out", tmp_path / "new-run")
        assert len(exploratory(tmp_path / "new-run")) == 6
