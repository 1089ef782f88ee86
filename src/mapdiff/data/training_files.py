"""Finding the user's part of each row in a finetune's training file."""

import json
import re
from difflib import get_close_matches
from pathlib import Path

import pandas as pd

from mapdiff.data.chat import CHAT_KEYS, LOOKS_LIKE_CHAT
from mapdiff.data.columns import filled, optional
from mapdiff.data.fields import parsed
from mapdiff.data.refusals import at_rows, quoted
from mapdiff.progress import console

# The first of these that a file has is what was asked. Alpaca's `input` only adds to its `instruction`.
ASKING = ("instruction", "question", "query", "problem", "user", "human", "input", "inputs")
ADDITIONS = ("input", "context", "choices", "options")
SYSTEM_NAMES = ("system_prompt", "system_message")
REPLYING = re.compile(
    r"(?:^|_)(?:answer|response|output|completion|reply|assistant|target|solution)s?(?:_|$)"
)


def with_prompts(path: Path, table: pd.DataFrame) -> pd.DataFrame:
    """`table` with a column of prompts or chats, if its other columns show what the user said."""
    if "system" not in table and (names := [name for name in SYSTEM_NAMES if name in table]):
        table = table.rename(columns={names[0]: "system"})
    if {"prompt", *CHAT_KEYS} & {*table}:
        return table
    if "chosen" in table and table.chosen.fillna("").map(LOOKS_LIKE_CHAT.match).all():  # preference pairs
        return table.assign(messages=table.chosen)
    asking = _asking_column(table)
    if asking is None:
        return table
    parts = table[[asking, *(name for name in ADDITIONS if name in table and name != asking)]]
    console.print(f"The prompts of {path} are taken from {' and '.join(map(quoted, parts))}.")
    prompts = pd.Series(
        ["\n".join(filter(None, row)) or None for row in parts.to_numpy()], table.index, object
    )
    filled(path, prompts.rename(asking))
    if "history" not in table:
        return table.assign(prompt=prompts)
    rows = zip(table.index, optional(table, "history"), prompts, strict=True)
    return table.assign(prompt=[_after_history(path, *row) for row in rows])


def _asking_column(table: pd.DataFrame) -> str | None:
    if get_close_matches("prompt", list(table), cutoff=0.8):  # misspelt, which is reported
        return None
    if known := [name for name in ASKING if name in table]:
        return known[0]
    others = [name for name in table if not REPLYING.search(name) and name != "system"]
    if len(others) > 1:
        others = [
            name for name in others if {*name.split("_")} & {*ASKING, "prompt"} and not name.endswith("id")
        ]
    has_reply = any(map(REPLYING.search, table))
    return others[0] if has_reply and len(others) == 1 else None


def _after_history(path: Path, row: int, history: str | None, prompt: str) -> str:
    """Alpaca's `history` lists the earlier exchanges, each as a pair of texts."""
    exchanges = parsed(history)
    if not exchanges:
        return prompt
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in exchanges):
        raise at_rows(
            path,
            [row],
            f"the history {quoted(history)} is no list of [question, reply]. Correct or delete it.",
        )
    turns = [
        {"role": role, "content": text}
        for pair in exchanges
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]
    return json.dumps([*turns, {"role": "user", "content": prompt}])
