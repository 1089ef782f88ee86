"""The three parts of any change, in a state, a feature or the score. They sum to post − pre.

    steering = twin − pre        reading = steered_hybrid − twin        writing = post − steered_hybrid

The last two arms have the same context state, so writing is a change in the map from that state which no
constant gives, with nothing estimated.
"""

from collections.abc import Mapping

import pandas as pd

from mapdiff.method.splits import load_split
from mapdiff.record.run import Run
from mapdiff.runner.stage_run import StageRun
from mapdiff.stats.arrays import Array

HYBRIDS = ("hybrid", "steered_hybrid")
BETWEEN = ("twin", *HYBRIDS)  # the arms between pre and post
PARTS_OF_CHANGE = ("steering", "reading", "writing")

ARM_STATES = "states/swapped-{}.safetensors"  # for a part
SEALED_TEST = "frozen/test.json"
SWAPPED_SPLIT = {"development": "discovery", "heldout": "heldout"}  # in each part

ByArm = Mapping[str, Array]


def parts_of_change(values: ByArm) -> dict[str, Array]:
    """From a quantity under each arm. Without hybrids, reading and writing stay together as the `rest`."""
    steering = values["twin"] - values["pre"]
    if "steered_hybrid" not in values:
        return {"steering": steering, "rest": values["post"] - values["twin"]}
    return {
        "steering": steering,
        "reading": values["steered_hybrid"] - values["twin"],
        "writing": values["post"] - values["steered_hybrid"],
    }


def trusted_arms(run: Run) -> list[str]:
    """Those of `BETWEEN` that the plan has, less hybrids that failed their gate. The freeze seals them."""
    return run.json(SEALED_TEST)["arms"]


def uses_swap(run: Run) -> bool:
    """Whether the writing slope decides the relationships. If not, the adjusted slope does."""
    return "steered_hybrid" in trusted_arms(run)


def answering_arms(run: StageRun, part: str) -> list[str]:
    """Those of `BETWEEN` that answer in this part."""
    if not (run.pair() and run.plan.twin.enabled):
        return []
    if part == "heldout":
        return trusted_arms(run)
    return list(BETWEEN) if run.plan.swap.enabled else ["twin"]


def arm_states(run: StageRun, part: str, arms: list[str]) -> dict[str, Array]:
    """These arms' answer states, on the rows that `load_split` gives; NaN where there is none."""
    if not arms:
        return {}
    split = SWAPPED_SPLIT[part]
    prompts = run.prompts(part)
    arrays = run.arrays(ARM_STATES.format(part))
    rows = pd.Index(prompts.id[prompts.split == split]).get_indexer(load_split(run, split).prompts.id)
    return {arm: arrays[f"answer_{arm}"][rows] for arm in arms}
