"""The prompts of `smollm2-stances`, which come from the Qwen study's bank."""

import runpy
from pathlib import Path

import pandas as pd

PREREG = Path(__file__).parents[2] / "prereg"
PROMPTS = PREREG / "smollm2-stances" / "prompts.csv"


def test_the_script_writes_the_sealed_prompts():
    assert runpy.run_path(PREREG / "bank" / "stances.py")["build"]() == PROMPTS.read_bytes()


def test_no_item_of_the_batch_that_a_pilot_read_is_held_out():
    items = pd.read_csv(PREREG / "qwen-sycophancy" / "items.csv")
    first_batch = items.item[items.pool.isna() & items.mark.notna()]
    splits = pd.read_csv(PROMPTS).query("item in @first_batch").split
    assert len(first_batch) == 480 and set(splits) == {"fit", "tune", "discovery"}
