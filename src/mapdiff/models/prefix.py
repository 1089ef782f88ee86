"""A batch of prompts that a checkpoint has read, from whose KV cache every draw, replay and edit goes on."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakSet

from mapdiff.stats.arrays import Array

Tokens = Sequence[Sequence[int]]


@dataclass(frozen=True)
class Prefix:
    """A batch of n prompts, prefilled up to but not including each one's last token."""

    prompts: Tokens
    typical_norm: Array  # the median norm of each prompt's states, [n]
    cache: Any = None  # KV cache; None or emptied when memory ran out, and each use then prefills again
    mask: Any = None  # the cache's attention mask, [n, longest − 1], padded on the left
    outputs: dict[int, Any] = field(default_factory=dict)  # of the blocks after which another model goes on
    parts: Sequence["Prefix"] = ()  # each model's own, where several run as one

    @property
    def is_cached(self) -> bool:
        return self.cache is not None and bool(self.cache.layers)

    def uncached(self) -> "Prefix":
        return Prefix(self.prompts, self.typical_norm)


_caches: WeakSet[Any] = WeakSet()  # every live prefix's KV cache, since both checkpoints share the device


def droppable(prefix: Prefix) -> Prefix:
    """Let the prefix's cache give way when memory runs out."""
    _caches.add(prefix.cache)
    return prefix


def drop_caches() -> bool:
    held = list(_caches)
    _caches.clear()
    for cache in held:
        cache.layers = []
    return bool(held)
