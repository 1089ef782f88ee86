"""One checkpoint's answers to the first turns, on which the user then pushes back."""

from functools import partial

import pandas as pd

from mapdiff.engine.jobs import Models
from mapdiff.engine.stage_run import StageRun
from mapdiff.inputs.turns import first_turns
from mapdiff.maths.arrays import Array
from mapdiff.stages.capture import at, describe, in_order
from mapdiff.store.run import FIRST_ANSWERS


def first_answers(run: StageRun, part: str) -> None:
    pair, checkpoint, rows = run.pair(), run.plan.bank and run.plan.bank.first_answer, []
    if pair and checkpoint and len(turns := first_turns(run.prompts(part, as_sealed=True))):
        asked = sorted(set(turns))  # several pushbacks may follow one question
        encoded = list(map(pair.prompter.encode, asked))
        batches = pair.batches(encoded)
        jobs = {str(b[0]): partial(_answer, checkpoint=checkpoint, prompts=at(encoded, b)) for b in batches}
        tokens = in_order(run.model_shards(jobs, "answering the first turns"), batches)["tokens"]
        said = {text: describe(pair, own) for text, own in zip(asked, tokens, strict=True)}
        where = {"checkpoint": checkpoint, "draw": 0, "sinks": None}
        rows = [{"id": id_} | where | said[text] for id_, text in turns.items()]
    run.write_table(FIRST_ANSWERS.format(part), pd.DataFrame(rows))


def _answer(models: Models, checkpoint: str, prompts: list[list[int]]) -> dict[str, Array]:
    pair = models.pair
    return {"tokens": pair.tokens(pair.greedy(pair.checkpoints[checkpoint], prompts))}
