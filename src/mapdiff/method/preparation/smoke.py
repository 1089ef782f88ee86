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

from mapdiff.data.splits import SPLITS
from mapdiff.errors import Refusal
from mapdiff.method.claims import verdicts
from mapdiff.method.patch.conditions import ARMS
from mapdiff.method.preparation.rates import measure_rates
from mapdiff.method.splits import sample_by_family
from mapdiff.plan.hypotheses import HYPOTHESES
from mapdiff.plan.schema import Generation, Plan
from mapdiff.progress import console
from mapdiff.record.ledger import Ledger
from mapdiff.record.prompts import PROMPTS
from mapdiff.record.run import LEDGER_FILE, Run
from mapdiff.record.seals import plan_entries
from mapdiff.record.table_io import table_bytes
from mapdiff.runner.jobs import Job, Models, Workers
from mapdiff.runner.stage import FREEZE, Pipeline
from mapdiff.runner.stage_run import StageRun
from mapdiff.runner.study import Study
from mapdiff.runner.workload import estimate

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
    "twin": {"prompts": 4},
    "swap": {"loss_prompts": 4},
    "restore": {"prompts": 4},
    "sensitivity": {"prompts": 4},
}
STORED_ROWS = 4
FAMILIES = 4  # in each split


class _Unsealed(StageRun):
    """A stage of the miniature, whose "held-out" rows are the study's discovery rows."""

    def _guard(self, heldout: bool) -> None:
        pass

    def _record_use(self) -> None:
        pass


class _Shortened(Workers):
    """The study's workers and loaded models, with the miniature's shorter answers."""

    def __init__(self, workers: Workers, generation: Generation) -> None:
        self._workers = workers
        self._generation = generation

    def map(self, jobs: Sequence[Job[T]]) -> Iterator[tuple[int, T]]:
        return self._workers.map([partial(_shortened, job=job, generation=self._generation) for job in jobs])


def _shortened(models: Models, job: Job[T], generation: Generation) -> T:
    return job(replace(models, checkpoints=models.pair.changed(generation)))


def smoke(run: StageRun, pipeline: Pipeline) -> None:
    if not (settings := run.plan.smoke):
        return
    start = time.monotonic()
    study = run.study("checkpoints", "generation", "instrument", "saes", "stored")
    small = _miniature(study, run.prompts("development", as_sealed=True), settings.prompts, run.rng("smoke"))
    stages = [pipeline.stages[name] for name in pipeline.names(small.plan) if name not in LEFT_OUT]
    workers = _Shortened(run.workers, small.plan.generation)
    console.print("  This trial is too small to measure anything, so ignore what it says of any gate.")
    with TemporaryDirectory(prefix=".smoke-", dir=run.folder) as scratch:
        ledger = _scratch_ledger(Path(scratch), run.ledger, small.prompts)
        trial = Run(ledger.folder, ledger)
        for stage in stages:
            stage_run = _Unsealed(small, ledger, stage.name, heldout=True, workers=workers)
            stage_run.memory = trial.memory
            _attempt(stage.name, partial(stage.work, stage_run, *stage.arguments))
            ledger.append("stage", {"stage": stage.name, "heldout": False}, stage_run.outputs)
        _attempt("claims", partial(verdicts, trial, small.plan, HYPOTHESES, {}))
        edited = ", ".join(f"{arm.name} {len(trial.table(arm.answers)):,}" for arm in ARMS)
        console.print(f"  {len(stages) + 1} stages ran on a few prompts. Answers under edits: {edited}.")
        timed = _Unsealed(small, ledger, "rates", heldout=False, workers=run.workers)
        rows = pd.concat([timed.prompts("heldout"), timed.prompts("development")]).query("not private")
        hours, rates = estimate(study, measure_rates(timed, study, rows))
    console.print(f"  The models' work will take {hours},\n  measured {rates}.")
    console.print(f"  The smoke test took {(time.monotonic() - start) / 60:.1f} minutes.")


def _scratch_ledger(folder: Path, real: Ledger, prompts: pd.DataFrame) -> Ledger:
    """A ledger with the miniature's prompts, and the study's seal, against which a scorer is checked."""
    ledger = Ledger(folder / LEDGER_FILE)
    sealed = plan_entries(real)[-1].data
    contents = {sealed["path"]: real.read(sealed["path"]), PROMPTS: table_bytes(PROMPTS, prompts)}
    ledger.append(
        "plan_sealed", sealed, {name: ledger.hold(name, content) for name, content in contents.items()}
    )
    return ledger


def _attempt(name: str, work: Callable[[], Any]) -> None:
    console.print(f"  trying {name}")
    try:
        work()
    except Refusal as refusal:
        raise Refusal(f"The smoke test stopped in the stage {name}. {refusal}") from None


def _miniature(study: Study, prompts: pd.DataFrame, most: int, rng: np.random.Generator) -> Study:
    given = study.plan.model_dump()
    for section, sizes in SIZES.items():
        if given[section]:
            given[section] |= {key: min(size, given[section][key]) for key, size in sizes.items()}
    if "validate_first" in (given["instrument"] or {}):
        given["instrument"]["validate_first"] = False
    plan = Plan.model_validate(given | {"labels": None})
    small = Study(study.folder, plain=study.plain)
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
    neutral = sample_by_family(prompts[prompts.kind == "neutral"], most // 4, rng)
    rows = pd.concat(
        [neutral, sample_by_family(prompts[prompts.kind != "neutral"], most - len(neutral), rng)]
    )
    turn = np.arange(len(rows))
    return rows.assign(
        split=np.array(SPLITS)[turn % len(SPLITS)],
        item=rows.id,
        family=[f"smoke {position % (FAMILIES * len(SPLITS))}" for position in turn],
        truth=rows.truth.fillna(rows.id),  # a neutral row with a truth counts as an ordinary task
    )
