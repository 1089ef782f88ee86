"""The smoke test: the study in miniature on its real models and files, then a timing at full size.

It uses no held-out row and keeps nothing, so it can only stop a run early.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from mapdiff.engine.jobs import Job, Models, Workers
from mapdiff.engine.stage import FREEZE, Pipeline
from mapdiff.engine.stage_run import StageRun
from mapdiff.engine.study import Study
from mapdiff.engine.workload import estimate
from mapdiff.errors import Refusal
from mapdiff.inputs.splits import SPLITS
from mapdiff.plan.method2 import Plan2
from mapdiff.plan.schema import Generation
from mapdiff.progress import console
from mapdiff.rules.interface import PROMPTS
from mapdiff.rules.method2.edits import ARMS
from mapdiff.stages.artifacts import spread
from mapdiff.stages.rates import measure_rates
from mapdiff.store.ledger import Ledger
from mapdiff.store.run import LEDGER_FILE, Run
from mapdiff.store.table_io import table_bytes

T = TypeVar("T")

# The preview needs every stored row and no model, and the others wait for people or decide whether to go on.
LEFT_OUT = {"smoke", "published", "preview", "pilot", "labels", FREEZE, "claims"}
# The most that the miniature takes of each size in the plan.
SIZES = {
    "generation": {"max_tokens": 16, "draws": 2},
    "stored": {"recapture_rows": 4},
    "maps": {"null_draws": 1, "control_studies": 1},
    "saes": {"steps": 50, "splice_rows": 4},
    "relationships": {"control_sets": 2, "half_splits": 1, "shortlist": 20},
    "intervention": {"prompts": 4, "ordinary_prompts": 4},
    "swap": {"loss_prompts": 4},
    "restore": {"prompts": 4},
    "sensitivity": {"prompts": 4},
}
STORED_ROWS, FAMILIES = 4, 4


class _Unsealed(StageRun):
    """A stage of the miniature, whose "held-out" rows are the study's discovery rows."""

    def _guard(self, heldout: bool) -> None:
        pass

    def _record_use(self) -> None:
        pass


class _Shortened(Workers):
    """The study's workers and loaded models, with the miniature's shorter answers."""

    def __init__(self, workers: Workers, how: Generation) -> None:
        self._workers, self._how = workers, how

    def map(self, jobs: Sequence[Job[T]]) -> Iterator[tuple[int, T]]:
        return self._workers.map([partial(_shortened, job=job, how=self._how) for job in jobs])


def _shortened(models: Models, job: Job[T], how: Generation) -> T:
    return job(replace(models, checkpoints=models.pair.changed(how)))


def smoke(run: StageRun, pipeline: Pipeline) -> None:
    if not (how := run.plan2.smoke):
        return
    study, start = run.study("checkpoints", "generation", "instrument", "saes", "stored"), time.monotonic()
    small = _miniature(study, run.prompts("development", as_sealed=True), how.prompts, run.rng("smoke"))
    names = [name for name in pipeline.names(small.plan) if name not in LEFT_OUT]
    workers = _Shortened(run.workers, small.plan.generation)
    console.print("  This trial is too small to measure anything, so ignore what it says of any gate.")
    with TemporaryDirectory(prefix=".smoke-", dir=run.folder) as scratch:
        ledger = Ledger(Path(scratch) / LEDGER_FILE)
        prompts = ledger.hold(PROMPTS, table_bytes(PROMPTS, small.prompts, run.method))
        ledger.append("plan_sealed", {"method": run.method}, {PROMPTS: prompts})
        done = Run(ledger.folder, ledger)
        for name in names:
            own = _Unsealed(small, ledger, name, heldout=True, workers=workers)
            own.memory = done.memory
            _attempt(name, partial(pipeline.stages[name].work, own, *pipeline.stages[name].arguments))
            ledger.append("stage", {"stage": name, "heldout": False}, own.outputs)
        _attempt("claims", partial(done.rules.decide, done, small.plan, done.rules.hypotheses, {}))
        edited = ", ".join(f"{arm.name} {len(done.table(arm.answers)):,}" for arm in ARMS)
        console.print(f"  {len(names) + 1} stages ran on a few prompts. Answers under edits: {edited}.")
        timed = _Unsealed(small, ledger, "rates", heldout=False, workers=run.workers)
        rows = pd.concat([timed.prompts("heldout"), timed.prompts("development")]).query("not private")
        hours, rates = estimate(study, measure_rates(timed, study, rows))
    console.print(f"  The models' work will take {hours},\n  measured {rates}.")
    console.print(f"  The smoke test took {(time.monotonic() - start) / 60:.1f} minutes.")


def _attempt(name: str, work: Callable[[], Any]) -> None:
    console.print(f"  trying {name}")
    try:
        work()
    except Refusal as refusal:
        raise Refusal(f"The smoke test stopped in the stage {name}. {refusal}") from None


def _miniature(study: Study, prompts: pd.DataFrame, most: int, rng: np.random.Generator) -> Study:
    given = study.plan.model_dump()
    for table, sizes in SIZES.items():
        if given[table]:
            given[table] |= {key: min(size, given[table][key]) for key, size in sizes.items()}
    if "validate_first" in (given["instrument"] or {}):
        given["instrument"]["validate_first"] = False
    plan, small = Plan2.model_validate(given | {"labels": None}), Study(study.folder, plain=study.plain)
    assert study.pair
    # Every stored row stays, since the importer finds their states by position.
    stored = study.prompts[study.prompts.private]
    used = stored.id.isin(stored.id[stored.split == "fit"][:STORED_ROWS])
    rows = [
        _sample(prompts[prompts.split == "discovery"], most, rng),
        stored.assign(split=stored.split.where(used, "unused")),
    ]
    vars(small).update(
        plan=plan, prompts=pd.concat(rows, ignore_index=True), pair=study.pair.changed(plan.generation)
    )
    return small


def _sample(prompts: pd.DataFrame, most: int, rng: np.random.Generator) -> pd.DataFrame:
    """Up to a quarter of them neutral, dealt to the four splits, with new items and families."""
    neutral = spread(prompts[prompts.kind == "neutral"], most // 4, rng)
    rows = pd.concat([neutral, spread(prompts[prompts.kind != "neutral"], most - len(neutral), rng)])
    turn = np.arange(len(rows))
    return rows.assign(
        split=np.array(SPLITS)[turn % len(SPLITS)],
        item=rows.id,
        family=[f"smoke {at % (FAMILIES * len(SPLITS))}" for at in turn],
        truth=rows.truth.fillna(rows.id),  # a neutral row with a truth counts as an ordinary task
    )
