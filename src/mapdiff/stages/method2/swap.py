"""The swap: the hybrids' answers, their gate, and the reader's and writer's parts of the change."""

import json
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from mapdiff.engine.jobs import Models
from mapdiff.engine.stage_run import StageRun
from mapdiff.maths.arrays import Array, centred
from mapdiff.maths.sae import Sae
from mapdiff.maths.states import CHECKPOINTS
from mapdiff.maths.swap import Hybrids
from mapdiff.maths.terms import summarise
from mapdiff.progress import console
from mapdiff.rules.method2.paths import HYBRID_GATE, SWAP_BEHAVIOR, SWAPPED, TEST
from mapdiff.rules.method2.swap import behavior_effects, uses_swap
from mapdiff.stages import capture as own_answers
from mapdiff.stages.artifacts import Split, load_saes, load_split, spread
from mapdiff.stages.capture import HYBRID_STATES, describe
from mapdiff.stages.judging import score

SPLIT_OF = {"development": "discovery", "heldout": "heldout"}
LOSS_TOKENS = 256  # in one teacher-forced pass, each of which holds a row of the vocabulary


def capture(run: StageRun, part: str) -> None:
    own_answers.capture(run, part, SPLIT_OF[part] if _is_swapped(run, part) else None)


def _is_swapped(run: StageRun, part: str) -> bool:
    return bool(run.pair()) and (uses_swap(run) if part == "heldout" else run.plan2.swap.enabled)


def swap(run: StageRun, part: str) -> None:
    """Score the answers that the hybrids gave in `capture`."""
    pair, prompts = run.pair(), run.prompts(part)
    if not (pair and _is_swapped(run, part)):
        run.write_table(SWAPPED.format(part), pd.DataFrame())
        return
    prompts = prompts[prompts.split == SPLIT_OF[part]]
    ids, arrays, rows = prompts.id.tolist(), run.arrays(HYBRID_STATES.format(part)), []
    for name in Hybrids._fields:
        tokens, (reader, writer) = arrays[f"tokens_{name}"], name.split("_")
        for row, draw in np.ndindex(tokens.shape[:2]):
            where = {"id": ids[row], "reader": reader, "writer": writer, "draw": draw}
            rows.append(where | describe(pair, tokens[row, draw]))
    answers = pd.DataFrame(rows)
    run.write_table(
        SWAPPED.format(part), answers.join(score(run, answers.merge(prompts, on="id", how="left")))
    )


def load_hybrids(run: StageRun, part: str) -> Hybrids | None:
    """The hybrids' answer states on the rows of `load_split`, if the sealed test uses them."""
    return _states(run, part) if uses_swap(run) else None


def _states(run: StageRun, part: str) -> Hybrids:
    prompts, arrays = run.prompts(part), run.arrays(HYBRID_STATES.format(part))
    swapped = pd.Index(prompts.id[prompts.split == SPLIT_OF[part]])
    rows = swapped.get_indexer(load_split(run, SPLIT_OF[part]).prompts.id)
    return Hybrids(*(arrays[f"answer_{name}"][rows] for name in Hybrids._fields))


def hybrid_gate(run: StageRun) -> None:
    """If a finetune re-encodes its states, hybrids talk nonsense, and method 1's test is sealed."""
    answers = run.table(SWAPPED.format("development"))
    checks = pd.DataFrame(_checks(run, answers) if len(answers) else [])
    passed = bool(len(checks) and (checks.status == "pass").all())
    if len(checks) and not passed:
        console.print(f"  The hybrids failed their gate ({HYBRID_GATE}), so the adjusted slope will decide.")
    run.write_table(HYBRID_GATE, checks)
    run.write_json(TEST, {"format": 1, "slope": "writer" if passed else "adjusted"})


def _checks(run: StageRun, swapped: pd.DataFrame) -> Iterator[dict[str, Any]]:
    how, rows, sae = run.plan2.swap, load_split(run, "discovery"), load_saes(run).answer
    own = run.table("answers/development.parquet")
    own = own[own.id.isin(swapped.id)]
    flawed = own.groupby("checkpoint")[["empty", "repeating"]].mean().max() + how.degenerate_margin.value
    explained = min(_explained(sae, rows.states.answer(c)) for c in CHECKPOINTS) - how.variance_margin.value
    for name, states in _states(run, "development")._asdict().items():
        reader, writer = name.split("_")
        answers = swapped[swapped.reader == reader]
        loss, *usual = _losses(run, rows, writer, [answers, *(own[own.checkpoint == c] for c in CHECKPOINTS)])
        measured = {
            **{check: (answers[check].mean(), limit) for check, limit in flawed.items()},
            "variance_explained": (_explained(sae, states), explained),
            "loss": (loss, max(usual) + how.loss_margin.value),
        }
        for check, (value, limit) in measured.items():
            holds = value >= limit if check == "variance_explained" else value <= limit
            which = {"reader": reader, "writer": writer, "check": check}
            yield which | {"value": value, "limit": limit, "status": "pass" if holds else "fail"}


def _explained(sae: Sae, states: Array) -> float:
    states = states[np.isfinite(states[:, 0])]
    total = np.square(centred(states)).sum()
    return 1 - np.square(sae.decode(sae.encode(states)) - states).sum() / total if total else np.nan


def _losses(run: StageRun, rows: Split, checkpoint: str, tables: list[pd.DataFrame]) -> Array:
    """The checkpoint's cross-entropy, in nats a token, on the first draws in each table of answers."""
    pair, prompts = run.pair(), spread(rows.prompts, run.plan2.swap.loss_prompts, run.rng("hybrid loss"))
    assert pair
    texts = [own[own.draw == 0].set_index("id").tokens[prompts.id].map(json.loads).tolist() for own in tables]
    encoded = [pair.prompter.encode(messages) for messages in prompts.messages]
    return run.with_models(partial(_cross_entropy, checkpoint=checkpoint, prompts=encoded, texts=texts))


def _cross_entropy(
    models: Models, checkpoint: str, prompts: list[list[int]], texts: list[list[list[int]]]
) -> Array:
    model, totals = models.pair.checkpoints[checkpoint], np.zeros(len(texts))
    size = max(LOSS_TOKENS // models.pair.generation.max_tokens, 1)
    for start in range(0, len(prompts), size):
        prefix = model.prefill(prompts[start : start + size])
        for number, answers in enumerate(own[start : start + size] for own in texts):
            for found, answer in zip(model.log_probabilities(prefix, answers), answers, strict=True):
                totals[number] -= found[range(len(answer)), answer].sum()
    return totals / [max(sum(map(len, own)), 1) for own in texts]


def swap_effects(run: StageRun) -> None:
    table = pd.DataFrame()
    if hybrids := load_hybrids(run, "heldout"):
        states = load_split(run, "heldout").states
        effects = hybrids.effects(states.answer_pre, states.answer_post)
        keep = np.isfinite(effects["writer"][:, 0])
        table = summarise(
            {name: effects[name][keep] for name in ("reader", "writer")}, states.take(keep).clusters
        )
    run.write_table("tables/swap_states.csv", table)
    run.write_table(SWAP_BEHAVIOR, behavior_effects(run, run.prompts("heldout")))
