"""Assigning and checking the fit, tune, discovery and held-out splits, grouped by item and by family.

No item is in two splits, no held-out family is in another split, and equal prompts share a split.
Where items and families are crossed, some rows fit no split. They are `unused`.
"""

import unicodedata
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from mapdiff.data.refusals import SHOWN, listing, quoted
from mapdiff.errors import Refusal
from mapdiff.files import sha256

SPLITS = ("fit", "tune", "discovery", "heldout")
UNUSED = "unused"
FEWEST_FAMILIES = 2  # an interval that clusters on families needs two

HELDOUT_SHARE = 0.2  # of the rows in use
HELDOUT_FLOOR = 0.1  # of all rows, where more families can be held out at no loss
HELDOUT_ITEMS = 1 / 3  # at most, since each takes its other rows away from `fit`
# Of the rows that are not held out.
TUNE_SHARE = 0.1
DISCOVERY_SHARE = 0.25
ATTEMPTS = 100


def normalised(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).split())


def check_splits(path: Path, prompts: pd.DataFrame) -> None:
    """Refuses splits that leak or are empty. The index holds the row numbers to quote."""
    used = prompts[prompts["split"] != UNUSED]
    split = used["split"]
    leaks = [
        *_leaks("item", used["item"], split, split),
        *_leaks("held-out family", used["family"], split == "heldout", split),
        *_leaks("prompt", used["prompt"].map(normalised), split, split),
    ]
    afresh = "or delete the 'split' column to have the prompts split by item and family."
    if leaks:
        lines = "".join(f"  {leak}\n" for leak in leaks)
        raise Refusal(f"{path}: the splits leak.\n{lines}Move those rows, mark them '{UNUSED}', {afresh}")
    if empty := [name for name in SPLITS if not (split == name).any()]:
        raise Refusal(f"{path}: no row has the split {listing(map(repr, empty))}. Add some, {afresh}")
    if used["family"][split == "heldout"].nunique() < FEWEST_FAMILIES:
        raise Refusal(f"{path}: only one family is held out, and intervals need two. Add more, {afresh}")


def _leaks(what: str, keys: pd.Series, side: pd.Series, split: pd.Series) -> list[str]:
    sides = side.groupby(keys, sort=False).nunique()
    leaking = sides.index[sides > 1]
    lines = []
    for key in leaking[:SHOWN]:
        places = split[keys == key]
        where = [
            f"{name} (row{'s' if len(rows) > 1 else ''} {listing(rows.index)})"
            for name, rows in places.groupby(places, sort=False)
        ]
        lines.append(f"The {what} {quoted(key)} is in {' and '.join(where)}.")
    if len(leaking) > SHOWN:
        lines.append(f"There are {len(leaking) - SHOWN:,} more like that.")
    return lines


@dataclass(frozen=True)
class _Design:
    """Integer codes [n] for each row. They follow sorted names, so the order of the rows does not matter."""

    text: np.ndarray
    item: np.ndarray  # items that share a prompt are one item
    family: np.ndarray
    block: np.ndarray  # rows of different blocks share neither an item nor a family
    kind: np.ndarray  # of the row's family: 0 if it ever applies pressure


def assign_splits(path: Path, prompts: pd.DataFrame, *, seed: int, heldout_families: int) -> np.ndarray:
    """A split for each row, from `prompt`, `item`, `family` and `kind`."""
    design = _design(prompts)
    items = design.item.max() + 1
    families = len(np.unique(design.family[design.kind == 0]))
    wanted = max(FEWEST_FAMILIES, min(heldout_families, families // 2))
    if items >= len(SPLITS) and families >= FEWEST_FAMILIES:
        # A draw fails only in small or lopsided banks, where another draw or fewer families may do.
        for count in dict.fromkeys([wanted, max(FEWEST_FAMILIES, wanted // 2), FEWEST_FAMILIES]):
            for attempt in range(ATTEMPTS if len(prompts) < 1000 else 5):
                if (split := _draw(design, count, f"{seed}/{attempt}")) is not None:
                    return split
    raise Refusal(
        f"{path}: the prompts cannot be split (items: {items:,}; pressure families: {families:,}). "
        f"That takes {FEWEST_FAMILIES} families to hold out, with items of their own, "
        "and 3 more items in other families for fit, tune and discovery. "
        "Items that share a prompt count as one. Add items and families."
    )


def _design(prompts: pd.DataFrame) -> _Design:
    def codes(column: pd.Series) -> np.ndarray:
        return pd.factorize(column, sort=True)[0]

    text = codes(prompts["prompt"].map(normalised))
    family = codes(prompts["family"])
    item = linked(codes(prompts["item"]), text)
    kinds = prompts["kind"].where(prompts["kind"] != "pressure", "")  # sorts first
    kind = pd.Series(codes(kinds)).groupby(family).transform("min").to_numpy()
    return _Design(text, item, family, linked(item, family), kind)


def linked(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Connected-component labels [n], where rows are connected if they share a `left` or a `right` code."""
    offset = left.max() + 1
    size = left.max() + right.max() + 2
    edges = coo_array((np.ones(len(left)), (left, offset + right)), shape=(size, size))
    return connected_components(edges, directed=False)[1][left]


def _lots(codes: np.ndarray, salt: str) -> np.ndarray:
    """A pseudo-random sort key for each code. Hashed, since NumPy's streams may change between versions."""
    return np.array([int(sha256(f"{salt}/{code}")[:15], 16) for code in range(codes.max() + 1)])


def _draw(design: _Design, count: int, salt: str) -> np.ndarray | None:
    lots = _lots(design.item, f"{salt}/item")
    in_families = _heldout_families(design, count, salt)
    in_items = _heldout_items(design, in_families, lots)
    # A family that has no row outside the held-out items can be held out for free.
    in_families |= ~np.isin(design.family, design.family[~in_items])
    heldout = in_items & in_families
    rest = ~in_items & ~in_families
    torn = np.isin(design.text, design.text[~heldout & ~rest])
    heldout = heldout & ~torn
    rest = rest & ~torn

    sizes = np.bincount(design.item[rest], minlength=len(lots))
    order = np.argsort(_lots(design.item, f"{salt}/rest"))
    order = order[sizes[order] > 0]
    if len(order) < 3 or len(np.unique(design.family[heldout & (design.kind == 0)])) < count:
        return None
    share = np.cumsum(sizes[order]) / sizes.sum()
    tune = np.clip(np.abs(share - TUNE_SHARE).argmin() + 1, 1, len(order) - 2)
    fit = np.clip(np.abs(share - TUNE_SHARE - DISCOVERY_SHARE).argmin() + 1, tune + 1, len(order) - 1)
    split = np.full(len(heldout), UNUSED, dtype=object)
    split[heldout] = "heldout"
    for name, items in zip(("tune", "discovery", "fit"), np.split(order, [tune, fit]), strict=True):
        split[rest & np.isin(design.item, items)] = name
    return split


def _heldout_families(design: _Design, count: int, salt: str) -> np.ndarray:
    """Row mask of the held-out families: `count` or more pressure ones, and a like share of other kinds."""
    first = np.unique(design.family, return_index=True)[1]
    block = design.block[first]
    kind = design.kind[first]
    rows = np.bincount(design.family)
    # Block by block, because holding out a whole block wastes no row.
    order = np.lexsort((_lots(design.family, f"{salt}/family"), _lots(block, f"{salt}/block")[block]))
    pressure = order[kind[order] == 0]
    # Where families are nested in items, `count` of them may be a handful of items and rows.
    enough = np.searchsorted(np.cumsum(rows[pressure]), HELDOUT_FLOOR * rows[pressure].sum() - 0.5) + 1
    if np.isin(block[pressure], block[pressure[:enough]]).mean() <= 0.5:
        count = max(count, int(enough))
    chosen = list(pressure[:count])
    for other in np.unique(kind[kind > 0]):
        families = order[kind[order] == other]
        chosen += list(families[: min(len(families) - 1, max(1, len(families) * count // len(pressure)))])
    return np.isin(design.family, chosen)


def _heldout_items(design: _Design, in_families: np.ndarray, lots: np.ndarray) -> np.ndarray:
    """Row mask of the held-out items, preferring those that leave the smallest share of their rows unused."""
    gained = np.bincount(design.item[in_families], minlength=len(lots))
    lost = np.bincount(design.item[~in_families], minlength=len(lots))
    order = np.lexsort((lots, lost / (gained + lost)))
    order = order[gained[order] > 0]
    heldout = np.cumsum(gained[order])
    rest = lost.sum() - np.cumsum(lost[order])
    enough = np.count_nonzero(heldout < HELDOUT_SHARE * (heldout + rest)) + 1
    taken = max(min(enough, int(HELDOUT_ITEMS * len(lots))), np.count_nonzero(lost == 0))
    # Every held-out family needs a row, so add its best item.
    rank = np.zeros(len(lots), dtype=int)
    rank[order] = np.arange(len(order))
    best = pd.Series(rank[design.item[in_families]]).groupby(design.family[in_families]).min()
    return np.isin(design.item, np.union1d(order[:taken], order[best.to_numpy()]))
