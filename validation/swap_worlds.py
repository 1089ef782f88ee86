"""Worlds on the quickstart's real contexts, with simulated answers for both checkpoints and both hybrids."""

from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd

from mapdiff.method.arms.hybrids import HYBRID_STATES, SWAPPED_SPLIT, Hybrids
from mapdiff.method.arms.hybrids import SWAPPED_SPLIT as SPLIT_OF
from mapdiff.method.features.codes import Encoded
from mapdiff.method.search.shortlist import aimed_features
from mapdiff.method.test.control import search_and_test, without_writer_effect
from mapdiff.method.test.slopes import PAIR
from mapdiff.record.prompts import PROMPTS
from mapdiff.record.run import PARTS, Run
from mapdiff.stats.arrays import Array
from validation.memory import simulation_plan
from validation.real_contexts import RealContexts, Splits, real_contexts

SWAPPED = tuple(SWAPPED_SPLIT.values())


@dataclass(frozen=True)
class Quickstart:
    real: RealContexts
    hybrids: dict[str, Hybrids]  # the real ones, whose shuffled writer effects are every world's noise
    encoded: dict[str, Encoded]
    aimed: tuple[Array, Array]

    def quiet_writer(self, splits: Splits, rng: np.random.Generator) -> dict[str, Hybrids]:
        return {
            s: without_writer_effect(self.hybrids[s], self.real.splits[s], splits[s], rng) for s in SWAPPED
        }

    def world(
        self, kind: str, amount: float, rng: np.random.Generator
    ) -> tuple[Splits, dict[str, Hybrids], pd.DataFrame | None]:
        """The checkpoints' states, the hybrids', and any pairs planted in the writer."""
        real = self.real
        if kind in ("linear", "nonlinear"):
            splits = real.nonlinear(rng, amount) if amount else real.linear(rng)
            return splits, self.quiet_writer(splits, rng), None
        splits = real.blind(rng) if kind == "undone" else real.linear(rng)
        truth, effect = real.relationships(splits, rng, amount)
        changed = {
            name: replace(s, answer_post=s.answer_post + effect(s.context_post)) for name, s in splits.items()
        }
        if kind == "reader":
            return changed, self.quiet_writer(changed, rng), None
        hybrids = self.quiet_writer(splits, rng)
        for name, (pre_post, post_pre) in hybrids.items():
            states = splits[name]
            if kind == "writer":
                hybrids[name] = Hybrids(pre_post + effect(states.context_pre), post_pre)
            else:  # all that post's reader changes, its writer takes back
                moved = states.context_change @ real.shared.weight.T + effect(states.context_post)
                hybrids[name] = Hybrids(pre_post - moved, post_pre + moved)
        return (changed, hybrids, truth) if kind == "writer" else (splits, hybrids, None)


@cache
def load(folder: Path) -> Quickstart:
    run = Run(folder)
    real = real_contexts(run)
    prompts = run.table(PROMPTS)
    hybrids = {}
    for part, split in SPLIT_OF.items():
        unswapped = run.arrays(f"states/{part}.safetensors")
        swapped = run.arrays(HYBRID_STATES.format(part))
        rows = prompts.split[prompts.split.isin(PARTS[part])].eq(split).to_numpy(bool)
        answered = np.isfinite(unswapped["answer_pre"][rows, 0] + unswapped["answer_post"][rows, 0])
        hybrids[split] = Hybrids(*(swapped[f"answer_{name}"][answered] for name in Hybrids._fields))
    encoded = {name: Encoded(states, real.saes) for name, states in real.splits.items()}
    return Quickstart(real, hybrids, encoded, aimed_features(run))


def quickstart_study(folder: Path, kind: str, amount: float, seed: int) -> dict[str, float]:
    return study(load(folder), kind, amount, seed)


def study(quickstart: Quickstart, kind: str, amount: float, seed: int) -> dict[str, float]:
    """A study's search and test, in which the quickstart's pairs aimed at the behavior take their places."""
    splits, hybrids, truth = quickstart.world(kind, amount, np.random.default_rng(seed))
    _, test = search_and_test(
        # One pair of refits, for speed: with hybrids, stability chooses nothing.
        simulation_plan(seed, relationships={"half_splits": 1}),
        [rows.with_answers(splits[name]) for name, rows in quickstart.encoded.items()],
        [hybrids[name] for name in SWAPPED],
        quickstart.real.shared.contexts,
        quickstart.aimed,
    )
    if truth is None:
        return {"any_replicated": float(test.replicated.any())}
    planted = truth[PAIR].merge(test)
    counts = {
        "frozen": len(planted),
        "in_writer": planted.site.isin(["writer", "both"]).sum(),
        "recovered": planted.replicated.sum(),
    }
    return {name: count / len(truth) for name, count in counts.items()}
