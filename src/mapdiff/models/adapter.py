"""Loading a LoRA adapter, and checking that it is applied as its files specify."""

import json
import math
import re
import warnings
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file

from mapdiff.errors import Refusal
from mapdiff.runtime.hub import ADAPTER_CONFIG, ADAPTER_WEIGHTS

PROBE_TOKENS = 8
TOLERANCE = 0.02  # bfloat16 rounds a layer's output by up to 0.4%


def adapt(model: Any, folder: Path, name: str) -> Any:
    """Wrap `model`, in place, with the LoRA in `folder`. Refuses one that does not fit or is all zeros."""
    from peft import PeftModel, get_peft_model_state_dict

    path = folder / ADAPTER_WEIGHTS
    if not path.is_file():
        raise Refusal(f"{name} has no {path.name}. Save the adapter as safetensors.")
    try:
        with warnings.catch_warnings(action="ignore"):  # PEFT only warns of what is refused below
            adapted = PeftModel.from_pretrained(model, str(folder), torch_device="cpu")
    except SafetensorError as error:
        raise Refusal(f"{path} cannot be read ({error}). If it was cut short, copy it again.") from error
    except (ValueError, RuntimeError, KeyError, TypeError) as error:
        raise Refusal(f"The adapter {name} does not fit pre: {error}") from error
    if (kind := adapted.active_peft_config.peft_type.value) != "LORA":
        raise Refusal(f"{name} is a {kind} adapter. Give post as a LoRA adapter or as full weights.")
    loaded = get_peft_model_state_dict(adapted, save_embedding_layers=False)
    with safe_open(path, framework="pt") as file:
        unmatched = sorted(key for key in set(file.keys()) ^ set(loaded) if "lora_" in key)
    if unmatched:
        raise Refusal(
            f"The adapter {name} does not fit pre: {len(unmatched)} weights have no counterpart, "
            f"such as {unmatched[0]}. Give the model that it was trained on as pre."
        )
    if not any(_changes_something(key, loaded) for key in loaded):
        raise Refusal(f"The adapter {name} is all zeros, so the checkpoints are identical.")
    return adapted


def _changes_something(key: str, weights: dict[str, torch.Tensor]) -> bool:
    """Whether this weight's update B A can be nonzero. An untrained LoRA has one factor at zero."""
    factors = (re.sub(r"(lora_(?:embedding_)?)[AB]", rf"\g<1>{factor}", key) for factor in "AB")
    return all(weights[factor].any() for factor in factors)


@torch.no_grad()
def prove(adapted: Any, folder: Path, name: str) -> str:
    """Check on a probe that the logits change and each layer adds `scale · B A x`. Returns a summary."""
    config, saved = json.loads((folder / ADAPTER_CONFIG).read_bytes()), load_file(folder / ADAPTER_WEIGHTS)
    model, inputs = adapted.get_base_model(), {}
    ids = torch.arange(PROBE_TOKENS, device=model.device)[None]
    with ExitStack() as hooks:
        for key, layer in adapted.named_modules():
            # DoRA also rescales the weights, so the formula does not hold for it.
            if f"{key}.lora_A.weight" in saved and not config.get("use_dora"):
                note = lambda layer, given, key=key: inputs.update({key: (layer, given[0])})  # noqa: E731
                hooks.enter_context(layer.register_forward_pre_hook(note))
        post = model(input_ids=ids, use_cache=False).logits.float()
    with adapted.disable_adapter():
        pre = model(input_ids=ids, use_cache=False).logits.float()
    if torch.equal(pre, post):
        raise Refusal(
            f"The adapter {name} does not change the model's output, so the checkpoints are identical. "
            'If its update is too small for bfloat16, set dtype = "float32".'
        )
    for key, (layer, x) in inputs.items():
        a, b = (saved[f"{key}.lora_{factor}.weight"].to(x.device, torch.float32) for factor in "AB")
        bias = saved.get(f"{key}.lora_B.bias", torch.zeros(1)).to(b)
        wanted = _scale(config, key, len(a)) * (x.float() @ a.T @ b.T + bias)
        # Zero the base layer's output, so that its rounding error cannot hide a small update.
        with layer.base_layer.register_forward_hook(lambda _layer, _given, output: torch.zeros_like(output)):
            added = layer(x).float()
        if (added - wanted).norm() > TOLERANCE * wanted.norm():
            raise Refusal(
                f"The adapter {name} is not applied as its files say: {key} adds an update of length "
                f"{added.norm():.3g}, and scale × B A x has {wanted.norm():.3g}. Install the peft of "
                "requirements.txt, or merge the adapter and give post as full weights."
            )
    moved = (post - pre).norm() / pre.norm()
    return (
        f"the adapter adds scale × B A x in {len(inputs)} layers, and moves a probe's logits by {moved:.2%}"
    )


def _scale(config: dict[str, Any], key: str, rank: int) -> float:
    patterns, module = config.get("alpha_pattern") or {}, key.removeprefix("base_model.model.")
    own = (alpha for pattern, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", module))
    return next(own, config["lora_alpha"]) / (math.sqrt(rank) if config.get("use_rslora") else rank)
