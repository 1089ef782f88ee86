"""Running a sealed study: each stale stage in order, with the freeze and the opening in between."""

import time
import uuid
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path

from mapdiff.codehash import library_versions
from mapdiff.engine.jobs import Workers
from mapdiff.engine.preflight import preflight
from mapdiff.engine.ray_cluster import Cluster
from mapdiff.engine.stage_run import StageRun, fingerprints, is_open
from mapdiff.engine.stops import await_review, command, require_passed, stored_summary
from mapdiff.engine.study import Study
from mapdiff.errors import Refusal
from mapdiff.files import digest
from mapdiff.instruments.dispatch import model_of
from mapdiff.pipeline import (
    AFTER_FREEZE,
    BEFORE_FREEZE,
    FREEZE,
    STAGES,
    WITHOUT_MODELS,
    Stage,
    names_for,
)
from mapdiff.plan.schema import Plan
from mapdiff.plan.toml import PLAN_FILE
from mapdiff.prereg import seals
from mapdiff.prereg.history import add_seal, mirror, open_history
from mapdiff.progress import console
from mapdiff.rules.method1.gates import instrument_validity
from mapdiff.stages.pilot import require_change
from mapdiff.store.ledger import Ledger
from mapdiff.store.run import IMPORT_CHECKS, LEDGER_FILE, PROMPTS, RECAPTURE_CHECKS, Run, exclusive
from mapdiff.store.table_io import table_bytes

PLAN_COPY = f"plan/{PLAN_FILE}"


def run_study(study: Study, out: Path, until: str | None = None, ray_address: str | None = None) -> None:
    if until not in (None, *names_for(study.plan)):
        raise Refusal(f"There is no stage {until!r}. The stages are: {', '.join(names_for(study.plan))}.")
    with open_history(study.folder) as history:
        require_sealed(study, history)
    taken = out.is_file() or any(not path.name.startswith(".") for path in out.glob("*"))
    if taken and not (out / LEDGER_FILE).exists():
        raise Refusal(f"{out} is not a run, and is not empty. Choose a new or empty folder with --out.")
    with exclusive(out) as ledger, ExitStack() as stack:
        _start(study, ledger)
        needs_models, run = until not in WITHOUT_MODELS, Run(out, ledger)
        workers = _workers(study, needs_models, ray_address, stack)
        names = names_for(study.plan, ledger) if needs_models else list(WITHOUT_MODELS)
        check_once = cache(partial(_preflight, study, out, needs_models, workers))
        for number, name in enumerate(names[: names.index(until) + 1 if until else None], 1):
            place = f"[{number}/{len(names)}]"
            if name == FREEZE:
                _freeze(study, ledger, place)
                continue
            heldout = STAGES[name] in AFTER_FREEZE
            if heldout and not is_open(ledger):
                check_once()  # mending a fault found after the opening would cost the claims their standing
                _open(study, ledger)
            if staleness(STAGES[name], run, fingerprints(ledger)):
                check_once()
                console.print(f"{place} {name}")
                context = StageRun(study, ledger, name, heldout=heldout, workers=workers)
                context.memory = run.memory  # large states, codes and SAEs serve many stages
                _run_stage(STAGES[name], context, heldout)
            if name in MAY_STOP:
                MAY_STOP[name](study.plan, run)
        if not needs_models:
            console.print(stored_summary(run))


def _workers(study: Study, needs_models: bool, address: str | None, stack: ExitStack) -> Workers:
    if address is None:
        return Workers(study.models)
    if needs_models and (study.pair or (study.plan.instrument and model_of(study.plan.instrument))):
        return Cluster(study.models, address, stack)
    console.print("These stages have no work for Ray's workers, so they run here.")
    return Workers(study.models)


def _preflight(study: Study, out: Path, needs_models: bool, workers: Workers) -> None:
    try:
        preflight(study, needs_models, models_here=not isinstance(workers, Cluster))
        workers.start()
    except Refusal as refusal:
        if not (needs_models and study.plan.stored):
            raise
        alone = command("run", study.folder, "--out", out, "--until", WITHOUT_MODELS[-1])
        raise Refusal(f"{refusal}\nFor a preview from the stored files alone:\n  {alone}") from None


def require_sealed(study: Study, history: Ledger) -> None:
    if changes := seals.latest_plan(history).changes(study.seal):
        raise Refusal(
            f"{study.folder} differs from its seal in: {', '.join(changes)}. Undo the change, or record it "
            f'with `{command("amend", study.folder)} --reason "why"`.'
        )


def _require_valid(plan: Plan, run: Run) -> None:
    """A study validates its instrument first so as not to spend hours on scores that nobody can trust."""
    if not (plan.instrument and plan.instrument.validate_first):
        return
    measured = instrument_validity(run, plan)
    if failed := [
        f"{what} is {value:.2f}, and needs {needs}" for what, value, needs, ok in measured if not ok
    ]:
        raise Refusal(
            f"The instrument failed its validation: {'; '.join(failed)}. Amend the plan with another "
            "instrument, or with validate_first = false to run on with a failed gate."
        )


# Each reads its stage's stored record, so the reason for a stop is kept, and holds on every later try.
MAY_STOP: dict[str, Callable[[Plan, Run], None]] = {
    "import": partial(require_passed, IMPORT_CHECKS),
    "instrument": _require_valid,
    "pilot": require_change,
    "recapture": partial(require_passed, RECAPTURE_CHECKS),
}


def staleness(stage: Stage, run: Run, settings: dict[str, str]) -> str | None:
    """Why the stage has to run, or None if its stored work still stands."""
    entry, files = run.ledger.stages().get(stage.name), run.ledger.files()
    if entry is None:
        return "not run"
    changed = [name for name, hash_ in entry.data["inputs"].items() if files.get(name) != hash_]
    changed += [name for name, hash_ in entry.data["settings"].items() if settings.get(name) != hash_]
    changed += ["its code"] * (entry.data["code"] != stage.code)
    if changed:
        return f"{', '.join(changed)} changed"
    return next((f"{name} {fault}" for name in entry.files if (fault := run.fault(name))), None)


def _start(study: Study, ledger: Ledger) -> None:
    if not ledger.entries:
        ledger.append("started", {"run": uuid.uuid4().hex}, {})
    with open_history(study.folder) as history:
        mirror(history, ledger)
    run, seal = Run(ledger.folder, ledger), study.seal
    wanted = {PLAN_COPY: seal.plan_sha256, PROMPTS: seal.prompts_sha256}
    if any(run.fault(name) or ledger.files()[name] != hash_ for name, hash_ in wanted.items()):
        copies = {
            PLAN_COPY: (study.folder / PLAN_FILE).read_bytes(),
            PROMPTS: table_bytes(PROMPTS, study.prompts),
        }
        ledger.append(
            "plan_copied", {}, {name: ledger.hold(name, content) for name, content in copies.items()}
        )


def _run_stage(stage: Stage, run: StageRun, heldout: bool) -> None:
    start, ledger = time.monotonic(), run.ledger
    stage.work(run, *stage.arguments)
    seal = seals.own_candidates(ledger) if heldout else seals.plan_entries(ledger)[-1]
    settings = fingerprints(ledger)
    assert seal
    record = {
        "stage": stage.name,
        "heldout": heldout,
        "seal": seal.data["seal"],
        "inputs": run.inputs,
        "settings": {name: settings[name] for name in sorted(run.settings)},
        "code": stage.code,
        "versions": library_versions(),
        "seconds": round(time.monotonic() - start, 2),
        **run.workers.take_record(),
    }
    ledger.append("stage", record, run.outputs)
    run.drop_shards()


def candidate_files(ledger: Ledger) -> dict[str, str]:
    stages = ledger.stages()
    made = (stages[stage.name] for stage in BEFORE_FREEZE if stage.name in stages)
    return {name: hash_ for entry in made for name, hash_ in entry.files.items()}


def _freeze(study: Study, ledger: Ledger, place: str) -> None:
    plan, own = seals.plan_entries(ledger)[-1].data["seal"], seals.own_candidates(ledger)
    seal = seals.CandidatesSeal(
        code=study.seal.code, plan=plan, run=seals.run_id(ledger), files=candidate_files(ledger)
    )
    if own and seals.read_seal(ledger, own, seals.CandidatesSeal) == seal:
        return
    with open_history(study.folder) as history:
        require_sealed(study, history)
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
        require_sealed(study, history)
        history.append("opened", {"run": seals.run_id(ledger), "candidates": candidates.data["seal"]}, {})
        mirror(history, ledger)
    console.print("Opened the held-out rows.")
