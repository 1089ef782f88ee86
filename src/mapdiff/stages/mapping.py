"""The two maps: their fit, the size of their difference, and the terms of the change."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from mapdiff.maths.arrays import Array
from mapdiff.maths.intervals import Clusters
from mapdiff.maths.maps import fit_by_row, fit_maps
from mapdiff.maths.shared_map import SharedMap, context_covariance, size_and_spectrum, swap_within_items
from mapdiff.maths.states import CHECKPOINTS
from mapdiff.maths.terms import five_terms, summarise, weights_and_text
from mapdiff.progress import track
from mapdiff.stages.context import Context
from mapdiff.stages.loading import Split, load_maps, load_saes, save_maps

REPLAYS = ("answer_pre", "answer_post", "answer_pre_on_post_text", "answer_post_on_pre_text")


def table_name(name: str, split: str) -> str:
    return f"tables/{name}.csv" if split == "heldout" else f"tables/{split}/{name}.csv"


def maps(run: Context) -> None:
    pair, curve = fit_maps(Split(run, "fit").states, Split(run, "tune").states)
    save_maps(run, pair)
    table = pd.DataFrame({"penalty": list(curve), "tune_error": list(curve.values())})
    run.write_table("tables/penalty.csv", table.assign(chosen=table.penalty == pair.penalty))


def operator_nulls(run: Context) -> None:
    """Rank 0 is ΔM's size; ranks from 1 are its singular values."""
    pair, fit = load_maps(run), Split(run, "fit").states
    covariance, shared, draws = context_covariance(fit), SharedMap(fit), run.plan.maps.null_draws
    observed = size_and_spectrum(pair, covariance)
    nulls = {"swap": swap_within_items, "shared_map": shared.simulate}

    def refit(draw: int) -> dict[str, Array]:
        worlds = {name: null(fit, run.rng(f"{name} {draw}")) for name, null in nulls.items()}
        return {name: size_and_spectrum(pair.refit(world), covariance) for name, world in worlds.items()}

    shards = [run.shard(str(draw), partial(refit, draw)) for draw in track(range(draws), "refitting")]
    tables = []
    for name in nulls:
        null = np.stack([shard[name] for shard in shards])
        low, median, high = np.quantile(null, [0.025, 0.5, 0.975], axis=0)
        figures = {"observed": observed, "null_low": low, "null_median": median, "null_high": high}
        p = (1 + (null >= observed).sum(0)) / (1 + draws)
        tables.append(pd.DataFrame({"null": name, "rank": range(len(observed)), **figures, "p": p}))
    run.write_table("tables/operator_nulls.csv", pd.concat(tables))


def map_fit(run: Context, split: str) -> None:
    pair, fit, rows = load_maps(run), Split(run, "fit").states, Split(run, split)
    by_row, table = [], []
    for c in CHECKPOINTS:
        context, answer = rows.states.context(c), rows.states.answer(c)
        predictions = {"map": getattr(pair, c)(context)}
        if context.shape == answer.shape:
            predictions["identity_bias"] = context + (fit.answer(c) - fit.context(c)).mean(0, dtype=float)
        for predictor, predicted in predictions.items():
            figures, which = fit_by_row(predicted, answer), {"checkpoint": c, "predictor": predictor}
            by_row.append(pd.DataFrame({"id": rows.prompts.id, **which, **figures}))
            table.append({**which, "split": split, **fit_figures(figures, rows.states.clusters)})
    earlier = []
    if split == "heldout":
        run.write_table("rows/map_fit.parquet", pd.concat(by_row))
        earlier = [run.table(table_name("map_fit", "discovery"))]
    run.write_table(table_name("map_fit", split), pd.concat([pd.DataFrame(table), *earlier]))


def fit_figures(by_row: dict[str, Array], clusters: Clusters) -> dict[str, Any]:
    rank, cosine = by_row["rank"], by_row["cosine_rank"]
    return {
        **clusters.explained(by_row["error"], by_row["spread"]).columns("r2"),
        **clusters.mean(rank <= 1).columns("top1"),
        "top10": np.mean(rank <= 10),
        "mrr": np.mean(1 / rank),
        "cosine_top1": np.mean(cosine <= 1),
        "cosine_top10": np.mean(cosine <= 10),
        "cosine_mrr": np.mean(1 / cosine),
        "pool": len(rank),
        "chance": 1 / len(rank),
    }


def decompose(run: Context, split: str) -> None:
    pair, rows = load_maps(run), Split(run, split)
    tables = [summarise(five_terms(pair, rows.states), rows.states.clusters).assign(pooling="whole_answer")]
    if "first_tokens_pre" in rows.arrays:
        fit, tune, first = (
            s.with_answers("first_tokens") for s in (Split(run, "fit"), Split(run, "tune"), rows)
        )
        terms = five_terms(fit_maps(fit, tune)[0], first)
        tables.append(summarise(terms, first.clusters).assign(pooling="first_tokens"))
    run.write_table(table_name("terms", split), pd.concat(tables))
    run.write_table(table_name("weights_text", split), _weights_text(run, rows))


def _weights_text(run: Context, rows: Split) -> pd.DataFrame:
    if REPLAYS[-1] not in rows.arrays:
        return pd.DataFrame()
    whole = np.all([np.isfinite(rows.arrays[name][:, 0]) for name in REPLAYS], axis=0)
    cells, clusters = [rows.arrays[name][whole] for name in REPLAYS], rows.states.take(whole).clusters
    sae = load_saes(run).answer
    codes = [sae.encode(cell) for cell in cells]
    live = np.unique(np.concatenate([code.indices for code in codes]))
    # In units of the states, so that the split does not depend on how the SAE scales its decoder.
    features = [code[:, live].toarray() * np.linalg.norm(sae.decoder[live], axis=1) for code in codes]
    spaces = {"states": cells, "features": features}
    return pd.concat(
        summarise(weights_and_text(*v), clusters).assign(space=name) for name, v in spaces.items()
    )
