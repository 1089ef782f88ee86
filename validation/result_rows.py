"""The validation's result files, and their rows: one measurement each, beside its target if it has one."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import stats

RESULTS = Path(__file__).parent / "results"
# A table's name also chooses its schema.
TARGETS = "validation/method2.csv"
OUTCOMES = "validation/method2_outcomes.parquet"
ABOUT = "method2_about.json"
COLUMNS = ["measure", "result", "target", "value", "value_low", "value_high", "detectable", "status"]

Row = dict[str, Any]


class Target(NamedTuple):
    words: str
    least: float = 0
    most: float = 1


def at_least(share: float) -> Target:
    return Target(f"at least {share:.0%}", least=share, most=np.inf)


def result_table(control: str, rows: Iterable[Row]) -> pd.DataFrame:
    return pd.DataFrame(rows, columns=COLUMNS).assign(control=control)[["control", *COLUMNS]]


def reported(measure: str, result: str, **figures: Any) -> Row:
    """A measurement that has no target."""
    return {"measure": measure, "result": result, "target": None, "status": "no_target", **figures}


def checked(measure: str, result: str, target: str, met: bool, **figures: Any) -> Row:
    return reported(measure, result, **figures) | {"target": target, "status": "met" if met else "missed"}


def numeric_row(measure: str, result: str, target: Target | None, value: float, **figures: Any) -> Row:
    if target is None:
        return reported(measure, result, value=value, **figures)
    return checked(
        measure, result, target.words, target.least <= value <= target.most, value=value, **figures
    )


def share_row(measure: str, rows: pd.DataFrame, target: Target | None = None, column: str = "share") -> Row:
    """The last of `rows`, whose `column` is a share with an interval."""
    estimates = rows[[column, f"{column}_low", f"{column}_high"]]
    share, low, high = estimates.iloc[-1] if len(estimates) else [np.nan] * 3
    return numeric_row(measure, f"{share:z.0%}", target, share, value_low=low, value_high=high)


def rate_row(measure: str, shares: pd.Series, target: Target | None = None) -> Row:
    """The mean of the studies' proportions, with a Wilson 95% interval.

    A study counts as one trial even if it has several relationships, which is conservative.
    """
    studies = shares.count()
    rate = shares.mean()
    z = stats.norm.ppf(0.975)
    centre = studies * rate + z**2 / 2
    half_width = z * np.sqrt(studies * rate * (1 - rate) + z**2 / 4)
    low, high = np.clip(np.array([centre - half_width, centre + half_width]) / (studies + z**2), 0, 1).round(
        12
    )
    return numeric_row(
        measure, f"{rate:.1%} in {studies} studies", target, rate, value_low=low, value_high=high
    )
