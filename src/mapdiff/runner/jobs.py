"""Where a stage's model passes run: in this process, or on the workers of `ray_cluster`."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from mapdiff.models.pair import Pair
from mapdiff.plan.instrument import InstrumentSettings

T = TypeVar("T")


@dataclass(frozen=True)
class Models:
    """The checkpoints and the instrument that jobs use. Each is loaded on first use, and then kept."""

    checkpoints: Pair | None
    instrument: InstrumentSettings | None
    base: Path

    @property
    def pair(self) -> Pair:
        assert self.checkpoints
        return self.checkpoints


# It may be sent to another machine, so it is a `partial` of a module's function, with no `StageRun`.
Job = Callable[[Models], T]


class Workers:
    """Runs jobs in this process."""

    def __init__(self, models: Models) -> None:
        self._models = models

    def start(self) -> None:
        """Refuse now what would fail at the first job."""

    def map(self, jobs: Sequence[Job[T]]) -> Iterator[tuple[int, T]]:
        """Each job's position and result, as it finishes."""
        return enumerate(job(self._models) for job in jobs)

    def take_record(self) -> dict[str, Any]:
        """Where the jobs since the last call ran, for a stage's ledger entry."""
        return {}
