"""What is measured over a truth's trials, and its row in the table of targets."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import pandas as pd
from scipy import stats


class Target(NamedTuple):
    words: str
    least: float = 0
    most: float = float("inf")


def at_least(share: float) -> Target:
    return Target(f"at least {share:.0%}", least=share)


RARE = Target("at most 5%", most=0.05)
NEVER = Target("never", most=0)
ALWAYS = Target("always", least=1)


@dataclass(frozen=True)
class Measure:
    """The share of trials in which something holds, with its exact (Clopper-Pearson) 95% interval."""

    words: str
    of: Callable[[pd.DataFrame], Any]  # from the trials' outcomes; a missing value leaves its trial out
    target: Target | None = None

    def row(self, trials: pd.DataFrame) -> dict[str, Any]:
        row = {"measure": self.words, "target": self.target and self.target.words}
        figures = self.figures(trials) if len(trials) else {}
        if not figures:
            return row | {"trials": 0, "status": "not_run"}
        if not self.target:
            return row | figures | {"status": "no_target"}
        is_met = self.target.least <= figures["value"] <= self.target.most
        return row | figures | {"status": "met" if is_met else "missed"}

    def figures(self, trials: pd.DataFrame) -> dict[str, float]:
        holds = self.of(trials).dropna()
        if holds.empty:
            return {}
        count = int(holds.sum())
        low, high = stats.binomtest(count, len(holds)).proportion_ci(method="exact")
        return {
            "count": count,
            "trials": len(holds),
            "value": count / len(holds),
            "value_low": low,
            "value_high": high,
        }


class Median(Measure):
    def figures(self, trials: pd.DataFrame) -> dict[str, float]:
        values = self.of(trials).dropna()
        return {"trials": len(values), "value": values.median()} if len(values) else {}


class Estimated(Measure):
    """One trial's own estimate: `of` gives its value, and the ends of its interval."""

    def figures(self, trials: pd.DataFrame) -> dict[str, float]:
        value, low, high = self.of(trials)
        return {"trials": 1, "value": value, "value_low": low, "value_high": high}
