"""Method 2's search for relationships, and the same search and test where no map changed."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import pandas as pd
from scipy import sparse

from mapdiff.engine.stage_run import StageRun
from mapdiff.maths import discovery, relationships, search, swap
from mapdiff.maths.arrays import Array
from mapdiff.maths.features import Encoded
from mapdiff.maths.maps import MapPair, fit_maps
from mapdiff.maths.screen import Screen
from mapdiff.maths.shared_map import SharedMap
from mapdiff.maths.states import CHECKPOINTS
from mapdiff.maths.swap import Hybrids
from mapdiff.maths.whitening import WhitenedContexts
from mapdiff.plan.schema import Plan
from mapdiff.progress import track
from mapdiff.rules.method1.behavior import behavior_change, labels, scores
from mapdiff.rules.method1.paths import CANDIDATES, FIT_SIZE
from mapdiff.rules.method2.swap import uses_swap
from mapdiff.stages.artifacts import load_maps, load_saes, load_split
from mapdiff.stages.discovery import SHORTLIST, fit_size
from mapdiff.stages.method2.swap import load_hybrids
from mapdiff.store.run import PARTS, Run

PRESSURE_FEATURES = "tables/pressure_features.csv"


def shortlist(
    plan: Plan,
    maps: MapPair,
    parts: tuple[Encoded, Encoded],
    shared: SharedMap,
    hybrids: Hybrids | None,
    aimed: tuple[Array, Array],
    change: Array,
) -> pd.DataFrame:
    """`parts` are the fit and discovery rows, and `change` the latter's change in score."""
    how, delta = plan.relationships, plan.claims.relationships_replicate.value
    found = Screen(parts[1], how.firing_floor.value)
    pairs = search.screened(found, maps, parts, hybrids, aimed, how.shortlist)
    rng = np.random.default_rng(plan.seed)
    kept = found.stability(pairs, shared, maps.penalty, how.half_splits, how.stable_rank, rng)
    pairs = pairs.assign(stability=kept, stable=kept >= how.stable_share.value)
    evidence = relationships.measure(pairs, shared, parts[0], *parts, gated=bool(np.isfinite(change).any()))
    pairs = discovery.examine(pairs, evidence, *parts, change, delta)
    if hybrids and len(pairs):
        return search.with_swap(pairs, evidence, parts, hybrids, delta)
    return pairs.assign(writer=np.nan, reader=np.nan, evidence=np.nan, in_reader=False)


def screen(run: StageRun) -> None:
    fit, rows = (load_split(run, split) for split in ("fit", "discovery"))
    parts = fit.encoded(load_saes(run)), rows.encoded(load_saes(run))
    floor, prompts = run.plan.relationships.firing_floor.value, pd.concat([fit.prompts, rows.prompts])
    live = parts[1].context.live(floor)
    codes = sparse.vstack([part.context.columns(live).mean for part in parts], format="csr")
    pressure = search.pressure_features(codes, prompts.kind.to_numpy(str), *labels(prompts))
    pressure["context_feature"] = live[pressure.context_feature.to_numpy(int)]
    scored = scores(run.table("judgments/development.parquet"), rows.prompts)
    each = scored[list(CHECKPOINTS)].where(scored.kind == "pressure").to_numpy(float).T
    tracking = search.score_features(parts[1], parts[1].answer.live_on_either(floor), each)
    aimed, change = (
        (pressure.context_feature.to_numpy(), tracking),
        behavior_change(run, rows.prompts, "development"),
    )
    hybrids = load_hybrids(run, "development")
    run.write_table(SHORTLIST, shortlist(run.plan, load_maps(run), parts, fit.shared, hybrids, aimed, change))
    run.write_table(PRESSURE_FEATURES, pressure)


def candidates(run: StageRun) -> None:
    how = run.plan.relationships
    pairs = search.choose(run.table(SHORTLIST), most=how.most, fewest=how.fewest, swapped=uses_swap(run))
    run.write_table(CANDIDATES, pairs.assign(relationship=pairs.index + 1))
    run.write_json(FIT_SIZE, fit_size(run))


def search_and_test(
    plan: Plan,
    splits: Sequence[Encoded],
    hybrids: Sequence[Hybrids | None],
    contexts: WhitenedContexts,
    aimed: tuple[Array, Array],
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The shortlist, and the frozen pairs with their test, for the four `splits` and no scores.

    `hybrids` are those of the discovery and the held-out rows, and `contexts` those of the fit rows.
    """
    (fit, tune, rows, heldout), (early, late), how = splits, hybrids, plan.relationships
    maps, shared = fit_maps(fit.states, tune.states, contexts)[0], SharedMap(fit.states, contexts)
    found = shortlist(plan, maps, (fit, rows), shared, early, aimed, np.full(len(rows.states), np.nan))
    pairs = search.choose(found, most=how.most, fewest=how.fewest, swapped=bool(early))
    evidence, states = relationships.measure(pairs, shared, fit, heldout), heldout.states
    delta = plan.claims.relationships_replicate.value
    if late:
        test = swap.assess(
            pairs, evidence | swap.measure(pairs, heldout, late), states.items, states.families, delta
        )
    else:
        test = relationships.assess(pairs, evidence, states.clusters, delta)
    return found, pairs[[*relationships.PAIR, "chosen_as"]].join(test)


def aimed_features(run: Run) -> tuple[Array, Array]:
    """The context and answer features of the run's shortlisted pairs that are aimed at the behavior."""
    pairs = run.table(SHORTLIST).query("aimed")
    return pairs.context_feature.to_numpy(), pairs.answer_feature.to_numpy()


def shared_map_control(run: StageRun) -> None:
    """Repeat the search and test with answers simulated from one map, where any replication is false."""
    splits = [load_split(run, split) for split in ("fit", "tune", "discovery", "heldout")]
    world, real, aimed = splits[0].shared, [load_hybrids(run, part) for part in PARTS], aimed_features(run)
    simulators = [(split.encoded(load_saes(run)), world.simulator(split.states)) for split in splits]
    plan = run.study("relationships", "claims", "seed").plan

    def study(number: int) -> dict[str, Array]:
        rng = run.rng(f"control study {number}")
        drawn = [own.with_answers(draw(rng)) for own, draw in simulators]
        hybrids = [
            swap.without_writer_effect(own, split.states, rows.states, rng) if own else None
            for own, split, rows in zip(real, splits[2:], drawn[2:], strict=True)
        ]
        found, test = search_and_test(plan, drawn, hybrids, world.contexts, aimed)
        passed = found.passes & (found.stable | bool(hybrids[0]))
        return {
            "counts": np.array(
                [number, found.stable.sum(), passed.sum(), len(test), test.replicated.sum()], int
            )
        }

    numbers = track(range(1, run.plan.maps.control_studies + 1), "control studies")
    counts = [run.shard(str(number), partial(study, number))["counts"] for number in numbers]
    columns = ["study", "stable", "passed_discovery", "frozen", "replicated"]
    run.write_table("tables/shared_map_control.csv", pd.DataFrame(counts, columns=columns))
