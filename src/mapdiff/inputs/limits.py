"""Size limits on users' files. docs/inputs.md lists them."""

from pathlib import Path

from mapdiff.errors import Refusal

TABLE_BYTES = 2**30
TABLE_ROWS = 5_000_000  # judgments hold a row for every prompt, checkpoint and draw
PROMPTS = 500_000
EXPLORED_PROMPTS = 5_000  # each keeps four bytes for every word of the vocabulary
PROMPT_CHARACTERS = 200_000
STATE_WIDTH = 16_384


def enforce(where: Path | str, size: int, limit: int, unit: str, remedy: str) -> None:
    if size > limit:
        raise Refusal(f"{where}: {size:,} {unit} is over the limit of {limit:,}. {remedy}")
