"""SAEs in the layouts of Gemma Scope, Llama Scope, Qwen Scope and sparsify, with each one's own encoder.

SAELens loads the first three only from the hub, at no pinned revision, and it drops sparsify's centring.
"""

import math
import re
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from mapdiff.errors import Refusal
from mapdiff.files import read_json_object
from mapdiff.saes.tensors import (
    COPY_AGAIN,
    SUPPORTED,
    check_k,
    check_tensors,
    fold,
    read_safetensors,
    read_state_dict,
)
from mapdiff.stats.arrays import Array
from mapdiff.stats.sae import Sae

LINEAR_ENCODER = {"encoder.weight": "Fd", "encoder.bias": "F"}


def gemma_scope(path: Path) -> Sae:
    """JumpReLU on the raw state. The first suite is `params.npz`, and the second `params.safetensors`."""
    saved = _read_npz(path) if path.suffix == ".npz" else read_safetensors(path)
    tensors = {name.lower(): tensor for name, tensor in saved.items()}
    if np.allclose(tensors.get("scaling_factor", 1), 1):
        tensors.pop("scaling_factor", None)
    check_tensors(path, tensors, {"w_enc": "dF", "b_enc": "F", "w_dec": "Fd", "b_dec": "d", "threshold": "F"})
    encoder = tensors["w_enc"].T
    bias = tensors["b_enc"]
    decoder = tensors["w_dec"]
    return fold(encoder, bias, decoder, tensors["b_dec"], centre=None, threshold=tensors["threshold"])


def _read_npz(path: Path) -> dict[str, Array]:
    try:
        with np.load(path, allow_pickle=False) as file:
            return {name: file[name].astype(np.float32, copy=False) for name in file}
    except (OSError, ValueError, EOFError, TypeError, zipfile.BadZipFile) as error:
        raise Refusal(f"{path} is not a complete file of NumPy arrays ({error}). {COPY_AGAIN}") from error


def llama_scope(path: Path) -> Sae:
    """JumpReLU on states scaled to a mean norm of √d, gated on the activation times its decoder's norm."""
    where = path.parents[1] / "hyperparams.json"
    config = read_json_object(where)
    tensors = read_safetensors(path)
    needs = {"act_fn": "jumprelu", "norm_activation": "dataset-wise", "use_glu_encoder": False}
    _require(where, config, needs | {"hook_point_out": config.get("hook_point_in")})
    layout = LINEAR_ENCODER | {"decoder.weight": "dF", "decoder.bias": "d"}
    check_tensors(path, tensors, layout, {"d": config.get("d_model"), "F": config.get("d_sae")})
    encoder, bias, decoder, centre = (tensors[name] for name in layout)
    try:
        scale = math.sqrt(len(centre)) / config["dataset_average_activation_norm"]["in"]
        threshold = np.full(len(bias), config["jump_relu_threshold"] * scale)
    except (KeyError, TypeError, ZeroDivisionError):
        raise Refusal(f"{where} lacks the states' average norm or the threshold. {COPY_AGAIN}") from None
    if config.get("sparsity_include_decoder_norm", True):
        threshold /= np.linalg.norm(decoder, axis=0).clip(1e-8)
    centred = centre / scale if config.get("apply_decoder_bias_to_pre_encoder") else None
    return fold(encoder * scale, bias, decoder.T / scale, centre / scale, centre=centred, threshold=threshold)


def qwen_scope(path: Path) -> Sae:
    """TopK on the raw state. k is in `config.json`, or in the repository's name as `L0_50`."""
    tensors = read_state_dict(path)
    where = path.with_name("config.json")
    check_tensors(path, tensors, {"W_enc": "Fd", "b_enc": "F", "W_dec": "dF", "b_dec": "d"})
    config = read_json_object(where) if where.is_file() else {}
    named = [int(k) for k in re.findall(r"-L0_(\d+)", str(path.absolute()))]
    if (k := config.get("k", config.get("top_k", named[-1] if named else None))) is None:
        raise Refusal(
            f'{path} does not say how many features fire. Write {{"k": 50}}, with its k, as {where}.'
        )
    top_k = check_k(where, k, len(tensors["b_enc"]))
    return fold(
        tensors["W_enc"], tensors["b_enc"], tensors["W_dec"].T, tensors["b_dec"], centre=None, top_k=top_k
    )


def sparsify(path: Path) -> Sae:
    """TopK on the state less the decoder's bias."""
    where = path.with_name("cfg.json")
    config = read_json_object(where)
    tensors = read_safetensors(path)
    _require(
        where, config, {"activation": "topk", "transcode": False, "skip_connection": False, "signed": False}
    )
    layout = LINEAR_ENCODER | {"W_dec": "Fd", "b_dec": "d"}
    check_tensors(path, tensors, layout, {"d": config.get("d_in"), "F": config.get("num_latents") or None})
    encoder, bias, decoder, centre = (tensors[name] for name in layout)
    return fold(
        encoder, bias, decoder, centre, centre=centre, top_k=check_k(where, config.get("k"), len(bias))
    )


def _require(path: Path, config: dict[str, Any], values: dict[str, Any]) -> None:
    for key, value in values.items():
        if config.get(key, value) != value:
            raise Refusal(f"{path}: {key} is {config[key]!r}, and only {value!r} is supported. {SUPPORTED}")
