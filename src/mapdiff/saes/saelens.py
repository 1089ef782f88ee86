"""SAELens's folder format, read and written without importing SAELens.

Its own loader takes no training checkpoint and ignores a saved input scale. The tests compare codes with it.
"""

import math
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save

from mapdiff.errors import Refusal
from mapdiff.files import json_bytes, read_json_object
from mapdiff.saes.sites import table_in
from mapdiff.saes.tensors import SUPPORTED, check_k, check_tensors, fold, in_rows, unit_decoder
from mapdiff.stats.arrays import Array
from mapdiff.stats.sae import Sae

CONFIG = "cfg.json"
WEIGHTS = "sae_weights.safetensors"
SCALER = "activation_scaler.json"

LAYOUT = {"W_enc": "dF", "b_enc": "F", "W_dec": "Fd", "b_dec": "d"}
# What each architecture adds. SAELens exports BatchTopK as JumpReLU; only its checkpoints keep the name.
THRESHOLDS: dict[str, dict[str, str]] = {
    "standard": {},
    "topk": {},
    "jumprelu": {"threshold": "F"},
    "batchtopk": {"topk_threshold": ""},
    "matryoshka_batchtopk": {"topk_threshold": ""},
}
# TransformerLens cannot centre a model with RMSNorm, and leaves its states as they are even when asked to.
RMS_NORM_MODELS = re.compile(r"llama|gemma|qwen|qwq|mi[sx]tral|smollm|phi-[34]|\byi-|gpt-oss", re.IGNORECASE)


def write(sae: Sae) -> dict[str, bytes]:
    config: dict[str, Any] = {
        "d_in": sae.encoder.shape[1],
        "d_sae": sae.encoder.shape[0],
        "dtype": "float32",
        "device": "cpu",
        "apply_b_dec_to_input": False,
        "normalize_activations": "none",
        "reshape_activations": "none",
        # The version of the format, so that upgrading SAELens does not change a sealed file.
        "metadata": {"sae_lens_version": "6.0.0", "sae_lens_training_version": None},
    }
    tensors = {"W_enc": sae.encoder.T, "b_enc": sae.bias, "W_dec": sae.decoder, "b_dec": sae.decoder_bias}
    if sae.top_k is None:
        config["architecture"] = "jumprelu"
        tensors["threshold"] = sae.threshold
    elif sae.threshold.any():
        raise Refusal("SAELens has no architecture with both a top k and a threshold. Keep one of them.")
    else:
        k = min(int(sae.top_k), len(sae.bias))
        config |= {"architecture": "topk", "k": k, "rescale_acts_by_decoder_norm": False}
    # safetensors writes an array's raw buffer, so a transposed view has to be copied first.
    contiguous = {name: in_rows(tensor) for name, tensor in tensors.items()}
    return {CONFIG: json_bytes(config), WEIGHTS: save(contiguous)}


def read(folder: Path, config: dict[str, Any], tensors: dict[str, Array]) -> Sae:
    architecture, k = _architecture(folder / CONFIG, config)
    scale = _input_scale(folder, config)
    tensors = _in_current_names(tensors)
    sizes = {"d": config.get("d_in"), "F": config.get("d_sae")}
    check_tensors(folder / WEIGHTS, tensors, LAYOUT | THRESHOLDS[architecture], sizes)

    encoder = tensors["W_enc"].T
    bias = tensors["b_enc"]
    decoder = tensors["W_dec"]
    if "topk" in architecture and config.get("rescale_acts_by_decoder_norm", architecture != "topk"):
        encoder, bias, decoder = unit_decoder(encoder, bias, decoder)
    if scale != 1:
        encoder = encoder * scale
        decoder = decoder / scale
    decoder_bias = tensors["b_dec"] / scale
    sae = fold(
        encoder,
        bias,
        decoder,
        decoder_bias,
        centre=decoder_bias if config.get("apply_b_dec_to_input", True) else None,
        threshold=tensors.get("threshold", tensors.get("topk_threshold", 0.0)),
        top_k=check_k(folder / CONFIG, k, len(bias)) if architecture == "topk" else None,
    )
    if _reads_centred_states(config):  # E (x − mean(x)) is (E − the mean of each row) x
        return replace(sae, encoder=sae.encoder - sae.encoder.mean(1, keepdims=True))
    return sae


def _reads_centred_states(config: dict[str, Any]) -> bool:
    """Whether it was trained under `center_writing_weights`, which takes each state's own mean off it."""
    named = config | table_in(config, "metadata")
    model = str(named.get("model_name"))
    # The first GPT-2 SAEs were, and do not say so: SAELens adds the option when it downloads them.
    is_early_gpt2 = "hook_point" in config and model.startswith("gpt2")
    asked = table_in(named, "model_from_pretrained_kwargs").get("center_writing_weights", is_early_gpt2)
    return bool(asked) and not RMS_NORM_MODELS.search(model)


def _architecture(path: Path, config: dict[str, Any]) -> tuple[str, Any]:
    """The architecture's name and its k. Before SAELens 6, TopK was an activation of `standard`."""
    architecture = str(config.get("architecture", "standard"))
    activation = config.get("activation_fn_str", config.get("activation_fn", "relu"))
    if architecture not in THRESHOLDS:
        raise Refusal(f"{path}: the architecture `{architecture}` is not supported. {SUPPORTED}")
    if activation not in ("relu", "topk"):
        raise Refusal(f"{path}: the activation function `{activation}` is not supported. {SUPPORTED}")
    if activation == "topk":
        return "topk", (config.get("activation_fn_kwargs") or config).get("k")
    return architecture, config.get("k")


def _input_scale(folder: Path, config: dict[str, Any]) -> float:
    """The constant that states are multiplied by before they reach the stored weights."""
    mode = config.get("normalize_activations") or "none"
    if mode == "none":
        return 1.0
    if mode in ("layer_norm", "constant_norm_rescale"):
        raise Refusal(
            f"{folder / CONFIG}: normalize_activations is `{mode}`, which scales each input by its own norm. "
            "The encoder is then not affine, and E ΔM D is no sensitivity. Use an SAE trained without it."
        )
    # True is how the first versions spelt it. Training checkpoints keep the constant in a file of its own.
    if mode in ("expected_average_only_in", True) and (folder / SCALER).is_file():
        scale = read_json_object(folder / SCALER).get("scaling_factor")
        if isinstance(scale, int | float) and 0 < scale < math.inf:
            return scale
    raise Refusal(
        f"{folder / CONFIG}: normalize_activations is `{mode}`, and the weights do not include it. Fold it "
        "in with SAELens (`fold_activation_norm_scaling_factor` or `fold_activation_whitening`) and save "
        f"the SAE again. A constant factor can also be given as `scaling_factor` in {SCALER}."
    )


def _in_current_names(tensors: dict[str, Array]) -> dict[str, Array]:
    tensors = dict(tensors)
    if "log_threshold" in tensors:
        tensors["threshold"] = np.exp(tensors.pop("log_threshold"))
    # Early versions saved an unused factor of ones. Any other value stays, and is refused.
    if "scaling_factor" in tensors and np.allclose(tensors["scaling_factor"], 1):
        del tensors["scaling_factor"]
    return tensors
