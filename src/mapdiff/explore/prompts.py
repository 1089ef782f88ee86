"""The prompts of an exploration, and their split into a search half and a test half."""

import json
from pathlib import Path

import pandas as pd

from mapdiff.data import limits
from mapdiff.data.chat import transcript
from mapdiff.data.columns import labels
from mapdiff.data.own_format import with_format_filled
from mapdiff.data.prompts import read_chats, read_prompt_table
from mapdiff.data.splits import UNUSED, normalised
from mapdiff.data.tables import SUFFIXES, read_lines
from mapdiff.errors import Refusal
from mapdiff.files import digest, sha256
from mapdiff.progress import console

SHIPPED = Path(__file__).with_name("prompts.csv")
LABELS = ("topic", "task", "persona", "tone", "kind", "style", "family")
PROBING = ("claim", "truth", "question", "kind")  # the columns by which behaviors are scored
FEWEST = 16


def read_rows(path: Path, template: str | None = None) -> pd.DataFrame:
    """One row for each distinct prompt that is not held out. A training file's replies are left out.

    A prompt with no item is an item by itself. `named_items` has those that the file gave it, one a line.
    """
    return _rows(path, template)[0]


def _rows(path: Path, template: str | None) -> tuple[pd.DataFrame, bool]:
    """Also whether any were held out."""
    table = read_cells(path, template)
    prompts = described(path, table)
    wordings = prompts.prompt.map(normalised)
    withheld = _withheld(table, wordings)
    return prompts[~withheld & ~wordings.mask(withheld).duplicated()].reset_index(drop=True), withheld.any()


def described(path: Path, table: pd.DataFrame) -> pd.DataFrame:
    """Every row of a table from `read_cells`."""
    chats = read_chats(path, table, with_replies=True)
    texts = pd.Series([transcript(chat) for chat in chats], table.index, object)
    wordings = texts.map(normalised)
    items = labels(table, "item")
    return pd.DataFrame(
        {
            "id": [f"row {number}" for number in table.index],
            "prompt": texts,
            "messages": [json.dumps(chat, ensure_ascii=False) for chat in chats],
            "item": [item or wording for item, wording in zip(items, wordings, strict=True)],
            "labels": _label_lines(table),
            "named_items": items.groupby(wordings).transform(_distinct_lines),
            **{name: labels(table, name) for name in PROBING},
        }
    )


def read_cells(path: Path, template: str | None, most: int = limits.EXPLORED_PROMPTS) -> pd.DataFrame:
    """A table, a recipe, or text with one prompt a line."""
    if path.suffix.lower() in (*SUFFIXES, ".toml", ".xlsx", ".xls"):
        return read_prompt_table(path, (), most, template=template, training_file=True)
    lines = read_lines(path, "prompt")
    limits.enforce(path, len(lines), most, "prompts", "Use a sample of them.")
    return with_format_filled(path, lines, template)


def read_prompts(path: Path, template: str | None = None) -> pd.DataFrame:
    """`read_rows`, each with its `half`. Prompts of one `item` fall in the same half."""
    prompts, some_held_out = _rows(path, template)
    ordered_items = sorted(set(prompts.item), key=sha256)
    if len(ordered_items) < FEWEST:
        unit = "distinct prompts" if len(ordered_items) == len(prompts) else "items"
        qualifier = " that are not held out" if some_held_out else ""
        raise Refusal(
            f"{path} has {len(ordered_items)} {unit}{qualifier}. An exploration needs {FEWEST}, and several "
            "hundred to find much. Add some, or leave out --prompts to use those that ship with mapdiff."
        )
    return prompts.assign(half=prompts.item.isin(ordered_items[::2]).map({True: "search", False: "test"}))


def prompts_hash(prompts: pd.DataFrame) -> str:
    return digest(prompts[["id", "prompt", "messages", "item", "labels", "half"]].to_numpy().tolist())


def _label_lines(table: pd.DataFrame) -> list[str]:
    """Each row's labels, as lines of `name: value`."""
    lines: list[list[str]] = [[] for _ in table.index]
    for name in LABELS:
        for row, cell in enumerate(labels(table, name)):
            if cell not in (None, "NA"):
                lines[row].append(f"{name}: {cell.casefold()}")
    return ["\n".join(row) for row in lines]


def _distinct_lines(names: pd.Series) -> str:
    return "\n".join(sorted(set(names.dropna())))


def _splits(table: pd.DataFrame) -> pd.Series:
    return labels(table, "split").fillna("").str.lower().str.replace(r"[\s_-]", "", regex=True)


def is_held_out(table: pd.DataFrame) -> pd.Series:
    return _splits(table) == "heldout"


def _withheld(table: pd.DataFrame, wordings: pd.Series) -> pd.Series:
    """The held-out rows, and those that would give a held-out prompt, item or family away."""
    heldout = is_held_out(table)

    def shares(keys: pd.Series) -> pd.Series:
        return keys.isin(keys[heldout].dropna())

    unused_in_family = (_splits(table) == UNUSED) & shares(labels(table, "family"))
    withheld = shares(wordings) | shares(labels(table, "item")) | unused_in_family
    if heldout.any():
        related = withheld.sum() - heldout.sum()
        also = f", and {related:,} that share a prompt, item or family with them" if related else ""
        console.print(f"Left out {heldout.sum():,} held-out rows{also}, so that a study can still use them.")
    return withheld
