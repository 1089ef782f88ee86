"""The prompts of an exploration, and their split into a search half and a test half."""

import json
from pathlib import Path

import pandas as pd

from mapdiff.errors import Refusal
from mapdiff.files import sha256
from mapdiff.inputs import limits
from mapdiff.inputs.chat import transcript
from mapdiff.inputs.columns import labels
from mapdiff.inputs.prompts import read_chats, read_prompt_table
from mapdiff.inputs.splits import normalised
from mapdiff.inputs.tables import SUFFIXES, read_lines

SHIPPED = Path(__file__).with_name("prompts.csv")
LABELS = ("topic", "task", "persona", "tone", "kind", "style", "family")
FEWEST = 16


def read_prompts(path: Path) -> pd.DataFrame:
    """One row for each distinct prompt. Prompts of one `item` fall in the same half."""
    is_table = path.suffix.lower() in (*SUFFIXES, ".toml", ".xlsx", ".xls")
    table = read_prompt_table(path, (), limits.EXPLORED_PROMPTS) if is_table else read_lines(path, "prompt")
    limits.enforce(path, len(table), limits.EXPLORED_PROMPTS, "prompts", "Use a sample of them.")
    chats = read_chats(path, table)
    texts = [transcript(chat) for chat in chats]
    named = [
        [cell not in (None, "NA") and f"{name}: {cell.casefold()}" for cell in labels(table, name)]
        for name in LABELS
    ]
    prompts = pd.DataFrame(
        {
            "id": [f"row {number}" for number in table.index],
            "prompt": texts,
            "messages": [json.dumps(chat, ensure_ascii=False) for chat in chats],
            "item": [item or normalised(own) for item, own in zip(labels(table, "item"), texts, strict=True)],
            "labels": ["\n".join(filter(None, own)) for own in zip(*named, strict=True)],
        }
    )
    prompts = prompts[~prompts.prompt.map(normalised).duplicated()].reset_index(drop=True)
    items = sorted(set(prompts.item), key=sha256)
    if len(items) < FEWEST:
        what = "distinct prompts" if len(items) == len(prompts) else "items"
        raise Refusal(
            f"{path} has {len(items)} {what}. An exploration needs {FEWEST}, and several hundred to find "
            "much. Add some, or leave out --prompts to use those that ship with mapdiff."
        )
    return prompts.assign(half=prompts.item.isin(items[::2]).map({True: "search", False: "test"}))
