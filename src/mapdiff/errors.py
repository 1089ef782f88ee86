"""The errors that users are meant to see."""

from collections.abc import Iterator
from contextlib import contextmanager


class Refusal(ValueError):
    """Work that mapdiff will not do. The message names the cause and the remedy."""


class AmendmentAdvised(Refusal):
    """A refusal whose remedy changes these `parts` of the plan. The runner adds the command and its cost."""

    def __init__(self, message: str, *parts: str) -> None:
        super().__init__(message)
        self.parts = parts


class SettingRefusal(Refusal):
    """A refusal whose remedy is a key of the plan or, where there is no plan, an option of the command."""

    def __init__(self, cause: str, in_plan: str = "", as_option: str = "") -> None:
        super().__init__(f"{cause} {in_plan}")
        self.without_plan = f"{cause} {as_option}"


@contextmanager
def naming_options() -> Iterator[None]:
    """For work that has no plan."""
    try:
        yield
    except SettingRefusal as refusal:
        raise Refusal(refusal.without_plan) from refusal
