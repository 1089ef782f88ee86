"""Loading a checkpoint's weights onto a device."""

import re
import warnings
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from mapdiff import hub
from mapdiff.errors import Refusal
from mapdiff.models.prompting import ADAPTER_CONFIG, load
from mapdiff.settings.base import Source
from mapdiff.settings.plan import Checkpoints


def choose_device(asked: str) -> str:
    if asked == "cuda" and not torch.cuda.is_available():
        raise Refusal(
            f"The plan asks for CUDA, and torch {torch.__version__} finds none. Install a torch build that "
            'fits the driver (see `nvidia-smi`), or set checkpoints.device = "cpu".'
        )
    return "cuda" if asked != "cpu" and torch.cuda.is_available() else "cpu"


def load_model(settings: Checkpoints, checkpoint: str, base: Path, merged: bool = False) -> Any:
    """With `merged`, an adapter is added into the weights, and so rounded to the plan's dtype."""
    source: Source = getattr(settings, checkpoint)
    folder, device = hub.fetch(source, base), choose_device(settings.device)
    if (folder / ADAPTER_CONFIG).is_file():
        # On its own copy of pre, and unmerged: merging in bfloat16 rounds small updates away.
        adapted = _adapt(_full_weights(settings.pre, base, settings.dtype), folder, source).to(device)
        return (adapted.merge_and_unload() if merged else adapted.get_base_model()).eval()
    model = _full_weights(source, base, settings.dtype).to(device).eval()
    if device == "cpu" and settings.dtype == "float32" and torch.backends.mkldnn.is_available():
        _prepack(model)
    return model


def _full_weights(source: Source, base: Path, dtype: str) -> Any:
    options = {"dtype": getattr(torch, dtype), "use_safetensors": True, "output_loading_info": True}
    model, info = load(
        "AutoModelForCausalLM", hub.fetch(source, base), source, ignore_mismatched_sizes=True, **options
    )
    if missing := sorted([*info["missing_keys"], *(key for key, *_ in info["mismatched_keys"])]):
        raise Refusal(
            f"{source.model} has {len(missing)} missing or misshapen weights, such as {missing[0]}, which "
            "would be left random. Save it again as a complete causal language model."
        )
    return model


def _adapt(model: Any, folder: Path, source: Source) -> Any:
    from peft import PeftModel, get_peft_model_state_dict

    path = folder / "adapter_model.safetensors"
    if not path.is_file():
        raise Refusal(f"{source.model} has no {path.name}. Save the adapter as safetensors.")
    try:
        with warnings.catch_warnings(action="ignore"):  # PEFT only warns of what is refused below
            adapted = PeftModel.from_pretrained(model, str(folder))
    except SafetensorError as error:
        raise Refusal(f"{path} cannot be read ({error}). If it was cut short, copy it again.") from error
    except (ValueError, RuntimeError, KeyError) as error:
        raise Refusal(f"The adapter {source.model} does not fit pre: {error}") from error
    if (kind := adapted.active_peft_config.peft_type.value) != "LORA":
        raise Refusal(f"{source.model} is a {kind} adapter. Give post as a LoRA adapter or as full weights.")
    loaded = get_peft_model_state_dict(adapted, save_embedding_layers=False)
    with safe_open(path, framework="pt") as file:
        unmatched = sorted(key for key in set(file.keys()) ^ set(loaded) if "lora_" in key)
    if unmatched:
        raise Refusal(
            f"The adapter {source.model} does not fit pre: {len(unmatched)} weights have no counterpart, "
            f"such as {unmatched[0]}. Give the model that it was trained on as pre."
        )
    if not any(_changes_something(key, loaded) for key in loaded):
        raise Refusal(f"The adapter {source.model} is all zeros, so the checkpoints are identical.")
    return adapted


def _changes_something(key: str, weights: dict[str, torch.Tensor]) -> bool:
    """A LoRA adds B A, and one of the two starts at zero: B in linear layers, A in embeddings."""
    factors = (re.sub(r"(lora_(?:embedding_)?)[AB]", rf"\g<1>{factor}", key) for factor in "AB")
    return all(weights[factor].any() for factor in factors)


class _PackedLinear(torch.nn.Module):
    """`nn.Linear` with its weight laid out once for oneDNN, which is much faster on small batches."""

    def __init__(self, linear: torch.nn.Linear) -> None:
        super().__init__()
        self.weight = torch.ops.mkldnn._reorder_linear_weight(linear.weight.detach(), None)
        self.bias = linear.bias

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.ops.mkldnn._linear_pointwise(x, self.weight, self.bias, "none", [], "")


def _prepack(model: torch.nn.Module) -> None:
    for module in list(model.modules()):
        for name, child in module.named_children():
            if type(child) is torch.nn.Linear:
                setattr(module, name, _PackedLinear(child))
