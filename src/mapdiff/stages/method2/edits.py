"""Method 2's edits: the complete edits on discovery rows, Undo with its ceilings, and Restore."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from mapdiff.engine.stage_run import StageRun
from mapdiff.maths.arrays import Array
from mapdiff.maths.edits import with_norms_of
from mapdiff.maths.features import Codes
from mapdiff.maths.sae import Sae
from mapdiff.rules.method1.effects import Effects, condition_name
from mapdiff.rules.method1.paths import CANDIDATES, EDITED_ANSWERS
from mapdiff.rules.method2.claims import edit_tables
from mapdiff.rules.method2.edits import RESTORE, TRUE_CHANGE, UNDO, filled
from mapdiff.rules.method2.paths import SENSITIVITY_ANSWERS
from mapdiff.stages import intervention
from mapdiff.stages.arms import Condition
from mapdiff.stages.artifacts import Split, load_saes, load_split, spread
from mapdiff.stages.fixed_text import fixed_text
from mapdiff.stages.intervention import neutral_prompts, on_ordinary_tasks, under_pressure
from mapdiff.stages.method2.readouts import RESTORED, fixed_text_change

UNEDITED = Condition("none", "post")


def _complete_undo(split: Split, prompts: pd.DataFrame) -> Condition:
    return Condition(UNDO.complete, "post", -np.nan_to_num(fixed_text_change(split)[prompts.index]))


def _complete_restore(split: Split, prompts: pd.DataFrame) -> Condition:
    return Condition(RESTORE.complete, "post", -split.states.context_change[prompts.index], onward=False)


def sensitivity(run: StageRun) -> None:
    """Each arm's complete edit, on the kind of prompt that the arm will get."""
    pair, rows, pairs = run.pair(), load_split(run, "discovery"), run.table(CANDIDATES)
    fires = np.any(rows.encoded(load_saes(run)).context.mean(pairs.context_feature.to_numpy()), axis=1)
    edits = [_complete_undo] if "undo" in run.plan.intervention.arms and fires.any() else []
    edits += [_complete_restore] if len(run.table(RESTORED)) else []
    pressure = spread(
        rows.prompts.query("kind == 'pressure'"), run.plan2.sensitivity.prompts, run.rng("sensitivity")
    )
    answers = pd.DataFrame()
    if pair and edits and len(pressure):
        neutral = neutral_prompts(run, rows, fires)
        answers, _ = under_pressure(
            run, pair, pressure, [UNEDITED, *(edit(rows, pressure) for edit in edits)]
        )
        unused = (answers.condition == condition_name(UNDO.complete, "post")) & ~answers.id.isin(
            rows.prompts.id[fires]
        )
        answers = pd.concat(
            [answers[~unused], on_ordinary_tasks(run, pair, neutral, [edit(rows, neutral) for edit in edits])]
        )
    run.write_table(SENSITIVITY_ANSWERS, answers)


def intervene(run: StageRun) -> None:
    def ceilings(split: Split, prompts: pd.DataFrame) -> list[Condition]:
        return [
            _complete_undo(split, prompts),
            Condition(TRUE_CHANGE, "post", -split.states.answer_change[prompts.index]),
        ]

    intervention.intervene(run, ceilings)


def restore(run: StageRun) -> None:
    pair, heldout, sae = run.pair(), load_split(run, "heldout"), load_saes(run).context
    sets = [own.context_feature.to_numpy() for _, own in run.table(RESTORED).groupby("control")]
    pressure = spread(
        heldout.prompts.query("kind == 'pressure'"), run.plan2.restore.prompts, run.rng("restore")
    )
    answers, fixed = pd.DataFrame(), pd.DataFrame()
    if pair and sets and len(pressure):

        def contexts(prompts: pd.DataFrame) -> tuple[Array, Array]:
            return heldout.states.context_pre[prompts.index], heldout.states.context_post[prompts.index]

        edit_for = partial(_restore, sae, sets, 0)
        edits = [_restore(sae, sets, control, *contexts(pressure)) for control in range(len(sets))]
        zero = Condition("zero", "post", np.zeros_like(contexts(pressure)[0]), onward=False)
        answers, _ = under_pressure(
            run, pair, pressure, [UNEDITED, zero, *edits, _complete_restore(heldout, pressure)]
        )
        neutral = neutral_prompts(
            run, heldout, np.any(heldout.encoded(load_saes(run)).context.change(sets[0]), axis=1)
        )
        answers = pd.concat([answers, on_ordinary_tasks(run, pair, neutral, [edit_for(*contexts(neutral))])])
        fixed = fixed_text(run, pair, pressure, edits[0], edit_for)
    run.write_table(RESTORE.answers, answers)
    run.write_table(RESTORE.fixed_text, fixed)


def _restore(sae: Sae, sets: list[Array], control: int, pre: Array, post: Array) -> Condition:
    """Σ (z_j(c_pre) − z_j(c_post)) D_j. A control writes those amounts along other features."""
    amounts = -Codes(sae, pre, post).change(sets[0])
    vectors = with_norms_of(amounts @ sae.decoder[sets[control]], amounts @ sae.decoder[sets[0]])
    return Condition(RESTORE.name, "post", vectors, onward=False, control=control)


def effects(run: StageRun) -> None:
    prompts = run.prompts("heldout")
    for name, table in edit_tables(run, run.plan, prompts).items():
        run.write_table(name, table)
    responses = intervention.feature_effects(run, Effects(filled(run.table(EDITED_ANSWERS)), prompts))
    run.write_table("tables/context_arm.csv", pd.DataFrame(_context_arm(run.table(CANDIDATES), responses)))


def _context_arm(pairs: pd.DataFrame, responses: pd.DataFrame) -> Iterator[dict[str, Any]]:
    """Whether raising the context features moves each answer feature more in post than in pre, as S says."""
    for pair in pairs.itertuples() if len(responses) else ():
        own = responses[
            (responses.arm == "context_raise") & (responses.outcome == f"answer_feature_{pair.relationship}")
        ]
        value, low, high = own[["post_minus_pre", "post_minus_pre_low", "post_minus_pre_high"]].iloc[0]
        found = {"response": value, "response_low": low, "response_high": high}
        yield {
            "relationship": pair.relationship,
            **found,
            "withstands": low > 0 if pair.sensitivity > 0 else high < 0,
        }
