"""The validation of the method, which ships with the package and is the same in every study's site."""

import json
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from mapdiff import shipped
from mapdiff.record.table_io import load_table
from mapdiff.report.plots import Figure, curves
from mapdiff.report.words import label
from mapdiff.stats.power import POWER

TABLES = tuple(f"validation/{stem}.csv" for stem in ("targets", "recovery", "power", "planted", "method2"))
SHIFTS = {1: ("planted", "constant_shift"), 2: ("method2", "The same shift on every answer")}


class Method:
    def __init__(self) -> None:
        self.folder = shipped.folder("validation/results")

    def path(self, name: str) -> Path:
        return self.folder / Path(name).name

    def table(self, stem: str) -> pd.DataFrame:
        name = f"validation/{stem}.csv"
        return load_table(name, self.path(name))

    @cached_property
    def about(self) -> dict[str, Any]:
        return json.loads(self.path("about.json").read_bytes())

    def false_findings(self, method: int) -> tuple[int, int]:
        """The null studies on real contexts that gave a false relationship, and all of them."""
        if method == 1:
            rows = self.table("targets").query("part == 'real' and measure == 'a false relationship'")
            rows = rows[rows.status != "no_target"]
            return round((rows.rate * rows.studies).sum()), rows.studies.sum()
        rows = self.table("method2").query("measure == 'studies with a false relationship'")
        studies = rows.result.str.extract(r"in (\d+) studies")[0].astype(int)
        return round((rows.value * studies).sum()), studies.sum()

    def supported_by_a_shift(self, method: int) -> list[str]:
        """The claims that are supported when post only adds one vector to every answer."""
        stem, control = SHIFTS[method]
        rows = self.table(stem)
        return rows.measure[(rows.control == control) & (rows.result == "supported")].tolist()

    def figures(self) -> dict[str, Figure]:
        recovery, power = self.table("recovery"), self.table("power")
        series = recovery.contexts + " contexts, " + recovery.rows.astype(str) + " held-out rows"
        # Gains near zero say nothing about a detectable effect, and would not fit a log axis.
        power = power.assign(x=power.effect / power.detectable, series=power.claim.map(label))
        power = power.query("x > 0.1")
        return {
            "recovery": curves(
                "The share of planted relationships that replicate, by their size and the study’s.",
                "validation/recovery.csv",
                recovery.assign(x=recovery.effect, series=series),
                ("Planted slope, in sds per sd", "Share recovered"),
            ),
            "power": curves(
                "How often an effect was found, against its size in units of the sealed detectable effect. "
                "The dashed lines cross where the power analysis promises.",
                "validation/power.csv",
                power,
                ("True effect / median detectable effect", "Share found"),
                promised=(1, POWER),
            ),
        }
