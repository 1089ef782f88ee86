"""Filling a row's cells into a format of the user's that names other columns than the prompt."""

from pathlib import Path

import pandas as pd

from mapdiff.data.chat import CHAT_KEYS, LOOKS_LIKE_CHAT
from mapdiff.data.delimited import column_name
from mapdiff.data.refusals import at_rows, listing, quoted, suggestion
from mapdiff.data.training_files import ASKING
from mapdiff.errors import Refusal, SettingRefusal
from mapdiff.plan.formats import FIELD, NAMED, own_format


def format_columns(template: str | None) -> list[str]:
    if template is None or template in NAMED:
        return []
    return [column_name(field) for field in own_format(template).fields]


def with_format_filled(path: Path, table: pd.DataFrame, template: str | None) -> pd.DataFrame:
    """`table` with the format's body as each row's prompt. The prompter writes the rest around it."""
    names = format_columns(template)
    if template is None or names in ([], ["prompt"]):
        return table
    if len(names) == 1 and names[0] in ASKING and names[0] not in table:  # another name for the prompt
        return table
    if missing := [name for name in names if name not in table]:
        raise SettingRefusal(
            f"The format has the field {{{missing[0]}}}, and {path} has no such column. It has "
            f"{listing(map(quoted, table.columns), 15)}.{suggestion(missing[0], table.columns)}",
            "Add the column, or correct checkpoints.template.",
            "Give --prompts a table with that column, or correct --template.",
        )
    cells = table[list(dict.fromkeys(names))].fillna("")
    if len(blank := cells.index[(cells == "").all(axis=1)]):
        raise at_rows(path, blank, f"every field of the format is empty: {listing(cells)}. Fill one in.")
    if "prompt" in cells and cells.prompt.map(LOOKS_LIKE_CHAT.match).any():
        raise Refusal(f"{path} has chats as prompts. A format that names other columns takes plain text.")
    body = own_format(template).body
    prompts = [_filled(body, row) for row in cells.to_dict("records")]
    return table.drop(columns=list(CHAT_KEYS), errors="ignore").assign(prompt=prompts)


def _filled(body: str, cells: dict[str, str]) -> str:
    return FIELD.sub(lambda field: cells[column_name(field[1])], body)
