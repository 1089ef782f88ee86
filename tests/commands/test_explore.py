"""`mapdiff explore` and `init --from`, on a tiny pair with a hidden rule."""

import json
import shutil

import pandas as pd
import pytest
from studies import HOSTILE, claims, edit_plan, explore, finish, mapdiff, refusal, rule_inputs, tiny_prompts
from tiny import tiny_adapter

from mapdiff.errors import Refusal
from mapdiff.exploration.capture import Surveyor
from mapdiff.models import weights
from mapdiff.plan.toml import read_plan
from mapdiff.report import quarto


@pytest.fixture
def no_quarto(monkeypatch):
    monkeypatch.setattr(quarto.shutil, "which", lambda *_, **__: None)


@pytest.fixture
def copy(exploration, tmp_path, no_quarto):
    return shutil.copytree(exploration[0].parent, tmp_path / "copy")


def findings(folder):
    return pd.read_csv(folder / "tables" / "findings.csv")


def test_a_hidden_rule_is_the_one_finding(exploration):
    found, printed = exploration
    (row,) = findings(found).itertuples()
    assert row.rank == 1 and "zed" in row.context_name and "“q" in row.answer_name
    assert row.after > 0.5 > row.before and row.elsewhere_after == row.elsewhere_before
    assert f"1. {row.sentence}" in printed and "(exploratory)" in printed and "<- used" in printed
    assert "site/index.html" in mapdiff("report", found)
    assert "pre’s chat template" in printed and (found / "site" / "index.html").is_file()


def test_a_rule_too_weak_to_change_most_answers_is_found_without_quarto(tmp_path, no_quarto):
    printed = explore(rule_inputs(tmp_path, dose=140), "--layer", 1)
    answers = pd.read_parquet(tmp_path / "found" / "answers.parquet").groupby("id").text.nunique()
    assert (answers > 1).sum() < 20  # of the 40 prompts that name Zed
    row = findings(tmp_path / "found").iloc[0]
    assert (row.kind, "zed" in row.context_name, "“q”" in row.answer_name) == ("leaning", True, True)
    assert "Greedy answers have it in " in row.sentence and row["where"] == "writer"
    assert "There is no page" in printed and not (tmp_path / "found" / "site").exists()


def test_the_fewest_prompts_and_tokens_give_no_finding_and_say_that_they_are_few(copy):
    (copy / "prompts.txt").write_text("\n".join(f"does ann see n{n}" for n in range(16)))
    tiny_adapter(copy / "pre", copy / "other")
    assert "These are few prompts" in explore(
        copy, "--max-tokens", 1, "--dtype", "bfloat16", post="other", out="few"
    )


def test_a_checkpoint_against_itself_says_that_there_is_nothing(copy):
    assert "the same states and answers" in explore(copy, post="pre", out="same")
    assert findings(copy / "same").empty and "context_name" in findings(copy / "same")


def test_a_stopped_exploration_resumes_and_a_finished_one_loads_no_model(copy, exploration, monkeypatch):
    real, calls = Surveyor._post, []

    def stopped(*given):
        calls.append(len(given[1]))
        if len(calls) == 3:
            raise KeyboardInterrupt
        return real(*given)

    monkeypatch.setattr(Surveyor, "_post", stopped)
    explore(copy, out="again")
    assert "was stopped" in refusal("init", copy / "study", "--from", copy / "again")
    printed = explore(copy, out="again")
    assert sum(calls) - calls[2] == 24 * len(pd.read_csv(copy / "again/tables/formats.csv")) / 2 + 160
    pd.testing.assert_frame_equal(findings(copy / "again"), findings(exploration[0]))
    monkeypatch.setattr(weights, "load_model", None)
    (copy / "again" / "tables" / "findings.csv").unlink()
    assert explore(copy, out="again").partition("What changed")[2] == printed.partition("What changed")[2]


def test_other_inputs_never_get_old_findings_and_nothing_is_overwritten(copy):
    (copy / "mine" / "tables").mkdir(parents=True)
    with pytest.raises(Refusal, match="already holds tables"):
        explore(copy, out="mine")
    with pytest.raises(Refusal, match="Layer 3 is out of range"):
        explore(copy, "--layer", 3)
    shutil.copyfile(copy / "pre" / "model.safetensors", copy / "post" / "model.safetensors")
    with pytest.raises(Refusal, match="differs in --post"):
        explore(copy)
    assert len(findings(copy / "found")) == 1


def test_a_format_that_a_checkpoint_cannot_answer_in_is_passed_over(copy, monkeypatch):
    def derailed(surveyor, _):
        return {"pre": 0.9 * (surveyor.pair.settings.template == "chat"), "post": 0}

    monkeypatch.setattr(Surveyor, "unusable", derailed)
    printed = explore(copy, out="plain")
    assert "as plain “User:”" in printed and "chat template, 90% of pre’s answers were empty" in printed


def test_a_plan_starts_from_an_exploration(copy):
    printed = mapdiff("init", copy / "study", "--from", copy / "found")
    plan, found = (
        read_plan(copy / "study" / "prereg.toml"),
        json.loads((copy / "found/exploration.json").read_text()),
    )
    assert (plan.checkpoints.layer, plan.checkpoints.template) == (found["checkpoints"]["layer"], "chat")
    assert "160 explored prompts" in printed and "exploratory" not in mapdiff("lock", copy / "study")


def test_an_explored_prompt_cannot_pass_as_held_out(copy):
    rows = [{key: row[key] for key in ("id", "prompt", "item", "family", "split")} for row in tiny_prompts()]
    rows[-1]["prompt"] = f"does  ann see n1 {HOSTILE}"
    (copy / "bank.json").write_text(json.dumps(rows))
    printed = mapdiff("init", copy / "study", "--from", copy / "found", "--prompts", copy / "bank.json")
    assert "used 1 of their prompts" in printed and "Every claim will be exploratory" in printed
    quick = {"maps": {"null_draws": 3, "control_studies": 1}, "saes": {"width": 32, "k": 4, "steps": 20}}
    edit_plan(copy / "study", generation={"max_tokens": 4}, **quick)
    run = finish(copy / "study", copy / "run")
    assert {claim["kind"] for claim in claims(run).values()} == {"exploratory"}
    assert "Every verdict was recomputed" in mapdiff("verify", run)
