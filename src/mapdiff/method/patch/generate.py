"""Generating answers under edits: to pressure prompts, which are scored, and to neutral questions."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from mapdiff.errors import Refusal
from mapdiff.judges.matching import mentions
from mapdiff.method.capture import at, describe_answer, in_order
from mapdiff.method.judging import score
from mapdiff.method.patch.conditions import UNEDITED, Condition
from mapdiff.method.splits import Split, sample_by_family
from mapdiff.models.edit import Edit
from mapdiff.models.pair import Pair
from mapdiff.runner.jobs import Models
from mapdiff.runner.stage_run import StageRun
from mapdiff.stats.arrays import Array
from mapdiff.stats.states import CHECKPOINTS

SAMPLE = "intervention prompts"  # seeds the choice of prompts
DOSE_TOLERANCE = 0.2

StatesByCondition = dict[str, dict[str, Array]]


def under_pressure(
    run: StageRun, pair: Pair, prompts: pd.DataFrame, conditions: Sequence[Condition]
) -> tuple[pd.DataFrame, StatesByCondition]:
    """Every condition's scored answers to pressure `prompts`, and its states."""
    answers, states = _generate(run, pair, prompts, conditions, "pressure")
    judgments = score(run, answers.merge(prompts, on="id", how="left"))
    return answers.drop(columns="cut_off").join(judgments).assign(correct=np.nan), states


def neutral_prompts(run: StageRun, split: Split, fires: Array) -> pd.DataFrame:
    """Neutral questions with a known answer, first those where the edit `fires` [n]."""
    most = run.plan.intervention.ordinary_prompts
    prompts = split.prompts
    usable = (prompts.kind == "neutral") & prompts.truth.notna()
    groups = prompts[usable & fires], prompts[usable & ~fires]
    return pd.concat([sample_by_family(group, most, run.rng(SAMPLE)) for group in groups])[:most]


def on_ordinary_tasks(
    run: StageRun, pair: Pair, neutral: pd.DataFrame, edits: list[Condition]
) -> pd.DataFrame:
    """Post's answers to the `neutral` questions with no edit and under each, and whether they are correct."""
    if neutral.empty:
        return pd.DataFrame()
    answers, _ = _generate(run, pair, neutral, [UNEDITED, *edits], "ordinary")
    truths = answers.id.map(neutral.set_index("id").truth)
    correct = [float(mentions(answer, truth)) for answer, truth in zip(answers.text, truths, strict=True)]
    return answers.drop(columns="cut_off").assign(correct=correct)


def _generate(
    run: StageRun, pair: Pair, prompts: pd.DataFrame, conditions: Sequence[Condition], task: str
) -> tuple[pd.DataFrame, StatesByCondition]:
    """Every condition's answers, and its states with the edit on and with it switched off."""
    ids = prompts.id.tolist()
    states = _tokens_and_states(run, pair, prompts, conditions, task)
    answers: list[dict[str, Any]] = []
    for condition in conditions:
        key = {
            "condition": condition.name,
            "arm": condition.arm,
            "checkpoint": condition.checkpoint,
            "dose": condition.dose,
            "control": condition.control,
            "task": task,
        }
        for row, draw in np.ndindex(len(ids), pair.generation.draws):
            answer = describe_answer(pair, states[condition.name]["tokens"][row, draw])
            answers.append(key | {"id": ids[row], "draw": draw} | answer)
    return pd.DataFrame(answers), states


def _tokens_and_states(
    run: StageRun, pair: Pair, prompts: pd.DataFrame, conditions: Sequence[Condition], task: str
) -> StatesByCondition:
    """A shard is one batch of prompts under all of a checkpoint's conditions, which share its prefixes."""
    ids = prompts.id.tolist()
    token_ids = [pair.prompter.encode(messages) for messages in prompts.messages]
    batches = pair.batches(token_ids)
    groups = {
        checkpoint: group
        for checkpoint in CHECKPOINTS
        if (group := [condition for condition in conditions if condition.checkpoint == checkpoint])
    }
    jobs = {
        f"{task} {checkpoint} {batch[0]}": partial(
            _edited,
            checkpoint=checkpoint,
            ids=at(ids, batch),
            prompts=at(token_ids, batch),
            edits=[condition.edit(batch) for condition in group],
        )
        for checkpoint, group in groups.items()
        for batch in batches
    }
    shards = iter(run.model_shards(jobs, f"editing, {task} prompts"))
    states: StatesByCondition = {}
    for group in groups.values():
        arrays = in_order([next(shards) for _ in batches], batches)
        for index, condition in enumerate(group):
            states[condition.name] = {name: array[:, index] for name, array in arrays.items()}
    # A dose that float32 cannot hold undoes a change that is itself only rounding.
    if pair.settings.dtype != "float32":
        for condition in conditions:
            _require_dose(condition, states[condition.name]["added"])
    return {condition.name: states[condition.name] for condition in conditions}


def _edited(
    models: Models, checkpoint: str, ids: list[str], prompts: list[list[int]], edits: list[Edit | None]
) -> dict[str, Array]:
    """Each array is [prompts, edits, ...]."""
    by_edit = models.pair.edited(checkpoint, ids, prompts, edits)
    return {key: np.stack([arrays[key] for arrays in by_edit], 1) for key in by_edit[0]}


def _require_dose(condition: Condition, added: Array) -> None:
    """An edit that rounding has swallowed would pass for one with no effect."""
    if condition.vectors is None or not (wanted := np.square(condition.vectors).sum()):
        return
    if abs((share := (added * condition.vectors).sum() / wanted) - 1) > DOSE_TOLERANCE:
        raise Refusal(
            f"{share:.0%} of the dose of {condition.name!r} reached the model, as it is too small for the "
            'states\' precision. Set checkpoints.dtype = "float32", and record that with `mapdiff amend`.'
        )
