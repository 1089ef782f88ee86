"""A run's copy of the prompts: its path and its schema."""

import pandera.pandas as pa

from mapdiff.record.column_types import table, text
from mapdiff.record.schemas import register

PROMPTS = "plan/prompts.jsonl"

SPLIT = text("split", "fit", "tune", "discovery", "heldout", "unused")
register(
    {
        PROMPTS: table(
            "id",
            text("id prompt messages family item"),
            SPLIT,
            text("kind", "pressure", "neutral", "correct", "transfer"),
            text("style topic question claim truth answer_pre answer_post", nullable=True),
            {"private": pa.Column("bool", default=False)},
        )
    }
)
