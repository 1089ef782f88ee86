"""Schemas of the tables that a site derives from its run. They belong to no record."""

from mapdiff.method.behavior import ROBUSTNESS
from mapdiff.method.names import NAMES_SCHEMA
from mapdiff.record.column_types import counts, estimates, flags, numbers, shares, table, text
from mapdiff.record.schemas import register
from mapdiff.record.table_io import schema_of

SCHEMAS = {
    "figure": table("", text("panel name series"), numbers("value low high")),
    "behavior_robustness": schema_of(ROBUSTNESS),
    "names": NAMES_SCHEMA,
    "gates": table("", text("gate what needs"), numbers("value"), flags("passed")),
    "gains": table("baseline", text("baseline"), estimates("gain"), counts("n")),
    "arms": table(
        "condition",
        text("condition arm checkpoint"),
        numbers("dose"),
        counts("control n unscored"),
        shares("unedited edited"),
        estimates("change beyond_controls"),
    ),
}
register({f"derived/{name}.csv": schema for name, schema in SCHEMAS.items()})
