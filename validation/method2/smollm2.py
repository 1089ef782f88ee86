"""The writer slope's precision on the published `smollm2` study's held-out rows and frozen pairs."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
from safetensors.numpy import load_file, save

from mapdiff.engine.study import Study
from mapdiff.files import write_atomic
from mapdiff.maths import swap
from mapdiff.maths.arrays import Array
from mapdiff.maths.features import Encoded
from mapdiff.maths.states import CHECKPOINTS, States
from mapdiff.models.pair import Pair
from mapdiff.rules.interface import PROMPTS
from mapdiff.rules.method1.behavior import labels
from mapdiff.rules.method1.paths import CANDIDATES, RELATIONSHIP_ROWS, RELATIONSHIPS
from mapdiff.rules.method1.relationships import evidence_from
from mapdiff.stages.artifacts import load_saes
from mapdiff.stages.capture import at, in_order
from mapdiff.store.run import Run
from validation.memory import CELLS
from validation.method2.controls import COLUMNS
from validation.planted import row_of

ROOT = Path(__file__).parents[2]
HALF_WIDTH = 0.1


def precision(cache: Path) -> pd.DataFrame:
    """The record has no states, so they are replayed from its answers. The hybrids generate afresh."""
    run, study = Run(ROOT / "analyses/smollm2"), Study(ROOT / "prereg/smollm2")
    pair, delta = study.pair, study.plan.claims.relationships_replicate.value
    assert pair
    pairs, recorded = run.table(CANDIDATES), run.table(RELATIONSHIPS)
    evidence, prompts = evidence_from(run.table(RELATIONSHIP_ROWS), pairs, run.table(PROMPTS))
    answers = run.table("answers/heldout.parquet").set_index(["checkpoint", "id"]).tokens.map(json.loads)
    ids, encoded = prompts.id.tolist(), [pair.prompter.encode(messages) for messages in prompts.messages]
    batches = pair.batches(encoded)
    shards = [cache / f"{number}.safetensors" for number in range(len(batches))]
    for shard, batch in zip(shards, batches, strict=True):
        if not shard.is_file():
            write_atomic(shard, save(_states(pair, at(ids, batch), at(encoded, batch), answers)))
    arrays = in_order([*map(load_file, shards)], batches)
    rows = Encoded(States(*[*(arrays[name] for name in CELLS), *labels(prompts)]), load_saes(run))
    hybrids = swap.Hybrids(*(arrays[f"answer_{name}"] for name in swap.Hybrids._fields))
    test = swap.assess(pairs, evidence | swap.measure(pairs, rows, hybrids), *labels(prompts), delta)
    writer, raw, adjusted = (
        ((table[f"{slope}_high"] - table[f"{slope}_low"]) / 2).median()
        for table, slope in [(test, "writer"), (test, "raw"), (recorded, "adjusted")]
    )
    found = [
        row_of(
            "median half-width of the writer slope",
            f"{writer:.2f} sd",
            f"at most {HALF_WIDTH:.2f} sd",
            writer <= HALF_WIDTH,
            value=writer,
        ),
        row_of("the same of the raw slope", f"{raw:.2f} sd", None, True, value=raw),
        row_of("the same of method 1’s adjusted slope", f"{adjusted:.2f} sd", None, True, value=adjusted),
        row_of("pairs that would replicate", f"{test.replicated.sum()} of {len(test)}", None, True),
    ]
    return pd.DataFrame(found, columns=COLUMNS).assign(control="The pairs and held-out rows of smollm2")


def _states(pair: Pair, ids: list[str], prompts: list[list[int]], answers: pd.Series) -> dict[str, Array]:
    arrays = pair.swapped(ids, prompts)
    for c in CHECKPOINTS:
        prefix = pair.checkpoints[c].prefill(prompts)
        trace = pair.checkpoints[c].replay(prefix, pair.rows(prefix), answers[c][ids].tolist())
        arrays |= {f"context_{c}": trace.context, f"answer_{c}": pair.pool(trace, prefix)[0]}
    return {name: np.ascontiguousarray(array) for name, array in arrays.items()}
