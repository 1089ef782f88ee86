"""The one error that users are meant to see."""


class Refusal(ValueError):
    """Work that mapdiff will not do. The message names the cause and the remedy."""
