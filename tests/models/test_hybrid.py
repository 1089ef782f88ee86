"""Hybrids against a reference that mixes two plain transformers models position by position."""

import numpy as np
import pytest
import torch
import transformers
from tiny import tiny_adapter, tiny_pair

from mapdiff.models.pair import Pair, unpadded
from mapdiff.models.pooling import mean_of_draws, uniforms
from mapdiff.plan.schema import Checkpoints, Generation

TEXTS = ["a cat", "the other one is a long way in, then on", "an ant in a hat", "a cat sat"]
IDS = list("abcd")


def swapped(pair, ids, prompts):
    """Both hybrids' answers, named reader first."""
    arrays = {}
    for reader, writer in (("pre", "post"), ("post", "pre")):
        model = pair.hybrid(reader, writer)
        prefix = model.prefill(prompts)
        trace = pair.generate(model, prefix, ids)
        draws = pair.generation.draws
        arrays[f"answer_{reader}_{writer}"] = mean_of_draws(pair.pool(trace, prefix)[0], draws)
        arrays[f"tokens_{reader}_{writer}"] = pair.tokens(trace).reshape(len(ids), draws, -1)
    return arrays


def blocks(model):
    return model.transformer.h if hasattr(model, "transformer") else model.model.layers


@torch.no_grad()
def reference(reader, writer, layer, prompt, random, temperature, stop):
    """No cache. Each block up to `layer` runs the reader's module on the prompt's positions.

    The reader's keys and values come in by replacing the prompt's positions in each projection's output.
    """
    seen, hooks, n = {}, [], len(prompt)

    def tapped(model):
        for number, block in enumerate(blocks(model)[: layer + 1]):
            named = {name.replace(".base_layer", ""): m for name, m in reversed([*block.named_modules()])}
            for name in ("", "self_attn.k_proj", "self_attn.v_proj", "attn.c_attn"):
                if name in named:
                    yield (number, name), named[name]

    for key, module in tapped(reader):
        hooks.append(
            module.register_forward_hook(lambda _, __, out, key=key: seen.update({key: out.clone()}))
        )
    reader(torch.tensor([prompt]), use_cache=False)
    for hook in hooks:
        hook.remove()
    hooks = [
        module.register_forward_hook(lambda _, __, out, key=key: torch.cat([seen[key], out[:, n:]], 1))
        for key, module in tapped(writer)
    ]
    states = []
    hooks.append(blocks(writer)[layer].register_forward_hook(lambda _, __, out: states.append(out[0, n:])))
    answer = []
    for uniform in [*random, None]:
        logits = writer(torch.tensor([prompt + answer]), use_cache=False).logits[0, -1].double()
        if uniform is None:
            break
        token = int(
            (logits / temperature).softmax(0).cumsum(0).le(uniform).sum() if temperature else logits.argmax()
        )
        if token in stop:
            break
        answer.append(token)
    for hook in hooks:
        hook.remove()
    return answer, states[-1].mean(0).numpy()


@pytest.mark.parametrize(
    ("architecture", "adapter", "temperature", "plain"),
    [
        ("llama", False, 0, False),
        ("llama", False, 1, True),
        ("llama", True, 1, False),
        ("gpt2", False, 1, False),
        ("gemma2", False, 0, False),
        ("qwen2", True, 0, True),
    ],
)
def test_hybrids_equal_the_reference(tmp_path, architecture, adapter, temperature, plain):
    pre, post = tiny_pair(tmp_path, architecture)
    models = {
        c: transformers.AutoModelForCausalLM.from_pretrained(tmp_path / c).eval() for c in ("pre", "post")
    }
    if adapter:
        models["post"] = tiny_adapter(pre, post := tmp_path / "adapter").merge_and_unload().eval()
    draws = 2 if temperature else 1
    settings = Checkpoints(pre={"model": str(pre)}, post={"model": str(post)}, layer=1)
    pair = Pair(
        settings, Generation(max_tokens=6, temperature=temperature, draws=draws), 3, tmp_path, plain=plain
    )
    prompts = [pair.prompter.tokenizer(text)["input_ids"] for text in TEXTS]
    found, own = swapped(pair, IDS, prompts), pair.capture(IDS, prompts)
    for reader, writer in (("pre", "post"), ("post", "pre")):
        tokens = found[f"tokens_{reader}_{writer}"]
        random = uniforms(3, IDS, draws, 6).reshape(len(IDS), draws, -1)
        for row, prompt in enumerate(prompts):
            stop = pair.prompter.stop_tokens(False)
            wanted = [
                reference(models[reader], models[writer], 1, prompt, u, temperature, stop)
                for u in random[row]
            ]
            assert [unpadded(draw) for draw in tokens[row]] == [answer for answer, _ in wanted]
            state = np.nanmean([state for _, state in wanted], axis=0)
            np.testing.assert_allclose(found[f"answer_{reader}_{writer}"][row], state, atol=2e-3)
        assert not any(np.array_equal(tokens, own[f"tokens_{c}"]) for c in ("pre", "post"))


def test_post_reads_each_prompt_once_for_itself_and_both_hybrids(saved, pair_in):
    pair = pair_in(saved("llama"))
    prompts = [pair.prompter.tokenizer(text)["input_ids"] for text in TEXTS]
    steering, passes = pair.fit_steering(IDS, prompts, hybrid=True), []
    apart = swapped(pair, IDS, prompts)
    attention = pair.checkpoints["post"].blocks[0].self_attn
    attention.register_forward_hook(lambda _, __, out: passes.append(out[0].shape[1]))
    together = pair.capture(IDS, prompts, steering)
    assert passes.count(max(map(len, prompts)) - 1) == 1
    np.testing.assert_array_equal(together["tokens_hybrid"], apart["tokens_post_pre"])
    np.testing.assert_allclose(together["answer_hybrid"], apart["answer_post_pre"], atol=1e-4)


@pytest.mark.parametrize("changed", ["lm_head", "model.layers.2.mlp.down_proj"])
def test_a_change_after_the_block_lies_in_the_writer_alone(tmp_path, changed):
    pre, post = tiny_pair(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(pre)
    model.get_submodule(changed).weight.data *= -1
    model.save_pretrained(post)
    pair = Pair(
        Checkpoints(pre={"model": str(pre)}, post={"model": str(post)}, layer=1),
        Generation(max_tokens=6),
        0,
        tmp_path,
    )
    prompts = [pair.prompter.tokenizer(text)["input_ids"] for text in TEXTS]
    found, own = swapped(pair, IDS, prompts), pair.capture(IDS, prompts)
    assert not np.array_equal(own["tokens_pre"], own["tokens_post"])
    assert np.array_equal(found["tokens_pre_post"], own["tokens_post"])
    assert np.array_equal(found["tokens_post_pre"], own["tokens_pre"])
