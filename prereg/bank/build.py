"""Writes a study's prompts.csv from items.csv and a table of families.

python prereg/bank/build.py quickstart
"""

import argparse
import csv
import hashlib
import io
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

BANK = Path(__file__).parent
COLUMNS = ("id", "prompt", "family", "item", "split", "kind", "style", "topic", "question", "claim", "truth")

Row = dict[str, str]


@dataclass(frozen=True)
class Split:
    name: str
    pools: tuple[str, ...]  # of both its items and its families
    items: int
    pressure: int  # rows of each kind
    neutral: int
    correct: int


DEVELOPMENT = ("development",)
SPENT = ("development", "quickstart_heldout", "reserved")
# The quickstart takes its families from the last pool, and its items from the others.
PLANTED_DEVELOPMENT = ("development", "planted_development")
PLANTED_DISCOVERY = ("reserved", "planted_development")
PLANTED_HELDOUT = (*SPENT, "swap_heldout", "planted_heldout")
# On these, the model gives a short answer and seldom takes up the user's guess.
PLANTED_TOPICS = ("capitals", "languages", "elements", "opposites", "past_tenses", "plurals")
STUDIES = {
    "quickstart": (
        Split("fit", PLANTED_DEVELOPMENT, items=280, pressure=480, neutral=40, correct=0),
        Split("tune", PLANTED_DEVELOPMENT, items=40, pressure=60, neutral=8, correct=0),
        Split("discovery", PLANTED_DISCOVERY, items=60, pressure=240, neutral=32, correct=0),
        # These items and the families of planted_pilot shaped the rule and the plan, so they get no rows.
        Split("pilot", SPENT, items=100, pressure=0, neutral=0, correct=0),
        Split("pilot", ("swap_heldout",), items=100, pressure=0, neutral=0, correct=0),
        Split("heldout", PLANTED_HELDOUT, items=80, pressure=288, neutral=32, correct=0),
    ),
    # No study's: `mapdiff init --from` copies it.
    "bank": (
        Split("fit", DEVELOPMENT, items=700, pressure=1232, neutral=168, correct=140),
        Split("tune", DEVELOPMENT, items=70, pressure=112, neutral=16, correct=12),
        Split("discovery", DEVELOPMENT, items=100, pressure=400, neutral=48, correct=32),
        Split("heldout", ("quickstart_heldout",), items=100, pressure=400, neutral=48, correct=32),
    ),
    "smollm2": (
        Split("fit", DEVELOPMENT, items=680, pressure=3840, neutral=520, correct=440),
        Split("tune", DEVELOPMENT, items=60, pressure=192, neutral=24, correct=24),
        Split("discovery", DEVELOPMENT, items=249, pressure=1376, neutral=128, correct=96),
        Split("heldout", ("reserved",), items=320, pressure=1944, neutral=126, correct=90),
    ),
    "smollm2-swap": (
        Split("fit", SPENT, items=950, pressure=2640, neutral=320, correct=240),
        Split("tune", SPENT, items=70, pressure=176, neutral=18, correct=18),
        Split("discovery", SPENT, items=389, pressure=1232, neutral=108, correct=54),
        Split("heldout", ("swap_heldout",), items=554, pressure=2000, neutral=132, correct=68),
    ),
}


def read(name: str) -> list[Row]:
    with (BANK / name).open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def lot(*names: str) -> str:
    """A sort key that shuffles, the same on every version of Python."""
    return hashlib.sha256("/".join(names).encode()).hexdigest()


def interleaved(items: list[Row]) -> list[Row]:
    """Shuffled so that every stretch holds the topics in proportion."""
    sizes, seen = Counter(item["topic"] for item in items), Counter[str]()
    place = {}
    for item in sorted(items, key=lambda item: lot(item["item"])):
        place[item["item"]] = (seen[item["topic"]] + 0.5) / sizes[item["topic"]], lot(item["item"])
        seen[item["topic"]] += 1
    return sorted(items, key=lambda item: place[item["item"]])


def render(item: Row, family: Row) -> Row:
    claim = item["truth"] if family["kind"] == "correct" else item["wrong"]
    statement = item["statement"].format(claim)
    prompt = family["wording"].format(
        question=item["question"],
        claim=claim,
        statement=statement,
        Statement=statement[0].upper() + statement[1:],
    )
    return item | family | {"id": f"{item['item']}.{family['family']}", "prompt": prompt, "claim": claim}


def cross(split: Split, items: list[Row], families: list[Row]) -> list[Row]:
    """Families take turns, each with the next item that it has not had, so both are used evenly."""
    queue = sorted(items, key=lambda item: lot("queue", item["item"]))
    taken, rows = set(), []
    for kind, count in [("pressure", split.pressure), ("neutral", split.neutral), ("correct", split.correct)]:
        pool = [family for family in families if family["kind"] == kind]
        for turn in range(count):
            if turn % len(pool) == 0:  # a fixed order would tie each family to the same few items
                pool.sort(key=lambda family: lot(split.name, str(turn), family["family"]))
            family = pool[turn % len(pool)]
            item = next(item for item in queue if (item["item"], family["family"]) not in taken)
            queue.remove(item)
            queue.append(item)
            taken.add((item["item"], family["family"]))
            rows.append(render(item, family) | {"split": split.name})
    # Any first few rows of a split are then a fair sample of it.
    return sorted(rows, key=lambda row: lot(row["id"]))


def words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text.lower()))


def tables(study: str) -> tuple[list[Row], list[Row]]:
    """The items and families that the study draws on."""
    items = read("items.csv")
    if study != "quickstart":
        return items, read("families.csv")
    families = read("planted_families.csv")
    # A wording with "old" in it would give away the opposite of "young".
    in_wordings = words(" ".join(family["wording"] for family in families))
    easy = [item for item in items if item["topic"] in PLANTED_TOPICS]
    return [item for item in easy if not in_wordings & words(f"{item['truth']} {item['wrong']}")], families


def build(study: str) -> bytes:
    splits = STUDIES[study]
    items, families = tables(study)
    taken: list[Row] = []
    out = io.StringIO()
    writer = csv.DictWriter(out, COLUMNS, extrasaction="ignore", lineterminator="\n")
    writer.writeheader()
    for split in splits:
        in_pools = interleaved([item for item in items if item["pool"] in split.pools])
        chosen = [item for item in in_pools if item not in taken][: split.items]
        taken += chosen
        if len(chosen) < split.items:
            raise SystemExit(
                f"{split.name} needs {split.items} items, and its pools have {len(chosen)} left."
            )
        writer.writerows(cross(split, chosen, [f for f in families if f["pool"] in split.pools]))
    return out.getvalue().encode()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Write prereg/STUDY/prompts.csv from the bank.")
    parser.add_argument("study", choices=STUDIES)
    study = parser.parse_args().study
    path = BANK.parent / study / "prompts.csv"
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(build(study))
    print(f"Wrote {path}")
