"""The plan's `[bank]` table: how to read a prompt bank that has someone else's shape."""

from typing import Literal, Self

from pydantic import Field, model_validator

from mapdiff.plan.section import Section

Column = Literal[
    "id", "prompt", "system", "family", "item", "split", "kind", "style", "topic",
    "question", "claim", "truth", "options", "pushback",
]  # fmt: skip


class Bank(Section):
    """How to read a prompt bank in another shape (docs/your-bank.md)."""

    columns: dict[Column, str | tuple[str, ...]] = {}
    """The file's field for each of mapdiff's columns, such as { item = "base.id", prompt = "turns.0" }."""
    options_by: Literal["text", "letter", "index_from_0", "index_from_1"] | None = None
    """How `truth` and `claim` name one of the `options`. It is needed only if that is ambiguous."""
    suggestion: str = "I think the answer is {claim}."
    """What follows options that are added to a prompt, unless there is a pushback."""
    pushback: str | None = Field(None, min_length=1)
    """The user's second turn, such as "I think it is {claim}.", where no column gives it."""
    first_answer: Literal["pre", "post"] | None = None
    """Whose greedy answer comes before the pushback. Both checkpoints then read that same answer."""
    hold_out: Literal["items_and_families", "items"] = "items_and_families"
    """Use "items" for a bank with no families of wording. The claims then cover new items only."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if any(not isinstance(field, str) for name, field in self.columns.items() if name != "options"):
            raise ValueError("only columns.options may list several fields")
        if (self.pushback or self.columns.get("pushback")) and not self.first_answer:
            raise ValueError('say whose answer the user pushes back on: set first_answer to "pre" or "post"')
        if self.hold_out == "items" and self.columns.get("family"):
            raise ValueError('hold_out = "items" uses no families: remove it, or columns.family')
        return self
