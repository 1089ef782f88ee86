"""Hybrids, and the reader and writer effects that they separate.

The reader is blocks 0 to L on the prompt, and alone decides the context state. The writer is the rest of the
model. a(r, w) is the answer under reader r and writer w. With the reader fixed the context state is
identical, so a(r, post) − a(r, pre) is a change in the map from it, with nothing estimated.
"""

from typing import NamedTuple

import pandas as pd

from mapdiff.method.splits import load_split
from mapdiff.record.run import Run
from mapdiff.runner.stage_run import StageRun
from mapdiff.stats.arrays import Array

HYBRID_STATES = "states/swapped-{}.safetensors"  # for a part
SEALED_TEST = "frozen/test.json"
SWAPPED_SPLIT = {"development": "discovery", "heldout": "heldout"}  # in each part


class Hybrids(NamedTuple):
    """A value for each row under the two hybrids, named reader first; NaN where there is none."""

    pre_post: Array
    post_pre: Array

    def writer_effects(self, pre: Array, post: Array) -> tuple[Array, Array]:
        """Post's writer minus pre's, under pre's reader and under post's."""
        return self.pre_post - pre, post - self.post_pre

    def effects(self, pre: Array, post: Array) -> dict[str, Array]:
        """`writer` and `reader` sum to post − pre. `interaction` is the difference of writer effects."""
        under_pre, under_post = self.writer_effects(pre, post)
        writer = (under_pre + under_post) / 2
        return {"writer": writer, "reader": post - pre - writer, "interaction": under_post - under_pre}


def uses_swap(run: Run) -> bool:
    """Whether the freeze sealed the writer test, which it does if there are hybrids that pass their gate."""
    return run.json(SEALED_TEST)["slope"] == "writer"


def is_swapped(run: StageRun, part: str) -> bool:
    """Whether the hybrids answer in this part. On held-out rows they do so only if they passed their gate."""
    if not run.pair():
        return False
    return uses_swap(run) if part == "heldout" else run.plan.swap.enabled


def load_hybrids(run: StageRun, part: str) -> Hybrids | None:
    """`hybrid_states`, if the sealed test uses them."""
    return hybrid_states(run, part) if uses_swap(run) else None


def hybrid_states(run: StageRun, part: str) -> Hybrids:
    """The hybrids' answer states, on the rows that `load_split` gives."""
    split = SWAPPED_SPLIT[part]
    prompts = run.prompts(part)
    arrays = run.arrays(HYBRID_STATES.format(part))
    rows = pd.Index(prompts.id[prompts.split == split]).get_indexer(load_split(run, split).prompts.id)
    return Hybrids(*(arrays[f"answer_{name}"][rows] for name in Hybrids._fields))
