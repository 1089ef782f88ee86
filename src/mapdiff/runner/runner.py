"""Running a sealed study: each stale stage in order, with the freeze and the opening in between."""

import time
import uuid
from collections.abc import Callable, Container
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path

from mapdiff.codehash import library_versions
from mapdiff.errors import AmendmentAdvised, Refusal
from mapdiff.files import keep_line_endings
from mapdiff.judges.dispatch import model_of
from mapdiff.plan.toml import PLAN_FILE
from mapdiff.progress import console
from mapdiff.record import seals
from mapdiff.record.history import mirror, open_history
from mapdiff.record.ledger import Ledger
from mapdiff.record.prompts import PROMPTS
from mapdiff.record.run import LEDGER_FILE, PLAN_COPY, Run, can_be_rebuilt, exclusive
from mapdiff.record.standing import cost_of
from mapdiff.record.table_io import table_bytes
from mapdiff.runner import freeze
from mapdiff.runner.jobs import Workers
from mapdiff.runner.old_studies import require_live, set_old_run_aside
from mapdiff.runner.preflight import Sizes, preflight
from mapdiff.runner.ray_cluster import Cluster
from mapdiff.runner.stage import FREEZE, Pipeline, Stage, fingerprints, is_finished
from mapdiff.runner.stage_run import StageRun
from mapdiff.runner.stops import (
    amend_command,
    command,
    require_sealed,
    require_sealed_candidates,
    require_unamended,
)
from mapdiff.runner.study import Study
from mapdiff.runtime.memory import trim_heap

# Called once before any work, with whether this machine will run the models.
Prepare = Callable[[Sizes, bool], None]


def run_study(
    pipeline: Pipeline,
    study: Study,
    out: Path,
    until: str | None = None,
    ray_address: str | None = None,
    reuse: Path | None = None,
    prepare: Prepare = lambda _sizes, _models: None,
) -> None:
    """`reuse` is another place to look for the sealed candidates' files."""
    require_live(study)
    if until not in (None, *(known := pipeline.names(study.plan))):
        raise Refusal(f"There is no stage {until!r}. The stages are: {', '.join(known)}.")
    taken = out.is_file() or any(not path.name.startswith(".") for path in out.glob("*"))
    if taken and not (out / LEDGER_FILE).exists():
        raise Refusal(f"{out} is not a run, and is not empty. Choose a new or empty folder with --out.")
    set_old_run_aside(study, out)
    if is_finished(ledger := Ledger(out / LEDGER_FILE)):
        require_unamended(study, ledger)
        if (out / ".pending").exists():  # it was killed while it moved its last files into place
            with exclusive(out):
                pass
        console.print(f"{out} is finished, so it is left as it is. To repeat the study, give another --out.")
        return
    with open_history(study.folder) as history:
        require_sealed(study, history, ledger, reproducing=reuse is not None)
        if reuse:
            require_sealed_candidates(study, history, reuse)
        sealed_files = freeze.locate_sealed_files(study, history, [out, *([reuse] if reuse else [])])
    with exclusive(out) as ledger, ExitStack() as stack:
        _start(study, ledger)
        freeze.take_over(ledger, sealed_files)
        _withdraw_disabled(pipeline, study, ledger)
        needs_models = until not in pipeline.without_models
        workers = _workers(study, needs_models, ray_address, stack)
        names = [name for name in known if needs_models or name in pipeline.without_models]
        check_once = cache(partial(_preflight, pipeline, study, out, needs_models, workers, prepare))
        runner = _Runner(study, Run(out, ledger), workers, check_once)
        try:
            for number, name in enumerate(names[: names.index(until) + 1 if until else None], 1):
                place = f"[{number}/{len(names)}]"
                if name == FREEZE:
                    freeze.freeze(study, ledger, place)
                else:
                    stage = pipeline.stages[name]
                    runner.bring_up_to_date(stage, place, heldout=stage in pipeline.after_freeze)
        except AmendmentAdvised as advice:
            record = f"Record a change to the study with {amend_command(study)}."
            raise Refusal(f"{advice}\n{record} {cost_of(ledger, advice.parts)}") from None


class _LacksStates(Exception):
    """A stage asked for the file that this names."""


class _StageRunAfterLoss(StageRun):
    lacking: Container[str] = ()

    def path(self, name: str) -> Path:
        if name in self.lacking:
            raise _LacksStates(name)
        return super().path(name)


class _Runner:
    def __init__(self, study: Study, run: Run, workers: Workers, check_once: Callable[[], None]) -> None:
        self._study = study
        self._run = run
        self._ledger = run.ledger
        self._workers = workers
        self._check_once = check_once
        # How to make each missing file of states. That takes long, so it waits until a stage reads one.
        self._rebuilds: dict[str, Callable[[], None]] = {}

    def bring_up_to_date(self, stage: Stage, place: str, *, heldout: bool) -> None:
        ledger = self._ledger
        if heldout and not seals.is_open(ledger):
            self._check_once()  # mending a fault found after the opening could cost the claims their standing
            freeze.open_heldout(self._study, ledger)
        settings = fingerprints(ledger)
        replay = stage.replay if stage.can_replay(self._run, settings) else None
        if replay or stage.is_sealed(ledger, settings):
            lost = [name for name in ledger.stages()[stage.name].files if self._run.fault(name)]
            for files in [[name] for name in lost] if replay else [lost]:
                work = partial(replay.work, files=files) if replay else stage.work
                rebuild = partial(self._rebuild, stage, work, files, place, heldout)
                if all(can_be_rebuilt(name) and not (ledger.folder / name).exists() for name in files):
                    self._rebuilds |= dict.fromkeys(files, rebuild)
                else:
                    rebuild()
        elif stage.staleness(self._run, settings):
            self._make(stage, place, heldout)
        if stage.stop:
            stage.stop(self._study.plan, self._run)

    def _work(self, stage: Stage, work: Callable[..., None], announcement: str, heldout: bool) -> StageRun:
        self._check_once()
        while True:
            console.print(announcement)
            stage_run = _StageRunAfterLoss(
                self._study, self._ledger, stage.name, heldout=heldout, workers=self._workers
            )
            stage_run.memory = self._run.memory  # large states, codes and SAEs serve many stages
            stage_run.lacking = self._rebuilds
            try:
                work(stage_run, *stage.arguments)
            except _LacksStates as lack:
                self._rebuilds[str(lack)]()
            else:
                trim_heap()
                return stage_run

    def _make(self, stage: Stage, place: str, heldout: bool) -> None:
        study = self._study
        ledger = self._ledger
        self._check_once()
        start = time.monotonic()
        done = self._work(stage, stage.work, f"{place} {stage.name}", heldout)
        seal = seals.own_candidates(ledger) if heldout else seals.plan_entries(ledger)[-1]
        assert seal
        hashes = fingerprints(ledger)
        record = {
            "stage": stage.name,
            "heldout": heldout,
            "seal": seal.data["seal"],
            "code": stage.code,
            "settings": {name: hashes.get(name) for name in sorted(done.settings)},
            "versions": library_versions(),
            "inputs": done.inputs,
            "seconds": round(time.monotonic() - start, 2),
            **self._workers.take_record(),
        }
        if study.plain or study.pair and study.pair.is_plain:
            record["plain"] = True
        ledger.append("stage", record, done.outputs)
        done.drop_shards()

    def _rebuild(
        self, stage: Stage, work: Callable[..., None], lost: list[str], place: str, heldout: bool
    ) -> None:
        """Make a stage's states, or supplied SAEs, again. Its other files stay the recorded ones."""
        announcement = f"{place} {stage.name}, again for {', '.join(lost)}"
        done = self._work(stage, work, announcement, heldout)
        if unmade := [name for name in lost if name not in done.outputs]:
            raise Refusal(
                f"{stage.name} no longer gives the sealed {unmade[0]}. Check the plan's inputs, or copy that "
                f"file from the first run to {self._run.folder}."
            )
        record = {"stage": stage.name, "versions": library_versions(), **self._workers.take_record()}
        self._ledger.append("rebuilt", record, {name: done.outputs[name] for name in lost})
        done.drop_shards()
        for name in lost:
            self._rebuilds.pop(name, None)


def _withdraw_disabled(pipeline: Pipeline, study: Study, ledger: Ledger) -> None:
    """Remove the files of the stages that an amendment has turned off."""
    for name in ledger.stages().keys() - set(pipeline.names(study.plan)):
        ledger.append("withdrawn", {"stage": name}, {})


def _workers(study: Study, needs_models: bool, address: str | None, stack: ExitStack) -> Workers:
    if address is None:
        return Workers(study.models)
    if needs_models and (study.pair or (study.plan.instrument and model_of(study.plan.instrument))):
        return Cluster(study.models, address, stack)
    console.print("These stages have no work for Ray's workers, so they run here.")
    return Workers(study.models)


def _preflight(
    pipeline: Pipeline, study: Study, out: Path, needs_models: bool, workers: Workers, prepare: Prepare
) -> None:
    try:
        here = not isinstance(workers, Cluster)
        prepare(preflight(study, needs_models, models_here=here), needs_models and here)
        workers.start()
        for note in study.pair.prompter.notes if study.pair and needs_models else ():
            console.print(note)
    except Refusal as refusal:
        if not (needs_models and study.plan.stored):
            raise
        alone = command("run", study.folder, "--out", out, "--until", pipeline.without_models[-1])
        raise Refusal(f"{refusal}\nFor a preview from the stored files alone:\n  {alone}") from None


def _start(study: Study, ledger: Ledger) -> None:
    """Give the run the study's history, its plan and its prompts."""
    if not ledger.entries:
        keep_line_endings(ledger.folder)
        ledger.append("started", {"run": uuid.uuid4().hex}, {})
    with open_history(study.folder) as history:
        mirror(history, ledger)
    run = Run(ledger.folder, ledger)
    wanted = {PLAN_COPY: study.seal.plan_sha256, PROMPTS: study.seal.prompts_sha256}
    if any(run.fault(name) or ledger.files()[name] != hash_ for name, hash_ in wanted.items()):
        held = {
            PLAN_COPY: ledger.hold(PLAN_COPY, (study.folder / PLAN_FILE).read_bytes()),
            PROMPTS: ledger.hold(PROMPTS, table_bytes(PROMPTS, study.prompts)),
        }
        ledger.append("plan_copied", {}, held)
