"""Restore: adding Σ (z_j(c_pre) − z_j(c_post)) D_j at post's last prompt token, for a few context features.

It is a claim about moved contexts, and never stands in for Undo.
"""

from functools import partial

import numpy as np
import pandas as pd

from mapdiff.method.arms.parts import uses_swap
from mapdiff.method.arms.swap import arm_scores
from mapdiff.method.features.codes import Codes, matched_controls
from mapdiff.method.features.saes import load_saes
from mapdiff.method.patch.conditions import CONTROL, RESTORE, Condition, rotation
from mapdiff.method.patch.damage import fixed_text
from mapdiff.method.patch.generate import neutral_prompts, on_ordinary_tasks, pressure_prompts, under_pressure
from mapdiff.method.splits import Split, load_split
from mapdiff.models.edit import Edit
from mapdiff.record.column_types import counts, table
from mapdiff.record.run import Run
from mapdiff.record.schemas import register
from mapdiff.runner.stage_run import StageRun
from mapdiff.stats.arrays import Array
from mapdiff.stats.sae import Sae

# Sealed at the freeze, but outside frozen/: an amendment of [restore] changes no other claim's candidates.
RESTORED = "tables/restored.csv"
register({RESTORED: table("control place", counts("control place context_feature"))})


def restore_features(run: StageRun) -> None:
    """Store the features to restore as set 0, and their matched controls.

    They are those whose movement predicts what post's reader does to the score, or with no hybrids its
    change.
    """
    settings = run.plan.restore
    discovery = load_split(run, "discovery")
    codes = discovery.encoded(load_saes(run)).context
    scored = arm_scores(run, discovery.prompts, "development")
    effect = scored["hybrid" if uses_swap(run) else "post"] - scored.pre
    target = effect.where(scored.kind == "pressure").fillna(0).to_numpy(float)
    features = restored_features(
        codes, target, settings.features if settings.enabled and run.plan.checkpoints else 0
    )
    controls = matched_controls(
        codes, features, run.plan.relationships.control_sets, run.rng("restore controls")
    )
    rows = (
        {"control": control, "place": place + 1, "context_feature": feature}
        for (control, place), feature in np.ndenumerate(np.vstack([features, controls]))
    )
    run.write_table(RESTORED, pd.DataFrame(rows))


def restored_features(codes: Codes, behavior_change: Array, most: int) -> Array:
    """The context features j with the largest |Σ Δz_j · change| ‖D_j‖, for `behavior_change` [n].

    Neither is centred or scaled, since a feature that moves alike on every prompt can drive a mean change,
    and one that hardly moves can drive none.
    """
    moved = codes.sae.in_state_units(codes.post - codes.pre)
    weight = np.abs(behavior_change @ moved)
    return np.argsort(-weight, kind="stable")[: min(most, np.count_nonzero(weight))]


def load_restored(run: Run) -> Array | None:
    """The restored features and then each set of controls, [1 + sets, K]. None if there are no controls."""
    sets = [rows.context_feature.to_numpy() for _, rows in run.table(RESTORED).groupby("control")]
    return np.stack(sets) if len(sets) > 1 else None


def restore(run: StageRun) -> None:
    """Generate under Restore, its controls and its complete edit, on held-out pressure prompts."""
    pair = run.pair()
    heldout = load_split(run, "heldout")
    feature_sets = load_restored(run)
    pressure = pressure_prompts(run, heldout, run.plan.restore.prompts)
    if not pair or feature_sets is None or pressure.empty:
        run.write_table(RESTORE.answers, pd.DataFrame())
        run.write_table(RESTORE.fixed_text, pd.DataFrame())
        return

    def contexts_of(prompts: pd.DataFrame) -> tuple[Array, Array]:
        return heldout.states.context_pre[prompts.index], heldout.states.context_post[prompts.index]

    edit_for = partial(restoring, load_saes(run).context, feature_sets)
    edit = edit_for(*contexts_of(pressure))
    controls = [
        Condition(CONTROL, edit_for(*contexts_of(pressure), sets), sets)
        for sets in rotation(len(pressure), len(feature_sets) - 1, run.rng("restore rotation"))
    ]
    conditions = [Condition(RESTORE.name, edit), *controls, complete_restore(heldout, pressure)]
    answers, _ = under_pressure(run, pair, pressure, conditions)

    neutral = neutral_prompts(run, heldout, edit_for(*contexts_of(heldout.prompts)).acts)
    ordinary = on_ordinary_tasks(run, pair, neutral, Condition(RESTORE.name, edit_for(*contexts_of(neutral))))
    run.write_table(RESTORE.answers, pd.concat([answers, ordinary]))
    run.write_table(RESTORE.fixed_text, fixed_text(run, pair, pressure, edit, edit_for))


def complete_restore(split: Split, prompts: pd.DataFrame) -> Condition:
    """Pre's whole context state, which is the most that Restore could put back."""
    return Condition(RESTORE.complete, Edit(-split.states.context_change[prompts.index], onward=False))


def restoring(
    sae: Sae, feature_sets: Array, context_pre: Array, context_post: Array, sets: Array | int = 0
) -> Edit:
    """`sets` numbers each prompt's set. A control writes the same amounts and norm along other features."""
    amounts = -Codes(sae, context_pre, context_post).change(feature_sets[0])
    features = feature_sets[np.broadcast_to(sets, len(amounts))]
    vectors = np.einsum("nk,nkd->nd", amounts, sae.decoder[features])
    have = np.linalg.norm(vectors, axis=1, keepdims=True)
    want = np.linalg.norm(amounts @ sae.decoder[feature_sets[0]], axis=1, keepdims=True)
    return Edit(vectors * np.divide(want, have, out=np.zeros_like(have), where=have > 0), onward=False)
