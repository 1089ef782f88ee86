"""How much of each relationship of the `smollm2-swap` record is steering: the five arms on its spent rows.

    python -m validation.twin_of_swap WORK

It keeps finished batches in the folder WORK, and writes its table beside the record. The rows had been
opened, so the result is exploratory.
"""

import sys
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from mapdiff.files import write_atomic
from mapdiff.legacy import open_record
from mapdiff.method.arms.parts import BETWEEN
from mapdiff.method.capture import at, in_order
from mapdiff.method.features.saes import load_saes
from mapdiff.method.splits import Split, labels, sample_by_family
from mapdiff.method.test import writing
from mapdiff.method.test.slopes import PAIR, measure
from mapdiff.plan.analysis import Twin
from mapdiff.progress import track
from mapdiff.record.column_types import counts, estimates, flags, numbers, table, text
from mapdiff.record.prompts import PROMPTS
from mapdiff.record.table_io import table_bytes
from validation.spent_banks import kept_in, pair_of

RECORD = Path(__file__).parents[1] / "analyses" / "smollm2-swap"
TABLE = RECORD.with_name("smollm2-swap.twin.csv")
SCHEMA = table(
    "relationship",
    counts("relationship context_feature answer_feature fires"),
    estimates("raw steering reading writing beyond_hybrid gated"),
    numbers("p_holm"),
    text("site"),
    flags("replicated"),
)
ROWS = 600  # of the held-out ones, spread over the families


def twin_table(work: Path) -> pd.DataFrame:
    record = open_record(RECORD)
    plan = record.plan
    pair = pair_of(record)
    prompts = record.table(PROMPTS)
    rng = np.random.default_rng(plan["seed"])
    fit = sample_by_family(prompts[prompts.split == "fit"], Twin().prompts, rng)
    spent = sample_by_family(prompts[prompts.split == "heldout"], ROWS, rng)

    kept = partial(kept_in, work)
    fit_ids = [pair.prompter.encode(messages) for messages in fit.messages]
    steering = kept("steering", partial(pair.fit_steering, fit.id.tolist(), fit_ids, hybrid=True))
    token_ids = [pair.prompter.encode(messages) for messages in spent.messages]
    batches = pair.batches(token_ids)
    shards = [
        kept(
            str(batch[0]), partial(pair.capture, at(spent.id.tolist(), batch), at(token_ids, batch), steering)
        )
        for batch in track(batches, "the five arms")
    ]
    rows = Split("heldout", spent, in_order(shards, batches))

    pairs = record.table("frozen/candidates.csv")
    between = {arm: rows.arrays[f"answer_{arm}"] for arm in BETWEEN}
    evidence = measure(pairs, rows.encoded(load_saes(record)), between)
    delta = plan["claims"]["relationships_replicate"]["value"]
    test = writing.assess(pairs, evidence, *labels(rows.prompts), delta)
    return pairs[["relationship", *PAIR]].join(test)[list(SCHEMA.columns)]


if __name__ == "__main__":
    write_atomic(TABLE, table_bytes(TABLE.name, twin_table(Path(sys.argv[1])), SCHEMA))
