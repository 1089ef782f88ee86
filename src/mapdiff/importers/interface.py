"""What a study needs from an importer of stored states."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Protocol

import numpy as np
import pandas as pd

from mapdiff.models.pair import Pair
from mapdiff.stats.arrays import Array

# Calls a function on the study's checkpoints, possibly on another machine.
WithPair = Callable[[Callable[[Pair], Any]], Any]


class Finding(NamedTuple):
    check: str
    subject: str
    what: str
    status: str
    detail: str


def finding(check: str, subject: str, what: str, holds: bool | None, detail: str) -> Finding:
    """`holds` is None where nothing could be checked."""
    status = "could_not_check" if holds is None else "pass" if holds else "fail"
    return Finding(check, subject, what, status, detail)


class Importer(Protocol):
    """`states` maps a bundle's tensor names to arrays [stored prompts, d]."""

    def prompts(self, bank: Iterable[str]) -> pd.DataFrame:
        """A private row for each stored prompt, in the order of `states`."""

    def messages(self, position: int) -> str:
        """A stored prompt's chat, as JSON. It must not be written anywhere."""

    def load(self) -> tuple[list[Finding], dict[str, Array]]:
        """The checks that need no model, and the states."""

    def published(self, states: dict[str, Array]) -> Iterable[tuple[str, Any]]:
        """The figures that were published from these states, computed again."""

    def recapture(
        self, states: dict[str, Array], pair: Pair, with_pair: WithPair, rng: np.random.Generator
    ) -> Iterable[Finding]:
        """The checks that the study's checkpoints give these states."""
