"""A Qwen-like rsLoRA against a merge done by hand."""

import json
import math

import numpy as np
import peft
import pytest
import torch
import transformers
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.torch import load_file, save_file
from tiny import tiny_adapter, tiny_pair

from mapdiff.errors import Refusal
from mapdiff.importers.qwen.recapture import as_stored
from mapdiff.models.checkpoint import Checkpoint
from mapdiff.models.weights import load_model

pytestmark = pytest.mark.usefixtures("prepacked")

PROMPT, ANSWER = [1, 50, 60, 70], [80, 90]
RANK, ALPHA = 4, 8


@pytest.fixture
def qwen(tmp_path):
    pre, _ = tiny_pair(tmp_path, "qwen2")
    tiny_adapter(pre, tmp_path / "adapter", r=RANK, lora_alpha=ALPHA)
    return tmp_path


def states(checkpoint):
    trace = checkpoint.replay(checkpoint.prefill([PROMPT]), np.arange(1), [ANSWER])
    return np.vstack([trace.context, trace.tokens[0]])


def by_hand(folder, scale, dtype=torch.float32):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "pre", dtype=dtype)
    saved = load_file(folder / "adapter" / "adapter_model.safetensors")
    for name, weight in model.named_parameters():
        module = f"base_model.model.{name.removesuffix('.weight')}"
        if f"{module}.lora_A.weight" in saved:
            update = saved[f"{module}.lora_B.weight"] @ saved[f"{module}.lora_A.weight"]
            weight.data = (weight + scale * update).to(dtype)
    return model


def test_rslora_is_scaled_by_alpha_over_the_root_of_its_rank(qwen, pair_in):
    found = states(pair_in(qwen, post="adapter").checkpoints["post"])
    assert_allclose(found, states(Checkpoint(by_hand(qwen, ALPHA / math.sqrt(RANK)), 1)), atol=1e-3)
    assert np.abs(found - states(Checkpoint(by_hand(qwen, ALPHA / RANK), 1))).max() > 0.1


def test_merging_in_bfloat16_gives_the_hand_merged_weights(qwen, pair_in):
    pair = pair_in(qwen, post="adapter", dtype="bfloat16")
    merged = load_model(pair.settings, "post", qwen, merged=True).state_dict()
    wanted = by_hand(qwen, ALPHA / math.sqrt(RANK), torch.bfloat16).state_dict()
    torch.testing.assert_close(merged, wanted, atol=0, rtol=0)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_an_adapter_applied_at_another_scale_is_refused(qwen, pair_in, monkeypatch, dtype):
    read = peft.LoraConfig.from_peft_type.__func__
    deaf = classmethod(lambda cls, **given: read(cls, **given | {"use_rslora": False}))
    monkeypatch.setattr(peft.LoraConfig, "from_peft_type", deaf)
    with pytest.raises(Refusal, match="not applied as its files say"):
        _ = pair_in(qwen, post="adapter", dtype=dtype).checkpoints


def test_an_adapter_that_changes_no_output_is_refused(qwen, pair_in):
    path = qwen / "adapter" / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"lora_alpha": 0}))
    with pytest.raises(Refusal, match="does not change the model's output"):
        _ = pair_in(qwen, post="adapter").checkpoints


@pytest.mark.parametrize(
    "options",
    [
        {"use_rslora": False, "lora_dropout": 0.5},
        {"alpha_pattern": {"v_proj": 3}, "rank_pattern": {"up_proj": 2}},
        {"use_dora": True},
        {"modules_to_save": ["lm_head"]},
    ],
    ids=str,
)
def test_other_kinds_of_lora_match_pefts_own_merge(qwen, pair_in, options):
    merged = tiny_adapter(qwen / "pre", qwen / "other", **options).merge_and_unload().eval()
    found = states(pair_in(qwen, post="other").checkpoints["post"])
    assert_allclose(found, states(Checkpoint(merged, 1)), atol=1e-3)


@pytest.mark.parametrize("own_embeddings", [False, True])
def test_weights_in_common_are_held_once_and_neither_checkpoint_changes(qwen, pair_in, own_embeddings):
    if own_embeddings:
        path = qwen / "adapter" / "adapter_model.safetensors"
        embeddings = load_file(qwen / "post" / "model.safetensors")["model.embed_tokens.weight"]
        saved = {name: tensor.clone() for name, tensor in load_file(path).items()}
        save_file(saved | {"base_model.model.model.embed_tokens.weight": embeddings}, path)
    pair = pair_in(qwen, post="adapter", dtype="bfloat16")
    pre = {weight.data_ptr() for weight in pair.checkpoints["pre"].model.parameters()}
    own = [n for n, w in pair.checkpoints["post"].model.named_parameters() if w.data_ptr() not in pre]
    assert [name for name in own if "lora_" not in name] == ["model.embed_tokens.weight"] * own_embeddings
    for name, checkpoint in pair.checkpoints.items():
        assert_array_equal(states(checkpoint), states(Checkpoint(load_model(pair.settings, name, qwen), 1)))


def test_bfloat16_captures_are_float32_arrays_close_to_those_of_float32(qwen, pair_in):
    answers = {"pre": [ANSWER, [5]], "post": [[6, 7, 8], ANSWER]}
    exact, rounded = (pair_in(qwen, post="adapter", dtype=dtype) for dtype in ("float32", "bfloat16"))
    wanted, found = (as_stored(pair, [PROMPT, PROMPT[:2]], answers) for pair in (exact, rounded))
    for name in wanted:
        assert 0 < np.linalg.norm(found[name] - wanted[name]) < 0.05 * np.linalg.norm(wanted[name])
    captured = rounded.capture(["a", "b"], [PROMPT, PROMPT[:2]])
    assert {captured[name].dtype for name in wanted} == {np.dtype("float32")}
