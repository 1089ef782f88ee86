"""Multiplying each distinct token of a batch once.

A token's state depends only on the text up to it, its *history*. Prompts that open alike share histories, as
do draws and, up to the edited block, conditions whose answers have not yet parted. All padding counts as one.
Attention still runs on the whole batch, so the model's own masks and positions apply.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from mapdiff.maths.arrays import Array
from mapdiff.models.weights import PackedLinear

LEAST_SAVED = 0.1  # a smaller share of repeated tokens does not pay for the copying
PADDING = -1


def histories(starts: Iterable[int], sequences: Iterable[Sequence[int]], real: Array) -> Array:
    """A number for each position of `real` [n, t], equal where the start and the tokens so far are equal."""
    known: dict[tuple[int, int], int] = {}
    found = []
    for start, sequence in zip(starts, sequences, strict=True):
        history = -1 - start
        for token in sequence:
            history = known.setdefault((history, token), len(known))
            found.append(history)
    numbers = np.full(real.shape, PADDING)
    numbers[real] = found
    return numbers


def tokenwise(blocks: Iterable[torch.nn.Module]) -> list[torch.nn.Module]:
    """The parts of the blocks that see one token at a time. An MLP must, since it is given no cache."""
    return [
        module
        for block in blocks
        for name, module in block.named_modules()
        if name == "mlp" or isinstance(module, torch.nn.Linear | PackedLinear | Conv1D)
    ]


@contextmanager
def once_each(modules: Sequence[torch.nn.Module], history: Array, device: torch.device) -> Iterator[None]:
    """The modules compute the first token with each `history` [n, t], and the others get copies."""
    _, first, copies = np.unique(history.ravel(), return_index=True, return_inverse=True)
    chosen, spread = (torch.as_tensor(index, device=device) for index in (first, copies))
    narrowed: set[torch.nn.Module] = set()

    def narrow(module: torch.nn.Module, given: tuple[Tensor, ...], named: dict[str, Any]) -> Any:
        # Some MLPs also take the residual. Inside a narrowed one, the shape no longer matches.
        if len(given) > 1 or named or given[0].shape[:-1] != history.shape:
            return None
        narrowed.add(module)
        return (given[0].flatten(0, 1).index_select(0, chosen)[None],), named

    def widen(module: torch.nn.Module, _given: Any, output: Any) -> Any:
        if module not in narrowed:
            return None
        narrowed.remove(module)
        state = output[0] if isinstance(output, tuple) else output
        state = state.reshape(len(first), -1).index_select(0, spread).view(*history.shape, -1)
        return (state, *output[1:]) if isinstance(output, tuple) else state

    with ExitStack() as hooks:
        for module in modules if len(first) < (1 - LEAST_SAVED) * history.size else ():
            hooks.enter_context(module.register_forward_pre_hook(narrow, with_kwargs=True))
            hooks.enter_context(module.register_forward_hook(widen))
        yield
