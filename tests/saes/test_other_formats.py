"""The Qwen study's format against its formula, and dictionary_learning's against that library's outputs."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from saes.examples import WIDTH, D, edit_json, states_around
from safetensors.numpy import save_file

from mapdiff.errors import Refusal
from mapdiff.saes.dictionary_learning import CLASSES
from mapdiff.saes.formats import load_sae

FIXTURES = Path(__file__).parent / "fixtures" / "dictionary_learning"


def write_study_folder(folder, d=D, width=WIDTH, seed=0):
    rng = np.random.default_rng(seed)
    tensors = {
        "w_enc": rng.standard_normal((d, width), np.float32),
        "w_dec": rng.standard_normal((width, d), np.float32),
        "b_enc": rng.standard_normal(width, np.float32),
        "b_dec": 10 * rng.standard_normal(d, np.float32),
        "threshold": np.float32([0.551934]),
    }
    save_file(tensors, folder / "sae_weights.safetensors")
    config = {"act_dim": d, "dict_size": width, "k": 1, "threshold": 0.5519, "vector_kind": "context"}
    config |= {"tier_bounds": [width], "architecture": "matryoshka_batchtopk"}
    (folder / "cfg.json").write_text(json.dumps(config))
    return tensors


@given(d=st.integers(1, 6), width=st.integers(1, 6), seed=st.integers(0, 999))
def test_study_format_follows_its_formula(tmp_path, d, width, seed):
    t = write_study_folder(tmp_path, d, width, seed)
    states = states_around(t["b_dec"])
    preactivations = (states - t["b_dec"]) @ t["w_enc"] + t["b_enc"]
    codes = preactivations * (preactivations > t["threshold"])
    sae = load_sae(tmp_path)
    assert_allclose(sae.encode(states).toarray(), codes, atol=1e-4)
    assert_allclose(sae.decode(sae.encode(states)), codes @ t["w_dec"] + t["b_dec"], atol=1e-3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"architecture": "gated"}, "architecture `gated`"),
        ({"threshold": 0.5027}, "0.5027 in cfg.json and 0.551934"),
        ({"dict_size": 2 * WIDTH}, "w_enc has shape"),
    ],
)
def test_study_configuration_must_fit_its_weights(tmp_path, change, message):
    write_study_folder(tmp_path)
    edit_json(tmp_path / "cfg.json", **change)
    with pytest.raises(Refusal, match=message):
        load_sae(tmp_path)


def assert_as_the_library(folder):
    expected = json.loads((folder / "expected.json").read_text())
    sae = load_sae(folder)
    codes = sae.encode(np.float32(expected["states"]))
    assert 0 < codes.nnz < np.prod(codes.shape)
    assert_allclose(codes.toarray(), expected["codes"], rtol=1e-4, atol=1e-4)
    assert_allclose(sae.decode(codes), expected["reconstruction"], rtol=1e-4, atol=1e-3)


def copy_of(name, folder):
    shutil.copytree(FIXTURES / name, folder, dirs_exist_ok=True)
    return torch.load(folder / "ae.pt", weights_only=True)


@pytest.mark.parametrize("name", CLASSES)
def test_matches_dictionary_learning(name):
    assert_as_the_library(FIXTURES / name)


def test_topk_without_buffers_takes_k_from_the_configuration(tmp_path):
    state = copy_of("AutoEncoderTopK", tmp_path)
    del state["k"], state["threshold"]
    torch.save(state, tmp_path / "ae.pt")
    assert_as_the_library(tmp_path)


def test_gated_is_refused():
    with pytest.raises(Refusal, match="`GatedAutoEncoder` is not supported"):
        load_sae(FIXTURES / "GatedAutoEncoder")


def test_the_class_is_never_guessed(tmp_path):
    copy_of("BatchTopKSAE", tmp_path)
    (tmp_path / "config.json").unlink()
    with pytest.raises(Refusal, match="which class saved it"):
        load_sae(tmp_path)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("BatchTopKSAE", {"threshold": torch.tensor(-1.0)}, "no threshold yet"),
        ("AutoEncoderTopK", {"k": torch.tensor(4)}, "k is 3 in config.json and 4"),
        ("AutoEncoder", {"step": 100}, "not a state dict"),
    ],
)
def test_unusable_state_dicts_are_refused(tmp_path, name, change, message):
    torch.save(copy_of(name, tmp_path) | change, tmp_path / "ae.pt")
    with pytest.raises(Refusal, match=message):
        load_sae(tmp_path)


def test_a_pickled_object_is_refused_and_never_built(tmp_path):
    class Marker:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    torch.save(copy_of("AutoEncoder", tmp_path) | {"extra": Marker()}, tmp_path / "ae.pt")
    with pytest.raises(Refusal, match="pickle of more than tensors"):
        load_sae(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("kept", [0, 1, 30, 1000, -10])
def test_a_truncated_state_dict_is_refused(tmp_path, kept):
    copy_of("AutoEncoder", tmp_path)
    path = tmp_path / "ae.pt"
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(Refusal, match="ae.pt.* again"):
        load_sae(tmp_path)
