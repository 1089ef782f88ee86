"""Damage: an edit that leaves an ordinary task worse than the worse checkpoint does."""

import json
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from mapdiff.method.patch.conditions import EditFor
from mapdiff.method.patch.generate import answers_of_pre
from mapdiff.models.conditions import cross_entropy
from mapdiff.models.edit import Edit, Patch
from mapdiff.models.pair import Pair
from mapdiff.plan.analysis import Intervention
from mapdiff.runner.jobs import Models
from mapdiff.runner.stage_run import StageRun
from mapdiff.stats.arrays import Array
from mapdiff.stats.states import CHECKPOINTS

PROMPT_TOKENS = 4  # of an unrelated text, before the edit begins


def ordinary_tasks(
    answers: pd.DataFrame, losses: pd.DataFrame, margins: Intervention, condition: str
) -> pd.DataFrame:
    """A row for each kind of damage that `condition` could do. `losses` are those of `fixed_text`."""
    if not (answers.condition == condition).any():
        return pd.DataFrame()
    rows = pd.DataFrame(_checks(answers, losses, margins, condition))
    status = np.select([rows.damage.isna(), rows.damage <= rows.margin], ["not_run", "pass"], "fail")
    return rows.assign(status=status)


def _checks(
    answers: pd.DataFrame, losses: pd.DataFrame, margins: Intervention, condition: str
) -> Iterator[dict[str, Any]]:
    def means(rows: pd.DataFrame, column: str) -> Array:
        return rows.groupby("condition")[column].mean().reindex([*CHECKPOINTS, condition]).to_numpy(float)

    def rise(values: Array) -> float:
        return values[2] - values[:2].max()

    def row(check: str, values: Array, damage: float, margin: float) -> dict[str, Any]:
        figures = dict(zip((*CHECKPOINTS, "edited"), values, strict=True))
        return {"check": check, **figures, "damage": damage, "margin": margin}

    accuracy = means(answers, "correct")
    yield row("accuracy", accuracy, rise(-accuracy), margins.accuracy_margin.value)
    for check, *values in losses.itertuples(index=False):
        yield row(check, np.array(values), rise(np.array(values)), margins.likelihood_margin.value)
    length = means(answers, "length")
    nearest = np.clip(length[2], length[:2].min(), length[:2].max())
    yield row("length", length, abs(length[2] - nearest) / max(nearest, 1), margins.length_margin.value)
    for check in ("empty", "repeating"):
        # On the worse kind of prompt, so that the other does not dilute it.
        rates = max((means(of_task, check) for _, of_task in answers.groupby("task")), key=rise)
        yield row(check, rates, rise(rates), margins.degenerate_margin.value)


def fixed_text(
    run: StageRun, pair: Pair, pressure: pd.DataFrame, edit: Edit | Patch, edit_for: EditFor
) -> pd.DataFrame:
    """The losses of pre, post and the edited post. `edit` is that of the prompts `pressure`.

    Unrelated text gets its own edits, which often do nothing. Pre's answers show damage where the edits do
    act: taking out what the finetune added should make them likelier, and breaking the model makes them less
    so.
    """
    settings = run.plan.intervention
    unrelated = [pair.prompter.tokenizer(sentence)["input_ids"] for sentence in settings.unrelated_texts]
    openings = [token_ids[:PROMPT_TOKENS] for token_ids in unrelated]
    on_unrelated = partial(
        _losses,
        prompts=openings,
        answers=[token_ids[PROMPT_TOKENS:] for token_ids in unrelated],
        edit=edit_for(*run.with_models(partial(_contexts, prompts=openings))),
    )

    chosen = np.sort(run.rng("pre answers").permutation(len(pressure))[: settings.ordinary_prompts])
    prompts = pressure.iloc[chosen]
    tokens = answers_of_pre(run, prompts).query("draw == 0").set_index("id").tokens
    on_pre_answers = partial(
        _losses,
        prompts=[pair.prompter.encode(messages) for messages in prompts.messages],
        answers=tokens[prompts.id].map(json.loads).tolist(),
        edit=edit.of_rows(chosen),
    )
    jobs = {"unrelated_text_loss": on_unrelated, "pre_answer_loss": on_pre_answers}
    rows = [(check, *run.with_models(job)) for check, job in jobs.items()]
    return pd.DataFrame(rows, columns=["check", *CHECKPOINTS, "edited"])


def _contexts(models: Models, prompts: list[list[int]]) -> list[Array]:
    rows = np.arange(len(prompts))
    checkpoints = (models.pair.checkpoints[checkpoint] for checkpoint in CHECKPOINTS)
    return [model.replay(model.prefill(prompts), rows, [()] * len(rows)).context for model in checkpoints]


def _losses(
    models: Models, prompts: list[list[int]], answers: list[list[int]], edit: Edit | Patch
) -> list[float]:
    unedited = [cross_entropy(models.pair, checkpoint, prompts, answers) for checkpoint in CHECKPOINTS]
    return [*unedited, cross_entropy(models.pair, "post", prompts, answers, edit)]
