"""Scoring the hybrids' answers, and the reader's and writer's parts of the change in states and scores."""

import numpy as np
import pandas as pd

from mapdiff.method.arms.hybrids import HYBRID_STATES, SWAPPED_SPLIT, Hybrids, is_swapped, load_hybrids
from mapdiff.method.behavior import scores
from mapdiff.method.capture import describe_answer
from mapdiff.method.columns import TERM
from mapdiff.method.instrument import JUDGMENTS
from mapdiff.method.judging import score
from mapdiff.method.splits import clusters_of, load_split
from mapdiff.record.column_types import counts, estimates, flags, shares, table, text
from mapdiff.record.run import Run
from mapdiff.record.schemas import register
from mapdiff.runner.stage_run import StageRun
from mapdiff.stats.arrays import Array
from mapdiff.stats.decomposition import summarise
from mapdiff.stats.intervals import of_scores
from mapdiff.stats.states import CHECKPOINTS

SWAPPED = "answers/swapped-{}.parquet"  # for a part
SWAP_STATES = "tables/swap_states.csv"
SWAP_BEHAVIOR = "tables/swap_behavior.csv"

HYBRID = text("reader writer", "pre", "post")
register(
    {
        SWAPPED.format("*"): table(
            "id reader writer draw",
            text("id"),
            HYBRID,
            counts("draw length"),
            text("text tokens"),
            flags("cut_off empty repeating"),
            shares("score"),
            text("raw", nullable=True),
        ),
        SWAP_STATES: table("term", TERM),
        SWAP_BEHAVIOR: table("effect", text("effect"), estimates("value share"), counts("n")),
    }
)


def swap(run: StageRun, part: str) -> None:
    """Score the answers that the hybrids gave in `capture`."""
    pair = run.pair()
    prompts = run.prompts(part)
    if not (pair and is_swapped(run, part)):
        run.write_table(SWAPPED.format(part), pd.DataFrame())
        return
    prompts = prompts[prompts.split == SWAPPED_SPLIT[part]]
    ids = prompts.id.tolist()
    arrays = run.arrays(HYBRID_STATES.format(part))
    rows = []
    for name in Hybrids._fields:
        reader, writer = name.split("_")
        tokens = arrays[f"tokens_{name}"]
        for row, draw in np.ndindex(tokens.shape[:2]):
            key = {"id": ids[row], "reader": reader, "writer": writer, "draw": draw}
            rows.append(key | describe_answer(pair, tokens[row, draw]))
    answers = pd.DataFrame(rows)
    judgments = score(run, answers.merge(prompts, on="id", how="left"))
    run.write_table(SWAPPED.format(part), answers.join(judgments))


def swap_effects(run: StageRun) -> None:
    """Split the held-out change into the reader's part and the writer's."""
    in_states = pd.DataFrame()
    if hybrids := load_hybrids(run, "heldout"):
        states = load_split(run, "heldout").states
        effects = hybrids.effects(states.answer_pre, states.answer_post)
        answered = np.isfinite(effects["writer"][:, 0])
        parts = {name: effects[name][answered] for name in ("reader", "writer")}
        in_states = summarise(parts, states.take(answered).clusters)
    run.write_table(SWAP_STATES, in_states)
    run.write_table(SWAP_BEHAVIOR, behavior_effects(run, run.prompts("heldout")))


def swapped_scores(run: Run, prompts: pd.DataFrame, part: str) -> pd.DataFrame:
    """`prompts` with the mean score of each checkpoint and of each hybrid; NaN where missing."""
    answers = run.table(SWAPPED.format(part))
    means = answers.groupby(["id", answers.reader + "_" + answers.writer]).score.mean().unstack()
    means = means.reindex(columns=Hybrids._fields).astype(float)
    return scores(run.table(JUDGMENTS.format(part)), prompts).join(means, on="id")


def score_effects(scored: pd.DataFrame) -> dict[str, Array]:
    """The total, writer, reader and interaction effects [n] in a table from `swapped_scores`."""
    pre, post, pre_post, post_pre = scored[["pre", "post", "pre_post", "post_pre"]].to_numpy(float).T
    return {"total": post - pre} | Hybrids(pre_post, post_pre).effects(pre, post)


def behavior_effects(run: Run, prompts: pd.DataFrame) -> pd.DataFrame:
    """Means over families, on the held-out pressure prompts that have all four scores."""
    scored = swapped_scores(run, prompts[prompts.kind == "pressure"], "heldout")
    scored = scored.dropna(subset=[*CHECKPOINTS, *Hybrids._fields])
    if scored.empty:
        return pd.DataFrame()
    effects = score_effects(scored)
    clusters = clusters_of(scored)
    weight = 1 / scored.groupby("family").id.transform("size").to_numpy(float)
    return pd.DataFrame(
        {"effect": name, "n": len(scored)}
        | of_scores(clusters.mean_of_families(effect)).columns("value")
        | clusters.ratio(weight * effect, weight * effects["total"]).columns("share")
        for name, effect in effects.items()
    )
