"""Summary tables of the validation: rates over seeds, their Monte Carlo intervals, and target checks."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import stats

from mapdiff.maths.power import POWER
from validation.trials import BEHAVIORAL, EFFECTS, SIZES
from validation.worlds import FAMILIES_AN_ITEM, ITEMS

FALSE = "any_replicated"
NEAR = 0.8, 1.25  # an effect in this range of the detectable one counts as close to it


class Target(NamedTuple):
    words: str
    least: float = 0
    most: float = 1


# 16 of 200: a true rate of 5% goes over that in 2% of runs.
RARE = Target("at most 5%", most=0.08)
USUAL = Target("at least 90%", least=0.9)
COVERS = Target("at least 93%", least=0.93)
MOSTLY = Target("over half", least=0.5)

MEASURES = {
    FALSE: "a false relationship",
    "intercept_takes_it": "the intercept term takes the change",
    "context_takes_it": "the context term takes the change",
    "terms_cancel": "the terms cancel",
    "any_behavioral": "any behavioral claim is supported",
    "recovered": "planted relationships that replicate",
    "slope_close": "of those, raw slopes within 15% of the truth",
    "unplanted": "a pair that was not planted replicates too",
    "seen": "the change is seen in the preactivation",
    "predicts_behavior": "predicts_behavior is supported",
    "beats_baselines": "beats_baselines is supported",
    "bystander_passes": "the bystander passes the test too, before the freeze",
    "told_apart": "the report tells them apart",
    "sae_fitness_fails": "the SAE gate fails",
    "map_fitness_fails": "the map gate fails",
}
WORLDS: dict[str, tuple[str, dict[str, Target | None]]] = {
    "nothing": ("Nothing changes", {FALSE: RARE}),
    "shift": ("Only a constant answer shift", {FALSE: RARE, "intercept_takes_it": USUAL}),
    "movement": ("Only the contexts move", {FALSE: RARE, "context_takes_it": USUAL}),
    "re_encoded": (
        "Contexts are re-encoded, and answers stay",
        {FALSE: RARE, "terms_cancel": USUAL, "any_behavioral": RARE},
    ),
    "drives": (
        "Three relationships of 0.5 sd drive behavior",
        {
            "recovered": USUAL,
            "slope_close": USUAL,
            "predicts_behavior": USUAL,
            "beats_baselines": RARE,
            "sae_fitness_fails": RARE,
            "map_fitness_fails": RARE,
        },
    ),
    "inert": (
        "Three relationships that do not touch behavior",
        {"recovered": USUAL, "any_behavioral": RARE, "unplanted": None},
    ),
    "few_scores": ("Eight relationships drive one answer feature; few scores", {"beats_baselines": MOSTLY}),
    "below_gate": ("A change stays below the answer feature’s gate", {"seen": USUAL, "recovered": RARE}),
    "bystander": (
        "A bystander fires with the true feature",
        {"bystander_passes": None, "told_apart": USUAL},
    ),
    "unseen": ("An SAE misses the changed direction", {"sae_fitness_fails": USUAL}),
    "no_signal": ("A map with no signal", {"map_fitness_fails": USUAL}),
    "real linear": ("One linear map", {FALSE: RARE}),
    "real nonlinear 0.1": ("One map, a tenth of it nonlinear", {FALSE: RARE}),
    "real blind": ("One map, blind to the context movement", {FALSE: RARE}),
    "real nonlinear 0.5": ("One map, with a nonlinear part half as large as the linear", {FALSE: None}),
    "real thinned 3": ("One linear map, 3 pooled fit rows a dimension", {FALSE: None}),
    "real thinned 1.5": ("One linear map, 1.5 pooled fit rows a dimension", {FALSE: None}),
}

Row = dict[str, Any]


def rate(shares: pd.Series) -> Row:
    """The mean of the per-study proportions, with a Wilson 95% interval.

    A study counts as one trial even if it has several relationships, which is conservative.
    """
    shares = shares.dropna()
    count, mean, z = len(shares), shares.mean(), stats.norm.ppf(0.975)
    if not count:
        return {"rate": np.nan, "rate_low": np.nan, "rate_high": np.nan, "studies": 0}
    centre, half = count * mean + z**2 / 2, z * np.sqrt(count * mean * (1 - mean) + z**2 / 4)
    low, high = np.clip(np.array([centre - half, centre + half]) / (count + z**2), 0, 1).round(12)
    return {"rate": mean, "rate_low": low, "rate_high": high, "studies": count}


def _judged(part: str, world: str, measure: str, shares: pd.Series, target: Target | None) -> Row:
    found = rate(shares)
    status = (
        "no_target" if target is None else "met" if target.least <= found["rate"] <= target.most else "missed"
    )
    where = {"part": part, "world": world, "measure": measure}
    return where | found | {"target": target and target.words, "status": status}


def by_world(outcomes: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """For each world, a table with a row for each seed and a column for each outcome."""
    return {
        str(world): rows.pivot(index="seed", columns="figure", values="value")[rows.figure.unique()]
        for world, rows in outcomes.groupby("world", sort=False)
    }


def targets(worlds: dict[str, pd.DataFrame]) -> pd.DataFrame:
    rows = [
        _judged(
            "real" if name.startswith("real") else "simulated", title, MEASURES[f], worlds[name][f], target
        )
        for name, (title, wanted) in WORLDS.items()
        for f, target in wanted.items()
    ]
    rows += [
        _judged("coverage", str(name), "the interval holds the truth", covered, COVERS)
        for name, covered in worlds["coverage"].items()
    ]
    for claim, studies in _power_studies(worlds).groupby("claim", sort=False):
        ratio = studies.effect / studies.detectable
        beyond = Target(f"at least {POWER:.0%}", least=POWER) if (ratio >= 1).any() else None
        for words, chosen, target in (
            ("found, if the effect is at least the detectable one", ratio >= 1, beyond),
            ("found, if the effect is close to the detectable one", ratio.between(*NEAR), None),
        ):
            rows.append(_judged("power", str(claim), words, studies.found[chosen], target))
    return pd.DataFrame(rows)


def _sweep(worlds: dict[str, pd.DataFrame]) -> Iterator[tuple[float, int, pd.DataFrame]]:
    for size in SIZES:
        for effect in EFFECTS:
            yield (
                effect,
                round(ITEMS["heldout"] * size) * FAMILIES_AN_ITEM,
                worlds[f"sweep {effect:g} {size:g}"],
            )


def recovery(worlds: dict[str, pd.DataFrame], real_rows: int) -> pd.DataFrame:
    cells = [("simulated", *cell) for cell in _sweep(worlds)]
    planted = (name for name in worlds if name.startswith("real planted"))
    cells += [("real", float(name.split()[-1]), real_rows, worlds[name]) for name in planted]
    return pd.DataFrame(
        {"contexts": contexts, "rows": rows, "effect": effect, **rate(found.recovered)}
        for contexts, effect, rows, found in cells
    )


def _power_studies(worlds: dict[str, pd.DataFrame]) -> pd.DataFrame:
    """Each study's minimum detectable effect and true effect (as planted, or its world's mean estimate)."""
    cells = [(f"{effect:g} sd, {rows} rows", effect, found) for effect, rows, found in _sweep(worlds)]
    tables = []
    for world, planted, found in [*cells, ("few scores", np.nan, worlds["few_scores"])]:
        truths = {claim: (found[f"estimate_{claim}"].mean(), found[claim]) for claim in BEHAVIORAL}
        if not np.isnan(planted):
            truths["relationships_replicate"] = planted, found.seen
        for claim, (effect, detected) in truths.items():
            figures = {"effect": effect, "detectable": found[f"detectable_{claim}"], "found": detected}
            tables.append(pd.DataFrame({"claim": claim, "world": world, **figures}))
    return pd.concat(tables, ignore_index=True)


def power(worlds: dict[str, pd.DataFrame]) -> pd.DataFrame:
    return pd.DataFrame(
        {
            "claim": claim,
            "world": world,
            "effect": rows.effect.iloc[0],
            "detectable": rows.detectable.median(),
        }
        | rate(rows.found)
        for (claim, world), rows in _power_studies(worlds).groupby(["claim", "world"], sort=False)
    )
