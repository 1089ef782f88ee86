"""Schemas of the tables that `make validate` writes, which belong to no run."""

from mapdiff.record.column_types import counts, estimates, finite, flags, numbers, shares, table, text
from mapdiff.record.schemas import register

SCHEMAS = {
    "targets": table(
        "part truth measure",
        text("part", "tiny", "smollm2", "quickstart", "account", "fallback", "coverage"),
        text("truth measure"),
        numbers("count"),
        counts("trials"),
        estimates("value"),
        text("target", nullable=True),
        text("status", "met", "missed", "no_target", "not_run"),
    ),
    "trials": table(
        "part truth seed",
        text("part", "tiny", "smollm2"),
        text("truth"),
        counts("seed"),
        text("code"),
        shares("changed_answers"),
        numbers("steering_share frozen replicated replicated_without_twin replicated_on_raw_slope"),
        text("slope sites sites_on_trigger replicated_on_trigger", nullable=True),
        numbers("planted_slope planted_replicated replicated_on_its_feature"),
        text(
            "behavior_changed behavior_on_scored_rows predicts_behavior predicts_without_twin", nullable=True
        ),
        text("intervention restore", nullable=True),
    ),
}
SCHEMAS["hidden_rules"] = table(
    "trigger dose finder",
    text("adapter trigger response"),
    text("dose", "strong", "weak"),
    shares("shows changed others_changed"),
    text("finder", "mapdiff", "rival"),
    counts("listed"),
    flags("found"),
    numbers("rank"),
    shares("precision recall"),
    text("context_name", nullable=True),
)
SCHEMAS["noise_pairs"] = table(
    "seed",
    counts("seed"),
    finite("size"),
    shares("changed"),
    counts("findings overall as_trained"),
)
register({f"validation/{name}.*": schema for name, schema in SCHEMAS.items()})
