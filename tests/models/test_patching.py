"""Activation patching against a reference that runs both plain models over the whole text at every step."""

import numpy as np
import pytest
import torch
import transformers
from numpy.testing import assert_allclose, assert_array_equal
from tiny import WIDTH, tiny_pair

from mapdiff.models.conditions import cross_entropy, under_edits
from mapdiff.models.edit import Patch
from mapdiff.models.pair import unpadded

PROMPTS, IDS = [[1, 40, 9], [1, 50, 0, 60], [1, 50, *range(70, 82)]], list("abc")
DIRECTIONS = np.random.default_rng(0).normal(size=(8, WIDTH))
DIRECTIONS[1] = 2 * DIRECTIONS[0]  # one direction twice is patched once
CHOSEN = np.arange(8) < np.array([[0], [3], [8]])


def block(model):
    return (model.transformer.h if hasattr(model, "transformer") else model.model.layers)[1]


@torch.no_grad()
def patched_logits(pre, post, prompt, answer, projection):
    ids, seen = torch.tensor([prompt + answer]), []
    with block(pre).register_forward_hook(lambda _, __, out: seen.append(out)):
        pre(ids)
    onward = (torch.arange(ids.shape[1]) >= len(prompt) - 1)[:, None]
    projection = torch.tensor(projection, dtype=torch.float32)
    with block(post).register_forward_hook(lambda _, __, out: out - onward * (out - seen[0]) @ projection):
        return post(ids).logits[0, len(prompt) - 1 :]


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "gemma2"])
def test_patched_answers_and_losses_equal_the_reference(saved, pair_in, architecture):
    pair = pair_in(saved(architecture))
    pre, post = (
        transformers.AutoModelForCausalLM.from_pretrained(pair.base / c).eval() for c in ("pre", "post")
    )
    patches = [Patch(DIRECTIONS, CHOSEN), Patch.complete(3)]
    projections = [
        [np.linalg.pinv(DIRECTIONS[chosen]) @ DIRECTIONS[chosen] for chosen in CHOSEN],
        [np.eye(WIDTH)] * 3,
    ]
    unedited, *results = under_edits(pair, IDS, PROMPTS, [None, *patches])
    for patch, of_prompts, arrays in zip(patches, projections, results, strict=True):
        answers, losses = [unpadded(tokens) for tokens in arrays["tokens"][:, 0]], []
        for prompt, answer, projection in zip(PROMPTS, answers, of_prompts, strict=True):
            logits = patched_logits(pre, post, prompt, answer, projection)[: len(answer)]
            assert logits.argmax(1).tolist() == answer
            losses += (-logits.log_softmax(1)[range(len(answer)), answer]).tolist()
        assert cross_entropy(pair, "post", PROMPTS, answers, patch) == pytest.approx(
            np.mean(losses), abs=1e-3
        )
    assert (results[1]["tokens"] != unedited["tokens"]).any()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_complete_patch_undoes_a_change_that_enters_on_the_answers_side(tmp_path, pair_in, dtype):
    """Post differs at the last block's output, which no later attention reads from the prompt."""
    pre, post = tiny_pair(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(pre)
    model.model.layers[2].mlp.down_proj.weight.data *= -1
    model.save_pretrained(post)
    pair = pair_in(tmp_path, layer=2, dtype=dtype, generation={"temperature": 1, "draws": 2})
    answers = pair.capture(IDS, PROMPTS)
    unedited, patched = under_edits(pair, IDS, PROMPTS, [None, Patch.complete(3)])
    assert (unedited["tokens"] != answers["tokens_pre"]).any()
    assert_array_equal(patched["tokens"], answers["tokens_pre"])
    assert_allclose(patched["added"], answers["context_pre"] - answers["context_post"], atol=0.3)
