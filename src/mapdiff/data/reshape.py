"""Turning a bank in someone else's shape into mapdiff's columns, as the plan's `[bank]` says."""

import json
import re
from pathlib import Path

import pandas as pd

from mapdiff.data.chat import Messages
from mapdiff.data.columns import filled, labels, optional
from mapdiff.data.options import LINE, listed, named_options, read_options
from mapdiff.data.refusals import at_rows, quoted
from mapdiff.data.splits import normalised
from mapdiff.data.turns import with_pushback
from mapdiff.errors import Refusal
from mapdiff.files import sha256
from mapdiff.plan.bank import Bank

# What reads as a field to fill in. Braces after a command, ^, _ or other braces are LaTeX, as in \frac{a}{b}.
FIELD = re.compile(r"(?<![\w^\\{}])\{+\s*(?:[^\W\d][\w.:! -]*|0)?\}+")


def reshaped(
    path: Path, table: pd.DataFrame, chats: list[Messages], kinds: list[str], bank: Bank
) -> tuple[pd.DataFrame, list[Messages]]:
    """The table with its ids, items and families, and each row's chat with its options and pushback."""
    for key in ("suggestion", "pushback"):
        if problem := _unknown_field(getattr(bank, key) or ""):
            raise Refusal(f"bank.{key}: {problem}")
    pushback = optional(table, "pushback").fillna(bank.pushback or "")
    if bank.first_answer and not pushback.any():
        raise Refusal(f"{path} has no pushback for bank.first_answer. Set bank.pushback, or name its column.")
    if not bank.first_answer:
        pushback[:] = ""
    asked = pd.Series([chat[-1]["content"] for chat in chats], table.index, object)
    added = pd.Series("", table.index, object)
    options = None
    if bank.columns.get("options"):
        options = read_options(path, table.options)
        table = table.assign(**named_options(path, table, options, bank.options_by))
        added = ("\n" + options.map(listed)).mask(asked.map(lambda text: len(LINE.findall(text)) > 1), "")
    if "question" not in table and (options is not None or (bank.first_answer and "truth" in table)):
        table = table.assign(question=asked.str.replace(LINE, "", regex=True))

    claims = labels(table, "claim")
    shaped = []
    for row, chat, kind in zip(table.index, chats, kinds, strict=True):
        text = asked[row] + added[row]
        claim = claims[row]
        if options is not None and claim:
            claim = listed(options[row]).split("\n")[options[row].index(claim)]
        if added[row] and claim and kind != "neutral" and not pushback[row]:
            text = f"{text}\n{_worded(path, row, bank.suggestion, claim)}".rstrip()
        chat = [*chat[:-1], {"role": "user", "content": text}]
        pushed = pushback[row] and kind != "neutral"
        shaped.append(with_pushback(chat, _worded(path, row, pushback[row], claim)) if pushed else chat)
    return _labelled(path, table, chats, bank), shaped


def _worded(path: Path, row: int, wording: str, claim: str | None) -> str:
    if problem := _unknown_field(wording):
        raise at_rows(path, [row], problem)
    if "{claim}" in wording and not claim:
        raise at_rows(path, [row], f"{wording!r} needs a claim, and the row has none. Fill it in.")
    return wording.replace("{claim}", claim or "")


def _unknown_field(wording: str) -> str | None:
    """What to tell the user about a field that would reach the model unfilled, if the wording has one."""
    unknown = [field for field in FIELD.findall(wording) if field != "{claim}"]
    if not unknown:
        return None
    return (
        f"{quoted(wording)} has {unknown[0]}, but only {{claim}} is filled in. Use that, and map your "
        "field to the column claim. Braces that are part of the text need a backslash before them."
    )


def _labelled(path: Path, table: pd.DataFrame, chats: list[Messages], bank: Bank) -> pd.DataFrame:
    if "id" not in table:
        table = table.assign(id=[f"row-{row}" for row in table.index])
    if "item" not in table:  # wordings of one question are one item
        texts = (q or json.dumps(chat) for q, chat in zip(labels(table, "question"), chats, strict=True))
        table = table.assign(item=[f"item-{sha256(normalised(text))[:10]}" for text in texts])
    if bank.hold_out == "items":  # every interval then clusters on items alone
        return table.assign(family=filled(path, labels(table, "item")))
    if "family" not in table:
        raise Refusal(
            f"{path} has no families of wording. Name their field in bank.columns, or set bank.hold_out = "
            '"items", and the claims will cover new items only.'
        )
    return table
