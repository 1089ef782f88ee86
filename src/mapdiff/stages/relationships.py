"""The held-out test of the frozen relationships, and its negative control."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from mapdiff.engine.stage_run import StageRun
from mapdiff.maths.arrays import Array
from mapdiff.maths.coverage import blind_spots, coverage
from mapdiff.maths.discovery import choose
from mapdiff.maths.features import Encoded
from mapdiff.maths.maps import fit_maps
from mapdiff.maths.relationships import Evidence, assess, describe, measure, slopes
from mapdiff.maths.sae_fitness import TOP_EXAMPLES
from mapdiff.maths.shared_map import SharedMap
from mapdiff.maths.states import CHECKPOINTS
from mapdiff.progress import track
from mapdiff.rules.method1 import paths
from mapdiff.rules.method1.relationships import evidence_table, tested
from mapdiff.stages.artifacts import Split, load_maps, load_saes, load_split
from mapdiff.stages.discovery import shortlist


def relationships(run: StageRun) -> None:
    by_row, described = measure_heldout(run, {})
    run.write_table(
        paths.RELATIONSHIPS, tested(run, run.plan, by_row, load_split(run, "heldout").prompts).join(described)
    )


def measure_heldout(run: StageRun, more: Evidence) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Store the per-row values, coverage and examples. Returns those values, and descriptive figures."""
    pairs, maps, saes = run.table(paths.CANDIDATES), load_maps(run), load_saes(run)
    fit, heldout = load_split(run, "fit"), load_split(run, "heldout")
    rows = heldout.encoded(saes)
    evidence = measure(pairs, fit.shared, fit.encoded(saes), rows) | more
    run.write_table(paths.RELATIONSHIP_ROWS, by_row := evidence_table(evidence, pairs, heldout.prompts))
    shares = coverage(pairs, maps, rows) | blind_spots(maps, rows)
    run.write_table(paths.COVERAGE, pd.DataFrame({"part": list(shares), "share": list(shares.values())}))
    run.write_table("rows/examples.parquet", pd.DataFrame(_examples(pairs, rows, heldout.prompts)))
    return by_row, describe(pairs, rows, maps, evidence).join(_on_first_tokens(pairs, heldout, rows))


def _on_first_tokens(pairs: pd.DataFrame, heldout: Split, rows: Encoded) -> pd.DataFrame:
    """The raw slope on the mean of the first few tokens, which the checkpoints' lengths cannot affect."""
    found = []
    if "first_tokens_pre" in heldout.arrays:
        first = Encoded(heldout.with_answers("first_tokens"), rows.saes)
        x = first.context.mean(pairs.context_feature.to_numpy()) / pairs.context_sd.to_numpy()
        y = first.states.answer_change @ rows.saes.answer.encoder[pairs.answer_feature.to_numpy()].T
        y = y / pairs.answer_sd.to_numpy()
        found = [slope.columns("first_tokens") for slope in slopes(first.states.clusters, x, y)]
    columns = ["first_tokens", "first_tokens_low", "first_tokens_high"]
    return pd.DataFrame(found, columns=columns, dtype=float).reindex(pairs.index)


def _examples(pairs: pd.DataFrame, rows: Encoded, prompts: pd.DataFrame) -> Iterator[dict[str, Any]]:
    """The held-out rows on which each feature is most active."""
    for pair in pairs.itertuples():
        for kind in ("context", "answer"):
            for c in CHECKPOINTS:
                active = getattr(getattr(rows, kind), c)[:, [getattr(pair, f"{kind}_feature")]].toarray()[
                    :, 0
                ]
                top = np.argsort(-active, kind="stable")[: min(TOP_EXAMPLES, np.count_nonzero(active))]
                which = {"relationship": pair.relationship, "sae": kind, "checkpoint": c}
                for rank, row in enumerate(top, 1):
                    yield which | {"rank": rank, "id": prompts.id[row], "activation": active[row]}


def shared_map_control(run: StageRun) -> None:
    """Repeat the search and test with answers simulated from one map, where any replication is false."""
    plan, saes = run.plan, load_saes(run)
    splits = [load_split(run, split) for split in ("fit", "tune", "discovery", "heldout")]
    world, how, delta = splits[0].shared, plan.relationships, plan.claims.relationships_replicate.value
    simulators = [(split.encoded(saes), world.simulator(split.states)) for split in splits]

    def study(number: int) -> dict[str, Array]:
        rng = run.rng(f"control study {number}")
        fit, tune, discovery, heldout = (real.with_answers(draw(rng)) for real, draw in simulators)
        maps, _ = fit_maps(fit.states, tune.states, world.contexts)
        shared, unscored = SharedMap(fit.states, world.contexts), np.full(len(discovery.states), np.nan)
        found = shortlist(plan, maps, fit, discovery, shared, unscored, gated=False)
        pairs = choose(found, most=how.most, fewest=how.fewest)
        for gated in (False, True):  # encoding the answers is slow, and matters only to a pair that passes
            test = assess(
                pairs, measure(pairs, shared, fit, heldout, gated=gated), heldout.states.clusters, delta
            )
            if not test.passes.any():
                break
        counts = [found.stable.sum(), (found.stable & found.passes).sum(), len(pairs), test.replicated.sum()]
        return {"counts": np.array([number, *counts], int)}

    numbers = track(range(1, plan.maps.control_studies + 1), "control studies")
    counts = [run.shard(str(number), partial(study, number))["counts"] for number in numbers]
    columns = ["study", "stable", "passed_discovery", "frozen", "replicated"]
    run.write_table("tables/shared_map_control.csv", pd.DataFrame(counts, columns=columns))
