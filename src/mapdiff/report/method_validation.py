"""The validation of the method, which ships with the package and is the same in every study's site."""

import json
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

import mapdiff.report.validation_schemas  # noqa: F401 (it registers the tables' schemas)
from mapdiff import shipped
from mapdiff.record.table_io import load_table

TARGETS = "validation/targets.csv"
TABLES = (TARGETS, "validation/trials.csv")  # that the site holds a copy of

# A heading, and how it was measured, for each part of the targets. They hold no result.
PARTS = {
    "tiny": (
        "Tiny models",
        "Whole studies through the real model code, one for each seed, with a known truth.",
    ),
    "smollm2": ("SmolLM2", "Known edits of a real language model, each on one seed."),
    "quickstart": ("The planted sycophant", "The quickstart’s study, with several seeds for its SAEs."),
    "account": (
        "The account",
        "Its R² for the change in answer states, as a share of the direct predictor’s.",
    ),
    "fallback": ("Without a model", "Simulated states, where the adjusted slope decides."),
    "coverage": ("Intervals", "How often a 95% interval holds the true value, in simulations."),
}


class MethodValidation:
    def __init__(self) -> None:
        self.folder = shipped.folder("validation/results")

    def path(self, name: str) -> Path:
        return self.folder / Path(name).name

    @cached_property
    def about(self) -> dict[str, Any]:
        return json.loads(self.path("about.json").read_bytes())

    @cached_property
    def targets(self) -> pd.DataFrame:
        """With each count and its trials as one `result`, and its part's heading as its `setting`."""
        targets = load_table(TARGETS, self.path(TARGETS))
        results = [
            None if pd.isna(count) else f"{count:.0f} of {trials:.0f}"
            for count, trials in zip(targets["count"], targets.trials, strict=True)
        ]
        return targets.assign(result=results, setting=[PARTS[part][0] for part in targets.part])

    @staticmethod
    def tally(targets: pd.DataFrame) -> str:
        statuses = targets.status[targets.target.notna()].tolist()
        met, missed, not_run = (statuses.count(status) for status in ("met", "missed", "not_run"))
        return f"Targets: {met} met, {missed} missed, {not_run} not run"
