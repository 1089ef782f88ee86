"""The schemas that method 2 adds or widens. docs/formats.md says what each table holds."""

from pathlib import PurePosixPath

import pandera.pandas as pa

from mapdiff.rules.column_types import counts, estimates, finite, flags, numbers, shares, table, text
from mapdiff.rules.method1 import schemas as method1

HYBRID = text("reader writer", "pre", "post")
NAMES = text("context_name answer_name", nullable=True)
SEARCHED = flags("aimed in_reader") | numbers("writer reader evidence")
EVIDENCE = finite("activation_pre activation_post") | numbers("writer_pre writer_post")
WIDENED = {
    "tables/answer_counts": counts("unfinished"),
    "frozen/candidates": SEARCHED,
    "tables/shortlist": SEARCHED,
    "frozen/test_rows": EVIDENCE,
    "rows/relationships": EVIDENCE,
    "tables/relationships": estimates("writer reader writer_under_pre writer_under_post")
    | text("site", "writer", "reader", "both", "unclear", nullable=True)
    | NAMES
    | shares("share_pre share_post elsewhere_pre elsewhere_post")
    | text("sentence"),
}
SAME_AS = {
    "rows/sensitivity": "rows/intervention",
    "rows/restore": "rows/intervention",
    "rows/restore_fixed_text": "rows/fixed_text",
    "tables/restore": "tables/intervention",
    "tables/restore_tasks": "tables/ordinary_tasks",
}
SCHEMAS = {
    **{name: method1.SCHEMAS[name].add_columns(columns) for name, columns in WIDENED.items()},
    **{name: method1.SCHEMAS[other] for name, other in SAME_AS.items()},
    "answers/swapped": table(
        "id reader writer draw",
        text("id"),
        HYBRID,
        counts("draw length"),
        text("text tokens"),
        flags("cut_off empty repeating"),
        shares("score"),
        text("raw", nullable=True),
    ),
    "frozen/restore": table("control place", counts("control place context_feature")),
    "tables/hybrid_gate": table(
        "reader writer check", HYBRID, text("check"), numbers("value limit"), text("status", "pass", "fail")
    ),
    "tables/pressure_features": table("context_feature", counts("context_feature"), estimates("contrast")),
    "tables/names": table(
        "sae feature", method1.SAE, counts("feature"), text("name terms", nullable=True), shares("auc")
    ),
    "rows/feature_examples": table(
        "sae feature rank",
        method1.SAE,
        counts("feature rank"),
        text("id"),
        method1.CHECKPOINT,
        finite("activation"),
    ),
    "tables/account": table(
        "context_feature answer_feature", counts("place"), method1.PAIR, finite("slope"), NAMES
    ),
    "tables/account_curve": table(
        "predictor size", text("predictor"), counts("size"), estimates("r2 share_of_direct")
    ),
    "tables/swap_states": table("term", method1.TERM),
    "tables/swap_behavior": table("effect", text("effect"), estimates("value share"), counts("n")),
    "tables/reversal": table(
        "claim edit",
        text("claim edit"),
        text("role", "edit", "ceiling"),
        estimates("change gap share"),
        numbers("least most"),
        counts("n unscored"),
    ),
    "tables/context_arm": table(
        "relationship", counts("relationship"), estimates("response"), flags("withstands")
    ),
}


def schema_of(name: str) -> pa.DataFrameSchema:
    """`answers/swapped-heldout.parquet` has the schema `answers/swapped`."""
    path = PurePosixPath(name)
    return SCHEMAS.get(f"{path.parts[0]}/{path.stem.partition('-')[0]}") or method1.schema_of(name)
