"""`Pair(plain=True)` gives the fast path's results with none of its speed-ups."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from tiny import SLIDING_WINDOW, WIDTH, tiny_adapter

from mapdiff.errors import Refusal
from mapdiff.models.conditions import under_edits
from mapdiff.models.edit import Edit, Patch
from mapdiff.runtime.products import PackedLinear

pytestmark = pytest.mark.usefixtures("prepacked")

PROMPTS, IDS = [[1, 40], [1, 50, 0, 60], [1, 50, *range(70, 72 + SLIDING_WINDOW)]], list("abc")
ANSWERS = [[7, 0, 8], [], [11]]
VECTORS = 2 * np.random.default_rng(0).normal(size=(len(PROMPTS), WIDTH))
EDITS = [None, Edit(0 * VECTORS, True), Edit(VECTORS * [[1], [0], [1]], True), Edit(VECTORS, False)]
PATCHES = [None, Patch(VECTORS, np.tri(3, k=-1) > 0), Patch.complete(3)]
SAMPLED = {"temperature": 1, "draws": 2, "max_tokens": 4}


def everything(pair):
    """The result of each call that the stages make."""
    steering = pair.fit_steering(IDS, PROMPTS, hybrid=True)
    found, model = pair.capture(IDS, PROMPTS, steering) | steering, pair.checkpoints["post"]
    for number, arrays in enumerate(under_edits(pair, IDS, PROMPTS, PATCHES)):
        found |= {f"patched {name} {number}": array for name, array in arrays.items()}
    prefix = model.prefill(PROMPTS)
    for number, (edit, arrays) in enumerate(zip(EDITS, under_edits(pair, IDS, PROMPTS, EDITS), strict=True)):
        trace = model.replay(prefix, np.arange(len(PROMPTS)), ANSWERS, edit)
        arrays["replayed"] = np.vstack([trace.context, *trace.tokens, *trace.unedited().tokens])
        arrays["scores"] = model.log_probabilities(prefix, ANSWERS, edit)
        found |= {f"{name} {number}": array for name, array in arrays.items()}
    return found | {"norms": prefix.typical_norm}


def assert_plain_agrees(pair):
    """Returns the tokens of the unedited answers."""
    fast, plain = everything(pair), everything(replace(pair, plain=True))
    assert fast.keys() == plain.keys()
    for name in fast:
        assert (plain[name].shape, plain[name].dtype) == (fast[name].shape, fast[name].dtype), name
        if fast[name].dtype.kind == "i":
            assert_array_equal(plain[name], fast[name], err_msg=name)
        else:
            assert_allclose(plain[name], fast[name], atol=2e-4, rtol=1e-4, err_msg=name)
    assert (plain["tokens 2"] != plain["tokens 0"]).any() and (plain["tokens 3"] != plain["tokens 0"]).any()
    return plain["tokens 0"]


@pytest.mark.parametrize("architecture", ["llama", "qwen2", "gemma2", "gpt2"])
def test_full_weights_give_equal_tokens_and_close_states(saved, pair_in, architecture):
    assert_plain_agrees(pair_in(saved(architecture), generation=SAMPLED))


def test_an_adapter_and_greedy_answers_that_stop_early_do_too(folder, pair_in, monkeypatch):
    tiny_adapter(folder / "pre", folder / "adapter")
    pair = pair_in(folder, post="adapter")
    whole = pair.capture(IDS, PROMPTS)["tokens_post"][:, 0]
    stop = frozenset([whole[0, 0], whole[1, 2]])
    monkeypatch.setattr(type(pair.prompter), "stop_tokens", lambda *_: stop)
    lengths = (assert_plain_agrees(pair) >= 0).sum(2)
    assert lengths.min() == 0 and lengths.max() > 0


@pytest.mark.parametrize("block", [1, 2], ids=["at the layer", "after it"])
def test_an_adapter_of_one_block_does_too_and_the_blocks_before_it_run_once(folder, pair_in, block):
    tiny_adapter(folder / "pre", folder / "adapter", layers_to_transform=[block])
    pair = pair_in(folder, post="adapter", generation=SAMPLED)
    assert_plain_agrees(pair)
    surveyed = [replace(pair, plain=plain).surveying((0, 2)).capture(IDS, PROMPTS) for plain in (False, True)]
    assert_allclose(*(arrays["answer_post_on_pre_text"] for arrays in surveyed), atol=2e-4)

    pre, post = pair.checkpoints.values()
    assert post.differing == range(block, block + 1)
    assert pre.blocks[0].mlp.up_proj.weight is post.blocks[0].mlp.up_proj.weight
    steering = pair.fit_steering(IDS, PROMPTS, hybrid=True)
    lengths = []
    for model in (pre, post):
        model.blocks[0].self_attn.register_forward_hook(lambda *seen: lengths.append(seen[2][0].shape[1]))
    pair.capture(IDS, PROMPTS, steering)
    assert lengths.count(len(PROMPTS[-1]) - 1) == 1


def test_an_adapter_of_the_embeddings_too_has_no_block_in_common_with_pre(folder, pair_in):
    tiny_adapter(folder / "pre", folder / "adapter", target_modules=["embed_tokens", "2.mlp.up_proj"])
    assert pair_in(folder, post="adapter").checkpoints["post"].differing == range(3)


@pytest.mark.parametrize("plain", [False, True])
def test_only_the_fast_path_has_speed_ups(saved, pair_in, monkeypatch, plain):
    pair, used = replace(pair_in(saved("llama"), generation=SAMPLED), plain=plain), set()
    model, begun, ended = pair.checkpoints["post"].model, [], []

    def note(_model, _given, named):
        mask = named.get("attention_mask")
        signs = {
            "prepacked weights": any(isinstance(module, PackedLinear) for module in model.modules()),
            "batches": len(named["input_ids"]) > 1,
            "padding": mask is not None and not mask.all(),
            "prefix sharing": bool(model.base_model.layers[0].mlp._forward_pre_hooks),
            "own cache": type(named["past_key_values"]).__module__.startswith("mapdiff"),
        }
        used.update(name for name, present in signs.items() if present)
        begun.append(1)

    model.base_model.register_forward_pre_hook(note, with_kwargs=True)
    model.lm_head.register_forward_hook(lambda *_: ended.append(1))
    if plain:
        monkeypatch.delattr("mapdiff.models.conditions.merged_rows")
    pair.capture(IDS, PROMPTS)
    under_edits(pair, IDS, PROMPTS, EDITS)
    assert len(used) == (0 if plain else 5), used
    assert (len(ended) == len(begun)) == plain  # no early exit


def test_the_switch_survives_copying_and_pickling(saved, pair_in):
    pair = pair_in(saved("llama"))
    assert not pair.plain
    assert pickle.loads(pickle.dumps(replace(replace(pair, plain=True), seed=1))).plain


def test_nan_is_refused(saved, pair_in):
    pair = replace(pair_in(saved("llama")), plain=True)
    pair.checkpoints["post"].model.base_model.layers[2].mlp.up_proj.weight.data[0, 0] = torch.nan
    with pytest.raises(Refusal, match="NaN"):
        pair.capture(IDS, PROMPTS)
