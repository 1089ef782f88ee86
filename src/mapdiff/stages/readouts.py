"""Fitting what is frozen with the candidates: matched controls, doses and linear readouts."""

import numpy as np
import pandas as pd

from mapdiff.engine.stage_run import StageRun
from mapdiff.maths import edits
from mapdiff.maths.arrays import Array
from mapdiff.maths.features import matched_controls
from mapdiff.maths.predictors import Predictors, fit_predictors
from mapdiff.maths.relationships import measure
from mapdiff.rules.method1.behavior import behavior_change
from mapdiff.rules.method1.paths import CANDIDATES, CHOICES
from mapdiff.rules.method1.relationships import evidence_table
from mapdiff.stages import artifacts
from mapdiff.stages.artifacts import load_maps, load_saes, load_split

DISCOVERY_TEST, DISCOVERY_ROWS = "frozen/test_rows.parquet", "frozen/prediction_rows.parquet"


def readouts(run: StageRun) -> None:
    how, saes = run.plan.relationships, load_saes(run)
    pairs = run.table(CANDIDATES)
    splits = [load_split(run, split) for split in ("fit", "tune", "discovery")]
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
    pressure = rows.context.mean(j)[(splits[2].prompts.kind == "pressure").to_numpy(bool)]
    doses = edits.doses(pairs, np.vstack([fit.context.mean(j), rows.context.mean(j)]), saes.answer)
    evidence = measure(pairs, splits[0].shared, fit, rows)
    run.write_table(DISCOVERY_TEST, evidence_table(evidence, pairs, splits[2].prompts))
    run.write_table(
        DISCOVERY_ROWS, prediction_rows(splits[2].prompts, change, rows.context.mean(j), predictors, errors)
    )
    run.write_table(artifacts.CONTROLS, controls_table(context, answer))
    artifacts.save_predictors(run, predictors)
    run.write_json(
        CHOICES,
        {
            "format": 1,
            "best_baseline": predictors.best_baseline,
            "baseline_errors": {name: float(np.mean(error**2)) for name, error in errors.items()},
            "doses": doses.tolist(),
            "raise_by": rows.context.sizes[j].tolist(),
            "undo_direction": edits.undo_direction(pressure, doses, predictors.answer_weights),
        },
    )


def controls_table(context: Array, answer: Array) -> pd.DataFrame:
    """From the matched features of each kind, [sets, relationships]."""
    return pd.DataFrame(
        {
            "control": s + 1,
            "relationship": r + 1,
            "context_feature": context[s, r],
            "answer_feature": answer[s, r],
        }
        for s, r in np.ndindex(min(len(context), len(answer)), context.shape[1])
    )


def prediction_rows(
    prompts: pd.DataFrame, change: Array, activation: Array, predictors: Predictors, errors: dict[str, Array]
) -> pd.DataFrame:
    """Predictions and residuals on the scored discovery rows, for the power analysis."""
    if "relationships" not in predictors.of_behavior:
        return pd.DataFrame()
    scored = ~np.isnan(change)
    return pd.DataFrame(
        {
            "id": prompts.id[scored],
            "fires": activation[scored].any(1),
            "predicted": predictors.of_behavior["relationships"](activation[scored])[:, 0],
            "constant_error": change[scored] - change[scored].mean(),
            "baseline_error": errors[str(predictors.best_baseline)],
        }
    )
