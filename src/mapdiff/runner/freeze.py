"""Sealing the candidates, taking sealed ones over into a run, and opening the held-out rows.

Once candidates are sealed, every run of the study starts from their files. Only an amendment lets a stage
before the freeze run again.
"""

from collections.abc import Sequence
from pathlib import Path

from mapdiff.errors import Refusal
from mapdiff.files import digest
from mapdiff.progress import console
from mapdiff.record import exposure, frozen, seals
from mapdiff.record.history import add_seal, mirror, next_seal_number, open_history
from mapdiff.record.ledger import Ledger
from mapdiff.record.run import Run, can_be_rebuilt
from mapdiff.record.standing import CANDIDATES, cost_of
from mapdiff.runner.preflight import KINDS
from mapdiff.runner.stage import candidate_files
from mapdiff.runner.stops import amend_command, await_review, command, require_sealed
from mapdiff.runner.study import Study


def locate_sealed_files(study: Study, history: Ledger, backups: Sequence[Path]) -> dict[str, Path]:
    """Where each of the sealed candidates' files is: beside the seal, or in one of the `backups`."""
    if not (sealed := seals.latest_candidates(history)):
        return {}
    places = frozen.places(study.folder, backups)
    paths = {name: frozen.find(name, sealed.files[name], places) for name in sealed.kept}
    if missing := [name for name, path in paths.items() if path is None]:
        raise Refusal(
            f"The candidates of {study.folder} are sealed, and {len(missing)} of their files, such as "
            f"{missing[0]}, are missing from {study.folder / frozen.FOLDER} or were altered. Put that folder "
            "back, or give --reuse a copy of it, of the run or of its published record.\n"
            f"If no copy is left, give the candidates up with {amend_command(study, '--new-candidates')}. "
            f"{cost_of(history, [CANDIDATES])}"
        )
    return {name: path for name, path in paths.items() if path}


def take_over(ledger: Ledger, sealed_files: dict[str, Path]) -> None:
    """Give the run the sealed stages, but for those that it has made again under a later amendment."""
    if not (sealed := seals.latest_candidates(ledger)):
        return
    plans = [entry.data["seal"] for entry in seals.plan_entries(ledger)]
    later_plans = plans[plans.index(sealed.plan) + 1 :]
    run = Run(ledger.folder, ledger)
    for name, stage in sealed.stages.items():
        entry = ledger.stages().get(name)
        kept = [file for file in stage.files if file in sealed_files]
        if entry and entry.files == stage.files:
            if not any(map(run.fault, kept)):
                continue
        elif entry and entry.data["seal"] in later_plans:
            continue
        for file in kept:
            ledger.hold(file, sealed_files[file].read_bytes())
        origin = {} if sealed.run == seals.run_id(ledger) else {"reused": sealed.run}
        ledger.append("stage", stage.data | origin, stage.files)


def freeze(study: Study, ledger: Ledger, place: str) -> None:
    """Seal the candidates, unless they are sealed under this plan. `place` numbers the step."""
    files = candidate_files(ledger)
    with open_history(study.folder) as history:
        if entry := seals.own_candidates(history):
            if seals.read_seal(history, entry, seals.CandidatesSeal).files != files:
                raise Refusal(
                    f"Another run has meanwhile sealed other candidates for {study.folder}. Repeat the "
                    "command, and this run takes them over."
                )
            mirror(history, ledger)
            return
        require_sealed(study, history, ledger)
        if "candidates" in study.plan.review.before:
            await_review(history, "candidates", digest(files), "--run", ledger.folder)
        seal = _seal_of(study, ledger, files)
        folder = frozen.keep(study.folder, next_seal_number(history), ledger, seal.kept)
        too_large = frozen.leave_out_of_git(folder)
        entry = add_seal(
            history, "candidates_sealed", seal, study.plan.timestamp, plan=seal.plan, run=seal.run
        )
        mirror(history, ledger)
    console.print(f"{place} sealed the candidates: {entry.data['seal'][:16]}")
    if too_large:
        console.print(
            f"  {folder} holds {too_large / 1e6:,.0f} MB that cannot be made again, which is too large for "
            "git. Commit the study, and copy that folder to another machine or to a private dataset:\n"
            f"    {command('publish', ledger.folder, '--no-states', '--repo', 'OWNER/NAME')}\n"
            "  If this machine is lost, `mapdiff run --reuse` finishes the study from a copy of either."
        )
    else:
        console.print(f"  Commit {study.folder}. With that folder alone, any machine can finish the study.")


def _seal_of(study: Study, ledger: Ledger, files: dict[str, str]) -> seals.CandidatesSeal:
    supplied_saes = tuple(f"saes/{kind}/" for kind in KINDS if study.supplied_sae(kind))
    stages = {name: entry for name, entry in ledger.stages().items() if not entry.data["heldout"]}
    return seals.CandidatesSeal(
        release=study.seal.release,
        commit=study.seal.commit,
        code=study.seal.code,
        plan=seals.plan_entries(ledger)[-1].data["seal"],
        run=seals.run_id(ledger),
        files=files,
        kept=tuple(name for name in files if not (can_be_rebuilt(name) or name.startswith(supplied_saes))),
        stages={name: seals.SealedStage(data=e.data, files=e.files) for name, e in stages.items()},
    )


def open_heldout(study: Study, ledger: Ledger) -> None:
    """Recorded beside the plan first, so that no held-out row is read without a trace there."""
    candidates = seals.own_candidates(ledger)
    assert candidates
    with open_history(study.folder) as history:
        require_sealed(study, history, ledger, reproducing=True)  # the run's start checked that it may
        exposure.record_opening(
            history,
            study.prompts,
            run=seals.run_id(ledger),
            candidates=candidates.data["seal"],
            code=study.seal.code,
        )
        mirror(history, ledger)
    console.print("Opened the held-out rows.")
