"""A benchmark's measurements, and a timer."""

import platform
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, TypeVar

T = TypeVar("T")


class Figure(NamedTuple):
    """One measurement, with its target if it has one."""

    name: str
    value: float
    at_least: float | None = None
    at_most: float | None = None


def processor() -> str:
    listing = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.+)", listing.read_text()) if listing.exists() else None
    return named[1] if named else platform.processor()


def for_processor(*, epyc: float, xeon: float) -> float:
    """The target on this machine. Any processor but AMD's is held to the Xeon's."""
    return epyc if "AMD" in processor() else xeon


def timed(work: Callable[[], T]) -> tuple[T, float]:
    """The result, and the seconds that it took."""
    start = time.perf_counter()
    return work(), time.perf_counter() - start
