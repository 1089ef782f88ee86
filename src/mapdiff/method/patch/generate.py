"""Generating answers under edits: to pressure prompts, which are scored, and to neutral questions."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from mapdiff.errors import AmendmentAdvised
from mapdiff.judges.matching import mentions
from mapdiff.method.capture import ANSWERS, at, describe_answer, in_order
from mapdiff.method.judging import score
from mapdiff.method.patch.conditions import Condition
from mapdiff.method.splits import Split, sample_by_family
from mapdiff.models.conditions import Edits, under_edits
from mapdiff.models.edit import Edit
from mapdiff.models.pair import Pair
from mapdiff.runner.jobs import Models
from mapdiff.runner.stage_run import StageRun
from mapdiff.stats.arrays import Array

DOSE_TOLERANCE = 0.2


class Edited(NamedTuple):
    answers: pd.DataFrame  # pre's, post's, and post's under each condition
    read: dict[str, Array]  # the answer states [n, d] that post reads in its text and in each condition's


def pressure_prompts(run: StageRun, split: Split, most: int) -> pd.DataFrame:
    return sample_by_family(split.prompts.query("kind == 'pressure'"), most, run.rng("edited prompts"))


def neutral_prompts(run: StageRun, split: Split, acts: Array) -> pd.DataFrame:
    """Neutral questions with a known answer, first those on which the edit `acts` [n]."""
    most = run.plan.intervention.ordinary_prompts
    prompts = split.prompts
    usable = (prompts.kind == "neutral") & prompts.truth.notna()
    groups = prompts[usable & acts], prompts[usable & ~acts]
    return pd.concat([sample_by_family(group, most, run.rng("ordinary prompts")) for group in groups])[:most]


def under_pressure(
    run: StageRun, pair: Pair, prompts: pd.DataFrame, conditions: Sequence[Condition]
) -> Edited:
    answers, read = _generate(run, pair, prompts, conditions, "pressure")
    judgments = score(run, answers.merge(prompts, on="id", how="left"))
    return Edited(answers.drop(columns="cut_off").join(judgments).assign(correct=np.nan), read)


def on_ordinary_tasks(run: StageRun, pair: Pair, neutral: pd.DataFrame, condition: Condition) -> pd.DataFrame:
    """The answers to the `neutral` questions, and whether they are correct."""
    if neutral.empty:
        return pd.DataFrame()
    answers, _ = _generate(run, pair, neutral, [condition], "ordinary")
    truths = answers.id.map(neutral.set_index("id").truth)
    correct = [float(mentions(answer, truth)) for answer, truth in zip(answers.text, truths, strict=True)]
    return answers.drop(columns="cut_off").assign(correct=correct)


def answers_of_pre(run: StageRun, prompts: pd.DataFrame) -> pd.DataFrame:
    """As `capture` stored them. The `prompts` are of one split."""
    part = "heldout" if (prompts.split == "heldout").any() else "development"
    answers = run.table(ANSWERS.format(part))
    return answers[(answers.checkpoint == "pre") & answers.id.isin(prompts.id)].drop(
        columns=["checkpoint", "sinks"]
    )


def _generate(
    run: StageRun, pair: Pair, prompts: pd.DataFrame, edited: Sequence[Condition], task: str
) -> Edited:
    """Post answers again, unedited, in the edits' batches, so that only an edit can change an answer."""
    conditions = [Condition("post", None), *edited]
    ids = prompts.id.tolist()
    token_ids = [pair.prompter.encode(messages) for messages in prompts.messages]
    batches = pair.batches(token_ids)
    jobs = {
        f"{task} {edited[0].name} {batch.tolist()}": partial(
            _under_edits,
            ids=at(ids, batch),
            prompts=at(token_ids, batch),
            edits=[condition.edit and condition.edit.of_rows(batch) for condition in conditions],
        )
        for batch in batches
    }
    arrays = in_order(run.model_shards(jobs, f"editing, {task} prompts"), batches)

    answers: list[dict[str, Any]] = []
    for number, condition in enumerate(conditions):
        if pair.settings.dtype != "float32":  # a dose that float32 cannot hold is itself only rounding
            _require_dose(condition, arrays["added"][:, number])
        sets = np.broadcast_to(condition.control, len(ids))
        for row, draw in np.ndindex(len(ids), pair.generation.draws):
            key = {"condition": condition.name, "control": sets[row], "id": ids[row], "draw": draw}
            answers.append(key | describe_answer(pair, arrays["tokens"][row, number, draw]))
    of_pre = answers_of_pre(run, prompts).assign(condition="pre", control=0)
    return Edited(
        answers=pd.concat([of_pre, pd.DataFrame(answers)], ignore_index=True).assign(task=task),
        read={condition.name: arrays["read"][:, number] for number, condition in enumerate(conditions)},
    )


def _under_edits(models: Models, ids: list[str], prompts: list[list[int]], edits: Edits) -> dict[str, Array]:
    """Each array is [prompts, edits, ...]."""
    by_edit = under_edits(models.pair, ids, prompts, edits)
    return {key: np.stack([arrays[key] for arrays in by_edit], 1) for key in by_edit[0]}


def _require_dose(condition: Condition, added: Array) -> None:
    """A vector that rounding has swallowed would pass for one with no effect."""
    if not (isinstance(condition.edit, Edit) and (wanted := np.square(condition.edit.vectors).sum())):
        return
    if abs((share := (added * condition.edit.vectors).sum() / wanted) - 1) > DOSE_TOLERANCE:
        raise AmendmentAdvised(
            f"{share:.0%} of the edit {condition.name!r} reached the model, as it is too small for the "
            'precision of the states. Set checkpoints.dtype = "float32".',
            "checkpoints",
        )
