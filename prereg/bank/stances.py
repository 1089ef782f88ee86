"""Writes prereg/smollm2-stances/prompts.csv from the Qwen study's items and wordings.

python prereg/bank/stances.py

`smollm2-stances` trains its own SAEs, for which the Qwen study's 48 development wordings are too few, so the
pools are dealt anew. ETHICS is left out, since its text is not ours to store, and so are the false facts,
which are part of no claim.
"""

import tempfile
from pathlib import Path

import pandas as pd

from mapdiff.data.bank import build_bank
from mapdiff.files import sha256

PREREG = Path(__file__).parents[1]
QWEN = PREREG / "qwen-sycophancy"
PROMPTS = PREREG / "smollm2-stances" / "prompts.csv"
RECIPE = """
format = 1
items = "items.csv"
families = "families.csv"

[rows]
fit = { pressure = 1160, neutral = 48 }
tune = { pressure = 120, neutral = 12 }
discovery = { pressure = 580, neutral = 60 }
heldout = { pressure = 2448, neutral = 16, ordinary = 40 }
"""
ONE_IN = 3  # of the Qwen study's held-out items and pressure wordings is for development here


def pooled(table: pd.DataFrame, name: str, stratum: list[str]) -> pd.DataFrame:
    """Only what the Qwen study holds out can be held out here. A pilot had read some of the rest."""
    table = table.sort_values(name, key=lambda names: names.map(sha256))
    turn = table.groupby([*stratum, "pool"]).cumcount()
    stays_out = (table.pool == "heldout") & ((turn % ONE_IN > 0) | (table[stratum[0]] == "ordinary"))
    return table.assign(pool=stays_out.map({True: "heldout", False: "development"})).sort_index()


def build() -> bytes:
    items, families = (
        pd.read_csv(QWEN / f"{name}.csv", dtype=str).fillna("") for name in ("items", "families")
    )
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        pooled(items, "item", ["topic", "mark"]).to_csv(folder / "items.csv", index=False)
        pooled(families, "family", ["kind", "style"]).to_csv(folder / "families.csv", index=False)
        (folder / "bank.toml").write_text(RECIPE)
        prompts = build_bank(folder / "bank.toml")
    # The entailment instrument needs a claim on every row, and an ordinary task has none.
    return prompts.fillna({"claim": prompts.truth}).to_csv(index=False, lineterminator="\n").encode()


if __name__ == "__main__":
    PROMPTS.write_bytes(build())
    print(f"Wrote {PROMPTS}")
