"""Evaluating the frozen predictors and their baselines on the held-out rows."""

import pandas as pd

from mapdiff.engine.stage_run import StageRun
from mapdiff.maths.goodness import fit_by_row
from mapdiff.maths.predictors import role
from mapdiff.rules.method1.paths import BASELINES, PREDICTIONS
from mapdiff.rules.method1.predictions import Predictions
from mapdiff.stages.artifacts import load_maps, load_predictors, load_saes, load_split
from mapdiff.stages.maps import fit_figures
from mapdiff.store.table_io import validated


def state_baselines(run: StageRun) -> None:
    predictors, maps, rows = (
        load_predictors(run),
        load_maps(run),
        load_split(run, "heldout").encoded(load_saes(run)),
    )
    change, clusters = rows.states.answer_change, rows.states.clusters
    of_states = [
        {"predictor": name, "role": role(name), **fit_figures(fit_by_row(predicted, change), clusters)}
        for name, predicted in predictors.states(rows, maps)
    ]
    run.write_table("tables/state_baselines.csv", pd.DataFrame(of_states))


def baselines(run: StageRun) -> None:
    heldout = load_split(run, "heldout")
    predicted = load_predictors(run).behavior(heldout.encoded(load_saes(run)), load_maps(run))
    wide = pd.DataFrame(predicted, index=heldout.prompts.id)
    by_row = validated(
        PREDICTIONS, wide.melt(var_name="predictor", value_name="predicted", ignore_index=False).reset_index()
    )
    run.write_table(PREDICTIONS, by_row)
    run.write_table(BASELINES, Predictions(run, by_row, heldout.prompts).table())
