"""What a run says when it stops short: what was found, and what to type next."""

import shlex
import shutil
import sys
from pathlib import Path

from mapdiff.errors import Refusal
from mapdiff.importers.qwen.checks import failures
from mapdiff.plan.schema import Plan
from mapdiff.prereg.history import require_review
from mapdiff.store.ledger import Ledger
from mapdiff.store.run import IMPORT_CHECKS, Run

SHOWN_ROWS = 13
SHOWN_COLUMNS = {
    "published": ["figure", "published", "imported", "difference"],
    "map_fit": ["checkpoint", "predictor", "r2", "top1", "pool", "chance"],
    "terms": ["term", "share", "norm"],
    "weights_text": ["term", "share", "mean_share"],
    "sae_reconstruction": ["sae", "checkpoint", "variance_explained", "l0", "difference_kept"],
    "screen": ["context_feature", "answer_feature", "sensitivity", "score"],
}


def command(*arguments: object) -> str:
    """A line to paste. `make` runs a mapdiff that is not on the PATH."""
    own = Path(sys.argv[0])
    elsewhere = own.name == "mapdiff" and Path(shutil.which("mapdiff") or "").resolve() != own.resolve()
    return shlex.join(map(str, [own if elsewhere else "mapdiff", *arguments]))


def await_review(history: Ledger, of: str, subject: str, *where: object) -> None:
    review = command("review", history.folder, *where)
    try:
        require_review(history, of, subject, review)
    except Refusal as refusal:
        raise Refusal(
            f"{refusal}\nTo have it reviewed, write a packet for your referee, then record their findings:\n"
            f'  {review}\n  {review} --import findings.md --reviewer "their name"\n'
            f'To go on without a review, which the report will say:\n  {review} --waive "your reason"\n'
            "Then repeat the command that stopped here. Finished work is kept."
        ) from None


def _failed(run: Run, table: str, failed: list[str], remedy: str) -> Refusal:
    where, lines = run.folder / table, "".join(f"  {line}\n" for line in failed[:SHOWN_ROWS])
    return Refusal(f"The stored files failed {len(failed)} of the checks in {where}:\n{lines}{remedy}")


def require_passed(table: str, plan: Plan, run: Run) -> None:
    if plan.stored and plan.stored.on_failure == "stop" and (failed := failures(run, table)):
        remedy = 'Mend the files or their pins, or set stored.on_failure = "capture_afresh".'
        raise _failed(run, table, failed, f"{remedy} Then record that with `mapdiff amend`.")


def stored_summary(run: Run) -> str:
    """The import's checks and the preview's tables, for a run that stopped before it needed a model."""
    if failed := failures(run, IMPORT_CHECKS):
        remedy = "So they give no preview. A whole run, with the models, captures their rows afresh."
        raise _failed(run, IMPORT_CHECKS, failed, remedy)
    counts = run.table(IMPORT_CHECKS).status.value_counts()
    unchecked = counts.get("could_not_check", 0)
    parts = [f"{run.folder / IMPORT_CHECKS}: {counts['pass']} checks pass, {unchecked} could not be made."]
    for stem, columns in SHOWN_COLUMNS.items():
        if run.has(name := f"preview/{stem}.csv") and len(table := run.table(name)):
            shown = table[columns].head(SHOWN_ROWS).to_string(index=False, float_format="{:.3f}".format)
            parts.append(f"{run.folder / name}\n{shown}")
    parts.append(
        "These results are exploratory, and were made before any check by recapture. They say nothing "
        f"of sycophancy.\nFor a page of them: {command('report', run.folder)}"
    )
    return "\n" + "\n\n".join(parts)
