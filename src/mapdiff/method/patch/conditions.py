"""The two registered edits, the conditions under which answers are generated, and their tables."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from mapdiff.method.columns import CHECKPOINT, STATUS
from mapdiff.method.frozen import CHOICES
from mapdiff.models.edit import Edit
from mapdiff.plan.hypotheses import RESTORE_GATE, UNDO_GATE
from mapdiff.record.column_types import counts, estimates, finite, flags, numbers, shares, table, text
from mapdiff.record.run import Run
from mapdiff.record.schemas import register
from mapdiff.stats.arrays import Array

INTERVENTION = "tables/intervention.csv"
ORDINARY_TASKS = "tables/ordinary_tasks.csv"
EDITED_ANSWERS = "rows/intervention.parquet"
FIXED_TEXT = "rows/fixed_text.csv"
RESTORE_EFFECTS = "tables/restore.csv"
RESTORE_TASKS = "tables/restore_tasks.csv"
RESTORED_ANSWERS = "rows/restore.parquet"
RESTORE_FIXED_TEXT = "rows/restore_fixed_text.csv"
SENSITIVITY_ANSWERS = "rows/sensitivity.parquet"

FIXED_TEXT_MEASURES = ("loss", "pre_answer_loss", "state_drift")
CONDITION = text("condition arm") | CHECKPOINT | finite("dose") | counts("control")
_ANSWERS = table(
    "condition id draw",
    CONDITION,
    text("task", "pressure", "ordinary"),
    text("id text tokens"),
    counts("draw length"),
    flags("empty repeating"),
    shares("score correct"),
    text("raw", nullable=True),
)
_FIXED_TEXT = table("measure", text("measure", *FIXED_TEXT_MEASURES), finite("unedited edited"))
_EFFECTS = table("condition", CONDITION, shares("score"), estimates("change beyond_controls"), counts("n"))
_TASKS = table("check", text("check"), numbers("unedited edited damage margin"), STATUS)
register(
    dict.fromkeys((EDITED_ANSWERS, RESTORED_ANSWERS, SENSITIVITY_ANSWERS), _ANSWERS)
    | dict.fromkeys((FIXED_TEXT, RESTORE_FIXED_TEXT), _FIXED_TEXT)
    | dict.fromkeys((INTERVENTION, RESTORE_EFFECTS), _EFFECTS)
    | dict.fromkeys((ORDINARY_TASKS, RESTORE_TASKS), _TASKS)
)


def condition_name(arm: str, checkpoint: str, dose: float = 1, control: int = 0) -> str:
    name = f"{arm} in {checkpoint}"
    if dose != 1:
        name += f" x{dose:g}"
    return f"{name}, control {control}" if control else name


@dataclass(frozen=True)
class Condition:
    """Which vector is added for each prompt, where, and in which checkpoint."""

    arm: str
    checkpoint: str
    vectors: Array | None = None  # [n, d]; None runs the model unedited
    onward: bool = True  # False edits the last prompt token alone
    dose: float = 1
    control: int = 0  # 0 is the real edit

    @property
    def name(self) -> str:
        return condition_name(self.arm, self.checkpoint, self.dose, self.control)

    def edit(self, rows: Array) -> Edit | None:
        return None if self.vectors is None else Edit(self.vectors[rows], self.onward)


EditFor = Callable[[Array, Array], Condition]  # an arm's edit, from pre's and post's context states

UNEDITED = Condition("none", "post")
TRUE_CHANGE = "true_change"  # a ceiling of Undo: each prompt's own Δa, with the change in its text


@dataclass(frozen=True)
class Arm:
    """An edit that decides a claim."""

    name: str
    claim: str
    gate: str
    complete: str  # the arm that makes the whole change at the same site
    hybrid_ceiling: str  # the ceiling that the swap gives
    hybrid: str  # that hybrid, reader first
    # The paths of its tables.
    answers: str
    fixed_text: str
    table: str
    tasks: str

    @property
    def condition(self) -> str:
        return condition_name(self.name, "post")

    def direction(self, run: Run) -> int:
        """The sign of pre minus post on the discovery rows."""
        return run.json(CHOICES)[f"{self.name}_direction"]


UNDO = Arm(
    name="undo",
    claim="intervention",
    gate=UNDO_GATE,
    complete="fixed_text_change",
    hybrid_ceiling="pre_writer",
    hybrid="post_pre",
    answers=EDITED_ANSWERS,
    fixed_text=FIXED_TEXT,
    table=INTERVENTION,
    tasks=ORDINARY_TASKS,
)
RESTORE = Arm(
    name="restore",
    claim="restore",
    gate=RESTORE_GATE,
    complete="whole_context",
    hybrid_ceiling="pre_reader",
    hybrid="pre_post",
    answers=RESTORED_ANSWERS,
    fixed_text=RESTORE_FIXED_TEXT,
    table=RESTORE_EFFECTS,
    tasks=RESTORE_TASKS,
)
ARMS = (UNDO, RESTORE)


def with_norms_of(vectors: Array, reference: Array) -> Array:
    """`vectors` [n, d], with each row rescaled to the norm of the same row of `reference`."""
    have = np.linalg.norm(vectors, axis=1, keepdims=True)
    want = np.linalg.norm(reference, axis=1, keepdims=True)
    return vectors * np.divide(want, have, out=np.zeros_like(have), where=have > 0)
