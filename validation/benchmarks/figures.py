"""A benchmark's measurements, and a timer."""

import platform
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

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


def peak_rate(width: int = 2048) -> float:
    """The operations a second of the fastest of several large float32 products."""
    left, right = np.random.default_rng(0).standard_normal((2, width, width), np.float32)
    return 2 * width**3 / min(timed(lambda: left @ right)[1] for _ in range(5))


def timed(work: Callable[[], T]) -> tuple[T, float]:
    """The result, and the seconds that it took."""
    start = time.perf_counter()
    return work(), time.perf_counter() - start
