import itertools
import json
import os
import shutil
import sys
import weakref

import numpy as np
import peft
import pytest
import torch
import transformers
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.torch import load_file, save_file

from mapdiff.errors import Refusal, naming_options
from mapdiff.importers.qwen.recapture import as_stored
from mapdiff.models.checkpoint import Checkpoint
from mapdiff.models.weights import load_model
from mapdiff.runtime import hub

PROMPT = [1, 50, 60, 70]


def context(checkpoint):
    return checkpoint.replay(checkpoint.prefill([PROMPT]), np.arange(1), [[]]).context[0]


def load_post(pair):
    return load_model(pair.settings, "post", pair.base)


def save_adapter(folder, config=None, size=0.1):
    """A LoRA of random weights, or as initialised if `size` is None."""
    torch.manual_seed(0)
    base = transformers.AutoModelForCausalLM.from_pretrained(folder / "pre")
    model = peft.get_peft_model(base, config or peft.LoraConfig(r=2, target_modules=["v_proj", "up_proj"]))
    for name, weight in model.named_parameters():
        if "lora_B" in name and size:
            weight.data.normal_(std=size)
    model.save_pretrained(folder / "adapter", save_embedding_layers=False)
    return model


def rewrite(path, change):
    save_file(change({name: tensor.clone() for name, tensor in load_file(path).items()}), path)


def test_an_adapter_matches_its_merged_weights_and_leaves_pre_alone(folder, pair_in):
    before = context(pair_in(folder).checkpoints["pre"])
    merged = Checkpoint(save_adapter(folder).merge_and_unload(), 1)
    pair = pair_in(folder, post="adapter")
    pre, post = (context(checkpoint) for checkpoint in pair.checkpoints.values())
    assert_array_equal(pre, before)
    assert_allclose(post, context(merged), atol=1e-4)
    assert np.abs(post - pre).max() > 0.01
    assert pair.prompter.stop_tokens(False) == {0}


def test_an_adapter_too_small_to_act_in_bfloat16_is_refused_only_there(folder, pair_in):
    save_adapter(folder, size=1e-6)
    load_post(pair_in(folder, post="adapter"))
    with pytest.raises(Refusal, match='does not change.*dtype = "float32"'):
        load_post(pair_in(folder, post="adapter", dtype="bfloat16"))


def test_a_small_adapter_is_not_rounded_away_in_bfloat16(folder, pair_in):
    save_adapter(folder, size=1e-3)
    weights = dict(load_post(pair_in(folder, post="adapter", dtype="bfloat16")).named_parameters())
    for name, saved in load_file(folder / "adapter" / "adapter_model.safetensors").items():
        kept = weights[name.removeprefix("base_model.model.").replace(".weight", ".default.weight")]
        assert_allclose(kept.detach().float(), saved, rtol=0.01)


@pytest.mark.parametrize(
    "change",
    [
        lambda tensors: {name.replace(".layers.", ".blocks."): t for name, t in tensors.items()},
        lambda tensors: {name: t for name, t in tensors.items() if ".layers.2." not in name},
        lambda tensors: {name: t.repeat(2, 2) for name, t in tensors.items()},
    ],
    ids=["renamed", "incomplete", "wider"],
)
def test_an_adapter_for_another_model_is_refused(folder, pair_in, change):
    save_adapter(folder)
    rewrite(folder / "adapter" / "adapter_model.safetensors", change)
    with pytest.raises(Refusal, match="does not fit pre"):
        load_post(pair_in(folder, post="adapter"))


@pytest.mark.parametrize(
    "rename",
    [
        lambda key: f"base_model.model.{key}",
        lambda key: f"module._orig_mod.{key}",
        lambda key: key.removeprefix("base_model.model."),
        lambda key: key.replace(".weight", ".default.weight"),
    ],
    ids=["wrapped twice", "compiled and distributed", "no prefix", "with its name"],
)
def test_an_adapter_whose_keys_show_how_it_was_wrapped_is_loaded(folder, pair_in, rename):
    merged = Checkpoint(save_adapter(folder).merge_and_unload(), 1)
    rewrite(
        folder / "adapter" / "adapter_model.safetensors", lambda saved: {rename(k): saved[k] for k in saved}
    )
    assert_allclose(context(pair_in(folder, post="adapter").checkpoints["post"]), context(merged), atol=1e-4)


@pytest.mark.parametrize("change", [lambda _: {}, lambda saved: {key: torch.zeros(0) for key in saved}])
def test_an_adapter_that_was_saved_empty_is_not_blamed_on_its_base(folder, pair_in, change):
    save_adapter(folder)
    rewrite(folder / "adapter" / "adapter_model.safetensors", change)
    with pytest.raises(Refusal, match="saved empty.*ZeRO-3"):
        load_post(pair_in(folder, post="adapter"))


@pytest.mark.parametrize(
    ("config", "cause"), [({"lora_parameters": {}}, "an MLX adapter"), ({}, "no peft adapter")]
)
def test_another_librarys_adapter_is_refused_as_that(folder, pair_in, config, cause):
    (folder / "adapter").mkdir()
    (folder / "adapter" / "adapter_config.json").write_text(json.dumps(config))
    with pytest.raises(Refusal, match=cause):
        _ = pair_in(folder, post="adapter").prompter


def test_a_trainers_output_folder_is_refused_with_its_checkpoints_named(folder, pair_in):
    for step in (900, 1000):
        shutil.copytree(folder / "post", folder / "out" / f"checkpoint-{step}")
    shutil.copy(folder / "post" / "config.json", folder / "out")
    with (
        pytest.raises(Refusal, match="checkpoint-1000, checkpoint-900.*such as out/checkpoint-1000"),
        naming_options(),
    ):
        _ = pair_in(folder, post="out").prompter


@pytest.mark.parametrize("target", ["v_proj", "embed_tokens"])
def test_an_untrained_adapter_is_refused(folder, pair_in, target):
    save_adapter(folder, peft.LoraConfig(r=2, target_modules=[target]), size=None)
    with pytest.raises(Refusal, match="the checkpoints are identical"):
        load_post(pair_in(folder, post="adapter"))


def test_an_adapter_that_adds_tokens_is_refused_rather_than_dropped(folder, pair_in):
    save_adapter(folder, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    with pytest.raises(Refusal, match="PROMPT_TUNING"):
        load_post(pair_in(folder, post="adapter"))


def test_a_models_pickled_weights_are_refused(folder, pair_in):
    path = folder / "post" / "model.safetensors"
    torch.save(load_file(path), folder / "post" / "pytorch_model.bin")
    path.unlink()
    with pytest.raises(Refusal, match="safetensors"):
        load_post(pair_in(folder))


def test_an_adapters_pickle_is_read_for_its_tensors_and_never_run(folder, pair_in):
    save_adapter(folder)
    wanted = context(pair_in(folder, post="adapter").checkpoints["post"])
    path, pickled = (folder / "adapter" / f"adapter_model.{suffix}" for suffix in ("safetensors", "bin"))
    torch.save(load_file(path), pickled)
    path.unlink()
    assert_array_equal(context(pair_in(folder, post="adapter").checkpoints["post"]), wanted)
    assert "adapter_model.bin" in hub.folder_hashes(pickled.parent)
    runs = type("Runs", (), {"__reduce__": lambda _: (os.mkdir, (str(folder / "ran"),))})
    torch.save({"weight": runs()}, pickled)
    with pytest.raises(Refusal, match="pickle of more than tensors"):
        load_post(pair_in(folder, post="adapter"))
    assert not (folder / "ran").exists()


def test_a_folder_with_an_adapter_beside_full_weights_is_refused(folder, pair_in):
    save_adapter(folder).save_pretrained(folder / "post")
    with pytest.raises(Refusal, match="both an adapter and full weights"):
        _ = pair_in(folder).prompter


@pytest.mark.parametrize(("post", "name"), [("post", "model"), ("adapter", "adapter_model")])
def test_weights_that_were_cut_short_are_refused(folder, pair_in, post, name):
    save_adapter(folder)
    path = folder / post / f"{name}.safetensors"
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(Refusal, match=f"{post}.*cannot be"):
        load_post(pair_in(folder, post=post))


@pytest.mark.parametrize("head", [{}, {"lm_head.weight": torch.ones(3, 3)}], ids=["missing", "misshapen"])
def test_weights_that_would_be_left_random_are_refused(folder, pair_in, head):
    rewrite(
        folder / "post" / "model.safetensors", lambda t: {n: t[n] for n in t if "lm_head" not in n} | head
    )
    with pytest.raises(Refusal, match="lm_head.weight"):
        load_post(pair_in(folder))


CUSTOM = """
import pathlib, transformers
pathlib.Path({marker!r}).touch()
class Config(transformers.LlamaConfig):
    model_type = "custom"
class Model(transformers.LlamaForCausalLM):
    config_class = Config
"""


def test_a_repositorys_code_runs_only_when_the_plan_asks(folder, pair_in, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(folder / "modules"))
    monkeypatch.setattr(sys, "path", [*sys.path])
    marker, config = folder / "ran", folder / "post" / "config.json"
    (folder / "post" / "custom.py").write_text(CUSTOM.format(marker=str(marker)))
    classes = {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}
    config.write_text(
        json.dumps(json.loads(config.read_text()) | {"model_type": "custom", "auto_map": classes})
    )
    for use in (load_post, lambda pair: pair.prompter):
        with pytest.raises(Refusal, match="trust_remote_code = true"):
            use(pair_in(folder))
    assert not marker.exists()
    assert type(load_post(pair_in(folder, remote_code=True))).__name__ == "Model"
    assert marker.exists()


def test_recapture_gives_the_plain_means_of_the_merged_model_and_keeps_no_model(folder, pair_in):
    models = {
        "pre": transformers.AutoModelForCausalLM.from_pretrained(folder / "pre"),
        "post": save_adapter(folder).merge_and_unload(),
    }
    prompts = [PROMPT[:2], PROMPT, PROMPT[:3]]
    answers = {"pre": [[5, 6], [7], []], "post": [[8], [9, 10, 11], [12]]}
    pair = pair_in(folder, post="adapter", batch_size=2, generation={"sink_ratio": 0})
    used = weakref.ref(pair.checkpoints["post"].model)
    found = as_stored(pair, prompts, answers)
    assert used() is None
    assert len(found) == 6
    for (c, model), text, row in itertools.product(models.items(), answers, range(3)):
        ids, start = torch.tensor([prompts[row] + answers[text][row]]), len(prompts[row])
        states = model(ids, output_hidden_states=True).hidden_states[2][0].detach()
        cell = f"answer_{c}" if c == text else f"answer_{c}_on_{text}_text"
        assert_allclose(found[f"context_{c}"][row], states[start - 1], atol=1e-4)
        assert_allclose(found[cell][row], states[start:].mean(0), atol=1e-4)
