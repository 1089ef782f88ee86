"""Every series of trials that `make validate` runs. A finished trial is kept on disk, and never run again."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from operator import itemgetter
from pathlib import Path

import pandas as pd

from mapdiff import shipped
from mapdiff.codehash import analysis_hash
from mapdiff.files import digest, write_atomic
from mapdiff.report.validation_schemas import SCHEMAS
from mapdiff.runner.study import Study
from validation import coverage, fallback, sae_seeds, spent_banks
from validation.known_truths import KNOWN_TRUTHS, KnownTruth
from validation.measures import Measure, at_least
from validation.planting import Workshop
from validation.smollm2 import smollm2_setting
from validation.tiny import tiny_setting
from validation.trials import Outcomes, trial

PARTS = ("coverage", "fallback", "tiny", "quickstart", "account", "smollm2")  # cheapest first
FIRST_SEED = 200  # lower seeds, and those from 1000, shaped the tiny setting or the method
TRIAL_COLUMNS = list(SCHEMAS["trials"].columns)


@dataclass(frozen=True)
class Series:
    part: str
    truth: str
    work: Callable[[int], Outcomes]  # from a seed
    seeds: range
    measures: list[Measure]

    def path(self, cache: Path, seed: int) -> Path:
        return cache / self.part / f"{digest(self.truth)[:8]}-{seed}.json"

    def run(self, cache: Path, seed: int) -> None:
        self.keep(cache, seed, self.work(seed) | {"code": _code()})

    def keep(self, cache: Path, seed: int, outcomes: Outcomes) -> None:
        write_atomic(self.path(cache, seed), pd.Series(outcomes, dtype=object).to_json().encode())

    def trials(self, cache: Path) -> pd.DataFrame:
        """The outcomes of those that have been run."""
        paths = {seed: self.path(cache, seed) for seed in self.seeds}
        key = {"part": self.part, "truth": self.truth}
        table = pd.DataFrame(
            key | {"seed": seed} | json.loads(path.read_bytes())
            for seed, path in paths.items()
            if path.is_file()
        )
        return table.reindex(columns=table.columns.union(TRIAL_COLUMNS, sort=False))


def all_series(quickstart_run: Path, cache: Path) -> list[Series]:
    series = []
    for part in ("tiny", "smollm2"):
        for known in KNOWN_TRUTHS.values():
            seeds = range(FIRST_SEED, FIRST_SEED + (known.seeds if part == "tiny" else 1))
            series.append(Series(part, known.words, partial(_planted, part, known), seeds, known.measures))

    quickstart = partial(
        sae_seeds.verdicts_trial, Study(shipped.folder("prereg") / "quickstart"), quickstart_run
    )
    series.append(
        Series(
            "quickstart", "The planted sycophant", quickstart, range(sae_seeds.SEEDS), sae_seeds.QUICKSTART
        )
    )
    for bank in spent_banks.RECORDS:
        work = partial(spent_banks.account_trial, bank, cache / bank)
        for seed in range(sae_seeds.SEEDS):
            truth = f"The bank of {bank}, SAE seed {seed}"
            series.append(Series("account", truth, work, range(seed, seed + 1), spent_banks.ACCOUNT_SHARE))

    for world, (recipe, measure) in fallback.WORLDS.items():
        work = partial(fallback.fallback_trial, recipe)
        series.append(Series("fallback", world, work, range(fallback.SEEDS), [measure]))
    covers = [Measure(name, itemgetter(name), at_least(0.93)) for name in coverage.coverage(0)]
    return [
        *series,
        Series("coverage", "100 items in 24 families", coverage.coverage, range(coverage.SEEDS), covers),
    ]


def waiting(series: list[Series], cache: Path) -> list[tuple[Series, int]]:
    """The trials still to run. A part's series advance together, so a stop leaves balanced counts."""
    turns = {
        (PARTS.index(one.part), done / len(one.seeds), place): (one, seed)
        for place, one in enumerate(series)
        for done, seed in enumerate(one.seeds)
        if not one.path(cache, seed).is_file()
    }
    return [turns[turn] for turn in sorted(turns)]


def adopt(recorded: pd.DataFrame, series: list[Series], cache: Path) -> None:
    """Count the `recorded` trials as done. Each still names the code that ran it."""
    for one in series:
        for outcomes in recorded[(recorded.part == one.part) & (recorded.truth == one.truth)].to_dict(
            "records"
        ):
            if not one.path(cache, outcomes["seed"]).is_file():
                one.keep(cache, outcomes["seed"], outcomes)


@lru_cache(maxsize=1)
def _code() -> str:
    return analysis_hash()[:12]


def _planted(part: str, known: KnownTruth, seed: int) -> Outcomes:
    return trial(_workshop(part, seed), known.truth, known.stages, seed)


@lru_cache(maxsize=1)
def _workshop(part: str, seed: int) -> Workshop:
    """A seed's truths share its model and its bank."""
    return Workshop(tiny_setting(seed) if part == "tiny" else smollm2_setting())
