"""Folders that SAELens wrote load here, and folders written here load in SAELens, with the same codes."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from saes.examples import WIDTH, D, edit_json, random_sae, states_around, write_folder
from safetensors.numpy import load_file, save_file

from mapdiff.errors import Refusal
from mapdiff.saes.formats import load_sae, sae_files


def library_sae(name, **options):
    """Random weights, decoder rows of unequal length, and a large decoder bias."""
    import sae_lens

    config = getattr(sae_lens, f"{name}Config")(d_in=D, d_sae=WIDTH, **options)
    sae = getattr(sae_lens, name)(config)
    generator = torch.Generator().manual_seed(0)
    for key, tensor in sae.state_dict().items():
        if "threshold" in key:
            tensor.uniform_(1, 3, generator=generator)
        else:
            tensor.normal_(std=10 if key == "b_dec" else 1, generator=generator)
    return sae


def library_load(folder):
    from sae_lens import SAE

    return SAE.load_from_disk(folder)


@torch.no_grad()
def assert_agree(ours, theirs):
    states = states_around(ours.decoder_bias)
    codes = theirs.encode(torch.from_numpy(states))
    assert 0 < codes.count_nonzero() < codes.numel()
    assert_allclose(ours.encode(states).toarray(), codes, rtol=1e-4, atol=1e-4)
    assert_allclose(ours.decode(ours.encode(states)), theirs.decode(codes), rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("centres", [True, False])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("StandardSAE", {}),
        ("JumpReLUSAE", {}),
        ("TopKSAE", {"k": 3}),
        ("TopKSAE", {"k": 3, "rescale_acts_by_decoder_norm": True}),
        ("StandardTrainingSAE", {}),
        ("JumpReLUTrainingSAE", {}),
        ("TopKTrainingSAE", {"k": 3}),
    ],
)
def test_matches_the_library(tmp_path, name, options, centres):
    theirs = library_sae(name, apply_b_dec_to_input=centres, **options)
    theirs.save_model(tmp_path)
    assert_agree(load_sae(tmp_path), theirs)


@pytest.mark.parametrize("rescales", [True, False])
@pytest.mark.parametrize(
    ("name", "options"),
    [("BatchTopKTrainingSAE", {}), ("MatryoshkaBatchTopKTrainingSAE", {"matryoshka_widths": [4, WIDTH]})],
)
def test_batchtopk_export_and_checkpoint_match_the_librarys_export(tmp_path, name, options, rescales):
    trained = library_sae(name, k=3, rescale_acts_by_decoder_norm=rescales, **options)
    trained.save_model(tmp_path / "checkpoint")
    trained.save_inference_model(tmp_path / "export")
    theirs = library_load(tmp_path / "export")
    assert_agree(load_sae(tmp_path / "export"), theirs)
    assert_agree(load_sae(tmp_path / "checkpoint"), theirs)


@pytest.mark.parametrize("centres", [True, False])
def test_constant_input_scale_is_folded_in(tmp_path, centres):
    from sae_lens.training.activation_scaler import ActivationScaler

    theirs = library_sae(
        "JumpReLUSAE", apply_b_dec_to_input=centres, normalize_activations="expected_average_only_in"
    )
    theirs.save_model(tmp_path)
    with pytest.raises(Refusal, match="expected_average_only_in.*fold_activation_norm_scaling_factor"):
        load_sae(tmp_path)
    ActivationScaler(scaling_factor=4.0).save(str(tmp_path / "activation_scaler.json"))
    theirs.fold_activation_norm_scaling_factor(4.0)
    assert_agree(load_sae(tmp_path), theirs)


@pytest.mark.parametrize(
    "config",
    [{}, {"activation_fn_str": "topk", "activation_fn_kwargs": {"k": 3}, "normalize_activations": False}],
)
def test_folders_from_before_version_6(tmp_path, config):
    weights, path = library_sae("StandardSAE").save_model(tmp_path)
    path.write_text(json.dumps({"d_in": D, "d_sae": WIDTH, "dtype": "float32", **config}))
    save_file(load_file(weights) | {"scaling_factor": np.ones(WIDTH, np.float32)}, weights)
    assert_agree(load_sae(tmp_path), library_load(tmp_path))


def test_log_thresholds_and_negative_thresholds(tmp_path):
    from sae_lens import SAE, TrainingSAE

    weights, _ = library_sae("JumpReLUSAE").save_model(tmp_path)
    tensors = load_file(weights)
    del tensors["threshold"]
    for name, kind in [("log_threshold", TrainingSAE), ("threshold", SAE)]:
        save_file(tensors | {name: np.linspace(-3, 1, WIDTH, dtype=np.float32)}, weights)
        assert_agree(load_sae(tmp_path), kind.load_from_disk(tmp_path))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_precisions_load_as_float32(tmp_path, dtype):
    theirs = library_sae("JumpReLUSAE").to(dtype)
    theirs.save_model(tmp_path)
    ours = load_sae(tmp_path)
    assert ours.encoder.dtype == np.float32
    assert_agree(ours, theirs.to(torch.float32))


@pytest.mark.parametrize("top_k", [None, 3])
def test_written_folder_loads_in_the_library_and_back_here_unchanged(tmp_path, top_k):
    sae = random_sae(top_k)
    loaded = load_sae(write_folder(tmp_path, sae))
    assert_agree(sae, library_load(tmp_path))
    for name, value in vars(sae).items():
        assert_array_equal(getattr(loaded, name), value)
    assert sae_files(loaded) == sae_files(sae)


def test_bytes_do_not_depend_on_memory_order():
    sae = random_sae()
    reordered = replace(sae, encoder=np.asfortranarray(sae.encoder), decoder=np.asfortranarray(sae.decoder))
    assert sae_files(reordered) == sae_files(sae)


def test_top_k_with_a_threshold_is_not_written():
    with pytest.raises(Refusal, match="both a top k and a threshold"):
        sae_files(replace(random_sae(), top_k=3))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"architecture": "gated"}, "architecture `gated`"),
        ({"architecture": "abstopk"}, "architecture `abstopk`"),
        ({"architecture": "standard"}, "holds `threshold`"),
        ({"architecture": "batchtopk"}, "lacks `topk_threshold`"),
        ({"activation_fn_str": "tanh-relu"}, "`tanh-relu`"),
        ({"normalize_activations": "layer_norm"}, "`layer_norm`.*its own norm"),
        ({"normalize_activations": "constant_norm_rescale"}, "`constant_norm_rescale`.*its own norm"),
        ({"normalize_activations": "covariance_whitening"}, "`covariance_whitening`.*Fold it"),
        ({"d_in": D + 1}, rf"W_enc has shape \[{D}, {WIDTH}\].*\[{D + 1}, {WIDTH}\]"),
    ],
)
def test_configurations_that_would_give_wrong_codes_are_refused(tmp_path, change, message):
    edit_json(write_folder(tmp_path, random_sae()) / "cfg.json", **change)
    with pytest.raises(Refusal, match=message):
        load_sae(tmp_path)


@pytest.mark.parametrize("k", [None, 0, 2.5, WIDTH + 1, "3"])
def test_an_impossible_k_is_refused(tmp_path, k):
    edit_json(write_folder(tmp_path, random_sae(top_k=3)) / "cfg.json", k=k)
    with pytest.raises(Refusal, match="needs a whole k"):
        load_sae(tmp_path)


CENTRED = {"model_from_pretrained_kwargs": {"center_writing_weights": True}}


@pytest.mark.parametrize(
    ("stated", "centred"),
    [
        ({"metadata": {"model_name": "pythia-70m"} | CENTRED}, True),
        ({"model_name": "gpt2-small"} | CENTRED, True),
        ({"model_name": "gpt2-small", "hook_point": "blocks.1.hook_resid_pre"}, True),
        ({"model_name": "gpt2-small", "hook_name": "blocks.1.hook_resid_pre"}, False),
        ({"metadata": {"model_from_pretrained_kwargs": {"center_writing_weights": False}}}, False),
        ({"metadata": {"model_name": "gemma-2-2b"} | CENTRED}, False),
    ],
)
def test_an_sae_of_centred_states_gets_them_centred(tmp_path, stated, centred):
    theirs = library_sae("StandardSAE")
    theirs.save_model(tmp_path)
    config = tmp_path / "cfg.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | stated))
    ours = load_sae(tmp_path)
    states = states_around(ours.decoder_bias) + 7
    given = states - centred * states.mean(1, keepdims=True)
    assert_allclose(ours.encode(states).toarray(), theirs.encode(torch.from_numpy(given)).detach(), atol=1e-3)
