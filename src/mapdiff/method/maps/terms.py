"""Two exact decompositions of the change in answer states, Δa.

By the maps, with μ the mean pre context and r a residual:

    Δa = M_pre Δc  +  (ΔM μ + Δb)  +  ΔM (c_pre − μ)  +  ΔM Δc       +  Δr
         context      intercept       operator           interaction    residual

And by teacher-forcing each checkpoint on the other's answer: into weights, text and their interaction.
"""

import numpy as np
import pandas as pd

from mapdiff.method.columns import TERM
from mapdiff.method.features.saes import load_saes
from mapdiff.method.maps.fit import MapPair, fit_maps, load_maps
from mapdiff.method.splits import Split, for_split, load_split
from mapdiff.record.column_types import table, text
from mapdiff.record.schemas import register
from mapdiff.runner.stage_run import StageRun
from mapdiff.stats.algebra import mapped
from mapdiff.stats.arrays import Array
from mapdiff.stats.decomposition import REPLAYS, summarise, weights_and_text
from mapdiff.stats.states import States

TERMS = "tables/terms.csv"
WEIGHTS_TEXT = "tables/weights_text.csv"

TERMS_SCHEMA = table("pooling term", text("pooling", "whole_answer", "first_tokens"), TERM)
WEIGHTS_TEXT_SCHEMA = table("space term", text("space", "states", "features"), TERM)
register(
    {
        TERMS: TERMS_SCHEMA,
        for_split(TERMS, "discovery"): TERMS_SCHEMA,
        WEIGHTS_TEXT: WEIGHTS_TEXT_SCHEMA,
        for_split(WEIGHTS_TEXT, "discovery"): WEIGHTS_TEXT_SCHEMA,
    }
)


def five_terms(maps: MapPair, states: States) -> dict[str, Array]:
    """Five [n, a] terms that sum to Δa on every row."""
    context_change = states.context_post.astype(float) - states.context_pre
    intercept = maps.operator_change @ maps.centre + maps.post.bias - maps.pre.bias
    return {
        "context": mapped(context_change, maps.pre.weight),
        "intercept": np.tile(intercept, (len(states), 1)),
        "operator": maps.operator_term(states),
        "interaction": mapped(context_change, maps.operator_change),
        "residual": states.answer_change - maps.predict_change(states),
    }


def decompose(run: StageRun, split: str) -> None:
    """Both decompositions on a split. The five terms are repeated on the answers' first tokens."""
    rows = load_split(run, split)
    terms = five_terms(load_maps(run), rows.states)
    tables = [summarise(terms, rows.states.clusters).assign(pooling="whole_answer")]
    if "first_tokens_pre" in rows.arrays:
        fit = load_split(run, "fit").with_answers("first_tokens")
        tune = load_split(run, "tune").with_answers("first_tokens")
        first_tokens = rows.with_answers("first_tokens")
        terms = five_terms(fit_maps(fit, tune)[0], first_tokens)
        tables.append(summarise(terms, first_tokens.clusters).assign(pooling="first_tokens"))
    run.write_table(for_split(TERMS, split), pd.concat(tables))
    run.write_table(for_split(WEIGHTS_TEXT, split), _weights_against_text(run, rows))


def _weights_against_text(run: StageRun, rows: Split) -> pd.DataFrame:
    """In the states and in the answer SAE's codes. Empty for a bundle that has no replays."""
    if REPLAYS[-1] not in rows.arrays:
        return pd.DataFrame()
    complete = np.all([np.isfinite(rows.arrays[name][:, 0]) for name in REPLAYS], axis=0)
    clusters = rows.states.take(complete).clusters
    states = [rows.arrays[name][complete] for name in REPLAYS]
    answer = rows.encoded(load_saes(run)).answer
    codes = [answer.pre[complete], answer.post[complete], *map(answer.sae.encode, states[2:])]
    spaces = {"states": states, "features": [answer.sae.in_state_units(cell) for cell in codes]}
    return pd.concat(
        summarise(weights_and_text(*cells), clusters).assign(space=space) for space, cells in spaces.items()
    )
