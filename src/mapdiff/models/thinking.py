"""Models that reason before they reply: how they mark it, and where the reply starts."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

# The names under which chat templates take a switch.
OFF = {"enable_thinking": False, "thinking": False}


class Marks(NamedTuple):
    opens: str
    closes: str


KNOWN = (
    Marks("<think>", "</think>"),
    Marks("[THINK]", "[/THINK]"),
    Marks("<seed:think>", "</seed:think>"),
    Marks("<|channel|>analysis", "<|channel|>final<|message|>"),
    Marks("<|channel>thought", "<channel|>"),
)


def marks_in(template: str) -> Marks | None:
    return next((marks for marks in KNOWN if marks.opens in template or marks.closes in template), None)


def reply_start(
    answer: Sequence[int], decode: Callable[[Sequence[int]], str], marks: Marks, opened: bool
) -> int:
    """How many of the tokens are reasoning: all, if it never ends. `opened`: the prompt began it."""
    text = decode(answer)
    if not (opened or text.lstrip().startswith(marks.opens)):
        return 0
    ends = range(1, len(answer) + 1) if marks.closes in text else ()
    start = next((end for end in ends if marks.closes in decode(answer[:end])), len(answer))
    return next((at for at in range(start, len(answer)) if decode(answer[at : at + 1]).strip()), len(answer))
