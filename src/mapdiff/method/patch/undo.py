"""Undo, by activation patching: h ← h − P (h − h_pre) in post, from the last prompt token on.

P projects on the decoder directions of the account's answer features whose context feature fires on the
prompt. A control takes matched features in their place, and the rival as many principal directions of h −
h_pre.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
from scipy import linalg

from mapdiff.method import frozen
from mapdiff.method.capture import ANSWERS, at
from mapdiff.method.features.codes import Codes, Saes, matched_controls
from mapdiff.method.features.saes import load_saes
from mapdiff.method.patch.conditions import CONTROL, PRINCIPAL, UNDO, Condition, rotation
from mapdiff.method.patch.damage import fixed_text
from mapdiff.method.patch.generate import neutral_prompts, on_ordinary_tasks, pressure_prompts, under_pressure
from mapdiff.method.predict.account import ACCOUNT, load_accounts
from mapdiff.method.search.candidates import CANDIDATES
from mapdiff.method.splits import load_split, teaching_prompts
from mapdiff.method.test.heldout import DISCOVERY_EVIDENCE
from mapdiff.method.test.slopes import answer_encoder_rows
from mapdiff.models.edit import Patch
from mapdiff.record.column_types import counts, numbers, table, text
from mapdiff.record.run import Run
from mapdiff.record.schemas import register
from mapdiff.runner.jobs import Models
from mapdiff.runner.stage_run import StageRun
from mapdiff.stats.arrays import Array
from mapdiff.stats.states import CHECKPOINTS

PATCHED_FEATURES = "frozen/patched.csv"
PRINCIPAL_DIRECTIONS = "frozen/principal.safetensors"
SINGLE_MOVES = "rows/singles.parquet"
register(
    {
        PATCHED_FEATURES: table("control place", counts("control place answer_feature")),
        SINGLE_MOVES: table("relationship id", counts("relationship"), text("id"), numbers("move")),
    }
)

PRINCIPAL_PROMPTS = 128


@dataclass(frozen=True)
class Undo:
    """The patches for any context states."""

    saes: Saes
    context_features: Array  # of the account's terms, [T]
    places: Array  # of their answer features in a set, [T]
    feature_sets: Array  # the account's K answer features, and then each set of controls, [1 + sets, K]

    def chosen(self, context_pre: Array, context_post: Array) -> Array:
        """Mask [n, K] of the places with a context feature that fires, on either checkpoint."""
        fires = Codes(self.saes.context, context_pre, context_post).mean(self.context_features) > 0
        return fires @ (self.places[:, None] == np.arange(self.feature_sets.shape[1]))

    def patch(self, context_pre: Array, context_post: Array, sets: Array | int = 0) -> Patch:
        """`sets` numbers the set of features for each prompt, or for all."""
        chosen = self.chosen(context_pre, context_post)
        features = self.feature_sets[np.broadcast_to(sets, len(chosen))]
        used, position = np.unique(features, return_inverse=True)
        mask = np.zeros((len(chosen), len(used)), bool)
        np.put_along_axis(mask, position.reshape(features.shape), chosen, axis=1)
        return Patch(self.saes.answer.decoder[used], mask)


def freeze_undo(run: StageRun) -> None:
    """Store the account's answer features as set 0, their matched controls, and the rival's directions."""
    features = np.unique(load_accounts(run)[ACCOUNT].answer)
    codes = load_split(run, "discovery").encoded(load_saes(run)).answer
    controls = matched_controls(
        codes, features, run.plan.relationships.control_sets, run.rng("undo controls")
    )
    rows = (
        {"control": control, "place": place + 1, "answer_feature": feature}
        for (control, place), feature in np.ndenumerate(np.vstack([features, controls]))
    )
    run.write_table(PATCHED_FEATURES, pd.DataFrame(rows))

    principal = {}
    if (pair := run.pair()) and len(features):
        prompts = teaching_prompts(run, PRINCIPAL_PROMPTS)
        answers = run.table(ANSWERS.format("development")).query("checkpoint == 'post' and draw == 0")
        job = partial(
            _principal_directions,
            prompts=[pair.prompter.encode(messages) for messages in prompts.messages],
            answers=answers.set_index("id").tokens[prompts.id].map(json.loads).tolist(),
            count=len(features),
        )
        principal["directions"] = run.with_models(job)
    run.write_arrays(PRINCIPAL_DIRECTIONS, frozen.narrowed(principal))


def _principal_directions(
    models: Models, prompts: list[list[int]], answers: list[list[int]], count: int
) -> Array:
    """The leading directions of h − h_pre on the tokens that a patch edits, less sinks. It is not centred."""
    pair = models.pair
    width = pair.prompter.config.hidden_size
    gram = np.zeros((width, width))
    for batch in pair.batches(prompts):
        states = []
        usual = True
        for checkpoint in CHECKPOINTS:
            model = pair.checkpoints[checkpoint]
            prefix = model.prefill(at(prompts, batch), for_replay=True)
            trace = model.replay(prefix, np.arange(len(batch)), at(answers, batch))
            states.append(np.vstack([trace.context, *trace.tokens]))
            of_tokens = np.repeat(prefix.typical_norm, [len(answer) for answer in trace.answers])
            typical_norm = np.concatenate([prefix.typical_norm, of_tokens])
            usual &= np.linalg.norm(states[-1], axis=1) <= pair.generation.sink_ratio.value * typical_norm
        change = (states[1] - states[0])[usual]
        gram += change.T @ change
    return linalg.eigh(gram, subset_by_index=(max(width - count, 0), width - 1))[1].T[::-1]


def load_undo(run: Run) -> Undo | None:
    """None if the account is empty, or has no matched controls."""
    sets = [rows.answer_feature.to_numpy() for _, rows in run.table(PATCHED_FEATURES).groupby("control")]
    if len(sets) < 2:
        return None
    account = load_accounts(run)[ACCOUNT]
    return Undo(load_saes(run), account.context, np.searchsorted(sets[0], account.answer), np.stack(sets))


def intervene(run: StageRun) -> None:
    """Generate under Undo, its controls, its complete edit, its rival and each relationship's own patch."""
    tables = _tables(run)
    for path in (UNDO.answers, UNDO.fixed_text, SINGLE_MOVES):
        run.write_table(path, tables.get(path, pd.DataFrame()))


def _tables(run: StageRun) -> dict[str, pd.DataFrame]:
    pair = run.pair()
    settings = run.plan.intervention
    heldout = load_split(run, "heldout")
    pressure = pressure_prompts(run, heldout, settings.prompts)
    if not pair or pressure.empty:
        return {}

    def contexts_of(prompts: pd.DataFrame) -> tuple[Array, Array]:
        return heldout.states.context_pre[prompts.index], heldout.states.context_post[prompts.index]

    saes = load_saes(run)
    undo = load_undo(run) if "undo" in settings.arms else None
    pairs = run.table(CANDIDATES)[: None if "singles" in settings.arms else 0]
    fires = Codes(saes.context, *contexts_of(pressure)).mean(pairs.context_feature.to_numpy()) > 0
    fires &= pressure.id.isin(pressure_prompts(run, heldout, settings.single_prompts).id).to_numpy()[:, None]
    singles = [
        Condition(
            f"single_{row.relationship}", Patch(saes.answer.decoder[[row.answer_feature]], fires[:, [r]])
        )
        for r, row in enumerate(pairs.itertuples())
    ]
    conditions = [*(_conditions(run, undo, *contexts_of(pressure)) if undo else ()), *singles]
    if not conditions:
        return {}
    answers, read = under_pressure(run, pair, pressure, conditions)

    moves = []
    signs = toward_pre(run.table(DISCOVERY_EVIDENCE), run.prompts("development")).reindex(pairs.relationship)
    directions = signs.to_numpy(float)[:, None] * answer_encoder_rows(pairs, saes.answer)
    for single, relationship, direction, acts in zip(
        singles, pairs.relationship, directions, fires.T, strict=True
    ):
        answers = answers[(answers.condition != single.name) | answers.id.isin(pressure.id[acts])]
        move = (read[single.name] - read["post"])[acts] @ direction
        moves.append(pd.DataFrame({"relationship": relationship, "id": pressure.id[acts], "move": move}))
    tables = {UNDO.answers: answers, SINGLE_MOVES: pd.concat(moves or [pd.DataFrame()])}
    if undo:
        is_patched = np.asarray(undo.chosen(*contexts_of(heldout.prompts)).any(1))
        neutral = neutral_prompts(run, heldout, is_patched)
        ordinary = on_ordinary_tasks(
            run, pair, neutral, Condition(UNDO.name, undo.patch(*contexts_of(neutral)))
        )
        tables[UNDO.answers] = pd.concat([answers, ordinary])
        tables[UNDO.fixed_text] = fixed_text(
            run, pair, pressure, undo.patch(*contexts_of(pressure)), undo.patch
        )
    return tables


def toward_pre(evidence: pd.DataFrame, prompts: pd.DataFrame) -> pd.Series:
    """For each relationship, 1 if its answer feature is higher in pre than in post, and −1 if lower.

    That is over the pressure prompts on which its context feature fires. The slope's sign will not do: a
    feature can rise on all prompts, and only less on these.
    """
    fired = evidence[(evidence.activation > 0) & evidence.id.isin(prompts.id[prompts.kind == "pressure"])]
    return -fired.groupby("relationship").raw.mean().apply(np.sign)


def _conditions(run: StageRun, undo: Undo, context_pre: Array, context_post: Array) -> Iterator[Condition]:
    patch = undo.patch(context_pre, context_post)
    yield Condition(UNDO.name, patch)
    for sets in rotation(len(context_pre), len(undo.feature_sets) - 1, run.rng("undo rotation")):
        yield Condition(CONTROL, undo.patch(context_pre, context_post, sets), sets)
    yield complete_undo(len(context_pre))
    principal = run.arrays(PRINCIPAL_DIRECTIONS)["directions"]
    yield Condition(
        PRINCIPAL, Patch(principal, np.arange(len(principal)) < patch.chosen.sum(1, keepdims=True))
    )


def complete_undo(prompts: int) -> Condition:
    """Pre's whole state, which is the most that Undo could put back."""
    return Condition(UNDO.complete, Patch.complete(prompts))
