"""Faster matrix products on a CPU: weights that are laid out once for oneDNN, and not at every call."""

from typing import Any

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from mapdiff.runtime.memory import trim_heap

LEAST_PACKED = 2**18  # weights; below that, oneDNN takes longer to set up a product than it saves


class PackedLinear(torch.nn.Module):
    """`nn.Linear` with a prepacked weight, which is much faster on small batches."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.weight = weight
        self.bias = bias

    def forward(self, x: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(x, self.weight, self.bias, "none", [], "")


def has_bfloat16_products() -> bool:
    """Whether the processor multiplies bfloat16 itself. Elsewhere that is slower than float32."""
    return bool(torch.cpu._is_avx512_bf16_supported())


def prepack(*models: torch.nn.Module) -> None:
    """Replace the linear layers that oneDNN can speed up. Weights that the models share stay shared."""
    packed_at: dict[int, Tensor] = {}  # by the address of the original
    for model in models:
        _prepack(model, packed_at)
    trim_heap()


def _prepack(module: torch.nn.Module, packed_at: dict[int, Tensor]) -> None:
    child: Any
    for name, child in module.named_children():
        if type(child) in (torch.nn.Linear, Conv1D) and _is_packable(child.weight):
            weight = child.weight.detach()
            if weight.data_ptr() not in packed_at:
                by_output = weight.T.contiguous() if type(child) is Conv1D else weight
                packed_at[weight.data_ptr()] = torch.ops.mkldnn._reorder_linear_weight(by_output, None)
            setattr(module, name, PackedLinear(packed_at[weight.data_ptr()], child.bias))
        elif not hasattr(child, "base_layer"):  # peft's layers may read their base layer's weight
            _prepack(child, packed_at)


def _is_packable(weight: Tensor) -> bool:
    if not (weight.is_cpu and weight.numel() >= LEAST_PACKED and torch.backends.mkldnn.is_available()):
        return False
    return weight.dtype == torch.float32 or (weight.dtype == torch.bfloat16 and has_bfloat16_products())
