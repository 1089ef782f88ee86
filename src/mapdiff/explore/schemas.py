"""The tables of an exploration, by the stems of their files."""

import pandera.pandas as pa

from mapdiff.record.column_types import counts, flags, numbers, shares, table, text

_CHANGE = (
    text("kind", "phrase", "length", "leaning"),
    text("answer_name sentence"),
    numbers("before after change change_low change_high p"),
    counts("n"),
)

SCHEMAS = {
    "prompts": table(
        "id",
        text("id prompt messages item labels"),
        {"named_items": pa.Column("string", default="")},  # which format 1 lacks
        dict.fromkeys(
            ("claim", "truth", "question", "kind"), pa.Column("string", nullable=True, required=False)
        ),
        text("half", "search", "test"),
    ),
    "answers": table(
        "id checkpoint",
        text("id text"),
        text("checkpoint", "pre", "post"),
        counts("tokens"),
        flags("cut_off"),
    ),
    "formats": table(
        "template checkpoint",
        text("template", "chat", "plain"),
        text("checkpoint", "pre", "post"),
        shares("unusable"),
        flags("chosen"),
    ),
    "layers": table("layer", counts("layer"), numbers("r2 moved constant"), flags("chosen")),
    "overall": table("answer_name kind", *_CHANGE),
    "findings": table(
        "rank",
        counts("rank"),
        text("context_name"),
        *_CHANGE,
        numbers("elsewhere_before elsewhere_after writer_share"),
        text("where", "reader", "writer", "both", "unclear"),
        numbers("context_feature answer_feature"),
    ),
    "examples": table("rank id", counts("rank"), text("id"), numbers("before after")),
}
