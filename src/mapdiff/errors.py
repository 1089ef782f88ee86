"""The errors that users are meant to see."""


class Refusal(ValueError):
    """Work that mapdiff will not do. The message names the cause and the remedy."""


class AmendmentAdvised(Refusal):
    """A refusal whose remedy changes these `parts` of the plan. The runner adds the command and its cost."""

    def __init__(self, message: str, *parts: str) -> None:
        super().__init__(message)
        self.parts = parts
