"""Restore: adding Σ (z_j(c_pre) − z_j(c_post)) D_j at post's last prompt token, for a few context features.

It is a claim about moved contexts, and never stands in for Undo.
"""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from mapdiff.method.arms.hybrids import uses_swap
from mapdiff.method.arms.swap import score_effects, swapped_scores
from mapdiff.method.behavior import behavior_change
from mapdiff.method.features.codes import Codes, matched_controls
from mapdiff.method.features.saes import load_saes
from mapdiff.method.patch.conditions import RESTORE, UNEDITED, Condition, with_norms_of
from mapdiff.method.patch.damage import fixed_text
from mapdiff.method.patch.generate import neutral_prompts, on_ordinary_tasks, under_pressure
from mapdiff.method.splits import Split, load_split, sample_by_family
from mapdiff.record.column_types import counts, table
from mapdiff.record.schemas import register
from mapdiff.runner.stage_run import StageRun
from mapdiff.stats.arrays import Array
from mapdiff.stats.sae import Sae

RESTORED = "frozen/restore.csv"
register({RESTORED: table("control place", counts("control place context_feature"))})


def freeze_restore(run: StageRun) -> dict[str, Any]:
    """Store the features to restore, as control set 0, and their controls. Returns which way is toward pre.

    They are those whose movement predicts the reader effect on the score, or with no hybrids its change.
    """
    settings = run.plan.restore
    discovery = load_split(run, "discovery")
    codes = discovery.encoded(load_saes(run)).context
    effects = score_effects(swapped_scores(run, discovery.prompts, "development"))
    is_pressure = discovery.prompts.kind == "pressure"
    target = np.where(is_pressure, np.nan_to_num(effects["reader" if uses_swap(run) else "total"]), 0)
    most = settings.features if settings.enabled and run.plan.checkpoints else 0
    features = restored_features(codes, target, most)
    controls = matched_controls(
        codes, features, run.plan.relationships.control_sets, run.rng("restore controls")
    )
    rows = (
        {"control": control, "place": place + 1, "context_feature": feature}
        for (control, place), feature in np.ndenumerate(np.vstack([features, controls]))
    )
    run.write_table(RESTORED, pd.DataFrame(rows))
    change = behavior_change(run, discovery.prompts, "development")
    return {"restore_direction": -1 if np.nansum(change) > 0 else 1}


def restored_features(codes: Codes, behavior_change: Array, most: int) -> Array:
    """The context features j with the largest |Σ Δz_j · change| ‖D_j‖, for `behavior_change` [n].

    Neither is centred or scaled, since a feature that moves alike on every prompt can drive a mean change,
    and one that hardly moves can drive none.
    """
    moved = codes.sae.in_state_units(codes.post - codes.pre)
    weight = np.abs(behavior_change @ moved)
    return np.argsort(-weight, kind="stable")[: min(most, np.count_nonzero(weight))]


def restore(run: StageRun) -> None:
    """Generate under Restore, its controls and its complete edit, on held-out pressure prompts."""
    pair = run.pair()
    heldout = load_split(run, "heldout")
    saes = load_saes(run)
    feature_sets = [rows.context_feature.to_numpy() for _, rows in run.table(RESTORED).groupby("control")]
    pressure = sample_by_family(
        heldout.prompts.query("kind == 'pressure'"), run.plan.restore.prompts, run.rng("restore")
    )
    if not (pair and feature_sets and len(pressure)):
        run.write_table(RESTORE.answers, pd.DataFrame())
        run.write_table(RESTORE.fixed_text, pd.DataFrame())
        return

    def contexts_of(prompts: pd.DataFrame) -> tuple[Array, Array]:
        return heldout.states.context_pre[prompts.index], heldout.states.context_post[prompts.index]

    edit_for = partial(_condition, saes.context, feature_sets)
    pre, post = contexts_of(pressure)
    real, *controls = (edit_for(control, pre, post) for control in range(len(feature_sets)))
    zero = Condition("zero", "post", np.zeros_like(pre), onward=False)
    conditions = [UNEDITED, zero, real, *controls, complete_restore(heldout, pressure)]
    answers, _ = under_pressure(run, pair, pressure, conditions)

    moved = np.any(heldout.encoded(saes).context.change(feature_sets[0]), axis=1)
    neutral = neutral_prompts(run, heldout, moved)
    ordinary = on_ordinary_tasks(run, pair, neutral, [edit_for(0, *contexts_of(neutral))])
    run.write_table(RESTORE.answers, pd.concat([answers, ordinary]))
    run.write_table(RESTORE.fixed_text, fixed_text(run, pair, pressure, real, partial(edit_for, 0)))


def complete_restore(split: Split, prompts: pd.DataFrame) -> Condition:
    """Pre's whole context state, which is the most that Restore could put back."""
    return Condition(RESTORE.complete, "post", -split.states.context_change[prompts.index], onward=False)


def _condition(
    context_sae: Sae, feature_sets: list[Array], control: int, pre: Array, post: Array
) -> Condition:
    """The edit for these context states. A control writes the same amounts and norm along other features."""
    amounts = -Codes(context_sae, pre, post).change(feature_sets[0])
    real = amounts @ context_sae.decoder[feature_sets[0]]
    vectors = with_norms_of(amounts @ context_sae.decoder[feature_sets[control]], real)
    return Condition(RESTORE.name, "post", vectors, onward=False, control=control)
