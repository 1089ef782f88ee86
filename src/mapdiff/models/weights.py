"""Loading a checkpoint's weights onto a device."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from mapdiff.models.adapter import adapt, is_plain_lora, prove
from mapdiff.plan.schema import Checkpoints
from mapdiff.plan.section import Source
from mapdiff.progress import console
from mapdiff.runtime import hub
from mapdiff.runtime.cuda import choose_device
from mapdiff.runtime.hub import ADAPTER_CONFIG
from mapdiff.runtime.memory import fitting, onto
from mapdiff.runtime.pretrained import language_model

NEVER = 20  # nats


def load_model(
    settings: Checkpoints, which: str, base: Path, merged: bool = False, pre: Any = None, plain: bool = False
) -> Any:
    """Load "pre" or "post". Float32 weights on a CPU are prepacked, unless `plain`.

    A LoRA is merged only if `merged`, as bfloat16 would round small updates away; else it shares the weights
    of the loaded `pre`.
    """
    source: Source = getattr(settings, which)
    device = choose_device(settings.device)
    folder = hub.fetch(source, base)
    name = hub.name_of(source)
    if (folder / ADAPTER_CONFIG).is_file():
        model = _adapted(settings, source, base, device, merged, pre)
    else:
        model = onto(language_model(folder, source, settings.dtype), device, name)
    if device == "cpu" and settings.dtype == "float32" and torch.backends.mkldnn.is_available() and not plain:
        _prepack(model)
    return model


def _adapted(settings: Checkpoints, source: Source, base: Path, device: str, merged: bool, pre: Any) -> Any:
    folder = hub.fetch(source, base)
    name = hub.name_of(source)
    # A fresh copy of pre, since loading some adapters overwrites base weights.
    adapted = adapt(language_model(hub.fetch(settings.pre, base), settings.pre, settings.dtype), folder, name)
    if pre is not None and not merged:
        fitting(lambda: _share(adapted.get_base_model(), pre), name)
    onto(adapted, device, name)
    console.print(f"  {fitting(lambda: prove(adapted, folder, name), name)}")
    return (fitting(adapted.merge_and_unload, name) if merged else adapted.get_base_model()).eval()


def share_vocabulary(models: Sequence[Any]) -> None:
    """Let a model with fewer tokens read the other's answers. It takes a token that it lacks for its last."""
    sizes = [model.config.get_text_config().vocab_size for model in models]
    for model, size in zip(models, sizes, strict=True):
        if (lacking := max(sizes) - size) > 0:
            model.get_input_embeddings().register_forward_pre_hook(partial(_known_ids, last=size - 1))
            model.get_output_embeddings().register_forward_hook(partial(_padded_logits, lacking=lacking))


def _known_ids(_embeddings: Any, given: tuple[torch.Tensor, ...], last: int) -> tuple[torch.Tensor]:
    return (given[0].clamp(max=last),)


def _padded_logits(_head: Any, _given: Any, logits: torch.Tensor, lacking: int) -> torch.Tensor:
    """Far enough below the rest never to be drawn, and finite, since a loss may be taken on them."""
    lowest = logits.amin(-1, keepdim=True) - NEVER
    return torch.cat([logits, lowest.expand(*logits.shape[:-1], lacking)], -1)


def _share(post: Any, pre: Any) -> None:
    """Point `post`'s parameters at `pre`'s wherever they are bit-identical, to save memory."""
    held = dict(pre.named_parameters())
    for name, weight in post.named_parameters():
        twin = held.get(name.replace(".base_layer", ""))
        if (
            twin is not None
            and (twin.dtype, twin.shape) == (weight.dtype, weight.shape)
            and torch.equal(twin, weight.to(twin.device))
        ):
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
        elif not hasattr(child, "base_layer") or is_plain_lora(child):  # the others read the weights
            _prepack(child)
