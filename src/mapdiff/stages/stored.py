"""Importing stored states, and checking them against published figures and the checkpoints."""

from collections.abc import Callable
from functools import partial
from typing import Any

import pandas as pd

from mapdiff.engine.jobs import Models
from mapdiff.engine.stage_run import StageRun
from mapdiff.errors import Refusal
from mapdiff.importers.interface import finding
from mapdiff.models.pair import Pair
from mapdiff.plan.schema import Plan
from mapdiff.rules.method1.schemas import PREVIEW
from mapdiff.store.run import IMPORT_CHECKS, RECAPTURE_CHECKS, Run

STATES = "states/stored.safetensors"
SHOWN_ROWS = 13


def import_states(run: StageRun) -> None:
    """No states are written unless every check holds: one bad file casts doubt on those made with it."""
    if not run.plan.stored:
        return
    findings, states = run.study("stored", "checkpoints").importer.load()
    run.write_table(IMPORT_CHECKS, pd.DataFrame(findings))
    if all(found.status != "fail" for found in findings):
        run.write_arrays(STATES, states)


def published(run: StageRun) -> None:
    stored = run.plan.stored
    if not (stored and stored.published) or failures(run, IMPORT_CHECKS):
        return
    ours = dict(run.study("stored", "checkpoints").importer.published(run.arrays(STATES)))
    table = pd.DataFrame(list(stored.published.figures.items()), columns=["figure", "published"])
    table["imported"] = table.figure.map(ours)
    table["difference"] = table.imported - table.published
    run.write_table("preview/published.csv", table.assign(standing=PREVIEW))


def recapture(run: StageRun) -> None:
    if not (run.plan.stored and (pair := run.pair())):
        return
    findings = [
        finding("compatibility", "all files", "recapture", None, "The files had already failed other checks.")
    ]
    if not failures(run, IMPORT_CHECKS):
        importer, states, rng = run.study("stored").importer, run.arrays(STATES), run.rng("recapture")
        findings = [*importer.recapture(states, pair, lambda f: run.with_models(partial(_on_pair, f)), rng)]
    run.write_table(RECAPTURE_CHECKS, pd.DataFrame(findings))


def _on_pair(work: Callable[[Pair], Any], models: Models) -> Any:
    return work(models.pair)


def failures(run: Run, *tables: str) -> list[str]:
    rows = (row for name in tables for row in run.table(name).query("status == 'fail'").itertuples())
    return [f"{row.check}, {row.subject}, {row.what}: {row.detail}" for row in rows]


def failed_checks(run: Run, table: str, failed: list[str], remedy: str) -> Refusal:
    where, lines = run.folder / table, "".join(f"  {line}\n" for line in failed[:SHOWN_ROWS])
    return Refusal(f"The stored files failed {len(failed)} of the checks in {where}:\n{lines}{remedy}")


def require_passed(table: str, plan: Plan, run: Run) -> None:
    if plan.stored and plan.stored.on_failure == "stop" and (failed := failures(run, table)):
        remedy = 'Mend the files or their pins, or set stored.on_failure = "capture_afresh".'
        raise failed_checks(run, table, failed, f"{remedy} Then record that with `mapdiff amend`.")
