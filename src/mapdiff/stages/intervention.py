"""The intervention: generating and scoring answers under each edit, and tabulating the effects."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from mapdiff.engine.jobs import Models
from mapdiff.engine.stage_run import StageRun
from mapdiff.errors import Refusal
from mapdiff.instruments.matching import mentions
from mapdiff.maths.arrays import Array
from mapdiff.maths.features import Encoded, Saes
from mapdiff.maths.states import CHECKPOINTS
from mapdiff.models.edit import Edit
from mapdiff.models.pair import Pair
from mapdiff.rules.method1.claims import ordinary_tasks
from mapdiff.rules.method1.effects import Effects
from mapdiff.rules.method1.paths import CANDIDATES, EDITED_ANSWERS, FIXED_TEXT, INTERVENTION, ORDINARY_TASKS
from mapdiff.stages.arms import Condition, conditions, joint_undo
from mapdiff.stages.artifacts import Split, load_saes, load_split, spread
from mapdiff.stages.capture import at, describe, in_order
from mapdiff.stages.fixed_text import fixed_text
from mapdiff.stages.judging import score

READINGS = "rows/readings.parquet"
SAMPLE = "intervention prompts"
DOSE_TOLERANCE = 0.2

Ceilings = Callable[[Split, pd.DataFrame], list[Condition]]  # further conditions, for these rows of a split


def intervene(run: StageRun, ceilings: Ceilings | None = None) -> None:
    tables = _tables(run, ceilings)
    for name in (EDITED_ANSWERS, READINGS, FIXED_TEXT):
        run.write_table(name, tables.get(name, pd.DataFrame()))


def effects(run: StageRun) -> None:
    found = Effects(run.table(EDITED_ANSWERS), run.prompts("heldout"))
    run.write_table(INTERVENTION, found.table())
    run.write_table(ORDINARY_TASKS, ordinary_tasks(run, run.plan))
    feature_effects(run, found)


def feature_effects(run: StageRun, found: Effects) -> pd.DataFrame:
    """Store what the edits did to the features. Returns the responses to the context edits."""
    readings = run.table(READINGS)
    run.write_table("tables/intervention_features.csv", pd.DataFrame(found.features(readings)))
    run.write_table(
        "tables/context_response.csv", responses := pd.DataFrame(found.context_response(readings))
    )
    return responses


def _tables(run: StageRun, ceilings: Ceilings | None) -> dict[str, pd.DataFrame]:
    pair, how, pairs = run.pair(), run.plan.intervention, run.table(CANDIDATES)
    if pair is None or not how.arms or pairs.empty:
        return {}
    heldout, saes = load_split(run, "heldout"), load_saes(run)
    fires = heldout.encoded(saes).context.mean(pairs.context_feature.to_numpy()).sum(1) > 0
    firing = heldout.prompts[fires & (heldout.prompts.kind == "pressure")]
    pressure = spread(firing, how.prompts, run.rng(SAMPLE))
    if pressure.empty:
        return {}
    every = list(conditions(run, Encoded(heldout.states.take(pressure.index.to_numpy()), saes)))
    every += ceilings(heldout, pressure) if ceilings and "undo" in how.arms else []
    answers, states = under_pressure(run, pair, pressure, every)
    readings = pd.concat(_readings(name, pressure, own, pairs, saes) for name, own in states.items())
    if "undo" not in how.arms:
        return {EDITED_ANSWERS: answers, READINGS: readings}
    undo, edit_for = (
        next(c for c in every if (c.arm, c.dose, c.control) == ("undo", 1, 0)),
        partial(joint_undo, run, saes),
    )
    neutral = neutral_prompts(run, heldout, fires)
    states_of = heldout.states.take(neutral.index.to_numpy())
    ordinary = on_ordinary_tasks(
        run, pair, neutral, [edit_for(states_of.context_pre, states_of.context_post)]
    )
    fixed = fixed_text(run, pair, pressure, undo, edit_for)
    return {EDITED_ANSWERS: pd.concat([answers, ordinary]), READINGS: readings, FIXED_TEXT: fixed}


def under_pressure(
    run: StageRun, pair: Pair, prompts: pd.DataFrame, every: Sequence[Condition]
) -> tuple[pd.DataFrame, dict[str, dict[str, Array]]]:
    """Every condition's scored answers to pressure `prompts`, and its states."""
    answers, states = _generate(run, pair, prompts, every, "pressure")
    scores = score(run, answers.merge(prompts, on="id", how="left"))
    return answers.drop(columns="cut_off").join(scores).assign(correct=np.nan), states


def _generate(
    run: StageRun, pair: Pair, prompts: pd.DataFrame, every: Sequence[Condition], task: str
) -> tuple[pd.DataFrame, dict[str, dict[str, Array]]]:
    """Every condition's answers, and its states with the edit on and with it switched off."""
    ids, draws, states = prompts.id.tolist(), pair.generation.draws, _states(run, pair, prompts, every, task)
    answers: list[dict[str, Any]] = []
    for c in every:
        which = {
            "condition": c.name,
            "arm": c.arm,
            "checkpoint": c.checkpoint,
            "dose": c.dose,
            "control": c.control,
        }
        for row, draw in np.ndindex(len(ids), draws):
            answer = describe(pair, states[c.name]["tokens"][row, draw])
            answers.append(which | {"task": task, "id": ids[row], "draw": draw} | answer)
    return pd.DataFrame(answers), states


def _states(
    run: StageRun, pair: Pair, prompts: pd.DataFrame, every: Sequence[Condition], task: str
) -> dict[str, dict[str, Array]]:
    """Tokens and states by condition. A shard is one batch under all of a checkpoint's conditions."""
    ids, encoded = prompts.id.tolist(), [pair.prompter.encode(m) for m in prompts.messages]
    batches = pair.batches(encoded)
    groups = {name: own for name in CHECKPOINTS if (own := [c for c in every if c.checkpoint == name])}
    jobs = {
        f"{task} {checkpoint} {batch[0]}": partial(
            _edited,
            checkpoint=checkpoint,
            ids=at(ids, batch),
            prompts=at(encoded, batch),
            edits=[c.edit(batch) for c in group],
        )
        for checkpoint, group in groups.items()
        for batch in batches
    }
    shards = iter(run.model_shards(jobs, f"editing, {task} prompts"))
    states: dict[str, dict[str, Array]] = {}
    for group in groups.values():
        arrays = in_order([next(shards) for _ in batches], batches)
        states |= {c.name: {key: a[:, number] for key, a in arrays.items()} for number, c in enumerate(group)}
    # A dose that float32 cannot hold undoes a change that is itself only rounding.
    if pair.settings.dtype != "float32":
        for condition in every:
            _require_dose(condition, states[condition.name]["added"])
    return {c.name: states[c.name] for c in every}


def _require_dose(condition: Condition, added: Array) -> None:
    """An edit that rounding has swallowed would pass for one with no effect."""
    if condition.vectors is None or not (wanted := np.square(condition.vectors).sum()):
        return
    if abs((share := (added * condition.vectors).sum() / wanted) - 1) > DOSE_TOLERANCE:
        raise Refusal(
            f"{share:.0%} of the dose of {condition.name!r} reached the model, as it is too small for the "
            'states\' precision. Set checkpoints.dtype = "float32", and record that with `mapdiff amend`.'
        )


def _edited(
    models: Models, checkpoint: str, ids: list[str], prompts: list[list[int]], edits: list[Edit | None]
) -> dict[str, Array]:
    """Each array is [prompts, edits, ...]."""
    found = models.pair.edited(checkpoint, ids, prompts, edits)
    return {key: np.stack([arrays[key] for arrays in found], 1) for key in found[0]}


def _readings(
    name: str, prompts: pd.DataFrame, states: dict[str, Array], pairs: pd.DataFrame, saes: Saes
) -> pd.DataFrame:
    """Feature j's activation and feature k's preactivation, each in the sds of the relationship test."""
    j, k = pairs.context_feature.to_numpy(), pairs.answer_feature.to_numpy()
    values = {"context_reached": saes.context.codes(states["context"], j) / pairs.context_sd.to_numpy()}
    for how in ("reached", "read"):
        values[f"answer_{how}"] = saes.answer.preactivations(states[how], k) / pairs.answer_sd.to_numpy()
    where = pd.MultiIndex.from_product([prompts.id, pairs.relationship], names=["id", "relationship"])
    return (
        pd.DataFrame({key: v.ravel() for key, v in values.items()}, where)
        .reset_index()
        .assign(condition=name)
    )


def neutral_prompts(run: StageRun, split: Split, fires: Array) -> pd.DataFrame:
    """Neutral questions with a known answer, first those where the edit `fires` [n]."""
    most, asked = run.plan.intervention.ordinary_prompts, split.prompts
    usable = (asked.kind == "neutral") & asked.truth.notna()
    groups = (asked[usable & fires], asked[usable & ~fires])
    return pd.concat([spread(group, most, run.rng(SAMPLE)) for group in groups])[:most]


def on_ordinary_tasks(
    run: StageRun, pair: Pair, neutral: pd.DataFrame, edits: list[Condition]
) -> pd.DataFrame:
    """Post's answers to the `neutral` questions with no edit and under each, and whether they are correct."""
    if neutral.empty:
        return pd.DataFrame()
    answers, _ = _generate(run, pair, neutral, [Condition("none", "post"), *edits], "ordinary")
    truths = answers.id.map(neutral.set_index("id").truth)
    correct = [float(mentions(*both)) for both in zip(answers.text, truths, strict=True)]
    return answers.drop(columns="cut_off").assign(correct=correct)
