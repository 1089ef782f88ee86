"""An edit to the block's output."""

from dataclasses import dataclass

from mapdiff.maths.arrays import Array


@dataclass(frozen=True)
class Edit:
    """Vectors [n, d] added to the block's output at the last prompt token, and after it if `onward`."""

    vectors: Array
    onward: bool


def of_rows(edit: Edit | None, rows: slice | Array) -> Edit | None:
    return Edit(edit.vectors[rows], edit.onward) if edit else None
