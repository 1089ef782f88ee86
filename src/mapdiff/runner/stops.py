"""Refusals to start or continue a run, each with the command to type next."""

import shlex
import shutil
import sys
from pathlib import Path

from mapdiff.errors import Refusal
from mapdiff.record import frozen, seals
from mapdiff.record.history import not_yet_copied
from mapdiff.record.ledger import Ledger
from mapdiff.record.run import LEDGER_FILE, Run
from mapdiff.record.standing import cost_of
from mapdiff.runner.study import Study

SHOWN_FILES = 5


def command(*arguments: object) -> str:
    """A `mapdiff` command line to paste. `make` runs a mapdiff that is not on the PATH."""
    program = Path(sys.argv[0])
    on_path = Path(shutil.which("mapdiff") or "")
    elsewhere = program.name == "mapdiff" and on_path.resolve() != program.resolve()
    return shlex.join(map(str, [program if elsewhere else "mapdiff", *arguments]))


def amend_command(study: Study, *options: str) -> str:
    """Whoever advises it also says what it costs."""
    return f'`{command("amend", study.folder, *options)} --reason "why"`'


def require_sealed(
    study: Study, history: Ledger, run: Ledger | None = None, *, reproducing: bool = False
) -> None:
    """The study must match its seal. Other code may look at it, with no `run`, or reproduce an opened run."""
    sealed = seals.latest_plan(history)
    opener = seals.first_opener(history)
    is_repeat = run is not None and opener is not None and not (run.entries and seals.run_id(run) == opener)
    other_code_may_run = run is None or (is_repeat and reproducing and seals.own_candidates(history))
    if not (changes := (sealed.changes_besides_code if other_code_may_run else sealed.changes)(study.seal)):
        return
    if not sealed.changes_besides_code(study.seal):
        repeat = "\nTo reproduce a run under this code, with every claim exploratory, give it as --reuse."
        raise Refusal(
            f"The analysis code of this mapdiff differs from that which sealed {study.folder}. Go back to "
            f"{sealed.made_by}, or record the change with {amend_command(study)}. "
            f"{cost_of(history, changes)}{repeat * is_repeat}"
        )
    files = sealed.changed_files(study.seal)
    which = f" The files that differ: {', '.join(files[:SHOWN_FILES])}." if files else ""
    raise Refusal(
        f"{study.folder} differs from its seal in: {', '.join(changes)}.{which} Undo the change, or "
        f"record it with {amend_command(study)}. {cost_of(history, changes)}"
    )


def require_unamended(study: Study, finished: Ledger) -> None:
    """A finished run must not pass for the result of another plan."""
    not_yet_copied(history := study.history, finished)
    if changes := seals.latest_plan(finished).changes_besides_code(study.seal):
        require_sealed(study, history)
        raise Refusal(
            f"{finished.folder} is finished, and is never changed. Since then the study was amended in: "
            f"{', '.join(changes)}. Run the amended study in another folder, with --out or make's RUN=."
        )


def require_sealed_candidates(study: Study, history: Ledger, backup: Path) -> None:
    """What --reuse names must hold this study's sealed candidates."""
    if not (sealed := seals.latest_candidates(history)):
        raise Refusal(f"{study.folder} has no sealed candidates to reuse. Leave out --reuse.")
    if (backup / LEDGER_FILE).is_file():
        its_seals = {entry.data["seal"] for entry in Run(backup).ledger.find("candidates_sealed")}
        belongs = any(entry.data["seal"] in its_seals for entry in history.find("candidates_sealed"))
    else:
        places = [place for place in frozen.places(study.folder, [backup]) if place.is_relative_to(backup)]
        belongs = any(frozen.find(name, sealed.files[name], places) for name in sealed.kept)
    if not belongs:
        raise Refusal(
            f"{backup} does not hold the candidates that {study.folder} has sealed. Give --reuse a run of "
            f"that study, its published record, or a copy of its {frozen.FOLDER}/ folder."
        )


class ReviewNeeded(Refusal):
    """What is about to be sealed has no review."""


def await_review(history: Ledger, of: str, subject: str, *where: object) -> None:
    """`subject` is the hash of what is about to be sealed, so a review of an older draft does not count."""
    reviews = [e for e in history.find("reviewed") if (e.data["of"], e.data["subject"]) == (of, subject)]
    review = command("review", history.folder, *where)
    if not reviews:
        raise ReviewNeeded(
            f"The plan asks for a review of the {of} before sealing, and this version has none.\n"
            f"To have Codex review it:\n  {review} --codex\n"
            "To have someone else review it, write a packet for them, then record their findings:\n"
            f'  {review}\n  {review} --import findings.md --reviewer "their name"\n'
            f'To go on without a review, which the report will say:\n  {review} --waive "your reason"\n'
            "Then repeat the command that stopped here. Finished work is kept."
        )
    if reviews[-1].data.get("blocking"):
        raise Refusal(
            f"Codex did not clear the {of}. Read {history.folder / next(iter(reviews[-1].files))}, and mend "
            f'what it found. To go on anyway, which the report will say:\n  {review} --waive "your reason"'
        )
