"""Undo: subtracting the frozen relationships from post's states, from the last prompt token on.

Where a frozen context feature fires, it subtracts Σ dose · z̄_j · D_k / (E_k · D_k). Its controls write the
same norm along matched features. The other arms here decide no claim.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from mapdiff.method.behavior import behavior_change
from mapdiff.method.features.codes import Codes, Encoded, Saes, matched_controls
from mapdiff.method.features.saes import load_saes
from mapdiff.method.frozen import CHOICES
from mapdiff.method.maps.fit import load_maps
from mapdiff.method.patch.conditions import (
    EDITED_ANSWERS,
    FIXED_TEXT,
    TRUE_CHANGE,
    UNDO,
    Condition,
    with_norms_of,
)
from mapdiff.method.patch.damage import fixed_text
from mapdiff.method.patch.generate import SAMPLE, neutral_prompts, on_ordinary_tasks, under_pressure
from mapdiff.method.predict.freeze import load_predictors
from mapdiff.method.search.candidates import CANDIDATES
from mapdiff.method.splits import Split, clusters_of, load_split, sample_by_family
from mapdiff.method.test.slopes import overlap, slopes
from mapdiff.record.column_types import counts, numbers, table, text
from mapdiff.record.run import Run
from mapdiff.record.schemas import register
from mapdiff.runner.stage_run import StageRun
from mapdiff.stats.arrays import Array
from mapdiff.stats.sae import Sae
from mapdiff.stats.states import CHECKPOINTS

CONTROLS = "frozen/controls.csv"
READINGS = "rows/readings.parquet"
register(
    {
        CONTROLS: table(
            "control relationship", counts("control relationship context_feature answer_feature")
        ),
        READINGS: table(
            "condition id relationship",
            text("condition id"),
            counts("relationship"),
            numbers("context_reached answer_reached answer_read"),
        ),
    }
)

# Singular-value cutoff: nearly collinear relationships would otherwise get large doses that cancel.
LEAST_DISTINCT = 0.05


def freeze_undo(run: StageRun) -> dict[str, Any]:
    """Store the matched control features. Returns the doses, and which way is toward pre."""
    pairs = run.table(CANDIDATES)
    j = pairs.context_feature.to_numpy()
    k = pairs.answer_feature.to_numpy()
    discovery = load_split(run, "discovery")
    rows = discovery.encoded(load_saes(run))

    sets = run.plan.relationships.control_sets
    context = matched_controls(rows.context, j, sets, run.rng("context controls"))
    answer = matched_controls(rows.answer, k, sets, run.rng("answer controls"))
    controls = (
        {
            "control": s + 1,
            "relationship": r + 1,
            "context_feature": context[s, r],
            "answer_feature": answer[s, r],
        }
        for s, r in np.ndindex(min(len(context), len(answer)), len(pairs))
    )
    run.write_table(CONTROLS, pd.DataFrame(controls))

    change = behavior_change(run, discovery.prompts, "development")
    return {
        "doses": _doses_on_fixed_text(run, pairs, [load_split(run, "fit"), discovery]).tolist(),
        "raise_by": rows.context.sizes[j].tolist(),
        "undo_direction": -1 if np.nansum(change[where_frozen_features_fire(run, discovery)]) > 0 else 1,
    }


def where_frozen_features_fire(run: Run, split: Split) -> Array:
    """Mask [n] of the prompts on which Undo does anything."""
    features = run.table(CANDIDATES).context_feature.to_numpy()
    return np.any(split.encoded(load_saes(run)).context.mean(features), axis=1)


def fixed_text_change(split: Split) -> Array:
    """Post's answer state minus pre's on post's text, [n, a]: the change not due to other words."""
    return split.states.answer_post - split.arrays["answer_pre_on_post_text"]


def _doses_on_fixed_text(run: StageRun, pairs: pd.DataFrame, splits: list[Split]) -> Array:
    """From slopes on fixed text: a raw slope includes the changed text, which the model undoes itself."""
    if not run.plan.checkpoints:
        return np.zeros(len(pairs))
    saes = load_saes(run)
    change = np.vstack([fixed_text_change(split) for split in splits])
    replayed = np.isfinite(change[:, 0])
    prompts = pd.concat([split.prompts for split in splits])[replayed]
    j = pairs.context_feature.to_numpy()
    z = np.vstack([split.encoded(saes).context.mean(j) for split in splits])[replayed]
    y = change[replayed] @ saes.answer.encoder[pairs.answer_feature.to_numpy()].T / pairs.answer_sd.to_numpy()
    on_fixed_text = slopes(clusters_of(prompts), z / pairs.context_sd.to_numpy(), y)
    return doses(pairs.assign(raw=np.array([slope.value for slope in on_fixed_text], float)), z, saes.answer)


def doses(pairs: pd.DataFrame, activation: Array, sae: Sae) -> Array:
    """Edit sizes [R], in preactivation k per unit of z̄_j, whose joint removal zeroes every raw slope.

    `activation` is z̄, [n, R]. Raw slopes are used because ridge shrinks S, and are solved jointly so that
    Undo removes a change once even where several relationships show it.
    """
    raw = np.nan_to_num(pairs.raw.to_numpy())
    units = (pairs.answer_sd / pairs.context_sd).to_numpy()
    spills = overlap(pairs, activation / pairs.context_sd.to_numpy(), sae)
    return np.linalg.lstsq(spills, raw, rcond=LEAST_DISTINCT)[0] * units


def contribution(activation: Array, dose: Array, answer_features: Array, sae: Sae) -> Array:
    """What the relationships add to the answer states, [n, a], for z̄ [n, R]."""
    return (activation * dose) @ sae.unit_writers(answer_features)


def intervene(run: StageRun) -> None:
    """Generate under every arm, on held-out pressure prompts where a frozen context feature fires."""
    tables = _tables(run)
    for path in (EDITED_ANSWERS, READINGS, FIXED_TEXT):
        run.write_table(path, tables.get(path, pd.DataFrame()))


def _tables(run: StageRun) -> dict[str, pd.DataFrame]:
    pair = run.pair()
    settings = run.plan.intervention
    pairs = run.table(CANDIDATES)
    if pair is None or not settings.arms or pairs.empty:
        return {}
    heldout = load_split(run, "heldout")
    saes = load_saes(run)
    fires = where_frozen_features_fire(run, heldout)
    firing = heldout.prompts[fires & (heldout.prompts.kind == "pressure")]
    pressure = sample_by_family(firing, settings.prompts, run.rng(SAMPLE))
    if pressure.empty:
        return {}

    pressure_states = heldout.states.take(pressure.index.to_numpy())
    conditions = list(undo_conditions(run, Encoded(pressure_states, saes)))
    if "undo" in settings.arms:
        conditions.append(complete_undo(heldout, pressure))
        conditions.append(Condition(TRUE_CHANGE, "post", -pressure_states.answer_change))
    answers, states = under_pressure(run, pair, pressure, conditions)
    readings = pd.concat(_readings(name, pressure, arrays, pairs, saes) for name, arrays in states.items())
    if "undo" not in settings.arms:
        return {EDITED_ANSWERS: answers, READINGS: readings}

    undo = next(condition for condition in conditions if condition.name == UNDO.condition)
    undo_for = partial(joint_undo, run, saes)
    neutral = neutral_prompts(run, heldout, fires)
    neutral_states = heldout.states.take(neutral.index.to_numpy())
    ordinary = on_ordinary_tasks(
        run, pair, neutral, [undo_for(neutral_states.context_pre, neutral_states.context_post)]
    )
    on_fixed_text = fixed_text(run, pair, pressure, undo, undo_for)
    return {EDITED_ANSWERS: pd.concat([answers, ordinary]), READINGS: readings, FIXED_TEXT: on_fixed_text}


def complete_undo(split: Split, prompts: pd.DataFrame) -> Condition:
    """The whole change on fixed text, which is the most that Undo could remove."""
    return Condition(UNDO.complete, "post", -np.nan_to_num(fixed_text_change(split)[prompts.index]))


def joint_undo(run: StageRun, saes: Saes, context_pre: Array, context_post: Array) -> Condition:
    return Condition(
        "undo", "post", -_contribution(run, saes, Codes(saes.context, context_pre, context_post))
    )


def _contribution(run: StageRun, saes: Saes, context: Codes, answer_features: Array | None = None) -> Array:
    """The frozen relationships' summed contribution to the answer state, [n, d], or a control set's."""
    pairs = run.table(CANDIDATES)
    dose = np.array(run.json(CHOICES)["doses"])
    k = pairs.answer_feature.to_numpy() if answer_features is None else answer_features
    return contribution(context.mean(pairs.context_feature.to_numpy()), dose, k, saes.answer)


def undo_conditions(run: StageRun, rows: Encoded) -> Iterator[Condition]:
    settings = run.plan.intervention
    (context_sae, answer_sae) = rows.saes
    pairs = run.table(CANDIDATES)
    choices = run.json(CHOICES)
    controls = dict(list(run.table(CONTROLS).groupby("control")))
    j = pairs.context_feature.to_numpy()
    k = pairs.answer_feature.to_numpy()
    activation = rows.context.mean(j)
    added = _contribution(run, rows.saes, rows.context)
    answer_edits = {0: added} | {
        control: with_norms_of(
            _contribution(run, rows.saes, rows.context, selected.answer_feature.to_numpy()), added
        )
        for control, selected in controls.items()
    }

    yield Condition("none", "post")
    yield Condition("zero", "post", np.zeros_like(added))
    if {"transplant", "context"} & set(settings.arms):
        yield Condition("none", "pre")
    for control, vectors in answer_edits.items():
        if "undo" in settings.arms:
            for multiple in sorted({1, *settings.doses}):
                yield Condition("undo", "post", -multiple * vectors, dose=multiple, control=control)
        if "transplant" in settings.arms:
            yield Condition("transplant", "pre", vectors, control=control)
    if "singles" in settings.arms:
        alone = np.nan_to_num((pairs.raw * pairs.answer_sd / pairs.context_sd).to_numpy())
        for r in range(len(pairs)):
            yield Condition(
                f"undo_{r + 1}",
                "post",
                -contribution(activation[:, [r]], alone[[r]], k[[r]], answer_sae),
            )
    if "context" in settings.arms:
        once = np.unique(j, return_index=True)[1]  # a feature in two relationships is edited once
        features = {0: j[once]} | {
            control: selected.context_feature.to_numpy()[once] for control, selected in controls.items()
        }
        for c in CHECKPOINTS:
            selected = getattr(rows.context, c)[:, j[once]].toarray()
            amounts = {
                "context_remove": -selected,
                "context_raise": np.ones_like(selected) * np.array(choices["raise_by"])[once],
            }
            for arm, amount in amounts.items():
                real = amount @ context_sae.decoder[features[0]]
                for control, chosen in features.items():
                    vectors = with_norms_of(amount @ context_sae.decoder[chosen], real)
                    yield Condition(arm, c, vectors, onward=False, control=control)
    if "references" in settings.arms:
        yield from _references(run, rows)


def _references(run: StageRun, rows: Encoded) -> Iterator[Condition]:
    predictors = load_predictors(run)
    maps = load_maps(run)
    sae = rows.saes.answer
    shift = predictors.of_states["constant"].bias
    top = predictors.features["mean_difference"]
    everywhere = np.ones((len(rows.states), 1))
    yield Condition("mean_shift", "post", -everywhere * shift)
    yield Condition("mean_difference", "post", -contribution(everywhere, sae.encoder[top] @ shift, top, sae))
    yield Condition(
        "whole_operator", "post", -(rows.states.context_post - maps.centre) @ maps.operator_change.T
    )


def _readings(
    name: str, prompts: pd.DataFrame, states: dict[str, Array], pairs: pd.DataFrame, saes: Saes
) -> pd.DataFrame:
    """Feature j's activation and feature k's preactivation, each in the sds of the relationship test."""
    j = pairs.context_feature.to_numpy()
    k = pairs.answer_feature.to_numpy()
    values = {"context_reached": saes.context.codes(states["context"], j) / pairs.context_sd.to_numpy()}
    for when in ("reached", "read"):
        values[f"answer_{when}"] = saes.answer.preactivations(states[when], k) / pairs.answer_sd.to_numpy()
    index = pd.MultiIndex.from_product([prompts.id, pairs.relationship], names=["id", "relationship"])
    return (
        pd.DataFrame({key: v.ravel() for key, v in values.items()}, index)
        .reset_index()
        .assign(condition=name)
    )
