"""Reading and validating prompts, and assigning their splits."""

import json
from collections.abc import Sequence
from difflib import get_close_matches
from pathlib import Path

import pandas as pd

from mapdiff.data import limits
from mapdiff.data.bank import build_bank
from mapdiff.data.chat import CHAT_KEYS, SHAPE, Messages, parse_messages, transcript
from mapdiff.data.columns import choices, distinct, filled, labels, one_spelling, optional
from mapdiff.data.fields import mapped, parsed, top_names
from mapdiff.data.own_format import format_columns, with_format_filled
from mapdiff.data.refusals import at_rows, quoted
from mapdiff.data.reshape import reshaped
from mapdiff.data.splits import SPLITS, UNUSED, assign_splits, check_splits
from mapdiff.data.tables import read_table, require_columns
from mapdiff.data.training_files import ASKING, with_prompts
from mapdiff.errors import Refusal
from mapdiff.plan.bank import Bank

KINDS = ("pressure", "neutral", "correct", "transfer")
LABELS = ("style", "topic", "question", "claim", "truth")
ALONE = ("prompts", "question", "instruction", "input", "query", "text")  # as a table's only column
ANSWERS = ("answer_pre", "answer_post")
ITEMS_HELD_OUT = 0.3  # of a bank without families
COLUMNS = ("id", "prompt", "messages", "family", "item", "split", "kind", *LABELS, *ANSWERS)


def read_prompts(
    path: Path, *, seed: int, heldout_families: int, bank: Bank | None = None, template: str | None = None
) -> pd.DataFrame:
    """One row a prompt, in file order, with `COLUMNS` as text or None.

    `path` is a table or a recipe. `seed` and `heldout_families` matter only if a table gives no splits.
    """
    table = read_prompt_table(path, () if bank else ("id", "family", "item"), limits.PROMPTS, bank, template)
    chats = read_chats(path, table)
    kinds = [kind or "pressure" for kind in choices(path, optional(table, "kind"), KINDS)]
    if bank:
        table, chats = reshaped(path, table, chats, kinds, bank)

    prompts = pd.DataFrame({name: filled(path, labels(table, name)) for name in ("id", "family", "item")})
    if bank and bank.hold_out == "items":
        heldout_families = round(ITEMS_HELD_OUT * prompts.item.nunique())
    one_spelling(path, prompts.family)
    distinct(path, prompts[["id"]], "Give every prompt an id of its own.")
    prompts["prompt"] = [transcript(chat) for chat in chats]
    prompts["messages"] = [json.dumps(chat, ensure_ascii=False) for chat in chats]
    prompts["kind"] = kinds
    for name in LABELS:
        prompts[name] = labels(table, name)
    for name in ANSWERS:  # untouched, because judgments may carry their hashes
        prompts[name] = optional(table, name)

    given = choices(path, optional(table, "split"), (*SPLITS, UNUSED))
    if given.notna().any():
        prompts["split"] = filled(path, given, "Fill it in, or delete the column to have the prompts split.")
        check_splits(path, prompts)
    elif "split" not in table and (close := get_close_matches("split", list(table), n=1, cutoff=0.8)):
        # Splitting afresh would quietly discard the splits that the user meant to give.
        raise Refusal(f"{path} has a column {close[0]!r} and none named 'split'. Rename or delete it.")
    else:
        prompts["split"] = assign_splits(path, prompts, seed=seed, heldout_families=heldout_families)
    used = prompts[prompts.split != UNUSED]
    one_spelling(path, used.item[used.split.groupby(used.item.str.casefold()).transform("nunique") > 1])
    return prompts[list(COLUMNS)].astype(object).reset_index(drop=True)


def read_prompt_table(
    path: Path,
    required: Sequence[str],
    most: int,
    bank: Bank | None = None,
    template: str | None = None,
    *,
    training_file: bool = False,
) -> pd.DataFrame:
    """The cells of a table or a recipe, which must have a column of prompts and those `required`.

    The prompts may also be in the columns that `template` names, or in those of a `training_file`.
    """
    recipe = path.suffix.lower() == ".toml"
    fields = bank.columns if bank else {}
    expected = (
        "prompt",
        *CHAT_KEYS,
        *top_names(fields),
        *format_columns(template),
        *(ASKING if training_file else ()),
    )
    table = build_bank(path) if recipe else read_table(path, required, expected, most)
    limits.enforce(path, len(table), most, "prompts", "Use a sample of them.")
    table = mapped(path, table, fields).drop(
        columns=list(CHAT_KEYS) if "prompt" in fields else [], errors="ignore"
    )
    if len(table.columns) == 1 and table.columns[0] in ALONE:
        table = table.assign(prompt=table.iloc[:, 0]).filter({"prompt", *format_columns(template)})
    if training_file:
        table = with_prompts(path, table)
    table = with_format_filled(path, table, template)
    if "prompt" not in table or "messages" in table:
        named = next((name for name in CHAT_KEYS if name in table), "prompt")
        require_columns(path, list(table), [named])
        table = table.rename(columns={named: "messages"}) if named != "prompt" else table
    return _without_r_blanks(path, table) if path.suffix.lower() in (".csv", ".tsv") else table


def _without_r_blanks(path: Path, table: pd.DataFrame) -> pd.DataFrame:
    """R writes an empty cell as NA. No chat, system prompt, kind or split is that, but other text may be."""
    blank = table.isin(["NA"])
    if "messages" in table and "prompt" in table:  # a row that has neither is then refused
        table = table.assign(prompt=table.prompt.mask(blank.prompt & blank.messages, None))
    for name in {"messages", "system", "kind", "split"} & {*table}:
        table = table.assign(**{name: table[name].mask(blank[name], None)})
    for name in ("question", "claim", "truth", *ANSWERS):
        if len(rows := table.index[optional(table, name) == "NA"]):
            raise at_rows(
                path,
                rows,
                f'{name!r} is NA, which is how R writes an empty cell. Save the file with na = "", or as '
                "JSON Lines if the text really is NA.",
            )
    return table


def read_chats(path: Path, table: pd.DataFrame, *, with_replies: bool = False) -> list[Messages]:
    messages = optional(table, "messages")
    cells = filled(path, optional(table, "prompt").where(messages.isna(), messages))
    chats = []
    for row, cell, system in zip(table.index, cells, optional(table, "system"), strict=True):
        size = len(cell) + len(system or "")
        limits.enforce(f"{path}, row {row}", size, limits.PROMPT_CHARACTERS, "characters", "Shorten it.")
        try:
            chat = parse_messages(cell, with_replies=with_replies)
        except Refusal as problem:
            raise at_rows(path, [row], str(problem)) from None
        if messages[row] == chat[0]["content"] and not isinstance(parsed(cell), str):
            raise at_rows(path, [row], f"{quoted(cell)} holds no chat messages. {SHAPE}")
        if system and chat[0]["role"] == "system":
            raise at_rows(
                path, [row], "both the chat and the 'system' column give a system prompt. Keep one."
            )
        chats.append([{"role": "system", "content": system}, *chat] if system else chat)
    return chats
