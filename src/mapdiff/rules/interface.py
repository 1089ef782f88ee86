"""What every method version provides, and what it may read."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import pandas as pd
import pandera.pandas as pa

from mapdiff.plan.schema import Plan
from mapdiff.plan.section import Section

PROMPTS = "plan/prompts.jsonl"


class Artifacts(Protocol):
    """A run's stored files, by their paths in the run."""

    def table(self, name: str) -> pd.DataFrame: ...
    def json(self, name: str) -> Any: ...
    def sha256(self, name: str) -> str: ...


class Hypothesis(Section):
    id: str
    statement: str
    rule: str
    gates: tuple[str, ...]


@dataclass(frozen=True)
class Rules:
    hypotheses: tuple[Hypothesis, ...]
    touched: Callable[[Sequence[str]], list[str]]  # the claims that changes to these parts of a plan affect
    schema_of: Callable[[str], pa.DataFrameSchema]
    # The claims and the gates, given the sealed hypotheses and why any claim is exploratory.
    decide: Callable[[Artifacts, Plan, Sequence[Hypothesis], dict[str, str]], dict[str, Any]]
    cited_tables: Callable[[Artifacts, Plan], dict[str, pd.DataFrame]]  # recomputed from the stored rows
