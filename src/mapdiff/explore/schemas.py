"""The tables of an exploration, by the stems of their files."""

import numpy as np
import pandera.pandas as pa

from mapdiff.record.column_types import counts, estimates, flags, numbers, shares, table, text

_DTYPES = {str: "string", int: "int64", float: "float64", bool: "bool"}


def _added(**defaults: str | float) -> dict[str, pa.Column]:
    """Columns that format 1 lacks, with what they hold there."""
    return {
        name: pa.Column(_DTYPES[type(value)], default=value, nullable=isinstance(value, float))
        for name, value in defaults.items()
    }


_ANSWER = (text("id text"), text("checkpoint", "pre", "post"), counts("tokens"), flags("cut_off"))
_CHANGE = (
    text("kind", "phrase", "length", "leaning", "behavior"),
    text("answer_name sentence"),
    numbers("before after change change_low change_high p"),
    counts("n"),
    _added(held=0, words="", opening=False, tokens=0, sign=0),
)

SCHEMAS = {
    "prompts": table(
        "id",
        text("id prompt messages item labels"),
        _added(named_items=""),
        text("half", "search", "test"),
        dict.fromkeys(
            ("claim", "truth", "question", "kind"), pa.Column("string", nullable=True, default=np.nan)
        ),
    ),
    "answers": table("id checkpoint", *_ANSWER),
    "whole_answers": table("id checkpoint", *_ANSWER, text("chosen", "most_changed", "random")),
    "size": table(
        "verdict",
        text("verdict", "identical", "slight", "noise", "changed"),
        counts("n"),
        estimates("kl differing steering entropy_change"),
        shares("broken_pre broken_post"),
        numbers("neutral_kl"),
    ),
    "words": table("word", text("word"), text("source", "logits", "lens"), numbers("score")),
    "samples": table("text", text("text opening"), numbers("gain"), flags("cut_off")),
    "behaviors": table(
        "behavior", text("behavior"), numbers("pre post"), estimates("change"), counts("n"), text("scored_by")
    ),
    "scores": table("id behavior", text("id behavior"), shares("pre post")),
    "formats": table(
        "template checkpoint",
        text("template", "chat", "plain"),
        text("checkpoint", "pre", "post"),
        shares("unusable"),
        flags("chosen"),
    ),
    "layers": table("layer", counts("layer"), numbers("r2 moved constant"), flags("chosen")),
    "overall": table("answer_name kind", _added(rank=0), *_CHANGE),
    "findings": table(
        "rank",
        counts("rank"),
        text("context_name"),
        *_CHANGE,
        numbers("elsewhere_before elsewhere_after writer_share"),
        text("where", "steering", "reader", "writer", "both", "unclear"),
        numbers("context_feature answer_feature"),
        _added(steering_share=np.nan, stands_out=False, trigger="", terms=""),
    ),
    "responses": table(
        "table rank id",
        text("table", "findings", "overall"),
        counts("rank"),
        text("id"),
        flags("inside shows"),
        numbers("before after"),
    ),
    "examples": table("rank id", counts("rank"), text("id"), numbers("before after")),
}
