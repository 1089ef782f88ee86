"""Adding constants to the output of each attention and each block, one for each kind of position."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

KINDS = ("prompt", "last prompt token", "answer")
ANSWER = KINDS.index("answer")
SITES = AFTER_ATTENTION, AFTER_BLOCK = range(2)
ATTENTION_NAMES = ("self_attn", "attn", "attention", "self_attention", "linear_attn")


def attention_of(block: torch.nn.Module) -> torch.nn.Module | None:
    """None if it has another name. That block is then steered at its output alone."""
    return next((module for name, module in block.named_children() if name in ATTENTION_NAMES), None)


def kinds_of(at: int, length: int, device: torch.device) -> Tensor:
    """The index in `KINDS` of `length` tokens, which start `at` tokens after the last prompt token."""
    return torch.arange(at, at + length, device=device).sign() + 1


def shifted(states: Tensor, constants: Tensor) -> Tensor:
    """What bfloat16 rounds away stays in the gap to post, so the fit adds it at a later site."""
    return (states + constants).to(states.dtype)


@contextmanager
def steering(blocks: Iterable[torch.nn.Module], constants: Tensor, choice: Tensor) -> Iterator[None]:
    """Add `constants` [blocks, sites, m, d] before any other hook sees the states.

    `choice` broadcasts to [n, t], and says which of the m each token gets.
    """
    with ExitStack() as hooks:
        for block, of_block in zip(blocks, constants, strict=True):
            for module, of_site in zip((attention_of(block), block), of_block, strict=True):
                if module is not None:
                    hook = partial(_add, constants=of_site, choice=choice)
                    hooks.enter_context(module.register_forward_hook(hook, prepend=True))
        yield


def _add(_block: Any, _inputs: Any, output: Any, constants: Tensor, choice: Tensor) -> Any:
    return with_states(output, partial(shifted, constants=constants[choice]))


def states_of(output: Any) -> Tensor:
    """A block returns its states alone in some architectures, and first in a tuple in others."""
    return output[0] if isinstance(output, tuple) else output


def with_states(output: Any, change: Callable[[Tensor], Tensor]) -> Any:
    return (change(output[0]), *output[1:]) if isinstance(output, tuple) else change(output)


@contextmanager
def forward_replaced(module: torch.nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    module.forward = forward  # hides the class's method until it is deleted
    try:
        yield
    finally:
        del module.forward
