"""Writing, finding and checking plans."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
from studies import bundle_study, copy_of, edit_plan, mapdiff, refusal
from tiny import MERGES, tiny_tokenizer

from mapdiff.cli.locate import study_folder
from mapdiff.errors import Refusal
from mapdiff.plan.bank import Bank
from mapdiff.plan.captures import Captures, Generations, Published, Tensor
from mapdiff.plan.instrument import Behavior, Labels
from mapdiff.plan.schema import METHOD, Checkpoints, Pilot, Plan, Smoke, Timestamp
from mapdiff.plan.section import Section, Source, Stored
from mapdiff.plan.toml import as_plan, plan_text, read_plan

ROOT = Path(__file__).parents[2]


@pytest.fixture
def study(finished_run, tmp_path):
    """The tiny study, not yet sealed."""
    study, _ = copy_of(finished_run, tmp_path)
    shutil.rmtree(study / "seals")
    (study / "history.jsonl").unlink()
    return study


def test_init_from_checkpoints_writes_a_complete_commented_plan(study, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    mapdiff("init", "deep/new", "--pre", "pre", "--post", "post", "--prompts", "prompts.jsonl")
    plan, text = read_plan(Path("deep/new/prereg.toml")), Path("deep/new/prereg.toml").read_text()
    assert (plan.checkpoints.pre.model, plan.data.prompts) == ("../../pre", "../../prompts.jsonl")
    assert plan.instrument.kind == "entailment"
    assert all(f"\n{name.split('.')[1]} = {{ value" in text for name in plan.thresholds())
    assert Plan.model_fields["seed"].description in text
    assert all(word in mapdiff("check", "deep/new") for word in ("time", "memory", "disk"))
    assert "exists" in refusal("init", "deep/new", "--like", study, "--post", "post")
    assert "--bundle DIR" in refusal("init", "other", "--pre", "pre")


def test_init_like_keeps_the_design_and_no_history(study, tmp_path):
    mapdiff("lock", study)
    mapdiff("init", tmp_path / "a/b", "--like", study, "--post", tmp_path / "pre")
    old, new = read_plan(study / "prereg.toml"), read_plan(tmp_path / "a/b/prereg.toml")
    assert (new.generation, new.relationships) == (old.generation, old.relationships)
    assert (new.checkpoints.post.model, new.instrument.nli.model) == ("../../pre", "../../nli")
    assert [path.name for path in (tmp_path / "a/b").iterdir()] == ["prereg.toml"]


def test_a_refused_init_leaves_nothing_behind(tmp_path):
    bundle_study(tmp_path)
    path = tmp_path / "bundle/prompts.jsonl"
    prompts = pd.read_json(path, lines=True, dtype=str)
    prompts.loc[prompts.index[prompts.split == "heldout"][0], "item"] = prompts.query(
        "split == 'fit'"
    ).item.iloc[0]
    prompts.to_json(path, orient="records", lines=True)
    assert "row" in refusal("init", tmp_path / "leaky", "--bundle", tmp_path / "bundle")
    assert not (tmp_path / "leaky").exists()


def test_a_written_plan_reads_back_the_same(study, tmp_path):
    for plan in (read_plan(study / "prereg.toml"), read_plan(ROOT / "prereg/quickstart/prereg.toml")):
        (tmp_path / "prereg.toml").write_text(plan_text(plan), encoding="utf-8-sig", newline="\r\n")
        assert read_plan(tmp_path / "prereg.toml") == plan


def long_prompt(folder):
    rows = [json.loads(line) for line in (folder / "prompts.jsonl").read_bytes().splitlines()]
    rows[-1]["prompt"] += "z" * 300
    (folder / "prompts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"checkpoints": {"layer": 3}}, "Layer 3 is out of range"),
        ({"checkpoints": {"post": {"model": "../no/such/model"}}}, "../no/such/model is not a local folder"),
        ({"checkpoints": {"layr": 1}}, "checkpoints.layr: no such key. Did you mean layer?"),
        ({"generation": {"layer": 1}}, "belongs in another table"),
        ({"claims": {"intervention": {"value": 0.1, "basis": "measured"}}}, "needs a source"),
        ({"data": {"prompts": "gone.csv"}}, "gone.csv does not exist"),
        ({"instrument": {"nli": {"model": "../pre"}}}, "labels entailment"),
        ({"intervention": {"unrelated_texts": ["a"]}}, "unrelated_texts"),
        ({"format": 2}, "format"),
        (lambda at: tiny_tokenizer(MERGES[::-1]).save_pretrained(at / "post"), "tokenizers"),
        (long_prompt, "window of 256"),
        (lambda at: (at / "post/model.safetensors").rename(at / "post/pytorch_model.bin"), "pickles"),
        (lambda at: (at / "study/prereg.toml").write_text("[data"), "not valid TOML"),
    ],
)
def test_a_bad_plan_is_refused_before_it_is_sealed(study, change, cause):
    change(study.parent) if callable(change) else edit_plan(study, **change)
    assert cause in refusal("lock", study)
    assert not (study / "seals").exists()


def test_a_supplied_sae_of_another_width_is_refused(tmp_path):
    study, _ = bundle_study(tmp_path, answer_width=12)
    edit_plan(study, saes={"answer": "../bundle/context_sae"})
    assert "width 16" in refusal("check", study)


def test_a_bare_number_is_an_ungrounded_threshold(study):
    edit_plan(study, gates={"kappa": 0.6})
    bases = {
        name: threshold.basis for name, threshold in read_plan(study / "prereg.toml").thresholds().items()
    }
    assert (bases["gates.kappa"], bases["gates.variance_gap"]) == ("ungrounded", "convention")


def test_the_quickstart_is_sealed_only_as_a_local_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert (
        study_folder("quickstart")
        == study_folder(str(ROOT / "prereg/quickstart"))
        == Path("studies/quickstart")
    )
    assert read_plan(tmp_path / "studies/quickstart/prereg.toml").demonstration
    assert "quickstart" in refusal("check", "quikstart")


def test_the_manual_lists_every_key_of_the_plan():
    manual = (ROOT / "docs/plan.md").read_text()
    defaults = [section for _, section in Plan(data={"bundle": "b"}) if isinstance(section, Section)]
    optional = (Checkpoints, Pilot, Timestamp, Source, Stored, Captures, Tensor, Generations, Published)
    optional += (Bank, Behavior, Labels, Smoke)
    for table in (Plan, *optional, *map(type, defaults)):
        for name, field in table.model_fields.items():
            assert not field.description or f"`{name}`" in manual, name


@pytest.mark.parametrize("given", [{}, {"method": METHOD}, {"method": str(METHOD)}])
def test_a_plan_gets_the_live_method(given):
    assert as_plan(given | {"data": {"bundle": "b"}}, "the plan").method == METHOD


@pytest.mark.parametrize(("method", "remedy"), [(1, "mapdiff amend"), (METHOD + 1, "Upgrade mapdiff")])
def test_another_method_is_refused_with_a_remedy(method, remedy):
    with pytest.raises(Refusal, match=remedy):
        as_plan({"method": method, "data": {"bundle": "b"}}, "the plan")
