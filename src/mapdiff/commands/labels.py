"""`mapdiff labels`: people check the instrument on a blinded sample of the study's own answers."""

from pathlib import Path

import pandas as pd

from mapdiff.errors import Refusal
from mapdiff.files import write_atomic
from mapdiff.instruments.label_sheet import ROW, agreement_by_checkpoint, export_sample, read_labels
from mapdiff.prereg.seals import latest_plan
from mapdiff.rules.interface import PROMPTS
from mapdiff.store.run import PARTS, Run, exclusive
from mapdiff.store.table_io import table_bytes

KEY, LABELS, AGREEMENT = "labels/key.csv", "labels/labels.csv", "tables/label_agreement.csv"


def judged_answers(run: Run) -> pd.DataFrame:
    """The answers that have text and a score so far. Held-out ones exist only after the opening."""
    columns = [*ROW, "prompt", "claim", "answer", "score"]
    parts = [
        run.table(f"judgments/{part}.parquet").merge(run.table(f"answers/{part}.parquet"))
        for part in PARTS
        if run.has(f"judgments/{part}.parquet")
    ]
    if not parts:
        return pd.DataFrame(columns=columns)
    answers = pd.concat(parts).rename(columns={"text": "answer"}).dropna(subset=["answer", "score"])
    return answers.merge(run.table(PROMPTS), on="id")[columns]


def export_labels(folder: Path, sheet: Path, rows: int) -> str:
    if sheet.exists():
        raise Refusal(f"{sheet} exists, and may hold someone's labels. Choose another name.")
    if sheet.suffix.lower() != ".csv":
        raise Refusal(f"The sheet is CSV. Name it {sheet.with_suffix('.csv')}.")
    run = Run(folder)
    content, key = export_sample(judged_answers(run), rows, latest_plan(run.ledger).settings().seed)
    earlier = [run.table(KEY)] if run.has(KEY) else []
    _record(run, "exported", {KEY: pd.concat([*earlier, key]).drop_duplicates(ROW, keep="last")})
    write_atomic(sheet, content)
    return f"Wrote {len(key)} answers to {sheet}. Fill in its label column, then use `mapdiff labels import`."


def import_labels(folder: Path, sheet: Path) -> str:
    run = Run(folder)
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
        held = {
            name: ledger.hold(name, table_bytes(name, table, run.method)) for name, table in tables.items()
        }
        ledger.append("labels", {"action": action}, held)
