"""Schemas of the tables that a site derives from its run. They belong to no record."""

from mapdiff.rules.column_types import counts, estimates, flags, numbers, shares, table, text
from mapdiff.rules.method1.schemas import SCHEMAS as METHOD_1
from mapdiff.rules.method2.schemas import SCHEMAS as METHOD_2

SCHEMAS = {
    "figure": table("", text("panel name series"), numbers("value low high")),
    "behavior_robustness": METHOD_1["tables/behavior_robustness"],
    "names": METHOD_2["tables/names"],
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
