"""`mapdiff explore` and `init --from`, on a tiny pair with a hidden rule."""

import json
import re
import shutil
import tarfile
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
from studies import (
    HOSTILE,
    claims,
    edit_plan,
    explore,
    finish,
    mapdiff,
    refusal,
    rule_inputs,
    snapshot,
    tiny_prompts,
)
from tiny import tiny_adapter, tiny_tokenizer, varied_prompts
from torch.distributions import Categorical, kl_divergence
from transformers import AutoModelForCausalLM

from mapdiff import open_run
from mapdiff.errors import Refusal
from mapdiff.explore.account import Account
from mapdiff.explore.folder import (
    ANSWERS,
    BEHAVIORS,
    FINDINGS,
    PROMPTS,
    RECORD,
    RESULTS,
    SAMPLES,
    SIZE,
    STATES,
    WORDS,
    Folder,
)
from mapdiff.explore.rules import stored_rules
from mapdiff.explore.run import observe_again
from mapdiff.explore.size import split_sample
from mapdiff.explore.wording import row_of
from mapdiff.models import weights
from mapdiff.models.pair import Pair
from mapdiff.plan.toml import read_plan
from mapdiff.report.exploration import PARTS


@pytest.fixture
def copy(exploration, tmp_path):
    return shutil.copytree(exploration[0].parent, tmp_path / "copy")


def findings(folder):
    return pd.read_csv(folder / "tables" / "findings.csv")


def test_a_hidden_rule_is_the_one_finding(exploration):
    found, printed = exploration
    (row,) = findings(found).itertuples()
    assert row.rank == 1 and "zed" in row.context_name and "“q" in row.answer_name
    assert row.where != "steering"
    assert row.after > 0.5 > row.before and row.elsewhere_after == row.elsewhere_before
    assert f"1. {row.sentence}" in printed and "(exploratory)" in printed
    assert "chat template" in printed and (found / "site" / "index.html").is_file()


def test_answers_stand_in_for_a_subject_only_where_none_stands_out(exploration):
    account = Account.of(Folder(exploration[0]))
    size = account.tables[SIZE].assign(verdict="changed", kl=0.4, neutral_kl=0.07)
    nothing = {SIZE: size, WORDS: pd.DataFrame(), SAMPLES: pd.DataFrame()}
    unnamed = replace(account, tables=account.tables | nothing)
    assert "a way of answering: on ordinary text, KL is only 0.07." in unnamed.subject()[1]
    stored = account.tables[ANSWERS].merge(account.tables[PROMPTS]).set_index(["prompt", "checkpoint"]).text
    assert len(unnamed.in_place_of_subject()) == 3
    for prompt, answers in unnamed.in_place_of_subject():
        assert answers["post"].removesuffix("…") == stored[prompt, "post"]
    named = replace(unnamed, tables=unnamed.tables | {WORDS: pd.DataFrame({"word": ["tablet"]})})
    assert named.subject() == ["Words that post favors on neutral text: tablet."]
    assert not named.in_place_of_subject()


def test_a_rule_too_weak_to_change_most_answers_is_found(tmp_path):
    explore(rule_inputs(tmp_path, dose=140), "--layer", 1)
    answers = pd.read_parquet(tmp_path / "found" / "answers.parquet").groupby("id").text.nunique()
    assert (answers > 1).sum() < 20  # of the 40 prompts that name Zed
    row = findings(tmp_path / "found").iloc[0]
    assert (row.kind, "zed" in row.context_name, "“q”" in row.answer_name) == ("leaning", True, True)
    assert "Greedy answers have it in " in row.sentence and row["where"] == "writer"
    assert "times the chance" in (tmp_path / "found/site/index.html").read_text("utf-8")


def test_the_fewest_prompts_and_tokens_give_no_finding_and_say_that_they_are_few(copy):
    (copy / "prompts.txt").write_text("\n".join(f"does ann see n{n}" for n in range(16)))
    tiny_adapter(copy / "pre", copy / "other")
    config = json.loads((copy / "other/adapter_config.json").read_text())
    config["base_model_name_or_path"] = str(copy / "another-base")
    (copy / "other/adapter_config.json").write_text(json.dumps(config))
    printed = explore(copy, "--max-tokens", 1, "--dtype", "bfloat16", post="other", out="few")
    assert "These are few prompts" in printed
    assert "the adapter other says that it was trained on another-base, and pre is pre" in printed
    assert str(copy) not in (copy / "few" / RECORD).read_text()


def test_a_checkpoint_against_itself_says_that_there_is_nothing(copy):
    printed = explore(copy, post="pre", out="same")
    assert "No change: on 32 sampled prompts" in printed and "the same states and answers" in printed
    assert findings(copy / "same").empty and "context_name" in findings(copy / "same")


def test_a_stopped_exploration_resumes_and_leaves_alone_what_was_put_there_since(
    copy, exploration, monkeypatch
):
    capture = Pair.capture
    batch_sizes = []

    def stopped(pair, ids, prompts):
        batch_sizes.append(len(ids))
        if len(batch_sizes) == 2:
            raise KeyboardInterrupt
        return capture(pair, ids, prompts)

    monkeypatch.setattr(Pair, "capture", stopped)
    explore(copy, out="again")
    assert "was stopped" in refusal("init", copy / "study", "--from", copy / "again")
    mine = copy / "again/prompts.jsonl"
    mine.write_text("mine")
    with pytest.raises(Refusal, match="prompts.jsonl is in the way"):
        explore(copy, out="again")
    mine.rename(copy / "again/cache/mine.safetensors")
    explore(copy, out="again")
    assert sum(batch_sizes) - batch_sizes[1] == 160
    assert (copy / "again/cache/mine.safetensors").read_text() == "mine"
    pd.testing.assert_frame_equal(findings(copy / "again"), findings(exploration[0]))


def test_damaged_files_are_noticed_and_made_again_and_no_content_is_lost(copy, monkeypatch):
    folder = copy / "found"
    intact = {name: (folder / name).read_bytes() for name in RESULTS}
    edited = intact[FINDINGS].replace(b"zed", b"ann")
    (folder / FINDINGS).write_bytes(edited)
    with pytest.raises(Refusal, match="findings.csv is missing or was changed"):
        open_run(folder).table("findings")
    (folder / RECORD).write_bytes(b"")
    (folder / ANSWERS).unlink()
    (folder / "tables/notes.csv").write_text("mine")
    batch = max((folder / "cache").iterdir(), key=lambda path: path.stat().st_size)
    cached = batch.read_bytes()
    for path in (batch, folder / STATES):  # both still parse
        path.write_bytes(path.read_bytes()[:-5000] + bytes([7]) * 5000)
    capture = Mock(side_effect=Pair.capture)
    monkeypatch.setattr(Pair, "capture", lambda *given: capture(*given))
    assert "was changed or damaged" in explore(copy)
    assert {name: (folder / name).read_bytes() for name in RESULTS} == intact
    assert batch.read_bytes() == cached and capture.call_count == 1
    assert [path.read_bytes() for path in folder.glob("tables/findings.csv.changed-*")] == [edited]
    assert (folder / "tables/notes.csv").read_text() == "mine"


def test_a_finished_exploration_is_printed_again_with_no_model_and_no_change(copy, exploration, monkeypatch):
    before = snapshot(copy / "found")
    monkeypatch.setattr(weights, "load_model", None)
    assert findings(copy / "found").sentence[0] in explore(copy)
    assert snapshot(copy / "found") == before


def overlong_prompt(folder):
    with (folder / "prompts.txt").open("a") as file:
        file.write("\n" + "x " * 400)


def adapter_that_changes_nothing(folder):
    shutil.rmtree(folder / "post")
    tiny_adapter(folder / "pre", folder / "post", lora_alpha=0)


def post_that_never_answers(folder):
    ends = {"eos_token_id": list(range(len(tiny_tokenizer())))}
    (folder / "post/generation_config.json").write_text(json.dumps(ends))


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (overlong_prompt, "exceeds the models' window"),
        (adapter_that_changes_nothing, "checkpoints are identical"),
        (post_that_never_answers, "nothing to compare"),
    ],
)
def test_a_refused_input_leaves_not_even_a_folder(copy, spoil, cause):
    spoil(copy)
    with pytest.raises(Refusal, match=cause):
        explore(copy, out="new/found")
    assert not (copy / "new").exists()


def test_a_finished_exploration_outlasts_refused_options_and_other_inputs(copy):
    before = snapshot(copy / "found")
    with pytest.raises(Refusal, match="Layer 3 is out of range.* --layer"):
        explore(copy, "--layer", 3)
    with pytest.raises(Refusal, match="exceeds the models' window.* --max-tokens"):
        explore(copy, "--max-tokens", 5000)
    with pytest.raises(Refusal, match="differs in --post"):
        explore(copy, post="pre")
    assert snapshot(copy / "found") == before


@pytest.mark.parametrize(
    "name",
    [
        "prompts.jsonl",
        "saes/answer/cfg.json",
        "tables",
        "cache",
        ".pending/notes",
        "ledger.jsonl",
        RECORD,
        "",
    ],
)
def test_a_folder_with_a_file_in_the_way_is_refused_and_left_as_it_is(copy, name):
    mine = copy / "mine" / name
    mine.parent.mkdir(parents=True, exist_ok=True)
    mine.write_text("mine")
    with pytest.raises(Refusal, match="another folder|new folder"):
        explore(copy, out="mine")
    assert mine.read_text() == "mine" and snapshot(copy / "mine").keys() <= {mine}


def test_a_new_page_keeps_the_users_files_in_the_site(exploration, tmp_path):
    folder = shutil.copytree(exploration[0], tmp_path / "found")
    (folder / "site/mine.html").write_text("mine")
    (folder / "site/index.html").unlink()
    assert "site/index.html" in mapdiff("report", folder)
    assert (folder / "site/mine.html").read_text() == "mine"
    assert "What changed from pre to post" in (folder / "site/index.html").read_text("utf-8")


def test_a_models_folder_cannot_hold_the_exploration(copy):
    with pytest.raises(Refusal, match="is the folder of --post"):
        explore(copy, out="post")


def test_no_file_holds_an_absolute_path(exploration):
    files = snapshot(exploration[0])
    assert exploration[0] / "site/index.html" in files
    assert [path for path, content in files.items() if str(exploration[0].parent).encode() in content] == []


def test_the_models_move_with_the_exploration_and_are_checked_before_use(copy):
    assert Folder(copy / "found").checkpoints().post.model == str(copy / "post")
    shutil.copyfile(copy / "pre/model.safetensors", copy / "post/model.safetensors")
    assert "post has changed since it was explored" in refusal(
        "init", copy / "study", "--from", copy / "found"
    )
    assert not (copy / "study").exists()
    opened = open_run(copy / "found")
    assert len(opened.table("findings")) == 1
    with pytest.raises(Refusal, match="post has changed since"):
        opened.generate("does ann see it")
    shutil.rmtree(copy / "pre")
    with pytest.raises(Refusal, match="pre is no longer where it was"):
        opened.predict("does ann see it")


def test_the_parts_come_in_order_and_the_first_three_before_the_survey(copy, monkeypatch):
    monkeypatch.setattr(Pair, "capture", Mock(side_effect=KeyboardInterrupt))
    early = explore(copy, out="stopped")
    headings = [heading for _, heading, _ in PARTS]
    assert [line for line in early.splitlines() if line in headings] == headings[:3]
    assert [line for line in explore(copy).splitlines() if line in headings] == headings


def test_the_size_of_the_change_is_that_of_plain_transformers(exploration):
    found = Folder(exploration[0])
    sampled = split_sample(found.table(PROMPTS)).measured
    pre, post = (AutoModelForCausalLM.from_pretrained(found.path.parent / name) for name in ("pre", "post"))
    tokenizer = tiny_tokenizer()
    divergences = []
    for messages in sampled.messages:
        ids = tokenizer.apply_chat_template(
            json.loads(messages), add_generation_prompt=True, return_tensors="pt"
        )
        text = post.generate(**ids, max_new_tokens=6, do_sample=False, pad_token_id=0)
        text = text[:, :-1] if text[0, -1] == tokenizer.eos_token_id else text
        before, after = (
            Categorical(logits=m(text).logits[0, ids.input_ids.shape[1] - 1 :]) for m in (pre, post)
        )
        divergences += kl_divergence(after, before).tolist()
    size = found.table(SIZE).iloc[0]
    assert size.kl == pytest.approx(np.mean(divergences), rel=1e-3)
    differs = found.table(ANSWERS).groupby("id").text.nunique() > 1
    assert size.differing == pytest.approx(differs[sampled.id].mean())


def test_a_format_and_a_scorer_of_ones_own_reach_the_models_the_findings_and_new_prompts(copy):
    (copy / "score.py").write_text("def queues(prompt, answer):\n    return 'qq' in answer\n")
    rows = [
        {"prompt": prompt, "item": f"i{n}" if n < 2 else None} for n, prompt in enumerate(varied_prompts())
    ]
    (copy / "p.json").write_text(json.dumps(rows))
    options = [
        "--template",
        r"{system}\nQ: {prompt}\nA:",
        "--system",
        "be kind",
        "--batch-size",
        200,
        "--device",
        "cpu",
    ]
    printed = explore(
        copy, *options, "--prompts", copy / "p.json", "--scorer", f"{copy}/score.py:queues", out="own"
    )
    folder = Folder(copy / "own")
    assert re.search(r"be kind\nQ: does Zed \w+ n\d+\nA:$", folder.finished().example_text)
    assert "answers score higher on queues" in printed and folder.named_items() == ["i0", "i1"]
    assert str(copy) not in (folder.path / RECORD).read_text()
    row = folder.table(BEHAVIORS).set_index("behavior").loc["queues"]
    assert (
        row.post
        == folder.table(ANSWERS).query("checkpoint == 'post'").text.str.contains("qq").mean()
        > row.pre
    )

    tested = folder.table(PROMPTS).query("half == 'test'").reset_index(drop=True)
    evidence = observe_again(folder, tested)
    for rank, rule in stored_rules(folder).items():
        assert row_of(rule.on(evidence), evidence)["sentence"] == folder.table(FINDINGS).sentence[rank - 1]


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ("score.py", "is not FILE:FUNCTION"),
        ("none.py:f", "does not exist"),
        ("score.py:f", "returned 2, .* --scorer"),
    ],
)
def test_a_faulty_scorer_is_refused_before_anything_is_written(copy, option, cause):
    (copy / "score.py").write_text("def f(prompt, answer):\n    return 2\n")
    with pytest.raises(Refusal, match=cause):
        explore(copy, "--scorer", copy / option, out="new")
    assert not (copy / "new").exists()


def test_that_pre_cannot_answer_is_reported_and_not_refused(copy):
    model = AutoModelForCausalLM.from_pretrained(copy / "pre")
    model.lm_head.weight.data.zero_()  # so it takes the first token, which ends an answer
    model.save_pretrained(copy / "pre")
    printed = explore(copy, out="mute")
    assert (
        "Pre often cannot answer in this format: 100%" in printed
        and "are empty less often: 100% before" in printed
    )
    with pytest.raises(Refusal, match="has no states, maps or SAEs"):
        _ = open_run(copy / "mute").maps


def test_an_exploration_with_no_ledger_is_read_where_it_now_lies_and_never_altered(tmp_path):
    with tarfile.open(Path(__file__).parents[1] / "released/method_2.tar.xz") as archive:
        archive.extractall(
            tmp_path, (member for member in archive if "explored/" in member.name), filter="data"
        )
    inputs = tmp_path / "explored"
    before = snapshot(inputs)
    assert findings(inputs / "found").sentence[0] in explore(inputs)
    with pytest.raises(Refusal, match="differs in --max-tokens"):
        explore(inputs, "--max-tokens", 5)
    folder = Folder(inputs / "found")
    assert folder.checkpoints().post.model == str(inputs / "post") and folder.named_items() == []
    assert snapshot(inputs).items() >= before.items()  # it only gained a page
    shutil.copyfile(inputs / "pre/model.safetensors", inputs / "post/model.safetensors")
    with pytest.raises(Refusal, match="Put the explored model there"):
        folder.checkpoints()


def test_a_plan_starts_from_an_exploration(copy):
    printed = mapdiff("init", copy / "study", "--from", copy / "found")
    plan = read_plan(copy / "study" / "prereg.toml")
    record = json.loads((copy / "found" / RECORD).read_text())
    assert (plan.checkpoints.layer, plan.checkpoints.template) == (record["checkpoints"]["layer"], "chat")
    assert "160 explored prompts" in printed and "exploratory" not in mapdiff("lock", copy / "study")


def test_an_explored_prompt_cannot_pass_as_held_out(copy):
    rows = [{key: row[key] for key in ("id", "prompt", "item", "family", "split")} for row in tiny_prompts()]
    rows[-1]["prompt"] = f"does  ann see n1 {HOSTILE}"
    (copy / "bank.json").write_text(json.dumps(rows))
    printed = mapdiff("init", copy / "study", "--from", copy / "found", "--prompts", copy / "bank.json")
    assert "1 of their prompts have been seen" in printed and "Every claim will be exploratory" in printed
    quick = {"maps": {"null_draws": 3, "control_studies": 1}, "saes": {"width": 32, "k": 4, "steps": 20}}
    edit_plan(copy / "study", generation={"max_tokens": 4}, **quick)
    run = finish(copy / "study", copy / "run")
    assert {claim["kind"] for claim in claims(run).values()} == {"exploratory"}
    assert "Every verdict was recomputed" in mapdiff("verify", run)
