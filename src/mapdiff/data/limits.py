"""Size limits on users' files. docs/inputs.md lists them."""

from contextlib import suppress
from pathlib import Path

import psutil

from mapdiff.errors import Refusal

TABLE_BYTES = 2**30
TABLE_ROWS = 5_000_000  # judgments hold a row for every prompt, checkpoint and draw
PROMPTS = 500_000
EXPLORED_PROMPTS = 5_000  # each keeps four bytes for every word of the vocabulary
PROMPT_CHARACTERS = 200_000
STATE_WIDTH = 16_384
SMALLER = "Remove the columns and rows that the study does not need."


def enforce_rows(path: Path, rows: int, most: int) -> None:
    if rows > most:
        raise Refusal(f"{path} has over {most:,} rows, which is the limit. Use a sample of them.")


def enforce(where: Path | str, size: int, limit: int, unit: str, remedy: str) -> None:
    if size > limit:
        raise Refusal(f"{where}: {size:,} {unit} is over the limit of {limit:,}. {remedy}")


def memory_bytes() -> int:
    """The memory that this process may use: the machine's, or a container's or `ulimit`'s cap if lower."""
    caps = [psutil.virtual_memory().total]
    with suppress(OSError, ValueError):  # absent, or "max"
        caps.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    with suppress(AttributeError):  # psutil has these on Linux alone
        caps += [psutil.Process().rlimit(kind)[0] for kind in (psutil.RLIMIT_AS, psutil.RLIMIT_DATA)]
    return min(cap for cap in caps if cap > 0)
