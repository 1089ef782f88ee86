"""Prefix sharing: skip linear layers and MLPs for tokens that repeat across a batch.

A token's state depends only on the tokens up to it, its *history*. Common openings, draws and, up to the
edited block, conditions with the same answer so far share histories; all padding counts as one.
Attention still runs on the whole batch, so the model's own masks and positions apply.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from mapdiff.models.lora import LoraLinear
from mapdiff.models.steering import with_states
from mapdiff.runtime.products import PackedLinear
from mapdiff.stats.arrays import Array

LEAST_SAVED = 0.1  # a smaller share of repeated tokens does not pay for the copying
PADDING = -1
LINEAR_LAYERS = (torch.nn.Linear, Conv1D, PackedLinear, LoraLinear)


def histories(starts: Iterable[int], sequences: Iterable[Sequence[int]], real: Array) -> Array:
    """History ids [n, t], equal where `starts` and the tokens so far are equal. `real` masks padding."""
    known: dict[tuple[int, int], int] = {}
    in_order = []
    for start, sequence in zip(starts, sequences, strict=True):
        history = -1 - start
        for token in sequence:
            history = known.setdefault((history, token), len(known))
            in_order.append(history)
    numbers = np.full(real.shape, PADDING)
    numbers[real] = in_order
    return numbers


def tokenwise(modules: Iterable[torch.nn.Module]) -> list[torch.nn.Module]:
    """The outermost position-wise modules within these: MLPs and linear layers."""
    parts = []
    for module in modules:
        for name, child in module.named_children():
            is_tokenwise = name == "mlp" or isinstance(child, LINEAR_LAYERS)
            parts += [child] if is_tokenwise else tokenwise([child])
    return parts


@contextmanager
def once_each(modules: Sequence[torch.nn.Module], history: Array, device: torch.device) -> Iterator[None]:
    """Hook `modules` to compute one token for each distinct `history` [n, t], and copy it to the rest."""
    _, first, copies = np.unique(history.ravel(), return_index=True, return_inverse=True)
    if not modules or len(first) >= (1 - LEAST_SAVED) * history.size:
        yield
        return
    chosen, spread = (torch.as_tensor(index, device=device) for index in (first, copies))
    narrowed: set[torch.nn.Module] = set()

    def narrow(module: torch.nn.Module, given: tuple[Tensor, ...], named: dict[str, Any]) -> Any:
        # Some MLPs also take the residual.
        if len(given) > 1 or named or given[0].shape[:-1] != history.shape:
            return None
        narrowed.add(module)
        return (given[0].flatten(0, 1).index_select(0, chosen)[None],), named

    def widen(module: torch.nn.Module, _given: Any, output: Any) -> Any:
        if module not in narrowed:
            return None
        narrowed.remove(module)
        return with_states(
            output,
            lambda states: states.reshape(len(first), -1).index_select(0, spread).view(*history.shape, -1),
        )

    with ExitStack() as hooks:
        for module in modules:
            hooks.enter_context(module.register_forward_pre_hook(narrow, with_kwargs=True))
            hooks.enter_context(module.register_forward_hook(widen))
        yield
