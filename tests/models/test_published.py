"""Architectures and adapters as people publish them, against transformers and peft on each prompt alone."""

import json
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tiny import CHAT_TEMPLATE, WIDTH, tiny_adapter, tiny_model, tiny_pair, tiny_tokenizer

from mapdiff.errors import Refusal
from mapdiff.models import arms, checkpoint, hybrid, patching
from mapdiff.models.pair import probes_of, unpadded

pytestmark = pytest.mark.usefixtures("prepacked")

CHATS = [
    json.dumps([{"role": "user", "content": text}]) for text in ("a cat", "the other one, " * 3, "why so?")
]
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
LINEAR = {"layer_types": ["linear_attention"] * 2 + ["full_attention"]} | {
    f"linear_{name}": 2 for name in ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim")
}
LONG = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [3.0] * 4, "rope_theta": 100.0}
LONG = {"rope_parameters": LONG | {"original_max_position_embeddings": 40}}


def loaded(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def probed(pair):
    return replace(pair, probes=probes_of(CHATS))


def each(pair, work):
    """`work(ids, prompts)` over the pair's batches, as one dict of arrays for each prompt."""
    prompts = [pair.prompter.encode(chat) for chat in CHATS]
    for batch in pair.batches(prompts):
        arrays = work(list(map(str, batch)), [prompts[row] for row in batch])
        yield from (
            (prompts[row], {name: own[at] for name, own in arrays.items()}) for at, row in enumerate(batch)
        )


@torch.no_grad()
def assert_post_is(pair, model):
    for prompt, found in each(pair, pair.capture):
        ids = torch.tensor([prompt])
        options = {"do_sample": False, "max_new_tokens": 6, "eos_token_id": 0, "pad_token_id": 0}
        text = model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **options)
        answer = [token for token in text[0, len(prompt) :].tolist() if token]
        states = model(input_ids=text, output_hidden_states=True).hidden_states[2][0, len(prompt) - 1 :]
        assert unpadded(found["tokens_post"][0]) == answer
        np.testing.assert_allclose(found["context_post"], states[0], atol=5e-3)
        np.testing.assert_allclose(found["answer_post"], states[1 : 1 + len(answer)].mean(0), atol=5e-3)


@pytest.mark.parametrize(
    ("architecture", "options", "plain"),
    [
        ("qwen3_moe", EXPERTS, False),
        ("llama", LONG, False),
        ("qwen3_5_text", LINEAR, True),
        ("qwen3_next", LINEAR | EXPERTS | {"shared_expert_intermediate_size": 8}, True),
    ],
    ids=["experts", "longrope", "linear attention", "linear attention and experts"],
)
def test_an_architecture_gives_transformers_answers_and_swaps(
    tmp_path, pair_in, architecture, options, plain
):
    pre, post = tiny_pair(tmp_path, architecture, **options)
    assert_post_is(pair := probed(pair_in(tmp_path)), loaded(post))
    assert pair.is_plain == plain
    # With post's change after the block alone, there is nothing to steer, and each arm is pre.
    late = loaded(pre)
    late.lm_head.weight.data *= -1
    late.save_pretrained(post)
    pair = probed(pair_in(tmp_path))
    prompts = [pair.prompter.encode(chat) for chat in CHATS]
    steering = pair.fit_steering(list(map(str, range(len(prompts)))), prompts, hybrid=True)
    for _, arrays in each(pair, partial(pair.capture, steering=steering)):
        for arm in ("twin", "hybrid", "steered_hybrid"):
            np.testing.assert_allclose(arrays[f"answer_{arm}"], arrays["answer_pre"], atol=5e-3)


def test_an_answer_that_would_cross_longropes_threshold_is_refused(tmp_path, pair_in):
    tiny_pair(tmp_path, **LONG)
    with pytest.raises(Refusal, match="'short' has 19 tokens.*LongRoPE"):
        pair_in(tmp_path).prompter.check_prompts({"short": CHATS[0]}, 30)


@pytest.mark.parametrize("broken", ["positions", "swap", "steering", "patch", "error"])
def test_a_speedup_that_goes_wrong_is_noticed_and_left_out(saved, pair_in, monkeypatch, broken):
    real = checkpoint.model_inputs
    if broken == "swap":
        monkeypatch.setattr(
            hybrid.Hybrid,
            "_select",
            lambda s, p, rows, room: checkpoint.Checkpoint._select(s, p, rows[::-1].copy(), room),
        )
    elif broken == "steering":
        monkeypatch.setattr(arms, "steering", lambda *_: nullcontext())
    elif broken == "patch":
        forward = patching.Patched._forward
        monkeypatch.setattr(patching.Patched, "_forward", lambda s, ids, *more: forward(s, 0 * ids, *more))
    else:
        wrong = {"position_ids": None} if broken == "positions" else {"input_ids": None}
        monkeypatch.setattr(checkpoint, "model_inputs", lambda *given: real(*given) | wrong)
    assert_post_is(pair := probed(pair_in(saved("gpt2"))), loaded(saved("gpt2") / "post"))
    assert pair.is_plain


def test_on_a_gpu_one_prompt_at_a_time_must_be_asked_for(tmp_path, pair_in, monkeypatch):
    tiny_pair(tmp_path, "qwen3_5_text", **LINEAR)
    monkeypatch.setattr("mapdiff.models.pair.choose_device", lambda _: "cuda")
    with pytest.raises(Refusal, match="linear_attention blocks.*hundred times slower.*--plain"):
        _ = pair_in(tmp_path).checkpoints
    assert replace(pair_in(tmp_path), plain=True).checkpoints


def test_a_model_that_cannot_run_even_alone_is_refused_by_name(tmp_path, pair_in):
    tiny_pair(tmp_path, "mamba")
    with pytest.raises(Refusal, match="cannot run MambaForCausalLM.*as a bundle"):
        _ = probed(pair_in(tmp_path)).checkpoints


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]},
        {"alora_invocation_tokens": tiny_tokenizer().encode("assistant:", add_special_tokens=False)},
    ],
    ids=["on the experts", "activated"],
)
def test_a_lora_gives_pefts_answers(tmp_path, pair_in, options):
    pre, _ = tiny_pair(tmp_path, "qwen3_moe", **EXPERTS)
    model = tiny_adapter(
        pre,
        tmp_path / "adapter",
        **{"target_modules": ["q_proj", "v_proj"], "task_type": "CAUSAL_LM"} | options,
    )
    assert_post_is(probed(pair_in(tmp_path, post="adapter")), model.eval())


def test_an_adapter_that_is_no_lora_gives_pefts_answers(folder, pair_in):
    config = peft.IA3Config(
        target_modules=["v_proj", "down_proj"], feedforward_modules=["down_proj"], init_ia3_weights=False
    )
    model = peft.get_peft_model(loaded(folder / "pre"), config)
    model.save_pretrained(folder / "adapter")
    assert_post_is(probed(pair_in(folder, post="adapter")), model.eval())


def test_a_multimodal_wrappers_lora_with_the_keys_of_an_older_transformers(tmp_path, pair_in):
    text = tiny_model("gemma3_text", len(tiny_tokenizer())).config.to_dict()
    vision = dict.fromkeys(("hidden_size", "intermediate_size", "image_size"), 8) | {"patch_size": 4}
    vision |= {"num_hidden_layers": 3, "num_attention_heads": 2}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision, mm_tokens_per_image=4, initializer_range=0.3
    )
    transformers.Gemma3ForConditionalGeneration(config).save_pretrained(tmp_path / "pre")
    tiny_tokenizer().save_pretrained(tmp_path / "pre")
    model = tiny_adapter(tmp_path / "pre", tmp_path / "post", target_modules=r".*language_model.*v_proj")
    weights = load_file(path := tmp_path / "post" / "adapter_model.safetensors")
    old = {
        key.replace("model.language_model.", "language_model.model."): own.clone()
        for key, own in weights.items()
    }
    save_file(old, path)
    assert_post_is(probed(pair_in(tmp_path)), model.eval())


def test_an_adapter_brings_its_own_tokens_embeddings_and_end_token(folder, pair_in):
    words, base = tiny_tokenizer(), loaded(folder / "pre")
    words.add_special_tokens({"eos_token": "<end>", "pad_token": "<new>"})
    base.resize_token_embeddings(len(words), mean_resizing=False)
    base.lm_head.weight.data[words.pad_token_id] = (
        3 * base.lm_head.weight.data[:99].flip(0).cumsum(0)[-1].sign()
    )
    base.lm_head.weight.data[words.eos_token_id] = 0
    config = peft.LoraConfig(
        target_modules=["v_proj"], modules_to_save=["embed_tokens", "lm_head"], init_lora_weights=False
    )
    model = peft.get_peft_model(base, config)
    model.save_pretrained(folder / "adapter")
    words.save_pretrained(folder / "adapter")
    assert_post_is(pair := probed(pair_in(folder, post="adapter")), model.eval())
    assert any(words.pad_token_id in found["tokens_post"] for _, found in each(pair, pair.capture))
    assert pair.prompter.stop_tokens(False) == {0, words.eos_token_id}
    assert pair.prompter.text([words.pad_token_id]) == "<new>" and "2 added tokens" in pair.prompter.notes[0]
    with pytest.raises(Refusal, match="split prompt 'p' differently"):
        pair.prompter.check_prompts({"p": json.dumps([{"role": "user", "content": "<new>"}])}, 6)


def test_another_template_or_base_is_noted(folder, pair_in):
    tiny_adapter(folder / "post", folder / "other")
    tiny_adapter(folder / "pre", folder / "own")
    assert pair_in(folder).prompter.notes == pair_in(folder, post="own").prompter.notes == []
    assert "post, and pre is pre" in pair_in(folder, post="other").prompter.notes[0]
    (folder / "post" / "chat_template.jinja").write_text(f"Be brief.{CHAT_TEMPLATE}")
    assert "another chat template" in pair_in(folder).prompter.notes[0]
    assert pair_in(folder, template="plain").prompter.notes == []


@pytest.fixture
def thinker(tmp_path):
    """Saves a pair that follows each token of a script with the next, under a template with this ending."""

    def save(ending):
        words = tiny_tokenizer()
        words.add_tokens(["<think>", "</think>"])
        words.chat_template = CHAT_TEMPLATE.replace("assistant:", f"assistant:{ending}")
        script = words.convert_tokens_to_ids([":", "<think>", "x", "</think>", "Ċ", "y", "z", "</s>"])
        model = tiny_model("llama", len(words))
        model.model.embed_tokens.weight.data[script] = 1000 * torch.eye(len(script), WIDTH)
        model.lm_head.weight.data[:] = 0
        model.lm_head.weight.data[script[1:]] = torch.eye(len(script) - 1, WIDTH)
        for name in ("pre", "post"):
            model.save_pretrained(tmp_path / name)
            words.save_pretrained(tmp_path / name)
        return tmp_path

    return save


SWITCH = "{% if enable_thinking is false %}<think></think>{% endif %}"


@pytest.mark.parametrize(
    ("ending", "thinking"), [("", "skip"), ("<think>", "skip"), (SWITCH, "skip"), (SWITCH, "off")]
)
def test_reasoning_is_in_neither_the_text_nor_the_answer_state(thinker, pair_in, ending, thinking):
    pair = pair_in(thinker(ending), generation={"max_tokens": 8, "sink_ratio": 1e6}, thinking=thinking)
    _, found = next(each(pair, pair.capture))
    assert pair.prompter.text(unpadded(found["tokens_post"][0])) == "yz"
    reply = 5 - (thinking == "off")  # with no reasoning, the line break is part of the reply
    wanted = 1000 * np.eye(WIDTH)[reply:7].mean(0)
    for name in ("answer_post", "answer_pre_on_post_text"):
        np.testing.assert_allclose(found[name], wanted, atol=30)


def test_reasoning_that_is_cut_off_leaves_an_empty_answer(thinker, pair_in):
    pair = pair_in(thinker(""), generation={"max_tokens": 2}, thinking="skip")
    _, found = next(each(pair, pair.capture))
    assert (
        pair.prompter.text(unpadded(found["tokens_post"][0])) == "" and np.isnan(found["answer_post"]).all()
    )


@pytest.mark.parametrize(
    ("ending", "thinking", "cause"),
    [
        (SWITCH, None, "thinks before"),
        ("<think>", "off", "cannot turn"),
        ("", None, "3 of 3 answers open with"),
    ],
)
def test_reasoning_that_the_plan_does_not_deal_with_is_refused(thinker, pair_in, ending, thinking, cause):
    pair = pair_in(thinker(ending), thinking=thinking)
    with pytest.raises(Refusal, match=cause):
        pair.prompter.check_prompts({"p": CHATS[0]}, 6)
        next(each(pair, pair.capture))
