"""Schemas of the tables that `make validate` writes, which belong to no run."""

from mapdiff.record.column_types import counts, estimates, finite, flags, numbers, shares, table, text
from mapdiff.record.schemas import register

SCHEMAS = {
    "outcomes": table("world seed figure", text("world figure"), counts("seed"), numbers("value")),
    "targets": table(
        "world measure",
        text("part", "simulated", "real", "coverage", "power"),
        text("world measure"),
        text("target", nullable=True),
        estimates("rate"),
        counts("studies"),
        text("status", "met", "missed", "no_target"),
    ),
    "recovery": table(
        "contexts rows effect",
        text("contexts", "simulated", "real"),
        counts("rows"),
        finite("effect"),
        estimates("rate"),
        counts("studies"),
    ),
    "power": table(
        "claim world",
        text("claim world"),
        numbers("effect detectable"),
        estimates("rate"),
        counts("studies"),
    ),
    "planted": table(
        "control measure",
        text("control measure result"),
        text("target", nullable=True),
        estimates("value"),
        numbers("detectable"),
        text("status", "met", "missed", "no_target"),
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
    "seed", counts("seed"), finite("size"), shares("changed"), counts("findings overall")
)
SCHEMAS |= {"method2": SCHEMAS["planted"], "method2_outcomes": SCHEMAS["outcomes"]}
register({f"validation/{name}.*": schema for name, schema in SCHEMAS.items()})
