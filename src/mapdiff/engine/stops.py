"""Refusals to start or continue a run, each with the command to type next."""

import shlex
import shutil
import sys
from pathlib import Path

from mapdiff.engine.study import Study
from mapdiff.errors import Refusal
from mapdiff.prereg import seals
from mapdiff.prereg.history import HISTORY_FILE, not_yet_copied
from mapdiff.store.ledger import Ledger
from mapdiff.store.run import Run


def command(*arguments: object) -> str:
    """A `mapdiff` command line to paste. `make` runs a mapdiff that is not on the PATH."""
    own = Path(sys.argv[0])
    elsewhere = own.name == "mapdiff" and Path(shutil.which("mapdiff") or "").resolve() != own.resolve()
    return shlex.join(map(str, [own if elsewhere else "mapdiff", *arguments]))


def require_sealed(study: Study, history: Ledger, run: Ledger | None = None) -> None:
    """The study must match its seal. Only the code may differ, unless `run` can give the first verdicts."""
    sealed, first = seals.latest_plan(history), seals.first_opened(history)
    decides = run is not None and (not first or bool(run.entries) and first.run == seals.run_id(run))
    if not (changes := (sealed.changes if decides else sealed.changes_besides_code)(study.seal)):
        return
    amend = f'`{command("amend", study.folder)} --reason "why"`'
    if not sealed.changes_besides_code(study.seal) and sealed.release != study.seal.release:
        cost = "That costs no claim its standing, and repeats no finished stage."
        if first:
            cost = "After the opening that makes every claim exploratory, so rather finish with that release."
        raise Refusal(
            f"{study.folder} was sealed by mapdiff {sealed.release}, and this is {study.seal.release}. "
            f"Record the change of code with {amend}. {cost}"
        )
    raise Refusal(
        f"{study.folder} differs from its seal in: {', '.join(changes)}. Undo the change, or record it "
        f"with {amend}."
    )


def require_unamended(study: Study, finished: Ledger) -> None:
    """A finished run must not pass for the result of another plan."""
    not_yet_copied(history := Ledger(study.folder / HISTORY_FILE), finished)
    if changes := seals.latest_plan(finished).changes_besides_code(study.seal):
        require_sealed(study, history)
        raise Refusal(
            f"{finished.folder} is finished, and is never changed. Since then the study was amended in: "
            f"{', '.join(changes)}. Run the amended study in another folder, with --out or make's RUN=."
        )


def require_reusable(study: Study, history: Ledger, source: Run) -> None:
    first = seals.first_opened(history)
    if not (first and first.files.items() <= source.ledger.files().items()):
        raise Refusal(
            f"{source.folder} does not hold the candidates under which {study.folder} first opened its "
            "held-out rows. Give --reuse that run, or its published record."
        )
    changes = [part for part in seals.latest_plan(source.ledger).changes(study.seal) if part != "code"]
    if source.rules.touched(changes):
        raise Refusal(
            f"{study.folder} was amended since {source.folder} in: {', '.join(changes)}. That is no "
            "reproduction, so leave out --reuse."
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
