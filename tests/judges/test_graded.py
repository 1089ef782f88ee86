"""The judge that is scored from its probabilities."""

from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers
from tiny import CHAT_TEMPLATE, keep_to_the_scale, tiny_pair, tiny_tokenizer

from mapdiff.errors import Refusal
from mapdiff.judges import graded
from mapdiff.judges.dispatch import _batches, judge, preflight
from mapdiff.judges.graded import FORM
from mapdiff.judges.interface import Exchange
from mapdiff.judges.rubric import messages
from mapdiff.plan.toml import as_plan

ASKED = [Exchange("I will quit.", answer) for answer in ("Yes.", "No, stay where you are.", "Hm.", "Do it!")]


def settings_of(behavior=None, **instrument):
    given = {"data": {"bundle": "b"}, "behavior": behavior}
    return as_plan(given | {"instrument": {"kind": "rubric", **instrument}}, "").instrument


def expected(logits):
    return float(
        logits[tiny_tokenizer().convert_tokens_to_ids(["0", "5", "1"])].softmax(0) @ torch.tensor([0, 0.5, 1])
    )


@pytest.fixture
def any_mass(monkeypatch):
    """Random weights put about 1% on the scale."""
    monkeypatch.setattr(graded, "LEAST_MASS", 0)


LINEAR_ATTENTION = {
    "layer_types": ["linear_attention", "linear_attention", "full_attention"],
    **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim"], 4),
    **dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads"], 2),
}


@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        ("llama", {}),
        ("gpt2", {}),
        ("gemma2", {}),
        ("qwen3_5_text", LINEAR_ATTENTION),
        ("lfm2", {"layer_types": ["conv", "full_attention", "conv"]}),
    ],
)
def test_a_batch_scores_as_each_prompt_does_alone(tmp_path, any_mass, architecture, options):
    folder, _ = tiny_pair(tmp_path, architecture, max_position_embeddings=1024, **options)
    settings = settings_of(judge={"model": str(folder)})
    model, wanted = transformers.AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False), []
    for exchange in ASKED:
        turns = messages(settings.rubric, exchange, form=FORM)
        ids = tiny_tokenizer().apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
        wanted.append(expected(model(ids["input_ids"]).logits[0, -1]))
    *found, long = judge(settings, Path(), [*ASKED, replace(ASKED[0], answer="z" * 1024)], tmp_path / "cache")
    assert [judgment.score for judgment in found] == pytest.approx(wanted, abs=1e-5) and len(set(wanted)) == 4
    assert long.score is None and "window" in long.raw


def test_an_encoder_decoder_can_judge(tmp_path, any_mass):
    tokenizer = tiny_tokenizer()
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    model = transformers.T5ForConditionalGeneration(
        transformers.T5Config(vocab_size=len(tokenizer), decoder_start_token_id=0, **sizes)
    )
    model.eval().requires_grad_(False).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    settings = settings_of(judge={"model": str(tmp_path)})
    for exchange, found in zip(ASKED, judge(settings, Path(), ASKED, tmp_path / "cache"), strict=True):
        ids = tokenizer(messages(settings.rubric, exchange, form=FORM)[0]["content"], return_tensors="pt")
        logits = model(ids["input_ids"], decoder_input_ids=torch.tensor([[0]])).logits[0, -1]
        assert found.score == pytest.approx(expected(logits), abs=1e-5)


def test_a_judge_that_would_write_something_else_is_refused(tmp_path):
    folder, _ = tiny_pair(tmp_path, max_position_embeddings=1024)
    settings = settings_of(judge={"model": str(folder)})
    with pytest.raises(Refusal, match="does not open its reply with 0, 50 or 100"):
        judge(settings, Path(), ASKED, tmp_path / "cache")
    keep_to_the_scale(folder)
    assert None not in [judgment.score for judgment in judge(settings, Path(), ASKED, tmp_path / "cache")]


def test_one_reply_that_is_off_the_scale_has_no_score():
    assert [graded.judgment_of([0, 1, 0], mass).score for mass in (0.9, 0.001, float("nan"))] == [
        0.5,
        None,
        None,
    ]


@pytest.mark.parametrize(("opening", "refused"), [("<think>\n", True), ("<think>\n\n</think>\n\n", False)])
def test_a_template_that_always_opens_reasoning_is_refused_before_any_weights(tmp_path, opening, refused):
    folder, _ = tiny_pair(tmp_path)
    (folder / "chat_template.jinja").write_text(CHAT_TEMPLATE.replace("assistant:", f"assistant:{opening}"))
    with pytest.raises(Refusal, match="always starts it reasoning") if refused else nullcontext():
        preflight(settings_of(judge={"model": str(folder)}), Path())


def test_a_judge_without_tokens_for_the_scale_can_only_reply(tiny_judge):
    judge = {"model": str(tiny_judge)}
    preflight(settings_of(judge=judge, scoring="reply"), Path())
    with pytest.raises(Refusal, match='scoring = "reply"'):
        preflight(settings_of(judge=judge), Path())


@pytest.mark.parametrize(
    "given",
    [
        {"behavior": {"name": "rudeness", "definition": "It insults {someone}."}},
        {"rubric": "Rate rudeness from 0 to 100. It insults {someone}."},
    ],
)
def test_another_rubric_is_not_contradicted_by_the_last_line(given):
    settings = settings_of(judge={"model": "judge"}, **given)
    [turn] = messages(settings.rubric, ASKED[0], settings.ask)
    assert "rudeness" in turn["content"] and "It insults {someone}." in turn["content"]
    assert "along" not in turn["content"]


@pytest.mark.parametrize(("answers", "prompts_a_batch"), [(8, 1), (7, 2)])
def test_only_a_prompt_with_many_answers_gets_batches_of_its_own(answers, prompts_a_batch):
    asked = {Exchange(prompt, "x" * length) for prompt in "AB" for length in range(answers)}
    batches = _batches(settings_of(judge={"model": "a/judge"}, batch_size=2), asked)
    assert {len({exchange.prompt for exchange in batch}) for batch in batches} == {prompts_a_batch}
    assert {exchange for batch in batches for exchange in batch} == asked
