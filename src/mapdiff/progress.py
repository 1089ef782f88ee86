"""Terminal output for long work."""

import time
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import TypeVar

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

T = TypeVar("T")

# Paths, prompts and answers may hold brackets and colons, which Rich would otherwise interpret.
console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)

LOG_EVERY_SECONDS = 20


def track(steps: Sequence[T], label: str) -> Iterator[T]:
    """Yield each step under a bar with the time left. A log file gets a line now and then instead."""
    if console.is_terminal:
        columns = (*Progress.get_default_columns(), MofNCompleteColumn())
        with Progress(*columns, console=console, transient=True, speed_estimate_period=3600) as bar:
            yield from bar.track(steps, description=f"  {label}")
        return
    start = logged = time.monotonic()
    for done, step in enumerate(steps):
        now = time.monotonic()
        if done and now - logged >= LOG_EVERY_SECONDS:
            left = timedelta(seconds=round((now - start) / done * (len(steps) - done)))
            console.print(f"  {label}: {done}/{len(steps)}, {left} left")
            logged = now
        yield step
