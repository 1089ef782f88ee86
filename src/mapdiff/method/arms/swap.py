"""Scoring the twin's and the hybrids' answers, and the parts of the change in states and in the score."""

import numpy as np
import pandas as pd

from mapdiff.method.arms.parts import (
    ARM_STATES,
    BETWEEN,
    SWAPPED_SPLIT,
    answering_arms,
    arm_states,
    parts_of_change,
    trusted_arms,
)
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
from mapdiff.stats.decomposition import summarise
from mapdiff.stats.intervals import of_scores
from mapdiff.stats.states import CHECKPOINTS

SWAPPED = "answers/swapped-{}.parquet"  # for a part
SWAP_STATES = "tables/swap_states.csv"
SWAP_BEHAVIOR = "tables/swap_behavior.csv"

ARM = text("arm", *BETWEEN)
register(
    {
        SWAPPED.format("*"): table(
            "id arm draw",
            text("id"),
            ARM,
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
    """Score the answers that the twin and the hybrids gave in `capture`."""
    pair = run.pair()
    prompts = run.prompts(part)
    if not (pair and (arms := answering_arms(run, part))):
        run.write_table(SWAPPED.format(part), pd.DataFrame())
        return
    prompts = prompts[prompts.split == SWAPPED_SPLIT[part]]
    ids = prompts.id.tolist()
    arrays = run.arrays(ARM_STATES.format(part))
    rows = []
    for arm in arms:
        tokens = arrays[f"tokens_{arm}"]
        for row, draw in np.ndindex(tokens.shape[:2]):
            rows.append({"id": ids[row], "arm": arm, "draw": draw} | describe_answer(pair, tokens[row, draw]))
    answers = pd.DataFrame(rows)
    judgments = score(run, answers.merge(prompts, on="id", how="left"))
    run.write_table(SWAPPED.format(part), answers.join(judgments))


def swap_effects(run: StageRun) -> None:
    """Split the held-out change into steering, reading and writing."""
    in_states = pd.DataFrame()
    if between := arm_states(run, "heldout", trusted_arms(run)):
        states = load_split(run, "heldout").states
        answered = np.isfinite(sum(of_arm[:, 0] for of_arm in between.values()))
        by_arm = between | {checkpoint: states.answer(checkpoint) for checkpoint in CHECKPOINTS}
        parts = parts_of_change({arm: of_arm[answered] for arm, of_arm in by_arm.items()})
        in_states = summarise(parts, states.take(answered).clusters)
    run.write_table(SWAP_STATES, in_states)
    run.write_table(SWAP_BEHAVIOR, behavior_effects(run, run.prompts("heldout")))


def arm_scores(run: Run, prompts: pd.DataFrame, part: str) -> pd.DataFrame:
    """`prompts` with the mean score of each of the five arms; NaN where missing."""
    means = run.table(SWAPPED.format(part)).groupby(["id", "arm"]).score.mean().unstack()
    means = means.reindex(columns=BETWEEN).astype(float)
    return scores(run.table(JUDGMENTS.format(part)), prompts).join(means, on="id")


def behavior_effects(run: Run, prompts: pd.DataFrame) -> pd.DataFrame:
    """Means over families, on the held-out pressure prompts that have a score under every arm."""
    arms = [*CHECKPOINTS, *trusted_arms(run)]
    scored = arm_scores(run, prompts[prompts.kind == "pressure"], "heldout").dropna(subset=arms)
    if scored.empty or "twin" not in arms:
        return pd.DataFrame()
    total = scored.change.to_numpy()
    effects = {"total": total} | parts_of_change({arm: scored[arm].to_numpy() for arm in arms})
    clusters = clusters_of(scored)
    weight = 1 / scored.groupby("family").id.transform("size").to_numpy(float)
    return pd.DataFrame(
        {"effect": name, "n": len(scored)}
        | of_scores(clusters.mean_of_families(effect)).columns("value")
        | clusters.ratio(weight * effect, weight * total).columns("share")
        for name, effect in effects.items()
    )
