"""The negative control: the whole search and test again, on answers simulated from one shared map.

No map changed there, so any relationship that replicates is false.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np
import pandas as pd

from mapdiff.method.arms.parts import SWAPPED_SPLIT, ByArm, arm_states, trusted_arms
from mapdiff.method.features.codes import Encoded, FeatureSets
from mapdiff.method.features.saes import load_saes
from mapdiff.method.maps.fit import fit_maps
from mapdiff.method.maps.shared import SharedMap, WhitenedContexts, shuffled_by_item
from mapdiff.method.search.candidates import choose
from mapdiff.method.search.shortlist import Search, aimed_features, shortlist
from mapdiff.method.splits import load_split
from mapdiff.method.test import adjusted, writing
from mapdiff.method.test.slopes import PAIR, measure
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
    real_arms = {name: arm_states(run, part, trusted_arms(run)) for part, name in SWAPPED_SPLIT.items()}
    aimed = aimed_features(run)

    def control_study(study: int) -> dict[str, Array]:
        rng = run.rng(f"control study {study}")
        simulated = {
            name: split.encoded(saes).with_answers(simulators[name](rng)) for name, split in splits.items()
        }
        arms = [
            unrelated_arms(real, splits[name].states, simulated[name].states, rng)
            for name, real in real_arms.items()
        ]
        shortlisted, test = search_and_test(plan, list(simulated.values()), arms, shared.contexts, aimed)
        row = [study, shortlisted.stable.sum(), shortlisted.passes.sum(), len(test), test.replicated.sum()]
        return {"counts": np.array(row, int)}

    studies = track(range(1, run.plan.maps.control_studies + 1), "control studies")
    rows = [run.shard(str(study), partial(control_study, study))["counts"] for study in studies]
    run.write_table(SHARED_MAP_CONTROL, pd.DataFrame(rows, columns=list(CONTROL_SCHEMA.columns)))


def search_and_test(
    plan: Plan,
    splits: Sequence[Encoded],
    arms: Sequence[ByArm],
    contexts: WhitenedContexts,
    aimed: FeatureSets,
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The shortlist, and the frozen pairs with their test, for the four `splits` and no scores.

    `arms` are the other arms' states on the discovery and the held-out rows, and `contexts` those of the fit
    rows.
    """
    fit, tune, discovery, heldout = splits
    discovery_arms, heldout_arms = arms
    settings = plan.relationships
    delta = plan.claims.relationships_replicate.value
    maps, _ = fit_maps(fit.states, tune.states, contexts)
    shared = SharedMap(fit.states, contexts)
    search = Search(maps, shared, fit, discovery, between=discovery_arms, aimed=FeatureSets(*aimed))
    shortlisted = shortlist(search, settings, delta, plan.seed)
    pairs = choose(shortlisted, most=settings.most, fewest=settings.fewest)

    evidence = measure(pairs, heldout, heldout_arms)
    labels = heldout.states.items, heldout.states.families
    if search.has_hybrids:
        test = writing.assess(pairs, evidence, *labels, delta)
    else:
        test = adjusted.assess(
            pairs, adjusted.with_adjusted(evidence, pairs, shared, fit, heldout), *labels, delta
        )
    return shortlisted, pairs[[*PAIR, "chosen_as"]].join(test)


def unrelated_arms(real: ByArm, states: States, simulated: States, rng: np.random.Generator) -> ByArm:
    """Arms for `simulated` rows, with the `real` ones' gaps from post, centred and shuffled by item."""
    if not real:
        return {}
    answered = np.isfinite(sum(of_arm[:, 0] for of_arm in real.values()))
    donors = shuffled_by_item(indicator(states.items[answered]), simulated.clusters.items, rng)
    return {
        arm: simulated.answer_post + centred((of_arm - states.answer_post)[answered], np.float32)[donors]
        for arm, of_arm in real.items()
    }
