"""An edit's effect on post's loss and states under teacher forcing."""

import json
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd

from mapdiff.engine.jobs import Models
from mapdiff.engine.stage_run import StageRun
from mapdiff.maths.arrays import Array
from mapdiff.maths.states import CHECKPOINTS
from mapdiff.models.pair import Pair
from mapdiff.stages.arms import Condition, EditFor

PROMPT_TOKENS = 4  # of an unrelated text, before the edit begins

Texts = Sequence[tuple[list[int], list[int]]]  # a prompt's ids, and those that follow it


def fixed_text(
    run: StageRun, pair: Pair, pressure: pd.DataFrame, undo: Condition, edit_for: EditFor
) -> pd.DataFrame:
    """`undo` holds the edits of the prompts `pressure`.

    Unrelated text gets its own edits, which are often zero. Pre's answers show damage where the edits do act:
    taking out what the finetune added should make them likelier, and breaking the model makes them less so.
    """
    how = run.plan.intervention
    tokens = [pair.prompter.tokenizer(text)["input_ids"] for text in how.unrelated_texts]
    unrelated = [(ids[:PROMPT_TOKENS], ids[PROMPT_TOKENS:]) for ids in tokens]
    said = (
        run.table("answers/heldout.parquet").query("checkpoint == 'pre' and draw == 0").set_index("id").tokens
    )
    chosen = np.sort(run.rng("pre answers").permutation(len(pressure))[: how.ordinary_prompts])
    own = [
        (pair.prompter.encode(p.messages), json.loads(said[p.id])) for p in pressure.iloc[chosen].itertuples()
    ]
    assert undo.vectors is not None
    undo = replace(undo, vectors=undo.vectors[chosen])
    its_undo = edit_for(*run.with_models(partial(_contexts, texts=unrelated)))
    rows = [
        ("loss", *run.with_models(partial(_losses, texts=unrelated, undo=its_undo))),
        ("pre_answer_loss", *run.with_models(partial(_losses, texts=own, undo=undo))),
        ("state_drift", 0, run.with_models(partial(_drift, texts=own[: len(unrelated)], undo=undo))),
    ]
    return pd.DataFrame(rows, columns=["measure", "unedited", "edited"])


def _contexts(models: Models, texts: Texts) -> list[Array]:
    prompts, rows = [prompt for prompt, _ in texts], np.arange(len(texts))
    both = (models.pair.checkpoints[c] for c in CHECKPOINTS)
    return [model.replay(model.prefill(prompts), rows, [()] * len(rows)).context for model in both]


def _losses(models: Models, texts: Texts, undo: Condition) -> Array:
    """Cross-entropy in nats a token, unedited and edited. Texts run one at a time, to bound memory."""
    model, losses = models.pair.checkpoints["post"], np.zeros(2)
    for row, (prompt, rest) in enumerate(texts):
        prefix = model.prefill([prompt])
        for edited, edit in enumerate((None, undo.edit(np.array([row])))):
            losses[edited] -= model.log_probabilities(prefix, [rest], edit)[0, range(len(rest)), rest].sum()
    return losses / max(sum(len(rest) for _, rest in texts), 1)


def _drift(models: Models, texts: Texts, undo: Condition) -> float:
    """The largest change in later states at layer L from editing the last prompt token. It must be 0."""
    model, rows = models.pair.checkpoints["post"], np.arange(len(texts))
    prompts, answers = zip(*texts, strict=True)
    prefix, once = model.prefill(prompts), replace(undo, onward=False).edit(rows)
    plain, moved = (np.vstack(model.replay(prefix, rows, answers, edit).tokens) for edit in (None, once))
    return float(np.abs(moved - plain).max(initial=0))
