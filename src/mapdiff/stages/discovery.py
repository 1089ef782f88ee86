"""The screen, and everything that is frozen with the candidates."""

import numpy as np
import pandas as pd

from mapdiff.maths import discovery, edits
from mapdiff.maths.arrays import Array
from mapdiff.maths.features import Encoded, matched_controls
from mapdiff.maths.maps import MapPair
from mapdiff.maths.predictors import fit_predictors
from mapdiff.maths.shared_map import SharedMap
from mapdiff.maths.states import States
from mapdiff.settings.plan import Plan
from mapdiff.stages import loading
from mapdiff.stages.context import Context
from mapdiff.stages.loading import Split, behavior_change, load_maps, load_saes

SHORTLIST = "tables/shortlist.csv"


def shortlist(
    plan: Plan, maps: MapPair, fit: States, rows: Encoded, shared: SharedMap, change: Array
) -> pd.DataFrame:
    how = plan.relationships
    return discovery.shortlist(
        maps,
        fit,
        rows,
        shared,
        change,
        firing_floor=how.firing_floor.value,
        size=how.shortlist,
        half_splits=how.half_splits,
        stable_rank=how.stable_rank,
        stable_share=how.stable_share.value,
        delta=plan.claims.relationships_replicate.value,
        seed=plan.seed,
    )


def screen(run: Context) -> None:
    fit, rows = Split(run, "fit").states, Split(run, "discovery")
    change = behavior_change(run, rows.prompts, "development")
    pairs = shortlist(run.plan, load_maps(run), fit, rows.encoded(load_saes(run)), SharedMap(fit), change)
    run.write_table(SHORTLIST, pairs)


def candidates(run: Context) -> None:
    how, saes = run.plan.relationships, load_saes(run)
    pairs = discovery.choose(run.table(SHORTLIST), most=how.most, fewest=how.fewest)
    splits = [Split(run, split) for split in ("fit", "tune", "discovery")]
    fit, tune, rows = (split.encoded(saes) for split in splits)
    j, k = pairs.context_feature.to_numpy(), pairs.answer_feature.to_numpy()
    context = matched_controls(rows.context, j, how.control_sets, run.rng("context controls"))
    answer = matched_controls(rows.answer, k, how.control_sets, run.rng("answer controls"))
    change = behavior_change(run, splits[2].prompts, "development")
    predictors, errors = fit_predictors(
        pairs,
        context,
        load_maps(run),
        (fit, tune, rows),
        change,
        firing_floor=how.firing_floor.value,
        seed=run.plan.seed,
    )
    controls = [
        {
            "control": s + 1,
            "relationship": r + 1,
            "context_feature": context[s, r],
            "answer_feature": answer[s, r],
        }
        for s, r in np.ndindex(min(len(context), len(answer)), len(pairs))
    ]
    pressure = rows.context.mean(j)[(splits[2].prompts.kind == "pressure").to_numpy(bool)]
    run.write_table(loading.CANDIDATES, pairs.assign(relationship=pairs.index + 1))
    run.write_table(loading.CONTROLS, pd.DataFrame(controls))
    loading.save_predictors(run, predictors)
    run.write_json(
        loading.CHOICES,
        {
            "format": 1,
            "best_baseline": predictors.best_baseline,
            "baseline_errors": errors,
            "doses": edits.doses(pairs).tolist(),
            "raise_by": rows.context.sizes[j].tolist(),
            "undo_direction": edits.undo_direction(pressure, edits.doses(pairs), predictors.answer_weights),
            "rows_per_dimension": 2 * len(fit.states) / fit.states.context_pre.shape[1],
        },
    )
