"""Published suites of SAEs: against SAELens's loaders, or the library's own formula where those differ."""

import json

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file

from mapdiff.errors import Refusal
from mapdiff.runtime import hub
from mapdiff.saes.formats import load_sae, sae_files

D, F = 8, 24
RNG = np.random.default_rng(0)
ENCODER, DECODER = RNG.normal(size=(2, F, D)).astype(np.float32)
BIAS, CENTRE = RNG.normal(size=F).astype(np.float32), 5 * RNG.normal(size=D).astype(np.float32)
THRESHOLD, X = np.linspace(0.5, 2, F, dtype=np.float32), 3 * RNG.normal(size=(50, D)).astype(np.float32)
LINEAR = {"encoder.weight": ENCODER, "encoder.bias": BIAS}
GEMMA = {"W_enc": ENCODER.T, "b_enc": BIAS, "W_dec": DECODER, "b_dec": CENTRE, "threshold": THRESHOLD}
LLAMA = {"d_model": D, "d_sae": F, "jump_relu_threshold": 1.5, "hook_point_in": "blocks.2.hook_resid_post"}
LLAMA |= {"dataset_average_activation_norm": {"in": 7.0, "out": 7.0}}


def write(folder, files):
    for name, content in files.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        if path.suffix == ".json":
            path.write_text(json.dumps(content))
            continue
        arrays = {key: np.ascontiguousarray(array) for key, array in content.items()}
        if path.suffix == ".npz":
            np.savez(path, **arrays)
        elif path.suffix == ".pt":
            torch.save({key: torch.tensor(array) for key, array in arrays.items()}, path)
        else:
            save_file(arrays, path)
    return folder


def qwen(*layers):
    tensors = {"W_enc": ENCODER, "b_enc": BIAS, "W_dec": DECODER.T, "b_dec": CENTRE}
    return {f"layer{layer}.sae.pt": tensors for layer in layers}


def sparsify(**config):
    tensors = LINEAR | {"W_dec": DECODER, "b_dec": CENTRE}
    return {"cfg.json": {"d_in": D, "k": 4, "normalize_decoder": True} | config, "sae.safetensors": tensors}


def llama(**config):
    tensors = LINEAR | {"decoder.weight": DECODER.T, "decoder.bias": CENTRE}
    return {"hyperparams.json": LLAMA | config, "checkpoints/final.safetensors": tensors}


def top(values, k):
    return values.clip(0) * (values >= np.sort(values)[:, [-k]])


RAW = X @ ENCODER.T + BIAS
SUITES = {
    "gemma-scope-2b-pt-res/layer_2/width_16k": ({"params.npz": GEMMA}, RAW * (RAW > THRESHOLD)),
    "gemma-scope-2-1b-pt/resid_post/layer_2_width_16k": (
        {"params.safetensors": {key.lower(): own for key, own in GEMMA.items()}},
        RAW * (RAW > THRESHOLD),
    ),
    "SAE-Res-Qwen3-1.7B-Base-W32K-L0_5": (qwen(1, 2), top(RAW, 5)),
    "sae-pythia/layers.2": (sparsify(), top((X - CENTRE) @ ENCODER.T + BIAS, 4)),
}


@pytest.mark.parametrize("name", SUITES)
def test_a_suites_codes_are_its_librarys_and_only_its_own_layer_is_taken(tmp_path, name):
    files, codes = SUITES[name]
    sae = load_sae(folder := write(tmp_path / name, files), 2)
    np.testing.assert_allclose(sae.encode(X).toarray(), codes, atol=1e-3)
    np.testing.assert_allclose(sae.decode(sae.encode(X)), codes @ DECODER + CENTRE, atol=1e-2)
    assert set(hub.local_sae_files(folder, 2)) == set(files) - {"layer1.sae.pt"}
    with pytest.raises(Refusal, match="trained on layers.2|holds no SAE"):
        load_sae(folder, 3)


def test_llama_scopes_codes_are_those_of_saelens(tmp_path, monkeypatch):
    from sae_lens.loading import pretrained_sae_loaders as loaders

    folder = write(tmp_path / "sae", llama())
    at = lambda repo_id, filename, subfolder="", **_: str(tmp_path / subfolder / filename)  # noqa: E731
    monkeypatch.setattr(loaders, "hf_hub_download", at)
    _, theirs, _ = loaders.llama_scope_sae_huggingface_loader(
        "repo", "sae", cfg_overrides={"dtype": "float32"}
    )
    scale, theirs = D**0.5 / 7, {name: tensor.numpy() for name, tensor in theirs.items()}
    before = scale * X @ theirs["W_enc"] + theirs["b_enc"]
    codes, sae = before * (before > theirs["threshold"]), load_sae(folder, 2)
    np.testing.assert_allclose(sae.encode(X).toarray(), codes, atol=1e-3)
    np.testing.assert_allclose(sae.decode(sae.encode(X)), (codes @ DECODER + CENTRE) / scale, atol=1e-2)


@pytest.mark.parametrize(
    ("name", "files", "layer", "cause"),
    [
        ("gemma-scope-2b-pt-mlp/layer_2", {"params.npz": GEMMA}, 2, "trained on mlp"),
        ("layers.2.mlp", sparsify(), 2, "trained on layers.2.mlp"),
        ("sae", llama(hook_point_in="blocks.2.hook_attn_out"), 2, "hook_attn_out"),
        ("sae", llama(act_fn="topk"), 2, "act_fn is 'topk'"),
        ("sae", sparsify(transcode=True), None, "transcode is True"),
        ("sae", qwen(1, 2), None, "each of 2 layers"),
        ("sae", qwen(2), 2, "how many features fire"),
    ],
)
def test_an_sae_of_another_place_or_kind_is_refused(tmp_path, name, files, layer, cause):
    with pytest.raises(Refusal, match=cause):
        load_sae(write(tmp_path / name, files), layer)


def test_a_blocks_input_is_the_output_of_the_one_before(tmp_path):
    for name, content in sae_files(load_sae(write(tmp_path / "first", sparsify()))).items():
        (tmp_path / name).write_bytes(content)
    config = json.loads((tmp_path / "cfg.json").read_text())
    write(tmp_path, {"cfg.json": config | {"metadata": {"hook_name": "blocks.3.hook_resid_pre"}}})
    assert load_sae(tmp_path, 2).top_k == 4
    with pytest.raises(Refusal, match="blocks.3.hook_resid_pre.*block 3"):
        load_sae(tmp_path, 3)
    (tmp_path / "cfg.json").write_text("[" * 100_000)
    with pytest.raises(Refusal, match="cannot be read as JSON"):
        load_sae(tmp_path)
