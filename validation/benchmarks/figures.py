"""A benchmark's measurements, and a timer."""

import time
from collections.abc import Callable
from typing import NamedTuple, TypeVar

T = TypeVar("T")


class Figure(NamedTuple):
    """One measurement, with its target if it has one."""

    name: str
    value: float
    at_least: float | None = None
    at_most: float | None = None


def timed(work: Callable[[], T]) -> tuple[T, float]:
    """The result, and the seconds that it took."""
    start = time.perf_counter()
    return work(), time.perf_counter() - start
