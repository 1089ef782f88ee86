"""Loading a checkpoint's weights onto a device."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from mapdiff.models.adapter import adapt, prove
from mapdiff.models.checkpoint import blocks_of
from mapdiff.models.lora import simplify_loras
from mapdiff.plan.schema import Checkpoints
from mapdiff.plan.section import Source
from mapdiff.progress import console
from mapdiff.runtime import hub
from mapdiff.runtime.cuda import choose_device
from mapdiff.runtime.hub import ADAPTER_CONFIG
from mapdiff.runtime.memory import fitting, onto
from mapdiff.runtime.pretrained import language_model
from mapdiff.runtime.products import prepack

NEVER = 20  # nats


def load_model(settings: Checkpoints, which: str, base: Path, merged: bool = False, pre: Any = None) -> Any:
    """Load "pre" or "post".

    A LoRA is merged only if `merged`, as bfloat16 would round small updates away; else it shares the weights
    of the loaded `pre`.
    """
    source: Source = getattr(settings, which)
    device = choose_device(settings.device)
    folder = hub.fetch(source, base)
    name = hub.name_of(source)
    if (folder / ADAPTER_CONFIG).is_file():
        return _adapted(settings, source, base, device, merged, pre)
    return onto(language_model(folder, source, settings.dtype), device, name)


def speed_up(*models: Any) -> None:
    for model in models:
        simplify_loras(model)
    prepack(*models)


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


def differing_blocks(pre: Any, post: Any) -> range:
    """From the first block to the last in which post has weights of its own; all, if it has any elsewhere."""

    def own_weights(module: torch.nn.Module) -> set[int]:
        return {weight.data_ptr() for weight in module.parameters()} - of_pre

    of_pre = {weight.data_ptr() for weight in pre.parameters()}
    blocks = blocks_of(post)
    differing = [number for number, block in enumerate(blocks) if own_weights(block)]
    if not differing or own_weights(post) != own_weights(blocks) or len(blocks) != len(blocks_of(pre)):
        return range(len(blocks))
    return range(differing[0], differing[-1] + 1)
