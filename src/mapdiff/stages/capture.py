"""Each checkpoint's answers and states, from the models, a bundle or stored captures."""

import json
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from mapdiff.engine.jobs import Models
from mapdiff.engine.stage_run import StageRun
from mapdiff.inputs.bundle import read_states
from mapdiff.maths.arrays import Array
from mapdiff.maths.states import CHECKPOINTS
from mapdiff.maths.swap import Hybrids
from mapdiff.models.pair import NO_TOKEN, Pair, unpadded
from mapdiff.models.pooling import repeats
from mapdiff.plan.schema import Generation
from mapdiff.progress import console
from mapdiff.stages.stored import STATES, failures
from mapdiff.store.run import IMPORT_CHECKS, RECAPTURE_CHECKS

T = TypeVar("T")
HYBRID_STATES = "states/swapped-{}.safetensors"


def capture(run: StageRun, part: str, swapped: str | None = None) -> None:
    """The hybrids answer the rows of the split `swapped`, in the same pass."""
    prompts = run.prompts(part)
    if pair := run.pair():
        states, answers, hybrids = generate(run, pair, prompts[~prompts.private], swapped)
        if hybrids:
            run.write_arrays(HYBRID_STATES.format(part), hybrids)
        if prompts.private.any():  # they follow the bank's rows, and their answers are never kept
            stored = _stored_states(run, pair, prompts[prompts.private])
            absent = np.full_like(stored["answer_pre"], np.nan)  # no mean of the first tokens was stored
            states = {name: np.vstack([own, stored.get(name, absent)]) for name, own in states.items()}
    else:
        folder = run.study("data").bundle
        assert folder
        states, answers = read_states(folder, prompts.index.to_numpy()), _given_answers(prompts)
    run.write_arrays(f"states/{part}.safetensors", states)
    run.write_table(f"answers/{part}.parquet", answers)


def generate(
    run: StageRun, pair: Pair, prompts: pd.DataFrame, swapped: str | None = None
) -> tuple[dict[str, Array], pd.DataFrame, dict[str, Array]]:
    """The checkpoints' states and answers, and the hybrids' states and tokens on the split `swapped`."""
    ids, encoded = prompts.id.tolist(), [pair.prompter.encode(messages) for messages in prompts.messages]
    swap = (prompts.split == swapped).to_numpy(bool)
    groups = np.flatnonzero(~swap), np.flatnonzero(swap)
    batches = [rows[batch] for rows in groups for batch in pair.batches(at(encoded, rows))]
    jobs = {
        str(b[0]): partial(_capture, ids=at(ids, b), prompts=at(encoded, b), swap=swap[b[0]]) for b in batches
    }
    shards, answers, hybrids = run.model_shards(jobs, "generating and replaying"), [], {}
    if with_hybrids := [number for number, batch in enumerate(batches) if swap[batch[0]]]:
        names = [f"{kind}_{hybrid}" for kind in ("answer", "tokens") for hybrid in Hybrids._fields]
        own = [{name: shards[number].pop(name) for name in names} for number in with_hybrids]
        hybrids = in_order(own, [batches[number] for number in with_hybrids])
    arrays = in_order(shards, batches)
    for checkpoint in CHECKPOINTS:
        tokens, sinks = arrays.pop(f"tokens_{checkpoint}"), arrays.pop(f"sinks_{checkpoint}")
        for row, draw in np.ndindex(sinks.shape):
            where = {"id": ids[row], "checkpoint": checkpoint, "draw": draw}
            answers.append(where | describe(pair, tokens[row, draw]) | {"sinks": sinks[row, draw]})
    return arrays, pd.DataFrame(answers), hybrids


def _capture(models: Models, ids: list[str], prompts: list[list[int]], swap: bool) -> dict[str, Array]:
    return models.pair.capture(ids, prompts, swap)


def _stored_states(run: StageRun, pair: Pair, prompts: pd.DataFrame) -> dict[str, Array]:
    """The imported states. If they failed a check, they are captured afresh with one greedy draw."""
    study, stored = run.study("stored"), run.plan.stored
    assert stored
    position = study.stored_positions(prompts.id)
    if not failures(run, IMPORT_CHECKS, RECAPTURE_CHECKS):
        return {name: array[position] for name, array in run.arrays(STATES).items()}
    console.print("  The stored states failed a check, so their rows are captured afresh.")
    once = {"temperature": 0, "draws": 1, "max_tokens": stored.generations.max_tokens}
    greedy = replace(pair, generation=pair.generation.model_copy(update=once))
    ids, messages = prompts.id.tolist(), [study.importer.messages(row) for row in position]
    pair.prompter.check_prompts(dict(zip(ids, messages, strict=True)), greedy.generation.max_tokens)
    encoded = [pair.prompter.encode(text) for text in messages]
    batches = greedy.batches(encoded)
    afresh = partial(_capture_afresh, how=greedy.generation, names=[name for name, _ in stored.states])
    jobs = {f"stored {b[0]}": partial(afresh, ids=at(ids, b), prompts=at(encoded, b)) for b in batches}
    return in_order(run.model_shards(jobs, "capturing afresh"), batches)


def _capture_afresh(
    models: Models, how: Generation, names: list[str], ids: list[str], prompts: list[list[int]]
) -> dict[str, Array]:
    arrays = models.pair.changed(how).capture(ids, prompts)
    return {name: arrays[name] for name in names}


def at(rows: Sequence[T], batch: Array) -> list[T]:
    return [rows[i] for i in batch]


def in_order(shards: Sequence[dict[str, Array]], batches: Sequence[Array]) -> dict[str, Array]:
    """The batches' arrays, joined in the prompts' order."""
    order = np.argsort(np.concatenate(batches))
    return {name: np.concatenate([shard[name] for shard in shards])[order] for name in shards[0]}


def describe(pair: Pair, padded: Array) -> dict[str, Any]:
    text = pair.prompter.text(tokens := unpadded(padded))
    return {
        "text": text,
        "tokens": json.dumps(tokens),
        "length": len(tokens),
        "cut_off": padded[-1] != NO_TOKEN,
        "empty": not text,
        "repeating": repeats(tokens),
    }


def _given_answers(prompts: pd.DataFrame) -> pd.DataFrame:
    """A bundle's answers. It has no token ids, so lengths are missing and no flag is set."""
    given = (
        pd.DataFrame({"id": prompts.id, "checkpoint": c, "draw": 0, "text": prompts[f"answer_{c}"]})
        for c in CHECKPOINTS
    )
    unknown = {"tokens": None, "length": np.nan, "sinks": np.nan}
    return pd.concat(given).assign(**unknown, cut_off=False, empty=False, repeating=False)
