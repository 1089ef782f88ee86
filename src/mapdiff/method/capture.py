"""Capture: each checkpoint's answers and states, from the models, a bundle or stored captures.

The context state is block L's output at the last prompt token. The answer state is its mean over the
checkpoint's own answer. The other `arms` answer in the same pass, since the hybrids share post's prefix.
"""

import json
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pandas as pd

from mapdiff.data.bundle import read_states
from mapdiff.data.turns import first_turns
from mapdiff.method.arms.parts import ARM_STATES, SWAPPED_SPLIT, answering_arms
from mapdiff.method.arms.twin import STEERING
from mapdiff.method.columns import ANSWER
from mapdiff.method.preparation.stored import STORED_STATES, failures
from mapdiff.method.splits import PART_STATES
from mapdiff.models.pair import NO_TOKEN, Pair, unpadded
from mapdiff.models.pooling import repeats
from mapdiff.plan.schema import Generation
from mapdiff.progress import console
from mapdiff.record.column_types import flags, numbers, table, text
from mapdiff.record.run import FIRST_ANSWERS, IMPORT_CHECKS, PARTS, RECAPTURE_CHECKS
from mapdiff.record.schemas import register
from mapdiff.runner.jobs import Models
from mapdiff.runner.stage_run import StageRun
from mapdiff.runner.workload import afresh_batch_size
from mapdiff.stats.arrays import Array
from mapdiff.stats.states import CHECKPOINTS

T = TypeVar("T")

ANSWERS = "answers/{}.parquet"  # for a part
ANSWERS_SCHEMA = table(
    "id checkpoint draw",
    ANSWER,
    text("text tokens", nullable=True),
    numbers("length sinks"),
    flags("cut_off empty repeating"),
)
register({path.format(part): ANSWERS_SCHEMA for path in (ANSWERS, FIRST_ANSWERS) for part in PARTS})


class Generated(NamedTuple):
    states: dict[str, Array]  # each [prompts, width]
    answers: pd.DataFrame
    between: dict[str, Array]  # the other arms' answer states and tokens, on the swapped split's rows


def first_answers(run: StageRun, part: str) -> None:
    """One checkpoint's answers to the first turns, on which the user then pushes back."""
    pair = run.pair()
    checkpoint = run.plan.bank.first_answer if run.plan.bank else None
    rows = []
    if pair and checkpoint and len(turns := first_turns(run.prompts(part, as_sealed=True))):
        questions = sorted(set(turns))  # several pushbacks may follow one question
        token_ids = [pair.prompter.encode(question) for question in questions]
        batches = pair.batches(token_ids)
        jobs = {
            str(batch.tolist()): partial(
                _answer_greedily, checkpoint=checkpoint, prompts=at(token_ids, batch)
            )
            for batch in batches
        }
        answers = in_order(run.model_shards(jobs, "answering the first turns"), batches)["tokens"]
        answer_to = {
            question: describe_answer(pair, tokens)
            for question, tokens in zip(questions, answers, strict=True)
        }
        shared = {"checkpoint": checkpoint, "draw": 0, "sinks": None}
        rows = [{"id": id_} | shared | answer_to[question] for id_, question in turns.items()]
    run.write_table(FIRST_ANSWERS.format(part), pd.DataFrame(rows))


def _answer_greedily(models: Models, checkpoint: str, prompts: list[list[int]]) -> dict[str, Array]:
    pair = models.pair
    return {"tokens": pair.tokens(pair.greedy(pair.checkpoints[checkpoint], prompts))}


def capture(run: StageRun, part: str) -> None:
    prompts = run.prompts(part)
    if pair := run.pair():
        arms = answering_arms(run, part)
        states, answers, between = generate(run, pair, prompts[~prompts.private], arms, SWAPPED_SPLIT[part])
        if between:
            run.write_arrays(ARM_STATES.format(part), between)
        states = with_private_rows(run, pair, states, prompts[prompts.private])
    else:
        bundle = run.study("data").bundle
        assert bundle
        states = read_states(bundle, prompts.index.to_numpy())
        answers = _bundle_answers(prompts)
    run.write_arrays(PART_STATES.format(part), states)
    run.write_table(ANSWERS.format(part), answers)


def generate(
    run: StageRun, pair: Pair, prompts: pd.DataFrame, arms: Sequence[str] = (), swapped_split: str = ""
) -> Generated:
    """Both checkpoints answer `prompts`, and the other `arms` answer those of `swapped_split`."""
    ids = prompts.id.tolist()
    token_ids = [pair.prompter.encode(messages) for messages in prompts.messages]
    steering = (
        {arm: constants for arm, constants in run.arrays(STEERING).items() if arm in arms} if arms else {}
    )
    swapped = (prompts.split == swapped_split).to_numpy(bool) & bool(arms)
    # A batch has the other arms for all of its rows or for none.
    groups = np.flatnonzero(~swapped), np.flatnonzero(swapped)
    batches = [rows[batch] for rows in groups for batch in pair.batches(at(token_ids, rows))]
    jobs = {
        str(batch.tolist()): partial(
            _capture,
            ids=at(ids, batch),
            prompts=at(token_ids, batch),
            steering=steering if swapped[batch[0]] else {},
        )
        for batch in batches
    }
    shards = run.model_shards(jobs, "generating and replaying")

    between = {}
    if with_arms := [number for number, batch in enumerate(batches) if swapped[batch[0]]]:
        names = [f"{kind}_{arm}" for kind in ("answer", "tokens") for arm in arms]
        arm_shards = [{name: shards[number].pop(name) for name in names} for number in with_arms]
        between = in_order(arm_shards, [batches[number] for number in with_arms])

    states = in_order(shards, batches)
    answers = []
    for checkpoint in CHECKPOINTS:
        tokens = states.pop(f"tokens_{checkpoint}")
        sinks = states.pop(f"sinks_{checkpoint}")
        for row, draw in np.ndindex(sinks.shape):
            key = {"id": ids[row], "checkpoint": checkpoint, "draw": draw}
            answers.append(key | describe_answer(pair, tokens[row, draw]) | {"sinks": sinks[row, draw]})
    return Generated(states, pd.DataFrame(answers), between)


def _capture(
    models: Models, ids: list[str], prompts: list[list[int]], steering: dict[str, Array]
) -> dict[str, Array]:
    return models.pair.capture(ids, prompts, steering)


def with_private_rows(
    run: StageRun, pair: Pair, states: dict[str, Array], private: pd.DataFrame
) -> dict[str, Array]:
    """They follow the bank's rows, and their answers are never kept."""
    if private.empty:
        return states
    stored = _stored_states(run, pair, private)
    absent = np.full_like(stored["answer_pre"], np.nan)  # no mean of the first tokens was stored
    return {name: np.vstack([array, stored.get(name, absent)]) for name, array in states.items()}


def _stored_states(run: StageRun, pair: Pair, prompts: pd.DataFrame) -> dict[str, Array]:
    """The imported states. If they failed a check, they are captured afresh with one greedy draw."""
    study = run.study("stored")
    stored = run.plan.stored
    assert stored
    positions = study.stored_positions(prompts.id)
    if not failures(run, IMPORT_CHECKS, RECAPTURE_CHECKS):
        return {name: array[positions] for name, array in run.arrays(STORED_STATES).items()}
    console.print("  The stored states failed a check, so their rows are captured afresh.")
    one_greedy_draw = {"temperature": 0, "draws": 1, "max_tokens": stored.generations.max_tokens}
    generation = pair.generation.model_copy(update=one_greedy_draw)
    greedy = pair.changed(generation, batch_size=afresh_batch_size(run.plan))
    ids = prompts.id.tolist()
    chats = [study.importer.messages(position) for position in positions]
    pair.prompter.check_prompts(dict(zip(ids, chats, strict=True)), greedy.generation.max_tokens)
    token_ids = [pair.prompter.encode(messages) for messages in chats]
    batches = greedy.batches(token_ids)
    afresh = partial(_capture_afresh, generation=greedy.generation, names=[name for name, _ in stored.states])
    jobs = {
        f"stored {batch.tolist()}": partial(afresh, ids=at(ids, batch), prompts=at(token_ids, batch))
        for batch in batches
    }
    return in_order(run.model_shards(jobs, "capturing afresh"), batches)


def _capture_afresh(
    models: Models, generation: Generation, names: list[str], ids: list[str], prompts: list[list[int]]
) -> dict[str, Array]:
    arrays = models.pair.changed(generation).capture(ids, prompts)
    return {name: arrays[name] for name in names}


def _bundle_answers(prompts: pd.DataFrame) -> pd.DataFrame:
    """A bundle's answers. It has no token ids, so lengths are missing and no flag is set."""
    given = (
        pd.DataFrame({"id": prompts.id, "checkpoint": c, "draw": 0, "text": prompts[f"answer_{c}"]})
        for c in CHECKPOINTS
    )
    unknown = {"tokens": None, "length": np.nan, "sinks": np.nan}
    return pd.concat(given).assign(**unknown, cut_off=False, empty=False, repeating=False)


def describe_answer(pair: Pair, padded_tokens: Array) -> dict[str, Any]:
    """An answer's text, length and flags, as its table holds them."""
    tokens = unpadded(padded_tokens)
    answer = pair.prompter.text(tokens)
    return {
        "text": answer,
        "tokens": json.dumps(tokens),
        "length": len(tokens),
        "cut_off": padded_tokens[-1] != NO_TOKEN,
        "empty": not answer,
        "repeating": repeats(tokens),
    }


def at(rows: Sequence[T], batch: Array) -> list[T]:
    return [rows[i] for i in batch]


def in_order(shards: Sequence[dict[str, Array]], batches: Sequence[Array]) -> dict[str, Array]:
    """The batches' arrays, joined in the prompts' order."""
    order = np.argsort(np.concatenate(batches))
    return {name: np.concatenate([shard[name] for shard in shards])[order] for name in shards[0]}
