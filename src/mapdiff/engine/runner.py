"""Running a sealed study: each stale stage in order, with the freeze and the opening in between."""

import time
import uuid
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path
from typing import Any

from mapdiff.codehash import RELEASE, library_versions
from mapdiff.engine.jobs import Workers
from mapdiff.engine.preflight import Sizes, preflight
from mapdiff.engine.ray_cluster import Cluster
from mapdiff.engine.stage import FREEZE, Pipeline, Stage, candidate_files, fingerprints, is_finished
from mapdiff.engine.stage_run import StageRun
from mapdiff.engine.stops import await_review, command, require_reusable, require_sealed, require_unamended
from mapdiff.engine.study import Study
from mapdiff.errors import Refusal
from mapdiff.files import digest, keep_line_endings
from mapdiff.instruments.dispatch import model_of
from mapdiff.plan.toml import PLAN_FILE
from mapdiff.prereg import seals
from mapdiff.prereg.exposure import record_use
from mapdiff.prereg.history import add_seal, mirror, open_history
from mapdiff.progress import console
from mapdiff.rules.interface import PROMPTS
from mapdiff.store.ledger import Ledger
from mapdiff.store.run import LEDGER_FILE, PLAN_COPY, Run, exclusive
from mapdiff.store.table_io import table_bytes

# Called once before any work, with whether this machine will run the models.
Prepare = Callable[[Sizes, bool], None]


def run_study(
    pipeline: Pipeline,
    study: Study,
    out: Path,
    until: str | None = None,
    ray_address: str | None = None,
    reuse: Run | None = None,
    prepare: Prepare = lambda _sizes, _models: None,
) -> None:
    if until not in (None, *(known := pipeline.names(study.plan))):
        raise Refusal(f"There is no stage {until!r}. The stages are: {', '.join(known)}.")
    taken = out.is_file() or any(not path.name.startswith(".") for path in out.glob("*"))
    if taken and not (out / LEDGER_FILE).exists():
        raise Refusal(f"{out} is not a run, and is not empty. Choose a new or empty folder with --out.")
    if is_finished(ledger := Ledger(out / LEDGER_FILE)):
        require_unamended(study, ledger)
        if (out / ".pending").exists():  # it was killed while it moved its last files into place
            with exclusive(out):
                pass
        console.print(f"{out} is finished, so it is left as it is. To repeat the study, give another --out.")
        return
    with open_history(study.folder) as history:
        require_sealed(study, history, ledger)
        if reuse:
            require_reusable(study, history, reuse)
    with exclusive(out) as ledger, ExitStack() as stack:
        _start(study, ledger)
        if reuse:
            _reuse(pipeline, reuse, ledger)
        needs_models, run = until not in pipeline.without_models, Run(out, ledger)
        workers = _workers(study, needs_models, ray_address, stack)
        names = pipeline.names(study.plan, ledger) if needs_models else pipeline.without_models
        check_once = cache(partial(_preflight, pipeline, study, out, needs_models, workers, prepare))
        for number, name in enumerate(names[: names.index(until) + 1 if until else None], 1):
            place = f"[{number}/{len(names)}]"
            if name == FREEZE:
                _freeze(study, ledger, place)
                continue
            heldout = (stage := pipeline.stages[name]) in pipeline.after_freeze
            if heldout and not seals.is_open(ledger):
                check_once()  # mending a fault found after the opening would cost the claims their standing
                _open(study, ledger)
            if stage.staleness(run, fingerprints(ledger)):
                check_once()
                console.print(f"{place} {name}")
                start, own = time.monotonic(), StageRun(study, ledger, name, heldout=heldout, workers=workers)
                own.memory = run.memory  # large states, codes and SAEs serve many stages
                stage.work(own, *stage.arguments)
                how = workers.take_record() | (
                    {"plain": True} if study.plain or study.pair and study.pair.is_plain else {}
                )
                seconds = round(time.monotonic() - start, 2)
                _record(
                    ledger,
                    stage,
                    heldout,
                    own.settings,
                    own.outputs,
                    inputs=own.inputs,
                    seconds=seconds,
                    **how,
                )
                own.drop_shards()
            if stage.stop:
                stage.stop(study.plan, run)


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
    if not ledger.entries:
        keep_line_endings(ledger.folder)
        ledger.append("started", {"run": uuid.uuid4().hex}, {})
    with open_history(study.folder) as history:
        mirror(history, ledger)
    run, seal = Run(ledger.folder, ledger), study.seal
    read = {entry.data["inputs"].get(PROMPTS) for entry in ledger.find("stage")}
    if not run.fault(PROMPTS) and ledger.files()[PROMPTS] in read:  # release 0.1.0 kept no such record
        record_use(study.folder, ledger, run.table(PROMPTS))
    wanted = {PLAN_COPY: seal.plan_sha256, PROMPTS: seal.prompts_sha256}
    if any(run.fault(name) or ledger.files()[name] != hash_ for name, hash_ in wanted.items()):
        plan, prompts = (
            (study.folder / PLAN_FILE).read_bytes(),
            table_bytes(PROMPTS, study.prompts, run.method),
        )
        held = {PLAN_COPY: ledger.hold(PLAN_COPY, plan), PROMPTS: ledger.hold(PROMPTS, prompts)}
        ledger.append("plan_copied", {}, held)


def _record(
    ledger: Ledger, stage: Stage, heldout: bool, settings: set[str], files: dict[str, str], **more: Any
) -> None:
    seal, hashes = (
        seals.own_candidates(ledger) if heldout else seals.plan_entries(ledger)[-1],
        fingerprints(ledger),
    )
    assert seal
    record = {"stage": stage.name, "heldout": heldout, "seal": seal.data["seal"], "code": stage.code}
    read = {name: hashes.get(name) for name in sorted(settings)}  # an earlier release's seal lacks later keys
    ledger.append("stage", record | {"settings": read, "versions": library_versions()} | more, files)


def _reuse(pipeline: Pipeline, source: Run, ledger: Ledger) -> None:
    """Copy the fitted and chosen artifacts, so that only the measurements are repeated."""
    for stage in (stage for stage in pipeline.before_freeze if stage.reusable):
        theirs, own = source.ledger.stages().get(stage.name), ledger.stages().get(stage.name)
        if theirs and not (own and own.files == theirs.files):
            held = {name: ledger.hold(name, source.ledger.read(name)) for name in theirs.files}
            origin = {"inputs": {}, "seconds": 0, "reused": seals.run_id(source.ledger)}
            _record(ledger, stage, False, set(theirs.data["settings"]), held, **origin)


def _freeze(study: Study, ledger: Ledger, place: str) -> None:
    plan, own = seals.plan_entries(ledger)[-1].data["seal"], seals.own_candidates(ledger)
    seal = seals.CandidatesSeal(
        release=RELEASE,
        code=study.seal.code,
        plan=plan,
        run=seals.run_id(ledger),
        files=candidate_files(ledger),
    )
    if own and seals.read_seal(ledger, own, seals.CandidatesSeal) == seal:
        return
    with open_history(study.folder) as history:
        require_sealed(study, history, ledger)
        if "candidates" in study.plan.review.before:
            await_review(history, "candidates", digest(seal.files), "--run", ledger.folder)
        entry = add_seal(history, "candidates_sealed", seal, study.plan.timestamp, plan=plan, run=seal.run)
        mirror(history, ledger)
    console.print(f"{place} sealed the candidates: {entry.data['seal'][:16]}")


def _open(study: Study, ledger: Ledger) -> None:
    """Recorded beside the plan first, so that no held-out row is read without a trace there."""
    candidates = seals.own_candidates(ledger)
    assert candidates
    with open_history(study.folder) as history:
        require_sealed(study, history, ledger)
        history.append("opened", {"run": seals.run_id(ledger), "candidates": candidates.data["seal"]}, {})
        mirror(history, ledger)
    console.print("Opened the held-out rows.")
