"""Trials: simulate a study from a seed, run the stages that it needs, and record its outcomes."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import numpy as np
import pandas as pd

from mapdiff.maths.relationships import PAIR
from mapdiff.maths.terms import five_terms
from mapdiff.rules.method1 import claims
from mapdiff.rules.method1.gates import gates
from mapdiff.rules.method1.hypotheses import MAP, SAE
from mapdiff.rules.method1.paths import CANDIDATES, POWER, RELATIONSHIPS
from mapdiff.stages import discovery
from mapdiff.stages.artifacts import load_maps, load_split
from mapdiff.store.run import Run
from validation.memory import Memory
from validation.real_contexts import RealContexts, real_contexts
from validation.worlds import Recipe, World, simulate

Figures = dict[str, float]
SEARCH = ("maps", "screen", "candidates", "relationships")
BEHAVIORAL = ("behavior_changed", "predicts_behavior", "beats_baselines")
SLOPE_TOLERANCE = 0.15
# A term "takes the change" with this much of what the maps explain, and terms "cancel" down to this much.
MOST, CANCELLED = 0.8, 0.5


def found(run: Memory, world: World) -> Figures:
    """Replication and recovery outcomes. Gates and the minimum of fit rows are ignored, so they hide none."""
    table = run.table(RELATIONSHIPS).merge(run.table(CANDIDATES)[[*PAIR, "context_sd", "answer_sd"]])
    table["replicated"] = table.passes & table.passes_gate
    figures = {"any_replicated": float(table.replicated.any())}
    if world.truth is None or world.truth.empty:
        return figures
    planted = world.truth.merge(table, how="left")
    recovered = planted[planted.replicated.eq(True)]
    error = recovered.raw * recovered.answer_sd / recovered.context_sd / recovered.slope - 1
    figures |= {
        "recovered": len(recovered) / len(planted),
        "unplanted": float(table.replicated.sum() > len(recovered)),
        "seen": planted.passes.eq(True).mean(),
        "slope_close": (error.abs() <= SLOPE_TOLERANCE).mean(),
        "slope_bias": error.mean(),
    }
    if world.bystander is not None:
        beside = table[
            (table.context_feature == world.bystander) & (table.answer_feature == planted.answer_feature[0])
        ]
        listed = run.table(discovery.SHORTLIST).merge(world.truth[["answer_feature"]])
        figures["bystander_passes"] = float(listed.passes[listed.context_feature == world.bystander].any())
        figures["told_apart"] = float(planted.stands_alone.eq(True)[0] and not beside.stands_alone.any())
    return figures


def verdicts(run: Memory, _world: World) -> Figures:
    run.run("readouts", "power", "baselines", "intervene")
    outcomes = claims.ungated(run, run.plan, run.prompts("heldout"))
    detectable = run.table(POWER).set_index("claim").detectable
    figures: Figures = {}
    for claim in (*BEHAVIORAL, "relationships_replicate"):
        figures |= {
            claim: float(outcomes[claim].verdict == "supported"),
            f"estimate_{claim}": outcomes[claim].value,
            f"detectable_{claim}": detectable[claim],
        }
    return figures | {"any_behavioral": max(figures[claim] for claim in BEHAVIORAL)}


def terms(run: Memory, _world: World) -> Figures:
    share = run.run("heldout-decompose").table("tables/terms.csv").set_index("term").share.drop("residual")
    each = five_terms(load_maps(run), load_split(run, "heldout").states)
    del each["residual"]
    left = np.linalg.norm(sum(each.values()))
    taken = {
        f"{term}_takes_it": float(share[term] >= MOST * share.sum()) for term in ("intercept", "context")
    }
    return taken | {"terms_cancel": float(left <= CANCELLED * np.linalg.norm(each["context"]))}


def gated(run: Memory, _world: World) -> Figures:
    run.run("heldout-map-fit", "heldout-reconstruction", "semantics")
    passed = {gate["id"]: gate["passed"] for gate in gates(run, run.plan, run.prompts("heldout"))}
    return {f"{name}_fails": float(not passed[name]) for name in (MAP, SAE)}


@dataclass(frozen=True)
class Trial:
    make: Callable[[int], World]
    reads: tuple[Callable[[Memory, World], Figures], ...] = ()
    seeds: int = 200

    def __call__(self, seed: int) -> Figures:
        world = self.make(seed)
        run = Memory(world, seed, scored=verdicts in self.reads).run(*SEARCH)
        return {name: value for read in (found, *self.reads) for name, value in read(run, world).items()}


def _simulated(*reads: Callable[[Memory, World], Figures], seeds: int = 200, **recipe: float) -> Trial:
    return Trial(partial(simulate, Recipe(**recipe)), reads, seeds)  # type: ignore[arg-type]


MOVED = 0.3
EFFECTS, SIZES = (0.05, 0.1, 0.15, 0.25, 0.5), (0.4, 1.0)
FEW_SCORES = Recipe(
    movement=MOVED, shift=3, planted=8, converge=True, drive=0.2, size=2, scored=0.06, score_noise=0.15
)
SIMULATED = {
    "nothing": _simulated(),
    "shift": _simulated(terms, shift=2),
    "movement": _simulated(terms, movement=0.6),
    "re_encoded": _simulated(terms, verdicts, movement=MOVED, re_encoded=True),
    "drives": _simulated(verdicts, gated, movement=MOVED, planted=3, drive=0.3),
    "inert": _simulated(verdicts, movement=MOVED, planted=3),
    "below_gate": _simulated(planted=1, below_gate=True),
    "bystander": _simulated(movement=MOVED, planted=1, bystander=True),
    "unseen": _simulated(gated, planted=1, unseen=True),
    "no_signal": _simulated(gated, signal=False),
    "few_scores": Trial(partial(simulate, FEW_SCORES), (verdicts,), 100),
    **{
        f"sweep {effect:g} {size:g}": _simulated(
            verdicts,
            seeds=40,
            movement=MOVED,
            planted=3,
            effect=effect,
            size=size,
            drive=0.3,
            behavior_shift=0.07 + 0.2 * effect,
        )
        for effect in EFFECTS
        for size in SIZES
    },
}


@cache
def _contexts(quickstart: Path) -> RealContexts:
    return real_contexts(Run(quickstart))


def _real(quickstart: Path, kind: str, amount: float, seed: int) -> World:
    real, rng = _contexts(quickstart), np.random.default_rng(seed)
    match kind:
        case "planted":
            return real.world(*real.planted(rng, amount))
        case "nonlinear":
            return real.world(real.nonlinear(rng, amount))
        case "thinned":
            return real.world(real.thinned(real.linear(rng), amount, rng))
        case _:
            return real.world(getattr(real, kind)(rng))


def real_trials(quickstart: Path) -> dict[str, Trial]:
    seeds = {("linear", 0): 200, ("nonlinear", 0.1): 200, ("blind", 0): 200, ("nonlinear", 0.5): 40}
    seeds |= {("thinned", rows): 60 for rows in (1.5, 3)} | {("planted", size): 50 for size in (0.25, 0.5, 1)}
    return {
        f"real {kind} {amount:g}".removesuffix(" 0"): Trial(
            partial(_real, quickstart, kind, amount), seeds=count
        )
        for (kind, amount), count in seeds.items()
    }


def outcomes(name: str, trial: Callable[[int], Figures], seeds: range) -> pd.DataFrame:
    rows = [(name, seed, figure, value) for seed in seeds for figure, value in trial(seed).items()]
    return pd.DataFrame(rows, columns=["world", "seed", "figure", "value"])
