"""Whole answers: a few are run on past the limit, to be read and to measure their length."""

from typing import Any

import numpy as np
import pandas as pd

from mapdiff.explore.behaviors import LENGTH
from mapdiff.explore.measures import Evidence
from mapdiff.explore.survey import Surveyor
from mapdiff.models.description import rescaled_above
from mapdiff.stats.arrays import Array
from mapdiff.stats.intervals import ALPHA
from mapdiff.stats.leanings import log_chances

MOST_TOKENS = 256
RUN_ON = 20  # random prompts with an answer that was cut off
SHOWN = 3  # of each kind
RESAMPLES = 2000


def limit_of(surveyor: Surveyor, prompts: pd.DataFrame, most: int) -> int:
    """The longest whole answer, which every prompt must leave room for."""
    config = surveyor.pair.prompter.config
    longest = max(map(len, surveyor.encoded(prompts)))
    edges = (getattr(config, "max_position_embeddings", None), rescaled_above(config))
    rooms = [edge - longest for edge in edges if edge and edge >= longest]
    return max(min([most, *rooms]), surveyor.pair.generation.max_tokens)


def whole_answers(surveyor: Surveyor, evidence: Evidence, limit: int) -> pd.DataFrame:
    """Both answers to the prompts that changed most, and to a random sample.

    The sample grows until `RUN_ON` of its prompts need more tokens, so short answers give a large one.
    """
    prompts = evidence.prompts
    sides = {"pre": evidence.pre.answers, "post": evidence.post.answers}
    is_cut = (sides["pre"].cut_off | sides["post"].cut_off).to_numpy()
    most_changed = _most_changed(evidence)
    shuffled = np.random.default_rng(1).permutation(np.setdiff1d(np.arange(len(prompts)), most_changed))
    rows = np.concatenate([most_changed, shuffled[is_cut[shuffled].cumsum() <= RUN_ON]])
    chosen = np.where(np.isin(rows, most_changed), "most_changed", "random")
    tables = []
    for checkpoint, answers in sides.items():
        table = answers.iloc[rows][["text", "tokens", "cut_off"]]
        cut = table.index[table.cut_off]
        if len(cut) and limit > surveyor.pair.generation.max_tokens:
            longer = surveyor.up_to(limit).greedy_answers(checkpoint, prompts.iloc[cut], at_loops=True)
            table = pd.concat([table.drop(cut), longer.set_axis(cut)[table.columns]]).loc[rows]
        tables.append(table.assign(id=prompts.id.to_numpy()[rows], checkpoint=checkpoint, chosen=chosen))
    return pd.concat(tables)


def _most_changed(evidence: Evidence) -> Array:
    """Among prompts whose answers differ, those on whose answer most of the words' probability moved."""
    differing = np.flatnonzero(evidence.pre.answers.text != evidence.post.answers.text)
    moved = []
    for row in differing:
        before = np.exp(log_chances(evidence.pre.chances[row]))
        after = np.exp(log_chances(evidence.post.chances[row]))
        moved.append((np.abs(after - before).sum(1) / (after + before).sum(1)).sum())
    return differing[np.argsort(moved, kind="stable")[::-1][:SHOWN]]


def length_row(whole: pd.DataFrame) -> dict[str, Any]:
    """The median length of the random answers, and a bootstrap interval for its change.

    An answer that was cut off is only known to be longer than it is. A figure that depends on how much
    longer is NaN.
    """
    sample = whole[whole.chosen == "random"]
    at_least = {c: table.tokens.to_numpy(float) for c, table in sample.groupby("checkpoint")}
    at_most = {c: np.where(table.cut_off, np.inf, table.tokens) for c, table in sample.groupby("checkpoint")}
    n = len(at_least["pre"])
    resamples = np.random.default_rng(0).integers(n, size=(RESAMPLES, n))
    lowest = np.median(at_least["post"][resamples], 1) - np.median(at_most["pre"][resamples], 1)
    highest = np.median(at_most["post"][resamples], 1) - np.median(at_least["pre"][resamples], 1)
    figures = {
        "pre": np.median(at_most["pre"]),
        "post": np.median(at_most["post"]),
        "change_low": np.quantile(lowest, ALPHA / 2, method="lower"),
        "change_high": np.quantile(highest, 1 - ALPHA / 2, method="higher"),
    }
    known = {name: value if np.isfinite(value) else np.nan for name, value in figures.items()}
    described = {"behavior": LENGTH, "n": n, "scored_by": "the median of whole answers"}
    return described | known | {"change": known["post"] - known["pre"]}
