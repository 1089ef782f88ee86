"""The negative control: the whole search and test again, on answers simulated from one shared map.

No map changed there, so any relationship that replicates is false.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np
import pandas as pd

from mapdiff.method.arms.hybrids import SWAPPED_SPLIT, Hybrids, load_hybrids
from mapdiff.method.features.codes import Encoded, FeatureSets
from mapdiff.method.features.saes import load_saes
from mapdiff.method.maps.fit import fit_maps
from mapdiff.method.maps.shared import SharedMap, WhitenedContexts, shuffled_by_item
from mapdiff.method.search.candidates import choose
from mapdiff.method.search.shortlist import Search, aimed_features, shortlist
from mapdiff.method.splits import load_split
from mapdiff.method.test import adjusted, writer
from mapdiff.method.test.slopes import PAIR
from mapdiff.plan.schema import Plan
from mapdiff.progress import track
from mapdiff.record.column_types import counts, table
from mapdiff.record.schemas import register
from mapdiff.runner.stage_run import StageRun
from mapdiff.stats.arrays import Array, centred
from mapdiff.stats.intervals import indicator
from mapdiff.stats.states import States

SHARED_MAP_CONTROL = "tables/shared_map_control.csv"
CONTROL_SCHEMA = table("study", counts("study stable passed_discovery frozen replicated"))
register({SHARED_MAP_CONTROL: CONTROL_SCHEMA})


def shared_map_control(run: StageRun) -> None:
    plan = run.study("relationships", "claims", "seed").plan
    saes = load_saes(run)
    splits = {name: load_split(run, name) for name in ("fit", "tune", "discovery", "heldout")}
    shared = splits["fit"].shared
    simulators = {name: shared.simulator(split.states) for name, split in splits.items()}
    real_hybrids = {name: load_hybrids(run, part) for part, name in SWAPPED_SPLIT.items()}
    aimed = aimed_features(run)

    def control_study(study: int) -> dict[str, Array]:
        rng = run.rng(f"control study {study}")
        simulated = {
            name: split.encoded(saes).with_answers(simulators[name](rng)) for name, split in splits.items()
        }
        hybrids = [
            without_writer_effect(real, splits[name].states, simulated[name].states, rng) if real else None
            for name, real in real_hybrids.items()
        ]
        shortlisted, test = search_and_test(plan, list(simulated.values()), hybrids, shared.contexts, aimed)
        passed = shortlisted.passes & (shortlisted.stable | bool(real_hybrids["discovery"]))
        row = [study, shortlisted.stable.sum(), passed.sum(), len(test), test.replicated.sum()]
        return {"counts": np.array(row, int)}

    studies = track(range(1, run.plan.maps.control_studies + 1), "control studies")
    rows = [run.shard(str(study), partial(control_study, study))["counts"] for study in studies]
    run.write_table(SHARED_MAP_CONTROL, pd.DataFrame(rows, columns=list(CONTROL_SCHEMA.columns)))


def search_and_test(
    plan: Plan,
    splits: Sequence[Encoded],
    hybrids: Sequence[Hybrids | None],
    contexts: WhitenedContexts,
    aimed: FeatureSets,
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The shortlist, and the frozen pairs with their test, for the four `splits` and no scores.

    `hybrids` are those of the discovery and the held-out rows, and `contexts` those of the fit rows.
    """
    fit, tune, discovery, heldout = splits
    discovery_hybrids, heldout_hybrids = hybrids
    settings = plan.relationships
    delta = plan.claims.relationships_replicate.value
    maps, _ = fit_maps(fit.states, tune.states, contexts)
    shared = SharedMap(fit.states, contexts)
    search = Search(maps, shared, fit, discovery, hybrids=discovery_hybrids, aimed=FeatureSets(*aimed))
    shortlisted = shortlist(search, settings, delta, plan.seed)
    pairs = choose(shortlisted, most=settings.most, fewest=settings.fewest, swapped=bool(discovery_hybrids))

    evidence = adjusted.measure(pairs, shared, fit, heldout)
    if heldout_hybrids:
        evidence |= writer.measure(pairs, heldout, heldout_hybrids)
        test = writer.assess(pairs, evidence, heldout.states.items, heldout.states.families, delta)
    else:
        test = adjusted.assess(pairs, evidence, heldout.states.clusters, delta)
    return shortlisted, pairs[[*PAIR, "chosen_as"]].join(test)


def without_writer_effect(
    real: Hybrids, states: States, simulated: States, rng: np.random.Generator
) -> Hybrids:
    """Hybrids for `simulated` rows, with the `real` writer effects, centred and shuffled by item."""
    effects = np.stack(real.writer_effects(states.answer_pre, states.answer_post))
    answered = np.isfinite(effects[..., 0]).all(0)
    donors = shuffled_by_item(indicator(states.items[answered]), simulated.clusters.items, rng)
    under_pre, under_post = (centred(effect[answered], np.float32)[donors] for effect in effects)
    return Hybrids(simulated.answer_pre + under_pre, simulated.answer_post - under_post)
