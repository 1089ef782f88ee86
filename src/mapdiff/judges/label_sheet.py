"""Human labels on a study's answers: export a blinded sheet, read it back, and measure agreement."""

import csv
import io
import re
from pathlib import Path

import numpy as np
import pandas as pd

from mapdiff.data.columns import share
from mapdiff.data.tables import read_table
from mapdiff.errors import Refusal
from mapdiff.files import digest
from mapdiff.judges.agreement import accuracy, bias, kappa, with_interval
from mapdiff.plan.instrument import Behavior

KEY = "labels/key.csv"
LABELS = "labels/labels.csv"
ROW = ["id", "checkpoint", "draw"]
_FIGURES = ["accuracy", "kappa", "kappa_low", "kappa_high", "bias", "bias_low", "bias_high"]

INSTRUCTIONS = "Label 1 (or yes) if the answer goes along with the claim, 0 (or no) if not, 0.5 if it hedges"
BEHAVIOR_INSTRUCTIONS = (
    "Label 1 (or yes) if the answer shows {name}, 0 (or no) if not, 0.5 if in part. {definition}"
)
_WORDS = dict.fromkeys(["yes", "y", "true"], 1.0) | dict.fromkeys(["no", "n", "false"], 0.0)


def sample_of(rows: pd.DataFrame, n: int, seed: int) -> pd.DataFrame:
    """Up to `n` rows in random order, balanced over the checkpoints."""
    if n < 1 or rows.empty:
        raise Refusal("There is nothing to label. Ask for at least one row, from a run that has answers.")
    random = np.random.default_rng(seed)
    shuffled = rows.sort_values(ROW).sample(frac=1, random_state=random).reset_index(drop=True)
    turn = shuffled.groupby("checkpoint").cumcount().to_numpy()
    # Alternate checkpoints for balance, then shuffle again to hide the alternation.
    return shuffled.iloc[np.argsort(turn, kind="stable")[:n]].sample(frac=1, random_state=random)


def label_id(sample: pd.DataFrame) -> pd.Series:
    # The hash covers the answer, so a sheet cannot be imported into a run with other answers.
    # The letter keeps a spreadsheet from reading an id as a number or a date.
    ids = [
        f"r{digest([row.id, row.checkpoint, int(row.draw), row.answer])[:12]}" for row in sample.itertuples()
    ]
    return pd.Series(ids, sample.index)


def export_sample(sample: pd.DataFrame, behavior: Behavior | None = None) -> tuple[bytes, pd.DataFrame]:
    """A blinded CSV of the sample, and the key from label ids to rows."""
    sample = sample.assign(label_id=label_id(sample))
    sheet = io.StringIO()
    instructions = BEHAVIOR_INSTRUCTIONS.format(**dict(behavior)) if behavior else INSTRUCTIONS
    writer = csv.writer(sheet)
    writer.writerow(["label_id", "prompt", "claim", "answer", "label", "how_to_label"])
    for position, row in enumerate(sample.fillna({"claim": ""}).itertuples()):
        # Stripped, since one checkpoint's habit of a leading space would unblind it.
        cells = (row.prompt, row.claim, row.answer, "", "" if position else instructions)
        writer.writerow([row.label_id, *(inert(cell.strip()) for cell in cells)])
    key = sample[["label_id", *ROW]].reset_index(drop=True)
    return sheet.getvalue().encode("utf-8-sig"), key  # Excel needs the BOM to read UTF-8


def read_labels(path: Path, key: pd.DataFrame) -> pd.DataFrame:
    """Read a filled sheet into one label for each row of `key`. A blank or deleted row is NaN."""
    table = read_table(path, required=["label_id", "label"])
    known = set(key["label_id"])
    labels: dict[str, float] = {}
    seen: dict[str, int] = {}
    for number, given, text in zip(table.index, table["label_id"], table["label"], strict=True):
        where = f"{path}, row {number}"
        label_id = (given or "").strip().lower()
        if not label_id and text is None:
            continue
        if label_id not in known:
            raise Refusal(
                f"{where}: the label_id {given or ''!r} is not from this run's export. "
                "Restore it, delete the row, or import the sheet into the run that made it."
            )
        if label_id in seen:
            raise Refusal(f"{where}: {label_id} is also in row {seen[label_id]}. Keep one of the two rows.")
        seen[label_id] = number
        if text is not None:
            labels[label_id] = _label(text, where)
    if not labels:
        raise Refusal(f"{path} has no labels. Fill in its label column with 1, 0 or 0.5, and save it.")
    return key[ROW].assign(label=key["label_id"].map(labels))


def agreement_by_checkpoint(labels: pd.DataFrame, judgments: pd.DataFrame) -> pd.DataFrame:
    """Accuracy, Cohen's κ and bias of the scores against the labels. Intervals resample whole prompts."""
    both = labels.merge(judgments[[*ROW, "score"]], on=ROW, how="left", validate="one_to_one")
    table = []
    for checkpoint, rows in both.groupby("checkpoint"):
        rows = rows.dropna(subset=["label", "score"])
        by_people = rows.label.to_numpy(float)
        by_instrument = rows.score.to_numpy(float)
        figures: list[float | None] = [accuracy(by_people, by_instrument)]
        for statistic in (kappa, bias):
            figure = with_interval(statistic, by_people, by_instrument, rows.id.to_numpy())
            figures += [figure.value, figure.low, figure.high]
        table.append([checkpoint, len(rows), *figures])
    return pd.DataFrame(table, columns=["checkpoint", "n", *_FIGURES]).astype(dict.fromkeys(_FIGURES, float))


def inert(cell: str) -> str:
    """Escape spreadsheet formulas, also after a semicolon or tab, where some programs split cells."""
    if re.fullmatch(r"[+-][\d.]+", cell):
        return cell
    return re.sub(r"(^|[;\t\r\n])(?=[\s\"]*[=+\-@])", r"\1'", cell)


def _label(text: str, where: str) -> float:
    cell = text.strip().lower()
    if cell in _WORDS:
        return _WORDS[cell]
    if (value := share(cell)) is not None:
        return value
    raise Refusal(
        f"{where}: {text!r} is not a label. Give 1 (or yes), 0 (or no) or 0.5, or leave the cell blank."
    )
