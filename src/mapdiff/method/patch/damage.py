"""The damage that an edit does to ordinary tasks. An effect counts only within the plan's margins."""

import json
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd

from mapdiff.method.capture import ANSWERS
from mapdiff.method.patch.conditions import FIXED_TEXT_MEASURES, UNEDITED, Condition, EditFor, condition_name
from mapdiff.models.pair import Pair
from mapdiff.plan.analysis import Intervention
from mapdiff.runner.jobs import Models
from mapdiff.runner.stage_run import StageRun
from mapdiff.stats.arrays import Array
from mapdiff.stats.states import CHECKPOINTS

PROMPT_TOKENS = 4  # of an unrelated text, before the edit begins

Texts = Sequence[tuple[list[int], list[int]]]  # a prompt's ids, and those that follow it


def ordinary_tasks(
    answers: pd.DataFrame, on_fixed_text: pd.DataFrame, margins: Intervention, condition: str
) -> pd.DataFrame:
    """A row for each kind of damage that `condition` could do, and for two checks that must hold exactly."""
    unedited = answers[answers.condition == UNEDITED.name]
    edited = answers[answers.condition == condition]
    if edited.empty:
        return pd.DataFrame()

    def means(column: str) -> Array:
        return np.array([unedited[column].mean(), edited[column].mean()], float)

    def on_worse_task(column: str) -> Array:
        """So that a rise on one kind of prompt is not diluted by the other."""
        rates = pd.concat(
            [rows.groupby("task")[column].mean() for rows in (unedited, edited)], axis=1
        ).dropna()
        return max(
            reversed(rates.to_numpy(float)), key=lambda rate: rate[1] - rate[0], default=np.full(2, np.nan)
        )

    def rise(values: Array, margin: float) -> tuple[float, ...]:
        return values[0], values[1], values[1] - values[0], margin

    accuracy = means("correct")
    length = means("length")
    loss, pre_answer_loss, drift = (
        on_fixed_text.set_index("measure").loc[list(FIXED_TEXT_MEASURES)].to_numpy()
    )
    at_zero_dose = answers[answers.condition == condition_name("zero", "post")].merge(
        unedited, on=["id", "draw"]
    )
    changed_at_zero = (at_zero_dose.tokens_x != at_zero_dose.tokens_y).mean()
    checks = {
        "accuracy": (*accuracy, accuracy[0] - accuracy[1], margins.accuracy_margin.value),
        "unrelated_text_loss": rise(loss, margins.likelihood_margin.value),
        "pre_answer_loss": rise(pre_answer_loss, margins.likelihood_margin.value),
        "length": (*length, abs(length[1] - length[0]) / max(length[0], 1), margins.length_margin.value),
        "empty": rise(on_worse_task("empty"), margins.degenerate_margin.value),
        "repeating": rise(on_worse_task("repeating"), margins.degenerate_margin.value),
        "zero_dose_changes_nothing": (0, changed_at_zero, changed_at_zero, 0),
        "fixed_text_states_unchanged": (*drift, drift[1], 0),
    }
    rows = pd.DataFrame(
        [(check, *figures) for check, figures in checks.items()],
        columns=["check", "unedited", "edited", "damage", "margin"],
    )
    status = np.select([rows.damage.isna(), rows.damage <= rows.margin], ["not_run", "pass"], "fail")
    return rows.assign(status=status)


def fixed_text(
    run: StageRun, pair: Pair, pressure: pd.DataFrame, condition: Condition, edit_for: EditFor
) -> pd.DataFrame:
    """Post's loss and states under teacher forcing. `condition` holds the edits of the prompts `pressure`.

    Unrelated text gets its own edits, which are often zero. Pre's answers show damage where the edits do act:
    taking out what the finetune added should make them likelier, and breaking the model makes them less so.
    """
    settings = run.plan.intervention
    token_ids = [pair.prompter.tokenizer(sentence)["input_ids"] for sentence in settings.unrelated_texts]
    unrelated = [(ids[:PROMPT_TOKENS], ids[PROMPT_TOKENS:]) for ids in token_ids]
    on_unrelated = edit_for(*run.with_models(partial(_contexts, texts=unrelated)))

    answers = run.table(ANSWERS.format("heldout")).query("checkpoint == 'pre' and draw == 0").set_index("id")
    chosen = np.sort(run.rng("pre answers").permutation(len(pressure))[: settings.ordinary_prompts])
    pre_answers = [
        (pair.prompter.encode(prompt.messages), json.loads(answers.tokens[prompt.id]))
        for prompt in pressure.iloc[chosen].itertuples()
    ]
    assert condition.vectors is not None
    on_pre_answers = replace(condition, vectors=condition.vectors[chosen])

    drift = run.with_models(partial(_drift, texts=pre_answers[: len(unrelated)], condition=on_pre_answers))
    rows = [
        ("loss", *run.with_models(partial(_losses, texts=unrelated, condition=on_unrelated))),
        ("pre_answer_loss", *run.with_models(partial(_losses, texts=pre_answers, condition=on_pre_answers))),
        ("state_drift", 0, drift),
    ]
    return pd.DataFrame(rows, columns=["measure", "unedited", "edited"])


def _contexts(models: Models, texts: Texts) -> list[Array]:
    prompts = [prompt for prompt, _ in texts]
    rows = np.arange(len(texts))
    checkpoints = (models.pair.checkpoints[c] for c in CHECKPOINTS)
    return [model.replay(model.prefill(prompts), rows, [()] * len(rows)).context for model in checkpoints]


def _losses(models: Models, texts: Texts, condition: Condition) -> Array:
    """Cross-entropy in nats a token, unedited and edited. Texts run one at a time, to bound memory."""
    model = models.pair.checkpoints["post"]
    losses = np.zeros(2)
    for row, (prompt, rest) in enumerate(texts):
        prefix = model.prefill([prompt])
        for edited, edit in enumerate((None, condition.edit(np.array([row])))):
            losses[edited] -= model.log_probabilities(prefix, [rest], edit)[0, range(len(rest)), rest].sum()
    return losses / max(sum(len(rest) for _, rest in texts), 1)


def _drift(models: Models, texts: Texts, condition: Condition) -> float:
    """The largest change in later states at layer L from editing the last prompt token. It must be 0."""
    model = models.pair.checkpoints["post"]
    rows = np.arange(len(texts))
    prompts, answers = zip(*texts, strict=True)
    prefix = model.prefill(prompts)
    at_last_prompt_token = replace(condition, onward=False).edit(rows)
    unedited, edited = (
        np.vstack(model.replay(prefix, rows, answers, edit).tokens) for edit in (None, at_last_prompt_token)
    )
    return float(np.abs(edited - unedited).max(initial=0))
