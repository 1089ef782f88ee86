"""`mapdiff labels`: people check the instrument on a blinded sample of the study's own answers."""

from pathlib import Path

import pandas as pd

from mapdiff.errors import Refusal
from mapdiff.files import write_atomic
from mapdiff.judges.label_sheet import (
    KEY,
    LABELS,
    ROW,
    agreement_by_checkpoint,
    export_sample,
    read_labels,
    sample_of,
)
from mapdiff.method import instrument as stage
from mapdiff.method.instrument import FROZEN_LABELS
from mapdiff.record.run import PARTS, Run, exclusive
from mapdiff.record.seals import latest_plan
from mapdiff.record.table_io import table_bytes
from mapdiff.runner.old_studies import require_live_run

AGREEMENT = "tables/label_agreement.csv"


def judged_answers(run: Run) -> pd.DataFrame:
    """The answers that have text and a score so far. Held-out ones exist only after the opening."""
    made = [part for part in PARTS if run.has(f"judgments/{part}.parquet")]
    parts = [stage.judged_answers(run, run.asked(), part) for part in made]
    return pd.concat(parts) if parts else pd.DataFrame(columns=stage.JUDGED_COLUMNS)


def export_labels(folder: Path, sheet: Path, rows: int) -> str:
    if sheet.exists():
        raise Refusal(f"{sheet} exists, and may hold someone's labels. Choose another name.")
    if sheet.suffix.lower() != ".csv":
        raise Refusal(f"The sheet is CSV. Name it {sheet.with_suffix('.csv')}.")
    run = Run(folder)
    require_live_run(run, "label answers")
    plan = latest_plan(run.ledger).settings()
    judged = judged_answers(run)
    awaited = plan.labels and len(judged) and not (run.has(FROZEN_LABELS) and run.ledger.find("opened"))
    sample = (
        stage.registered_sample(run, plan, run.asked()) if awaited else sample_of(judged, rows, plan.seed)
    )
    content, key = export_sample(sample, plan.behavior)
    earlier = [run.table(KEY)] if run.has(KEY) else []
    _record(run, "exported", {KEY: pd.concat([*earlier, key]).drop_duplicates(ROW, keep="last")})
    write_atomic(sheet, content)
    return f"Wrote {len(key)} answers to {sheet}. Fill in its label column, then use `mapdiff labels import`."


def import_labels(folder: Path, sheet: Path) -> str:
    run = Run(folder)
    require_live_run(run, "label answers")
    if not run.has(KEY):
        raise Refusal(f"{folder} has exported no sheet. Make one with `mapdiff labels export`.")
    earlier = [run.table(LABELS)] if run.has(LABELS) else []
    labels = (
        pd.concat([*earlier, read_labels(sheet, run.table(KEY))]).dropna().drop_duplicates(ROW, keep="last")
    )
    agreement = agreement_by_checkpoint(labels, judged_answers(run))
    _record(run, "imported", {LABELS: labels, AGREEMENT: agreement})
    return agreement.round(2).to_string(index=False)


def _record(run: Run, action: str, tables: dict[str, pd.DataFrame]) -> None:
    with exclusive(run.folder) as ledger:
        held = {name: ledger.hold(name, table_bytes(name, table)) for name, table in tables.items()}
        ledger.append("labels", {"action": action}, held)
