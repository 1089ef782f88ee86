"""Studies that an earlier release sealed. They do not run: they are migrated, or finished by that release."""

import itertools
from pathlib import Path

from mapdiff.errors import Refusal
from mapdiff.progress import console
from mapdiff.record import exposure, seals
from mapdiff.record.history import not_yet_copied, open_history
from mapdiff.record.ledger import Ledger
from mapdiff.record.prompts import PROMPTS
from mapdiff.record.run import LEDGER_FILE, Run
from mapdiff.runner.stops import amend_command
from mapdiff.runner.study import Study


def require_live(study: Study) -> None:
    if not seals.is_old(history := study.history):
        return
    require_unopened(study)
    raise Refusal(
        f"{study.folder} was sealed by {seals.latest_plan(history).made_by}, whose method no longer runs. "
        f"Migrate it to today's with {amend_command(study)}. Its held-out rows have not been opened, so "
        "that makes no claim exploratory."
    )


def require_unopened(study: Study) -> None:
    """An old study cannot move to another method once its held-out rows have been seen."""
    if study.history.find("opened"):
        raise Refusal(
            f"The held-out rows of {study.folder} were opened under a method that no longer runs. To finish "
            f"or repeat the study, use {seals.latest_plan(study.history).made_by}. This mapdiff verifies, "
            "reports and publishes its runs."
        )


def require_live_run(run: Run, purpose: str) -> None:
    if seals.is_old(run.ledger):
        raise Refusal(
            f"{run.folder} was made by {seals.latest_plan(run.ledger).made_by}, whose method no longer runs. "
            f"To {purpose}, use that release, or a run of this one."
        )


def set_old_run_aside(study: Study, out: Path) -> None:
    """A migrated study starts afresh. Its old run is kept whole, and the rows that it used stay used."""
    if not seals.is_old(ledger := Ledger(out / LEDGER_FILE)):
        return
    with open_history(study.folder) as history:
        not_yet_copied(history, ledger)
        if any(PROMPTS in entry.data["inputs"] for entry in ledger.find("stage")):
            # Release 0.1.0 did not list them in the history.
            exposure.record_development(history, ledger.files()[PROMPTS], Run(out, ledger).table(PROMPTS))
    out = out.resolve()
    names = (out.with_name(f"{out.name}-old-{number}") for number in itertools.count(1))
    aside = out.rename(next(name for name in names if not name.exists()))
    console.print(f"The run from before the migration is now {aside}.")
