"""A run's states, on a machine that has only its other files.

The models are teacher-forced along the stored answers. Answering again, on other hardware, could give
other answers than the record holds.
"""

import json
from collections.abc import Collection
from functools import partial

import numpy as np
import pandas as pd

from mapdiff.data.bundle import REPLAYS
from mapdiff.method.arms.parts import ARM_STATES, SWAPPED_SPLIT, answering_arms
from mapdiff.method.arms.swap import SWAPPED
from mapdiff.method.arms.twin import STEERING
from mapdiff.method.capture import ANSWERS, at, capture, in_order, with_private_rows
from mapdiff.method.splits import PART_STATES
from mapdiff.models.pair import Pair
from mapdiff.runner.jobs import Models
from mapdiff.runner.stage_run import StageRun
from mapdiff.stats.arrays import Array
from mapdiff.stats.states import CHECKPOINTS


def rebuild_states(run: StageRun, part: str, files: Collection[str]) -> None:
    if not (pair := run.pair()):
        capture(run, part)
        return
    prompts = run.prompts(part)
    if (name := PART_STATES.format(part)) in files:
        states = _of_checkpoints(run, pair, prompts[~prompts.private].reset_index(drop=True), part)
        run.write_arrays(name, with_private_rows(run, pair, states, prompts[prompts.private]))
    if (name := ARM_STATES.format(part)) in files:
        run.write_arrays(name, _of_other_arms(run, pair, prompts[prompts.split == SWAPPED_SPLIT[part]], part))


def _of_checkpoints(run: StageRun, pair: Pair, prompts: pd.DataFrame, part: str) -> dict[str, Array]:
    """Outside the swapped split, no stage reads one checkpoint on the other's text, so that is left NaN."""
    answers = run.table(ANSWERS.format(part)).set_index(["checkpoint", "id", "draw"]).sort_index()
    swapped = prompts[prompts.split == SWAPPED_SPLIT[part]]
    of_swapped = _replay(run, pair, swapped, answers, list(CHECKPOINTS), crossed=True)
    if (others := prompts.drop(swapped.index)).empty:
        return of_swapped
    of_others = _replay(run, pair, others, answers, list(CHECKPOINTS), crossed=False)
    of_others |= dict.fromkeys(REPLAYS, np.full_like(of_others["answer_pre"], np.nan))
    return in_order([of_swapped, of_others], [swapped.index.to_numpy(), others.index.to_numpy()])


def _of_other_arms(run: StageRun, pair: Pair, prompts: pd.DataFrame, part: str) -> dict[str, Array]:
    answers = run.table(SWAPPED.format(part)).set_index(["arm", "id", "draw"]).sort_index()
    arms = answering_arms(run, part)
    tokens = {f"tokens_{arm}": _tokens(pair, answers.loc[arm].loc[prompts.id]) for arm in arms}
    return _replay(run, pair, prompts, answers, arms, crossed=False) | tokens


def _replay(
    run: StageRun, pair: Pair, prompts: pd.DataFrame, answers: pd.DataFrame, arms: list[str], crossed: bool
) -> dict[str, Array]:
    token_ids = [pair.prompter.encode(messages) for messages in prompts.messages]
    steering = run.arrays(STEERING)
    batches = pair.batches(token_ids)
    jobs = {}
    for batch in batches:
        ids = prompts.id.iloc[batch].tolist()
        jobs[f"replay {arms} {ids}"] = partial(
            _replayed,
            prompts=at(token_ids, batch),
            answers={arm: answers.tokens.loc[arm].loc[ids].map(json.loads).tolist() for arm in arms},
            steering={arm: constants for arm, constants in steering.items() if arm in arms},
            crossed=crossed,
        )
    return in_order(run.model_shards(jobs, "replaying the stored answers"), batches)


def _replayed(
    models: Models,
    prompts: list[list[int]],
    answers: dict[str, list[list[int]]],
    steering: dict[str, Array],
    crossed: bool,
) -> dict[str, Array]:
    from mapdiff.models.replay import replayed

    return replayed(models.pair, prompts, answers, steering, crossed)


def _tokens(pair: Pair, answers: pd.DataFrame) -> Array:
    """As `Pair.capture` gives them, [prompts, draws, max_tokens]."""
    tokens = pair.padded(answers.tokens.map(json.loads).tolist(), answers.cut_off.tolist())
    return tokens.reshape(-1, pair.generation.draws, pair.generation.max_tokens)
