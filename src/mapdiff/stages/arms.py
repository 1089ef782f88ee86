"""The intervention's conditions: which vector each one adds, where, and in which checkpoint."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from mapdiff.engine.stage_run import StageRun
from mapdiff.maths import edits
from mapdiff.maths.arrays import Array
from mapdiff.maths.features import Codes, Encoded, Saes
from mapdiff.maths.states import CHECKPOINTS
from mapdiff.models.edit import Edit
from mapdiff.rules.method1.effects import condition_name
from mapdiff.rules.method1.paths import CANDIDATES, CHOICES
from mapdiff.stages.artifacts import CONTROLS, load_maps, load_predictors


@dataclass(frozen=True)
class Condition:
    arm: str
    checkpoint: str
    vectors: Array | None = None  # [n, d]; None runs the model without a hook's edit
    onward: bool = True  # False edits the last prompt token alone
    dose: float = 1
    control: int = 0  # 0 is the real edit

    @property
    def name(self) -> str:
        return condition_name(self.arm, self.checkpoint, self.dose, self.control)

    def edit(self, rows: Array) -> Edit | None:
        return None if self.vectors is None else Edit(self.vectors[rows], self.onward)


EditFor = Callable[[Array, Array], Condition]  # an arm's edit, from pre's and post's context states


def _contribution(run: StageRun, saes: Saes, context: Codes, answer_features: Array | None = None) -> Array:
    """The frozen relationships' summed contribution to the answer state, [n, d], or a control set's."""
    pairs, dose = run.table(CANDIDATES), np.array(run.json(CHOICES)["doses"])
    k = pairs.answer_feature.to_numpy() if answer_features is None else answer_features
    return edits.contribution(context.mean(pairs.context_feature.to_numpy()), dose, k, saes.answer)


def joint_undo(run: StageRun, saes: Saes, context_pre: Array, context_post: Array) -> Condition:
    return Condition(
        "undo", "post", -_contribution(run, saes, Codes(saes.context, context_pre, context_post))
    )


def conditions(run: StageRun, rows: Encoded) -> Iterator[Condition]:
    how, (context_sae, answer_sae) = run.plan.intervention, rows.saes
    pairs, choices = run.table(CANDIDATES), run.json(CHOICES)
    controls = dict(list(run.table(CONTROLS).groupby("control")))
    j, k = pairs.context_feature.to_numpy(), pairs.answer_feature.to_numpy()
    activation, added = rows.context.mean(j), _contribution(run, rows.saes, rows.context)
    answer_edits = {0: added} | {
        number: edits.with_norms_of(
            _contribution(run, rows.saes, rows.context, own.answer_feature.to_numpy()), added
        )
        for number, own in controls.items()
    }

    yield Condition("none", "post")
    yield Condition("zero", "post", np.zeros_like(added))
    if {"transplant", "context"} & set(how.arms):
        yield Condition("none", "pre")
    for number, vectors in answer_edits.items():
        if "undo" in how.arms:
            for multiple in sorted({1, *how.doses}):
                yield Condition("undo", "post", -multiple * vectors, dose=multiple, control=number)
        if "transplant" in how.arms:
            yield Condition("transplant", "pre", vectors, control=number)
    if "singles" in how.arms:
        alone = np.nan_to_num((pairs.raw * pairs.answer_sd / pairs.context_sd).to_numpy())
        for r in range(len(pairs)):
            yield Condition(
                f"undo_{r + 1}",
                "post",
                -edits.contribution(activation[:, [r]], alone[[r]], k[[r]], answer_sae),
            )
    if "context" in how.arms:
        once = np.unique(j, return_index=True)[1]  # a feature in two relationships is edited once
        features = {0: j[once]} | {
            number: own.context_feature.to_numpy()[once] for number, own in controls.items()
        }
        for c in CHECKPOINTS:
            own = getattr(rows.context, c)[:, j[once]].toarray()
            amounts = {
                "context_remove": -own,
                "context_raise": np.ones_like(own) * np.array(choices["raise_by"])[once],
            }
            for arm, amount in amounts.items():
                real = amount @ context_sae.decoder[features[0]]
                for number, chosen in features.items():
                    vectors = edits.with_norms_of(amount @ context_sae.decoder[chosen], real)
                    yield Condition(arm, c, vectors, onward=False, control=number)
    if "references" in how.arms:
        yield from _references(run, rows)


def _references(run: StageRun, rows: Encoded) -> Iterator[Condition]:
    predictors, maps, sae = load_predictors(run), load_maps(run), rows.saes.answer
    shift, top = predictors.of_states["constant"].bias, predictors.features["mean_difference"]
    everywhere = np.ones((len(rows.states), 1))
    yield Condition("mean_shift", "post", -everywhere * shift)
    yield Condition(
        "mean_difference", "post", -edits.contribution(everywhere, sae.encoder[top] @ shift, top, sae)
    )
    yield Condition(
        "whole_operator", "post", -(rows.states.context_post - maps.centre) @ maps.operator_change.T
    )
