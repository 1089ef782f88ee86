"""Importing stored states, and checking them against published figures and the checkpoints."""

from collections.abc import Callable
from functools import partial
from typing import Any

import pandas as pd

from mapdiff.errors import AmendmentAdvised
from mapdiff.importers.interface import finding
from mapdiff.models.pair import Pair
from mapdiff.plan.schema import Plan
from mapdiff.record.column_types import finite, numbers, table, text
from mapdiff.record.run import IMPORT_CHECKS, RECAPTURE_CHECKS, Run
from mapdiff.record.schemas import register
from mapdiff.runner.jobs import Models
from mapdiff.runner.stage_run import StageRun

STORED_STATES = "states/stored.safetensors"
PUBLISHED = "preview/published.csv"

# Every row of a preview says so, since a table may travel without its run.
PREVIEW = "exploratory; from the stored files, before any check by recapture"
STANDING = text("standing", PREVIEW)
CHECKS = table(
    "check subject what",
    text("check", "provenance", "revision", "completeness", "row_identity", "layout", "compatibility"),
    text("subject what"),
    text("status", "pass", "fail", "could_not_check"),
    text("detail"),
)
register(
    {
        IMPORT_CHECKS: CHECKS,
        RECAPTURE_CHECKS: CHECKS,
        PUBLISHED: table(
            "figure", text("figure"), finite("published"), numbers("imported difference"), STANDING
        ),
    }
)

SHOWN_ROWS = 13


def import_states(run: StageRun) -> None:
    """No states are written unless every check holds: one bad file casts doubt on those made with it."""
    if not run.plan.stored:
        return
    findings, states = run.study("stored", "checkpoints").importer.load()
    run.write_table(IMPORT_CHECKS, pd.DataFrame(findings))
    if all(result.status != "fail" for result in findings):
        run.write_arrays(STORED_STATES, states)


def published(run: StageRun) -> None:
    """Set the figures that were published from the stored files beside those that the import gives."""
    stored = run.plan.stored
    if not (stored and stored.published) or failures(run, IMPORT_CHECKS):
        return
    imported = dict(run.study("stored", "checkpoints").importer.published(run.arrays(STORED_STATES)))
    figures = pd.DataFrame(list(stored.published.figures.items()), columns=["figure", "published"])
    figures["imported"] = figures.figure.map(imported)
    figures["difference"] = figures.imported - figures.published
    run.write_table(PUBLISHED, figures.assign(standing=PREVIEW))


def recapture(run: StageRun) -> None:
    if not (run.plan.stored and (pair := run.pair())):
        return
    findings = [
        finding("compatibility", "all files", "recapture", None, "The files had already failed other checks.")
    ]
    if not failures(run, IMPORT_CHECKS):
        importer = run.study("stored").importer
        states = run.arrays(STORED_STATES)
        rng = run.rng("recapture")
        findings = [
            *importer.recapture(states, pair, lambda work: run.with_models(partial(_on_pair, work)), rng)
        ]
    run.write_table(RECAPTURE_CHECKS, pd.DataFrame(findings))


def _on_pair(work: Callable[[Pair], Any], models: Models) -> Any:
    return work(models.pair)


def failures(run: Run, *tables: str) -> list[str]:
    rows = (row for name in tables for row in run.table(name).query("status == 'fail'").itertuples())
    return [f"{row.check}, {row.subject}, {row.what}: {row.detail}" for row in rows]


def failed_checks(run: Run, checks: str, failed: list[str], remedy: str) -> AmendmentAdvised:
    where = run.folder / checks
    lines = "".join(f"  {line}\n" for line in failed[:SHOWN_ROWS])
    return AmendmentAdvised(
        f"The stored files failed {len(failed)} of the checks in {where}:\n{lines}{remedy}", "stored"
    )


def require_imported(plan: Plan, run: Run) -> None:
    _require_passed(IMPORT_CHECKS, plan, run)


def require_recaptured(plan: Plan, run: Run) -> None:
    _require_passed(RECAPTURE_CHECKS, plan, run)


def _require_passed(checks: str, plan: Plan, run: Run) -> None:
    if plan.stored and plan.stored.on_failure == "stop" and (failed := failures(run, checks)):
        remedy = 'Mend the files or their pins, or set stored.on_failure = "capture_afresh".'
        raise failed_checks(run, checks, failed, remedy)
