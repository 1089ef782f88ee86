"""Both checkpoints' states for the same rows."""

from dataclasses import dataclass, fields
from functools import cached_property

import numpy as np

from mapdiff.stats.arrays import Array
from mapdiff.stats.intervals import Clusters

CHECKPOINTS = ("pre", "post")
FEWEST_ITEMS = 4  # in a split


@dataclass(frozen=True)
class States:
    context_pre: Array  # [n, c]
    context_post: Array  # [n, c]
    answer_pre: Array  # [n, a]
    answer_post: Array  # [n, a]
    items: Array  # [n] labels
    families: Array  # [n] labels

    def __len__(self) -> int:
        return len(self.items)

    def take(self, rows: Array) -> "States":
        return States(*(getattr(self, field.name)[rows] for field in fields(self)))

    def join(self, other: "States") -> "States":
        return States(*(np.concatenate([getattr(s, f.name) for s in (self, other)]) for f in fields(self)))

    def context(self, checkpoint: str) -> Array:
        return getattr(self, f"context_{checkpoint}")

    def answer(self, checkpoint: str) -> Array:
        return getattr(self, f"answer_{checkpoint}")

    @property
    def context_change(self) -> Array:
        return self.context_post - self.context_pre

    @property
    def answer_change(self) -> Array:
        return self.answer_post - self.answer_pre

    @cached_property
    def clusters(self) -> Clusters:
        return Clusters(self.items, self.families)
