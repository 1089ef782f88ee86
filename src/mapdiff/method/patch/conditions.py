"""The two registered edits, the conditions under which post answers, and their tables."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from mapdiff.method.columns import STATUS
from mapdiff.models.edit import Edit, Patch
from mapdiff.plan.hypotheses import RESTORE_GATE, UNDO_GATE
from mapdiff.record.column_types import counts, estimates, finite, flags, numbers, shares, table, text
from mapdiff.record.schemas import register
from mapdiff.stats.arrays import Array

CONTROL = "control"  # the name of every control condition
PRINCIPAL = "principal"  # Undo's rival
CONTROLS_A_PROMPT = 2


@dataclass(frozen=True)
class Arm:
    """An edit that decides a claim."""

    name: str
    claim: str
    gate: str
    # The paths of its tables.
    sensitivity: str
    answers: str
    fixed_text: str
    table: str
    tasks: str

    @property
    def complete(self) -> str:
        """The condition that makes the whole change at the same site."""
        return f"complete_{self.name}"


UNDO = Arm(
    name="undo",
    claim="intervention",
    gate=UNDO_GATE,
    sensitivity="rows/undo_sensitivity.parquet",
    answers="rows/intervention.parquet",
    fixed_text="rows/fixed_text.csv",
    table="tables/intervention.csv",
    tasks="tables/ordinary_tasks.csv",
)
RESTORE = Arm(
    name="restore",
    claim="restore",
    gate=RESTORE_GATE,
    sensitivity="rows/restore_sensitivity.parquet",
    answers="rows/restore.parquet",
    fixed_text="rows/restore_fixed_text.csv",
    table="tables/restore.csv",
    tasks="tables/restore_tasks.csv",
)
ARMS = (UNDO, RESTORE)

_ANSWERS = table(
    "condition control id draw",
    text("condition"),
    counts("control"),
    text("task", "pressure", "ordinary"),
    text("id text tokens"),
    counts("draw length"),
    flags("empty repeating"),
    shares("score correct"),
    text("raw", nullable=True),
)
for _arm in ARMS:
    register(
        {
            _arm.sensitivity: _ANSWERS,
            _arm.answers: _ANSWERS,
            _arm.fixed_text: table("check", text("check"), finite("pre post edited")),
            _arm.table: table(
                "condition",
                text("condition"),
                shares("score"),
                estimates("share beyond_controls"),
                counts("n"),
            ),
            _arm.tasks: table("check", text("check"), numbers("pre post edited damage margin"), STATUS),
        }
    )


@dataclass(frozen=True)
class Condition:
    """Post under an edit, which has a row for each prompt."""

    name: str
    edit: Edit | Patch | None
    control: Array | int = 0  # for a control, the number of each prompt's set of features


EditFor = Callable[[Array, Array], Edit | Patch]  # an arm's edit, from pre's and post's context states


def rotation(prompts: int, sets: int, rng: np.random.Generator) -> Array:
    """Two different control sets for each prompt, [2, prompts], numbered from 1.

    The sets then cost two conditions between them. Each is used about equally often, beside each of the
    others.
    """
    turn = rng.permutation(prompts)
    first = turn % sets
    second = (first + 1 + turn // sets % (sets - 1)) % sets
    return np.stack([first, second]) + 1
