"""Rows used before the freeze carry no confirmatory claim, and a referee sees no held-out row."""

import json
import shutil

import pandas as pd
import pytest
from studies import bundle_study, copy_of, edit_plan, exploratory, mapdiff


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
        ({"seed": 1}, "freeze", True, 5),
        ({"data": {"heldout_families": 20}}, "freeze", True, 5),
        ({"seed": 1}, "screen", False, 5),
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
    assert len(amended_run(study, run)) == (5 if column else 0)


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
