"""An old run's folder, read with the schemas and settings that it was made with."""

from functools import cached_property
from typing import Any

import pandas as pd
import pandera.pandas as pa

from mapdiff.legacy import schemas
from mapdiff.record import seals
from mapdiff.record.run import Run

PROMPTS = "plan/prompts.jsonl"


class OldRun(Run):
    @cached_property
    def plan(self) -> dict[str, Any]:
        """The sealed plan, with its defaults written out. A table that came later may be absent."""
        return seals.latest_plan(self.ledger).plan

    @property
    def method(self) -> int:
        return self.plan.get("method", 1)

    def threshold(self, table: str, key: str) -> float:
        return self.plan[table][key]["value"]

    def schema_of(self, name: str) -> pa.DataFrameSchema:
        return schemas.schema_of(name, self.method)

    @cached_property
    def prompts(self) -> pd.DataFrame:
        return self.table(PROMPTS)

    @cached_property
    def heldout(self) -> pd.DataFrame:
        return self.prompts.query("split == 'heldout'")
