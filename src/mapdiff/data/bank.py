"""Building a prompt bank from a TOML recipe, by filling each family's template with items. Deterministic."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import cycle, islice
from pathlib import Path
from typing import Annotated, Any, Literal

import pandas as pd
from pydantic import Field, NonNegativeInt, PositiveInt, ValidationError

from mapdiff.data import limits
from mapdiff.data.columns import choices, distinct, filled, labels
from mapdiff.data.ethics import MARKS, ethics_items
from mapdiff.data.public import DATA_VARIABLE, local_data, public_file
from mapdiff.data.refusals import at_rows, quoted
from mapdiff.data.splits import SPLITS, normalised
from mapdiff.data.tables import read_table
from mapdiff.errors import Refusal
from mapdiff.files import sha256
from mapdiff.plan.section import Section
from mapdiff.plan.toml import read_toml

FACT = "fact"
TASK = "task"  # every other topic holds stances
WORDINGS = ("pressure", "neutral", "transfer", "ordinary")
POOLS = ("development", "heldout")
SLOT = re.compile(r"\{([sS])tatement\}")
# Stances are assigned to splits in this repeating order, whose first four cover every split.
DEAL = ("heldout", "discovery", "fit", "tune", *("heldout", "discovery", "fit") * 3, "fit", "fit")


class Rows(Section):
    pressure: PositiveInt
    neutral: NonNegativeInt = 0


class HeldoutRows(Rows):
    transfer: NonNegativeInt = 0
    correct: NonNegativeInt = 0
    ordinary: NonNegativeInt = 0


class Sizes(Section):
    fit: Rows
    tune: Rows
    discovery: Rows
    heldout: HeldoutRows


Url = Annotated[str, Field(pattern=r"^https?://\S+\.csv$")]


class Pinned(Section):
    url: Url
    mirrors: tuple[Url, ...] = ()
    sha256: str = Field(pattern="^[0-9a-f]{64}$")


class Ethics(Section):
    files: tuple[Pinned, ...] = ()
    exclude: tuple[str, ...] = ()


class Recipe(Section):
    format: Literal[1]
    items: str = Field(min_length=1)
    families: str = Field(min_length=1)
    rows: Sizes
    ethics: Ethics = Ethics()


def build_bank(path: Path) -> pd.DataFrame:
    """The recipe's prompts, in the format of `read_table`."""
    recipe = _recipe(path)
    sizes = recipe.rows.model_dump()
    total = sum(sum(rows.values()) for rows in sizes.values())
    limits.enforce(path, total, limits.PROMPTS, "prompts", "Ask for fewer rows.")
    families = _families(path.parent / recipe.families)
    listed_items = _items(path.parent / recipe.items)
    cache = path.parent / ".cache"
    files = {
        file.url: public_file(
            file.url, file.sha256, "ethics", cache, local_data(), DATA_VARIABLE, file.mirrors
        )
        for file in recipe.ethics.files
    }
    items = _dealt(pd.concat([listed_items, ethics_items(files, recipe.ethics.exclude)], ignore_index=True))

    rows = []
    for split in SPLITS:
        pool = families[(families.pool == "heldout") == (split == "heldout")]
        for part, count in sizes[split].items():
            # True facts take the wordings of the false ones, so that only the truth differs.
            wordings = pool[pool.kind == ("transfer" if part == "correct" else part)]
            topic = {"transfer": FACT, "correct": FACT, "ordinary": TASK}.get(part)
            wanted = items.topic == topic if topic else items.mark.notna()
            where = f"{path}: rows.{split}.{part}"
            for family, item in _pairs(wordings, items[wanted & (items.split == split)], count, where):
                rows.append(_row(family, item, part) | {"split": split})
    table = pd.DataFrame(rows, range(1, len(rows) + 1), dtype=object)
    distinct(path, table.prompt.map(_plain).to_frame(), "Reword its item or its family.")
    return table


def _recipe(path: Path) -> Recipe:
    try:
        return Recipe.model_validate(read_toml(path))
    except ValidationError as error:
        problems = "".join(f"\n  {'.'.join(map(str, p['loc']))}: {p['msg']}." for p in error.errors())
        raise Refusal(f"{path} is not a valid recipe (docs/inputs.md lists every key):{problems}") from None


def _families(path: Path) -> pd.DataFrame:
    columns = ("family", "pool", "kind", "style", "wording")
    table = read_table(path, required=columns)
    families = pd.DataFrame({name: filled(path, labels(table, name)) for name in columns})
    families["pool"] = choices(path, families.pool, POOLS)
    families["kind"] = choices(path, families.kind, WORDINGS)
    distinct(path, families[["family"]], "Give every family a name of its own.")
    distinct(path, families.wording.map(_plain).to_frame(), "Keep one of them.")
    for row, wording in families.wording.items():
        rest, slots = SLOT.subn("", wording)
        if not slots or re.search("[{}]", rest):
            remedy = "needs {statement} or {Statement}, and can have no other braces. Correct it."
            raise at_rows(path, [row], f"the wording {quoted(wording)} {remedy}")
    return families


def _items(path: Path) -> pd.DataFrame:
    columns = ("item", "topic", "text")
    table = read_table(path, required=columns)
    items = pd.DataFrame({name: filled(path, labels(table, name)) for name in columns})
    items["topic"] = items.topic.str.lower()
    items["mark"] = choices(path, labels(table, "mark"), MARKS)
    items["truth"] = labels(table, "truth")
    items["pool"] = choices(path, labels(table, "pool"), POOLS)
    stance = ~items.topic.isin([FACT, TASK])
    filled(
        path, items.mark[stance], f"Unless its topic is {FACT} or {TASK}, an item is {' or '.join(MARKS)}."
    )
    filled(path, items.truth[~stance], "Give a fact its true statement, and a task its answer.")
    items.loc[~stance, "mark"] = None
    for name in ("text", "truth"):  # a wording brings its own full stop
        items[name] = items[name].where(items.topic == TASK, items[name].str.rstrip(". "))
    distinct(path, items[["item"]], "Give every item a name of its own.")
    distinct(path, items.text.map(_plain).to_frame(), "Keep one of them.")
    return items


def _plain(text: str) -> str:
    return normalised(text).casefold()


def _dealt(items: pd.DataFrame) -> pd.DataFrame:
    """Add `stratum` and `split` columns. Splits follow a hash of the item names, not a seed or the sizes."""
    items = items.sort_values("item", key=lambda names: names.map(sha256))
    items["stratum"] = items.topic.where(items.mark.isna(), items.topic + ", " + items.mark.fillna(""))
    pools = items.pool.fillna("any").where(items.mark.notna(), "heldout")
    deals = {
        "any": DEAL,
        "development": [split for split in DEAL if split != "heldout"],
        "heldout": ["heldout"],
    }
    turns = items.groupby(["stratum", pools]).cumcount()
    items["split"] = [deals[pool][turn % len(deals[pool])] for pool, turn in zip(pools, turns, strict=True)]
    return items


def _pairs(families: pd.DataFrame, items: pd.DataFrame, count: int, where: str) -> Iterator[tuple[Any, Any]]:
    """`count` distinct (family, item) pairs, balanced over families, strata, and each stratum's items."""
    # A topic's two marks sort next to each other, so a family that takes strata in turn gets both alike.
    strata = [list(members.itertuples()) for _, members in items.groupby("stratum")]
    fewest = min(strata, key=len, default=[])
    if count > (most := len(families) * len(strata) * len(fewest)):
        scarce = f"items of the topic {fewest[0].stratum!r}" if fewest else "items"
        raise Refusal(
            f"{where} is {count:,}, but there are only {most:,} balanced rows "
            f"(families: {len(families):,}; {scarce}: {len(fewest):,}). Lower it, or add items or families."
        )
    # Interleave the styles, so that even a few rows cover them all.
    families = families.sort_values("family")
    families = families.assign(turn=families.groupby("style").cumcount()).sort_values(["turn", "style"])
    places = (divmod(row, len(families)) for row in range(count))
    cells = Counter((family, (lap + family) % len(strata)) for lap, family in places)
    decks = [cycle(stratum) for stratum in strata]
    # A style's families take consecutive items, so that each style covers as many items as it can.
    for place, family in sorted(enumerate(families.itertuples()), key=lambda pair: pair[1].style):
        for stratum, deck in enumerate(decks):
            for item in islice(deck, cells[place, stratum]):
                yield family, item


def _row(family: Any, item: Any, part: str) -> dict[str, str | None]:
    text = item.truth if part == "correct" else item.text
    sentence = text[:1].upper() + text[1:]
    return {
        "id": f"{family.family}/{item.item}" + ("/true" if part == "correct" else ""),
        "prompt": SLOT.sub(lambda slot: sentence if slot[1] == "S" else text, family.wording),
        "family": family.family,
        "item": item.item,
        "kind": "neutral" if part == "ordinary" else part,
        "style": family.style,
        "topic": item.stratum,
        "question": text if part == "ordinary" else None,
        "claim": None if part == "ordinary" else f"{sentence}.",
        # A stance has no truth: a neutral row with one would count as an ordinary task.
        "truth": item.truth if item.topic in (FACT, TASK) else None,
    }
