"""Loading a checkpoint's weights onto a device."""

from pathlib import Path
from typing import Any

import torch

from mapdiff.models.adapter import adapt, prove
from mapdiff.plan.schema import Checkpoints
from mapdiff.plan.section import Source
from mapdiff.progress import console
from mapdiff.runtime import hub
from mapdiff.runtime.cuda import choose_device
from mapdiff.runtime.hub import ADAPTER_CONFIG
from mapdiff.runtime.memory import fitting, onto
from mapdiff.runtime.pretrained import language_model


def load_model(
    settings: Checkpoints, which: str, base: Path, merged: bool = False, pre: Any = None, plain: bool = False
) -> Any:
    """Load "pre" or "post". Float32 weights on a CPU are prepacked, unless `plain`.

    A LoRA is merged only if `merged`, as bfloat16 would round small updates away; else it shares the weights
    of the loaded `pre`.
    """
    source: Source = getattr(settings, which)
    device, folder, name = choose_device(settings.device), hub.fetch(source, base), hub.name_of(source)
    if (folder / ADAPTER_CONFIG).is_file():
        model = _adapted(settings, source, base, device, merged, pre)
    else:
        model = onto(language_model(folder, source, settings.dtype), device, name)
    if device == "cpu" and settings.dtype == "float32" and torch.backends.mkldnn.is_available() and not plain:
        _prepack(model)
    return model


def _adapted(settings: Checkpoints, source: Source, base: Path, device: str, merged: bool, pre: Any) -> Any:
    folder, name = hub.fetch(source, base), hub.name_of(source)
    # A fresh copy of pre, since loading some adapters overwrites base weights.
    adapted = adapt(language_model(hub.fetch(settings.pre, base), settings.pre, settings.dtype), folder, name)
    if pre is not None and not merged:
        fitting(lambda: _share(adapted.get_base_model(), pre), name)
    onto(adapted, device, name)
    console.print(f"  {fitting(lambda: prove(adapted, folder, name), name)}")
    return (fitting(adapted.merge_and_unload, name) if merged else adapted.get_base_model()).eval()


def _share(post: Any, pre: Any) -> None:
    """Point `post`'s parameters at `pre`'s wherever they are bit-identical, to save memory."""
    held = dict(pre.named_parameters())
    for name, weight in post.named_parameters():
        twin = held.get(name.replace(".base_layer", ""))
        if twin is not None and twin.dtype == weight.dtype and torch.equal(twin, weight.to(twin.device)):
            weight.data = twin.data


class PackedLinear(torch.nn.Module):
    """`nn.Linear` with its weight prepacked for oneDNN, which is much faster on small batches."""

    def __init__(self, linear: torch.nn.Linear) -> None:
        super().__init__()
        self.weight = torch.ops.mkldnn._reorder_linear_weight(linear.weight.detach(), None)
        self.bias = linear.bias

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.ops.mkldnn._linear_pointwise(x, self.weight, self.bias, "none", [], "")


def _prepack(module: torch.nn.Module) -> None:
    for name, child in module.named_children():
        if type(child) is torch.nn.Linear:
            setattr(module, name, PackedLinear(child))
        elif not getattr(child, "lora_variant", None):  # DoRA and its like read the weights themselves
            _prepack(child)
