"""Choosing the layer, and fitting the maps and SAEs there."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from mapdiff.files import sha256
from mapdiff.method.features.codes import Saes
from mapdiff.method.maps.fit import MapPair, fit_maps
from mapdiff.saes.train import train_sae
from mapdiff.stats.arrays import Array
from mapdiff.stats.ridge import tuned_ridge
from mapdiff.stats.states import CHECKPOINTS, States

LEAST_MOVED = 0.1  # of the most that any layer moves; below it, the change has not arrived yet
ROUNDING = 1e-4  # of the states' spread
NEAR_BEST = 0.02  # in R²
FEWEST_ITEMS = 4  # in each half, for a ridge fit and its penalty
SAE = {"width": 128, "k": 8, "steps": 400}


def has_enough_items(prompts: pd.DataFrame) -> bool:
    return all(prompts.item[prompts.half == half].nunique() >= FEWEST_ITEMS for half in ("search", "test"))


def _tuning(prompts: pd.DataFrame) -> Array:
    """A fifth of each half's items, on which ridge penalties are chosen."""
    tuning_items = []
    for _, items in prompts.groupby("half").item:
        tuning_items += sorted(set(items), key=sha256)[::5]
    return prompts.item.isin(tuning_items).to_numpy(bool)


def curve(
    prompts: pd.DataFrame, arrays: dict[str, Array], layers: Sequence[int], given: int | None
) -> pd.DataFrame:
    """Each layer's change in the answer state on pre's text: its size, and its R² from the context.

    Unless one is `given`, the chosen layer is the first whose R² is near the best.
    """
    rows = []
    for at, layer in enumerate(layers):
        before = arrays["answer_pre"][:, at]
        after = arrays["same_text_post"][:, at]
        known = np.isfinite(before[:, 0] + after[:, 0])
        contexts = arrays["context_pre"][known, at]
        rows.append({"layer": layer} | _change_at(prompts[known], contexts, before[known], after[known]))
    table = pd.DataFrame(rows, columns=["layer", "r2", "moved", "constant"])
    r2 = table.r2.where(table.moved >= LEAST_MOVED * table.moved.max())
    if r2.iloc[:-1].notna().any():  # split at the last block, the reader alone would decide the first token
        r2.iloc[-1] = np.nan
    best = next(iter(table.layer[r2 >= r2.max() - NEAR_BEST]), layers[-1])
    return table.assign(chosen=table.layer == (best if given is None else given))


def _change_at(prompts: pd.DataFrame, contexts: Array, before: Array, after: Array) -> dict[str, float]:
    """How far one layer's answer states `moved`, the share that is `constant`, and the contexts' `r2`."""
    if not has_enough_items(prompts):
        return {"moved": 0.0}
    change = (after - before).astype(float)
    spread = before.var(0).sum()
    mean_square = np.square(change).sum(1).mean()
    tested = (prompts.half == "test").to_numpy(bool)
    tested_variance = change[tested].var(0).sum()
    if not (mean_square > ROUNDING**2 * spread > 0 and tested_variance > 0):
        return {"moved": 0.0}
    tuning = _tuning(prompts)
    fit = ~tested & ~tuning
    tune = ~tested & tuning
    ridge = tuned_ridge(contexts[fit], change[fit], contexts[tune], change[tune])
    errors = ridge(contexts[tested]) - change[tested]
    return {
        "moved": np.sqrt(mean_square / spread),
        "constant": np.square(change.mean(0)).sum() / mean_square,
        "r2": 1 - np.square(errors).sum(1).mean() / tested_variance,
    }


def states_of(prompts: pd.DataFrame, arrays: dict[str, Array]) -> tuple[States, Array]:
    """One layer's states, for the prompts that both checkpoints answered; and which those are."""
    states = {f"{kind}_{c}": arrays[f"{kind}_{c}"] for kind in Saes._fields for c in CHECKPOINTS}
    answered = np.isfinite(states["answer_pre"][:, 0] + states["answer_post"][:, 0])
    items = prompts.item.to_numpy(str)
    return States(**states, items=items, families=items).take(answered), answered


def maps_and_saes(prompts: pd.DataFrame, arrays: dict[str, Array]) -> tuple[MapPair, Saes]:
    """Fitted on both halves, since no finding's size rests on them."""
    states, answered = states_of(prompts, arrays)
    tune = _tuning(prompts[answered])
    maps = fit_maps(states.take(~tune), states.take(tune))[0]
    context_sae = train_sae(np.vstack([states.context_pre, states.context_post]), **SAE, seed=0)
    answer_sae = train_sae(np.vstack([states.answer_pre, states.answer_post]), **SAE, seed=1)
    return maps, Saes(context_sae, answer_sae)


def closest(values: Array, target: Array, least: float = 0.3) -> float:
    """The column of `values` [n, F] that correlates best with `target` [n]; NaN if none reaches `least`."""
    if not len(target):
        return np.nan
    x = values - values.mean(0)
    y = target - target.mean()
    correlations = y @ x / np.maximum(np.linalg.norm(x, axis=0) * np.linalg.norm(y), 1e-12)
    return float(correlations.argmax()) if correlations.max() >= least else np.nan
