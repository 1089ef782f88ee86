"""The twin's constants, against known steering and against a plain reference."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from tiny import BLOCKS, WIDTH, tiny_adapter, tiny_pair

from mapdiff.errors import Refusal
from mapdiff.models import damping
from mapdiff.models.pair import unpadded

PROMPTS = [[1, 40, 9], [1, 50, 0, 60], [1, 50, *range(70, 82)], [1, 7, 8, 9, 10, 11]]
IDS = list("abcd")
SAMPLED = {"temperature": 1, "draws": 2}


def steered_pair(folder, pair_in, **settings):
    """Post is pre with other biases after its attentions and its MLPs, which are returned."""
    import transformers

    pre, post = tiny_pair(folder, mlp_bias=True, attention_bias=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(pre)
    vectors = np.random.default_rng(0).normal(size=(BLOCKS, 2, WIDTH)).astype(np.float32)
    for block, vector in zip(model.model.layers, vectors, strict=True):
        block.self_attn.o_proj.bias.data += torch.tensor(vector[0])
        block.mlp.down_proj.bias.data += torch.tensor(vector[1])
    model.save_pretrained(post)
    return pair_in(folder, generation=SAMPLED, **settings), vectors


@pytest.mark.parametrize("batch_size", [1, 64])
def test_the_twin_of_a_steering_vector_is_post(tmp_path, pair_in, batch_size):
    pair, vectors = steered_pair(tmp_path, pair_in, batch_size=batch_size)
    steering = pair.fit_steering(IDS, PROMPTS, hybrid=True)
    assert_allclose(steering["twin"], np.repeat(vectors[:, :, None], 3, 2), atol=1e-3)
    assert not steering["steered_hybrid"][:2, :, :2].any()  # post's reader needs no steering
    arrays = pair.capture(["x", "y"], [[1, 99, 98, 97], [1, 20, 21]], steering)
    for arm in ("twin", "steered_hybrid"):
        assert_array_equal(arrays[f"tokens_{arm}"], arrays["tokens_post"])
        assert_allclose(arrays[f"answer_{arm}"], arrays["answer_post"], atol=5e-3)
    for arm in ("pre", "hybrid"):
        assert (arrays[f"tokens_{arm}"] != arrays["tokens_post"]).any()


@pytest.mark.parametrize(("times", "scale"), [(1, 1), (-4, 0)])
def test_the_answers_constants_are_scaled_down_only_if_they_lead_away_from_post(
    tmp_path, pair_in, times, scale
):
    pair, _ = steered_pair(tmp_path, pair_in)
    exact = pair.fit_steering(IDS, PROMPTS, hybrid=False)["twin"]
    texts = [(PROMPTS, [[5, 6, 7, 8, 9]] * 4)]
    fit = damping.fit_of(pair, pair.checkpoints["pre"], damping.scaled(exact, times), texts)
    assert fit.answer_scale == scale and fit.kl < fit.kl_unsteered
    assert (fit.kl_matched > fit.kl_unsteered) == (scale < 1)


def test_an_arm_runs_with_the_scale_that_its_fit_chose(tmp_path, pair_in, monkeypatch):
    pair, vectors = steered_pair(tmp_path, pair_in)
    monkeypatch.setattr(damping, "fit_of", lambda *_: damping.Fit(1, 2, 0.25, 0.5))
    steering = pair.fit_steering(IDS, PROMPTS, hybrid=False)
    assert_allclose(steering["twin"], vectors[:, :, None] * np.array([[1], [1], [0.25]]), atol=1e-3)
    assert steering["fit_twin"].tolist() == [1, 2, 0.25, 0.5]


def test_in_bfloat16_the_twin_is_much_nearer_to_post_than_pre_is(tmp_path, pair_in):
    pair, _ = steered_pair(tmp_path, pair_in, dtype="bfloat16")
    twin = pair.checkpoints["pre"].steered(pair.fit_steering(IDS, PROMPTS, hybrid=False)["twin"])
    post, pre, steered = (
        np.vstack(model.replay(model.prefill(PROMPTS), np.arange(4), [[5, 6, 7]] * 4).tokens)
        for model in (pair.checkpoints["post"], pair.checkpoints["pre"], twin)
    )
    assert np.linalg.norm(steered - post) < 0.2 * np.linalg.norm(pre - post)


def block_means(model, texts, constants):
    """Each block's mean output [blocks, kinds, d] with `constants` added, a row at a time."""
    states = [[[] for _ in range(3)] for _ in range(BLOCKS)]
    for prompt, answer in texts:
        kinds = np.sign(np.arange(len(prompt + answer)) + 1 - len(prompt)) + 1

        def hook(number, output, kinds=kinds):
            output = output + torch.tensor(constants[number, 1, kinds])
            for kind, state in zip(kinds[1:], output[0, 1:], strict=True):
                states[number][kind].append(state.numpy())
            return output

        hooks = [
            block.register_forward_hook(lambda _, __, out, number=number: hook(number, out))
            for number, block in enumerate(model.blocks)
        ]
        for block, added in zip(model.blocks, torch.tensor(constants[:, 0, kinds]), strict=True):
            attention = getattr(block, "self_attn", None) or block.attn
            hooks.append(
                attention.register_forward_hook(lambda _, __, out, added=added: (out[0] + added, *out[1:]))
            )
        with torch.no_grad():
            model.model(torch.tensor([prompt + answer]), use_cache=False)
        for handle in hooks:
            handle.remove()
    return np.array([[np.mean(of_kind, axis=0) for of_kind in of_block] for of_block in states])


@pytest.mark.parametrize(
    ("architecture", "post"), [("gpt2", "post"), ("gemma2", "post"), ("qwen2", "adapter")]
)
def test_the_twin_has_posts_mean_state_at_every_block(tmp_path, pair_in, monkeypatch, architecture, post):
    monkeypatch.setattr(damping, "OVERSHOOT", np.inf)
    pre, _ = tiny_pair(tmp_path, architecture)
    if post == "adapter":
        tiny_adapter(pre, tmp_path / "adapter")
    pair = pair_in(tmp_path, post=post, batch_size=3)
    constants = pair.fit_steering(IDS, PROMPTS, hybrid=False)["twin"]
    answers = map(unpadded, pair.capture(IDS, PROMPTS)["tokens_post"][:, 0])
    texts = list(zip(PROMPTS, answers, strict=True))
    reference = replace(pair, plain=True).checkpoints
    wanted = block_means(reference["post"], texts, 0 * constants)
    assert_allclose(block_means(reference["pre"], texts, constants), wanted, atol=2e-3)
    assert np.abs(block_means(reference["pre"], texts, 0 * constants) - wanted).max() > 0.1


def test_a_sink_token_does_not_swamp_the_constants(tmp_path, pair_in):
    pair, vectors = steered_pair(tmp_path, pair_in)
    prompts = [[1, *[40] * 9, 41]] * 4
    model = pair.checkpoints["post"]

    def sink(_block, _inputs, output):
        return output * torch.where(torch.arange(output.shape[1]) == 7, 1000, 1)[:, None]

    model.blocks[-1].register_forward_hook(sink)
    constants = pair.fit_steering(IDS, prompts, hybrid=False)["twin"]
    assert np.linalg.norm(constants[-1, 1, 0] - vectors[-1, 1]) < np.linalg.norm(vectors[-1, 1])


def test_an_architecture_that_works_between_its_blocks_is_refused(saved, pair_in):
    pair = pair_in(saved("llama"))
    block = pair.checkpoints["pre"].blocks[1]
    decoder = pair.checkpoints["pre"].decoder
    real = decoder.forward

    def with_work_between(*given, **named):
        with block.register_forward_pre_hook(lambda _, inputs: (3 * inputs[0],)):
            return real(*given, **named)

    decoder.forward = with_work_between
    with pytest.raises(Refusal, match="twin.enabled = false"):
        pair.fit_steering(IDS, PROMPTS, hybrid=False)


def test_every_arm_draws_the_same_random_numbers(saved, pair_in):
    pair = pair_in(saved("llama"), post="pre", generation=SAMPLED)
    arrays = pair.capture(IDS, PROMPTS, pair.fit_steering(IDS, PROMPTS, hybrid=True))
    for arm in ("post", "twin", "hybrid", "steered_hybrid"):
        assert_array_equal(arrays[f"tokens_{arm}"], arrays["tokens_pre"])
    assert (arrays["tokens_pre"][:, 0] != arrays["tokens_pre"][:, 1]).any()
