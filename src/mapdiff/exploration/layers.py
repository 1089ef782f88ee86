"""Choosing the layer, and fitting the maps and SAEs there."""

import numpy as np
import pandas as pd

from mapdiff.files import sha256
from mapdiff.maths.arrays import Array
from mapdiff.maths.features import Saes
from mapdiff.maths.maps import MapPair, fit_maps
from mapdiff.maths.ridge import tuned_ridge
from mapdiff.maths.states import CHECKPOINTS, States
from mapdiff.saes.train import train_sae

LEAST_MOVED = 0.1  # of the most that any layer moves; below it, the change has not arrived yet
ROUNDING = 1e-4  # of the states' spread
NEAR_BEST = 0.02  # in R²
SAE = {"width": 128, "k": 8, "steps": 400}


def _tuning(prompts: pd.DataFrame) -> Array:
    """A fifth of each half's items, on which ridge penalties are chosen."""
    each = (sorted(set(own), key=sha256)[::5] for _, own in prompts.groupby("half").item)
    return prompts.item.isin([item for items in each for item in items]).to_numpy(bool)


def curve(
    prompts: pd.DataFrame, arrays: dict[str, Array], layers: list[int], given: int | None
) -> pd.DataFrame:
    """Each layer's change in the answer state on pre's text: its size, and its R² from the context.

    Unless one is `given`, the chosen layer is the first whose R² is near the best.
    """
    rows = []
    for at, layer in enumerate(layers):
        x, before, after = (arrays[name][:, at] for name in ("context_pre", "answer_pre", "same_text_post"))
        known = np.isfinite(before[:, 0] + after[:, 0])
        x, y, spread = x[known], (after - before)[known].astype(float), before[known].var(0).sum()
        tested, tune = (prompts.half[known] == "test").to_numpy(bool), _tuning(prompts[known])
        fit, tuned = ~tested & ~tune, ~tested & tune
        size, row = np.square(y).sum(1).mean(), {"layer": layer, "moved": 0.0}
        if size > ROUNDING**2 * spread > 0 and y[tested].var(0).sum() > 0:
            error = tuned_ridge(x[fit], y[fit], x[tuned], y[tuned])(x[tested]) - y[tested]
            row |= {"moved": np.sqrt(size / spread), "constant": np.square(y.mean(0)).sum() / size}
            row["r2"] = 1 - np.square(error).sum(1).mean() / y[tested].var(0).sum()
        rows.append(row)
    table = pd.DataFrame(rows, columns=["layer", "r2", "moved", "constant"])
    r2 = table.r2.where(table.moved >= LEAST_MOVED * table.moved.max())
    if r2.iloc[:-1].notna().any():  # split at the last block, the reader alone would decide the first token
        r2.iloc[-1] = np.nan
    best = next(iter(table.layer[r2 >= r2.max() - NEAR_BEST]), layers[-1])
    return table.assign(chosen=table.layer == (best if given is None else given))


def states_of(prompts: pd.DataFrame, arrays: dict[str, Array]) -> tuple[States, Array]:
    """One layer's states, for the prompts that both checkpoints answered; and which those are."""
    own = {f"{kind}_{c}": arrays[f"{kind}_{c}"] for kind in Saes._fields for c in CHECKPOINTS}
    answered, items = (
        np.isfinite(own["answer_pre"][:, 0] + own["answer_post"][:, 0]),
        prompts.item.to_numpy(str),
    )
    return States(**own, items=items, families=items).take(answered), answered


def maps_and_saes(prompts: pd.DataFrame, arrays: dict[str, Array]) -> tuple[MapPair, Saes]:
    """From both halves, since no finding's size rests on them."""
    states, answered = states_of(prompts, arrays)
    tune = _tuning(prompts[answered])
    pooled = (np.vstack([getattr(states, kind)(c) for c in CHECKPOINTS]) for kind in Saes._fields)
    maps = fit_maps(states.take(~tune), states.take(tune))[0]
    return maps, Saes(*(train_sae(own, **SAE, seed=seed) for seed, own in enumerate(pooled)))


def closest(values: Array, target: Array, least: float = 0.3) -> float:
    """The column of `values` [n, F] that correlates best with `target` [n]; NaN if none reaches `least`."""
    x, y = values - values.mean(0), target - target.mean()
    r = y @ x / np.maximum(np.linalg.norm(x, axis=0) * np.linalg.norm(y), 1e-12)
    return float(r.argmax()) if r.max() >= least else np.nan
