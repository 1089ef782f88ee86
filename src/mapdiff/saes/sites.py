"""Where in a model an SAE was trained, as far as its files and their path say."""

import re
from pathlib import Path
from typing import Any

from mapdiff.files import read_json_object

# Each library's name for a block's output, with the block's number.
OUTPUT = re.compile(
    r"(?:.*\.)?(?:blocks|layers|h)\.(\d+)(?:\.hook_resid_post|\.output)?|resid_post_layer_(\d+)"
)
INPUT = re.compile(r"blocks\.(\d+)\.hook_resid_pre")
GEMMA_SITE = re.compile(
    r"gemma-scope[^/]*-(mlp|att|transcoders)\b|/(mlp_out|attn_out|transcoder|clt|embedding)(?:_all)?/"
)


def stated_site(weights: Path) -> str | None:
    """The name of the hook at which the SAE in the file `weights` was trained, if it is stated."""
    folder = weights.parent
    match weights.name:
        case "sae_weights.safetensors":
            config = _config(folder / "cfg.json")
            named = config | table_in(config, "metadata")
            return named.get("hook_name") or named.get("hook_point")
        case "ae.pt":
            trainer = table_in(_config(folder / "config.json"), "trainer")
            site = str(trainer.get("submodule_name"))
            return site if re.fullmatch(r"(resid_post|mlp|attn)\w*_\d+", site) else None
        case "final.safetensors":
            return _config(folder.parent / "hyperparams.json").get("hook_point_in")
        case "sae.safetensors":
            return folder.name if re.search(r"\b(layers|h)\.\d+|^embed", folder.name) else None
        case "params.npz" | "params.safetensors":
            return _config(folder / "config.json").get("hf_hook_point_in") or _gemma_site(weights)
    qwen_name = re.fullmatch(r"layer(\d+)\.sae\.pt", weights.name)
    return f"layers.{qwen_name[1]}" if qwen_name else None


def _gemma_site(weights: Path) -> str | None:
    """Gemma Scope 1 states the site only in its path."""
    path = weights.absolute().as_posix()
    if other_site := GEMMA_SITE.search(path):
        return other_site[1] or other_site[2]
    layers = re.findall(r"/layer_(\d+)", path)
    return f"layers.{layers[-1]}" if layers else None


def is_output_of(site: str, layer: int) -> bool:
    if block_input := INPUT.fullmatch(site):
        return int(block_input[1]) == layer + 1
    return bool((block_output := OUTPUT.fullmatch(site)) and int(block_output[1] or block_output[2]) == layer)


def _config(path: Path) -> dict[str, Any]:
    return read_json_object(path) if path.is_file() else {}


def table_in(config: dict[str, Any], key: str) -> dict[str, Any]:
    return config[key] if isinstance(config.get(key), dict) else {}
