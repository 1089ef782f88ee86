"""Fitting the two maps, testing their difference against nulls, and decomposing the change."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from mapdiff.engine.stage_run import StageRun
from mapdiff.maths.arrays import Array
from mapdiff.maths.goodness import chance, fit_by_row, pools
from mapdiff.maths.intervals import Clusters
from mapdiff.maths.maps import MapPair, fit_maps
from mapdiff.maths.refits import Refits, in_white, size_and_spectrum
from mapdiff.maths.states import CHECKPOINTS, States
from mapdiff.maths.terms import REPLAYS, five_terms, summarise, weights_and_text
from mapdiff.progress import track
from mapdiff.stages.artifacts import Split, load_maps, load_saes, load_split, save_maps


def table_name(name: str, split: str) -> str:
    return f"tables/{name}.csv" if split == "heldout" else f"tables/{split}/{name}.csv"


def maps(run: StageRun) -> None:
    fit = load_split(run, "fit")
    pair, curve = fit_maps(fit.states, load_split(run, "tune").states, fit.shared.contexts)
    save_maps(run, pair)
    table = pd.DataFrame({"penalty": list(curve), "tune_error": list(curve.values())})
    run.write_table("tables/penalty.csv", table.assign(chosen=table.penalty == pair.penalty))


def operator_nulls(run: StageRun) -> None:
    """The size (rank 0) and singular values of ΔM, against refits under each null."""
    pair, shared, draws = load_maps(run), load_split(run, "fit").shared, run.plan.maps.null_draws
    contexts, answers = shared.contexts, [shared.fit.answer(c) for c in CHECKPOINTS]
    observed, refits = size_and_spectrum(in_white(pair, contexts), contexts), Refits(contexts, pair.penalty)
    nulls = {"swap": refits.swapped(answers), "shared_map": refits.simulated(shared)}

    def refit(draw: int) -> dict[str, Array]:
        return {
            name: size_and_spectrum(null(run.rng(f"{name} {draw}")), contexts) for name, null in nulls.items()
        }

    shards = [run.shard(str(draw), partial(refit, draw)) for draw in track(range(draws), "refitting")]
    tables = []
    for name in nulls:
        null = np.stack([shard[name] for shard in shards])
        low, median, high = np.quantile(null, [0.025, 0.5, 0.975], axis=0)
        figures = {"observed": observed, "null_low": low, "null_median": median, "null_high": high}
        p = (1 + (null >= observed).sum(0)) / (1 + draws)
        tables.append(pd.DataFrame({"null": name, "rank": range(len(observed)), **figures, "p": p}))
    run.write_table("tables/operator_nulls.csv", pd.concat(tables))


def map_fit(run: StageRun, split: str) -> None:
    rows = load_split(run, split)
    table, by_row = fit_tables(load_maps(run), load_split(run, "fit").states, rows.states, split)
    if split == "heldout":
        run.write_table("rows/map_fit.parquet", by_row.assign(id=rows.prompts.id))
        table = pd.concat([table, run.table(table_name("map_fit", "discovery"))])
    run.write_table(table_name("map_fit", split), table)


def fit_tables(pair: MapPair, fit: States, rows: States, split: str) -> tuple[pd.DataFrame, pd.DataFrame]:
    """R² and retrieval of each map and of identity plus bias, and the per-row errors and ranks."""
    table, by_row = [], []
    for c in CHECKPOINTS:
        context, answer = rows.context(c), rows.answer(c)
        predictions = {"map": getattr(pair, c)(context)}
        if context.shape == answer.shape:
            predictions["identity_bias"] = context + (fit.answer(c) - fit.context(c)).mean(0, dtype=float)
        for predictor, predicted in predictions.items():
            figures, which = fit_by_row(predicted, answer), {"checkpoint": c, "predictor": predictor}
            by_row.append(pd.DataFrame(which | figures))
            table.append({**which, "split": split, **fit_figures(figures, rows.clusters)})
    return pd.DataFrame(table), pd.concat(by_row)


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
        "pool": -(-len(rank) // pools(len(rank))),
        "chance": chance(len(rank)),
    }


def decompose(run: StageRun, split: str) -> None:
    pair, rows = load_maps(run), load_split(run, split)
    tables = [summarise(five_terms(pair, rows.states), rows.states.clusters).assign(pooling="whole_answer")]
    if "first_tokens_pre" in rows.arrays:
        fit, tune = (load_split(run, name).with_answers("first_tokens") for name in ("fit", "tune"))
        first = rows.with_answers("first_tokens")
        terms = five_terms(fit_maps(fit, tune)[0], first)
        tables.append(summarise(terms, first.clusters).assign(pooling="first_tokens"))
    run.write_table(table_name("terms", split), pd.concat(tables))
    run.write_table(table_name("weights_text", split), _weights_text(run, rows))


def _weights_text(run: StageRun, rows: Split) -> pd.DataFrame:
    if REPLAYS[-1] not in rows.arrays:
        return pd.DataFrame()
    whole = np.all([np.isfinite(rows.arrays[name][:, 0]) for name in REPLAYS], axis=0)
    cells, clusters = [rows.arrays[name][whole] for name in REPLAYS], rows.states.take(whole).clusters
    own = rows.encoded(load_saes(run)).answer
    codes = [own.pre[whole], own.post[whole], *map(own.sae.encode, cells[2:])]
    spaces = {"states": cells, "features": [own.sae.in_state_units(code) for code in codes]}
    return pd.concat(
        summarise(weights_and_text(*v), clusters).assign(space=name) for name, v in spaces.items()
    )
