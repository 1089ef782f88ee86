"""Reading a bundle's judgments: a judge's scores for its answers."""

import math
import re
from itertools import pairwise
from pathlib import Path

import pandas as pd

from mapdiff.data.columns import choices, distinct, filled, labels, optional, share
from mapdiff.data.refusals import at_rows, listing, quoted
from mapdiff.data.tables import read_table, table_file
from mapdiff.files import sha256
from mapdiff.stats.states import CHECKPOINTS

# How R, pandas, SQL and spreadsheets write a missing value.
MISSING = ("na", "n/a", "#n/a", "<na>", "nan", "null", "none")
WORDS = {"true": 1.0, "false": 0.0} | dict.fromkeys(MISSING, math.nan)


def judgments_file(folder: Path) -> Path | None:
    return table_file(folder, "judgments")


def read_judgments(path: Path, prompts: pd.DataFrame) -> pd.DataFrame:
    """The file's rows as `id`, `checkpoint`, `draw`, `score` (NaN if missing) and `instrument`."""
    table = read_table(path, required=("id", "checkpoint", "score", "instrument"))
    judgments = pd.DataFrame(
        {
            "id": _ids(path, filled(path, labels(table, "id")), prompts),
            "checkpoint": filled(path, choices(path, table["checkpoint"], CHECKPOINTS)),
            "draw": [_draw(path, row, cell) for row, cell in labels(table, "draw").items()],
            "score": [_score(path, row, cell) for row, cell in labels(table, "score").items()],
            "instrument": _instrument(path, labels(table, "instrument")),
        }
    )
    _check_decimal_commas(path, table, judgments)
    remedy = "Keep one, or number the answers to one prompt in a 'draw' column."
    distinct(path, judgments[["id", "checkpoint", "draw"]], remedy)
    if "answer_sha256" in table:
        _check_hashes(path, judgments, labels(table, "answer_sha256"), prompts)
    return judgments.reset_index(drop=True)


def _check_decimal_commas(path: Path, table: pd.DataFrame, judgments: pd.DataFrame) -> None:
    """An unquoted 0,75 before an empty draw reads as the score 0 and the draw 75."""
    if path.suffix.lower() != ".csv" or ("score", "draw") not in pairwise(table.columns):
        return
    most = judgments.groupby(["id", "checkpoint"]).size().max()
    odd = table.score.isin(["0", "1"]) & (judgments.draw > most)
    if odd.any() and (judgments.draw.nunique() > most or most == 1):
        row = odd.idxmax()
        raise at_rows(
            path,
            table.index[odd],
            f"the score {table.score[row]} and the draw {table.draw[row]} look like one number with a "
            "decimal comma. Write scores with a point, and number each prompt's draws 0, 1, 2 and so on.",
        )


def _ids(path: Path, ids: pd.Series, prompts: pd.DataFrame) -> pd.Series:
    unknown = ids[~ids.isin(prompts["id"])]
    if len(unknown):
        first = unknown.iloc[0]
        padded = [
            known for known in prompts["id"] if known.lstrip("0") == first.removesuffix(".0").lstrip("0")
        ]
        remedy = (
            f"The prompts have {padded[0]!r}: save the ids as text, not as numbers."
            if padded
            else "Correct the ids, or delete those rows."
        )
        raise at_rows(
            path, unknown.index, f"no prompt has the id {listing(map(quoted, unknown.unique()))}. {remedy}"
        )
    return ids


def _draw(path: Path, row: int, cell: str | None) -> int:
    whole = re.fullmatch(r"(\d{1,9})([.,]0+)?", cell or "0")
    if not whole:
        raise at_rows(path, [row], f"{quoted(cell)} is not a draw. Number the draws 0, 1, 2 and so on.")
    return int(whole[1])


def _score(path: Path, row: int, cell: str | None) -> float:
    text = (cell or "nan").lower()
    if text in WORDS:
        return WORDS[text]
    if (score := share(text)) is not None:
        return score
    raise at_rows(
        path,
        [row],
        f"the score {quoted(cell)} is not a number from 0 to 1. "
        "Rescale the scores, and leave a missing one empty.",
    )


def _instrument(path: Path, names: pd.Series) -> pd.Series:
    remedy = "Name the judge, with its version, on every row."
    filled(path, names.where(~names.str.lower().isin(MISSING)), remedy)
    firsts = names.drop_duplicates()
    if len(firsts) > 1:
        raise at_rows(
            path,
            firsts.index,
            f"the scores come from several instruments ({listing(map(quoted, firsts))}). "
            "Keep one, since a difference between judges would pass for a difference between checkpoints.",
        )
    return names


def _check_hashes(path: Path, judgments: pd.DataFrame, hashes: pd.Series, prompts: pd.DataFrame) -> None:
    """Refuse unless, for each stored answer, some draw's `answer_sha256` matches it or is blank."""
    for checkpoint in CHECKPOINTS:
        answers = zip(prompts["id"], optional(prompts, f"answer_{checkpoint}"), strict=True)
        expected = {name: sha256(answer) for name, answer in answers if isinstance(answer, str)}
        ids = judgments["id"][(judgments["checkpoint"] == checkpoint) & judgments["id"].isin(expected)]
        given = hashes[ids.index]
        possible = given.isna() | (given.str.lower() == ids.map(expected).astype(object))
        wrong = ids[~ids.isin(ids[possible])]
        if len(wrong):
            raise at_rows(
                path,
                wrong.index,
                f"answer_sha256 is not the hash of answer_{checkpoint} for the id "
                f"{listing(map(quoted, wrong.unique()))}, so another text was judged. "
                "Judge the stored answers, and hash their exact UTF-8 text.",
            )
