"""Each checkpoint's ridge map a ≈ M c + b, and the gate on how well the maps predict new rows."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from mapdiff.method import frozen
from mapdiff.method.columns import CHECKPOINT, FIT_FIGURES
from mapdiff.method.maps.shared import WhitenedContexts
from mapdiff.method.outcomes import Measurement, gate
from mapdiff.method.splits import clusters_of, for_split, load_split
from mapdiff.plan.hypotheses import MAP_GATE
from mapdiff.record.column_types import finite, flags, table, text
from mapdiff.record.prompts import SPLIT
from mapdiff.record.run import Run
from mapdiff.record.schemas import register
from mapdiff.runner.stage_run import StageRun
from mapdiff.stats.algebra import mapped
from mapdiff.stats.arrays import Array
from mapdiff.stats.goodness import chance, fit_by_row, fit_figures
from mapdiff.stats.intervals import Estimate
from mapdiff.stats.ridge import AffineMap, RidgePath, tune_penalty
from mapdiff.stats.states import CHECKPOINTS, States

MAPS = "frozen/maps.safetensors"
PENALTIES = "tables/penalty.csv"
MAP_FIT = "tables/map_fit.csv"
MAP_FIT_ROWS = "rows/map_fit.parquet"

MAP_FIT_SCHEMA = table(
    "checkpoint split predictor", CHECKPOINT, SPLIT, text("predictor", "map", "identity_bias"), FIT_FIGURES
)
register(
    {
        PENALTIES: table("penalty", finite("penalty tune_error"), flags("chosen")),
        MAP_FIT: MAP_FIT_SCHEMA,
        for_split(MAP_FIT, "discovery"): MAP_FIT_SCHEMA,
        MAP_FIT_ROWS: table(
            "id checkpoint predictor",
            text("id predictor"),
            CHECKPOINT,
            finite("error spread rank cosine_rank"),
        ),
    }
)


@dataclass(frozen=True)
class MapPair:
    """The maps of pre and post. They share one input scale and penalty, as two would create a difference."""

    pre: AffineMap
    post: AffineMap
    centre: Array  # μ, the mean pre context of the fit rows, [c]
    scale: Array  # [c]
    penalty: float

    @cached_property
    def operator_change(self) -> Array:
        """ΔM, [a, c]."""
        return self.post.weight - self.pre.weight

    def predict_change(self, states: States) -> Array:
        """The predicted Δa, [n, a]."""
        return self.post(states.context_post) - self.pre(states.context_pre)

    def operator_term(self, states: States) -> Array:
        """ΔM (c_pre − μ), [n, a]."""
        return mapped(states.context_pre - self.centre, self.operator_change)

    def along(self, directions: Array) -> "MapPair":
        """The maps projected onto `directions` [m, a], so that they predict `directions @ a`."""
        return replace(
            self,
            pre=AffineMap(directions @ self.pre.weight, directions @ self.pre.bias),
            post=AffineMap(directions @ self.post.weight, directions @ self.post.bias),
        )


def fit_maps(
    fit: States, tune: States, contexts: WhitenedContexts | None = None
) -> tuple[MapPair, dict[float, float]]:
    """Fit both maps at the ridge penalty with the least error on `tune`; also return each penalty's error.

    `contexts` is a cached `WhitenedContexts(fit)`.
    """
    contexts = contexts or WhitenedContexts(fit)
    paths = {c: RidgePath(contexts.inputs[c], fit.answer(c)) for c in CHECKPOINTS}
    errors = [paths[c].error(tune.context(c), tune.answer(c)) for c in CHECKPOINTS]
    penalty, error_by_penalty = tune_penalty(lambda penalty: sum(error(penalty) for error in errors) / 2)
    fitted = MapPair(
        pre=paths["pre"].at(penalty),
        post=paths["post"].at(penalty),
        centre=contexts.inputs["pre"].mean,
        scale=contexts.scale,
        penalty=penalty,
    )
    return fitted, error_by_penalty


def maps(run: StageRun) -> None:
    """Fit the maps and freeze them."""
    fit = load_split(run, "fit")
    fitted, error_by_penalty = fit_maps(fit.states, load_split(run, "tune").states, fit.shared.contexts)
    run.write_arrays(MAPS, maps_as_arrays(fitted))
    curve = pd.DataFrame(error_by_penalty.items(), columns=["penalty", "tune_error"])
    run.write_table(PENALTIES, curve.assign(chosen=curve.penalty == fitted.penalty))


def load_maps(run: Run) -> MapPair:
    return maps_from_arrays(run.arrays(MAPS))


def maps_as_arrays(fitted: MapPair) -> dict[str, Array]:
    arrays = {
        "map/pre/weight": fitted.pre.weight,
        "map/pre/bias": fitted.pre.bias,
        "map/post/weight": fitted.post.weight,
        "map/post/bias": fitted.post.bias,
        "centre": fitted.centre,
        "scale": fitted.scale,
    }
    return frozen.narrowed(arrays) | {"penalty": np.array([fitted.penalty])}


def maps_from_arrays(arrays: dict[str, Array]) -> MapPair:
    arrays = frozen.widened(arrays)
    return MapPair(
        pre=AffineMap(arrays["map/pre/weight"], arrays["map/pre/bias"]),
        post=AffineMap(arrays["map/post/weight"], arrays["map/post/bias"]),
        centre=arrays["centre"],
        scale=arrays["scale"],
        penalty=float(arrays["penalty"][0]),
    )


def map_fit(run: StageRun, split: str) -> None:
    """Evaluate the frozen maps on a split."""
    rows = load_split(run, split)
    summary, by_row = fit_tables(load_maps(run), load_split(run, "fit").states, rows.states, split)
    if split == "heldout":
        run.write_table(MAP_FIT_ROWS, by_row.assign(id=rows.prompts.id))
        summary = pd.concat([summary, run.table(for_split(MAP_FIT, "discovery"))])
    run.write_table(for_split(MAP_FIT, split), summary)


def fit_tables(fitted: MapPair, fit: States, rows: States, split: str) -> tuple[pd.DataFrame, pd.DataFrame]:
    """R² and retrieval of each map and of identity plus bias, and the per-row errors and ranks."""
    summary = []
    by_row = []
    for checkpoint in CHECKPOINTS:
        context = rows.context(checkpoint)
        answer = rows.answer(checkpoint)
        predictions = {"map": getattr(fitted, checkpoint)(context)}
        if context.shape == answer.shape:
            bias = (fit.answer(checkpoint) - fit.context(checkpoint)).mean(0, dtype=float)
            predictions["identity_bias"] = context + bias
        for predictor, predicted in predictions.items():
            key = {"checkpoint": checkpoint, "predictor": predictor}
            errors_and_ranks = fit_by_row(predicted, answer)
            by_row.append(pd.DataFrame(key | errors_and_ranks))
            summary.append({**key, "split": split, **fit_figures(errors_and_ranks, rows.clusters)})
    return pd.DataFrame(summary), pd.concat(by_row)


def map_gate(run: Run, prompts: pd.DataFrame) -> dict[str, Any]:
    """On the held-out `prompts`, each map must beat the mean, identity plus bias, and chance retrieval."""
    return gate(MAP_GATE, MAP_FIT, _map_fitness(run, prompts))


def _map_fitness(run: Run, prompts: pd.DataFrame) -> Iterator[Measurement]:
    def above(what: str, estimate: Estimate, floor: float) -> Measurement:
        return Measurement(what, estimate.value, f"an interval above {floor:.2g}", estimate.low > floor)

    for checkpoint, rows in run.table(MAP_FIT_ROWS).groupby("checkpoint", sort=False):
        of_map = rows[rows.predictor == "map"].set_index("id")
        of_identity = rows[rows.predictor == "identity_bias"].set_index("id")
        clusters = clusters_of(prompts.set_index("id").loc[of_map.index])
        error = of_map.error.to_numpy()
        spread = of_map.spread.to_numpy()
        yield above(f"{checkpoint} map, R²", clusters.explained(error, spread), 0)
        if len(of_identity):  # there is none between states of different widths
            gain = clusters.ratio(of_identity.error[of_map.index].to_numpy() - error, spread)
            yield above(f"{checkpoint} map, R² over identity plus bias", gain, 0)
        top1 = clusters.mean(of_map["rank"].to_numpy() <= 1)
        yield above(f"{checkpoint} map, top-1 retrieval", top1, chance(len(of_map)))
