"""A LoRA's layer without peft's bookkeeping, which takes longer than a GPU does for the products."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from mapdiff.models.adapter import is_plain_lora


class LoraLinear(torch.nn.Module):
    """base(x) + scale × B A x. As in peft, the sum is taken in the adapter's precision."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        scale = layer.scaling["default"]
        b = layer.lora_B["default"]
        self.base = layer.base_layer
        self._a = layer.lora_A["default"].weight.detach()
        self._scaled_b = scale * b.weight.detach()
        self._scaled_bias = None if b.bias is None else scale * b.bias.detach()

    def forward(self, x: Tensor) -> Tensor:
        output = self.base(x)
        update = linear(linear(x.to(self._a.dtype), self._a), self._scaled_b, self._scaled_bias)
        return (output + update).to(output.dtype)


def simplify_loras(module: torch.nn.Module) -> None:
    for name, child in module.named_children():
        if not hasattr(child, "base_layer"):
            simplify_loras(child)
        elif is_plain_lora(child):
            setattr(module, name, LoraLinear(child))
