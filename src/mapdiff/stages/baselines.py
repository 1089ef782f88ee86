"""Every frozen predictor on the held-out rows."""

import numpy as np
import pandas as pd

from mapdiff.engine.stage_run import StageRun
from mapdiff.maths.arrays import correlation
from mapdiff.maths.goodness import fit_by_row
from mapdiff.maths.intervals import UNKNOWN, Estimate
from mapdiff.maths.predictors import COMBINED, role
from mapdiff.stages.artifacts import (
    CHOICES,
    behavior_change,
    clusters_of,
    load_maps,
    load_predictors,
    load_saes,
    load_split,
)
from mapdiff.stages.maps import fit_figures
from mapdiff.store.run import Run
from mapdiff.store.table_io import validated

ROWS = "rows/predictions.parquet"
TABLE = "tables/baselines.csv"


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
        ROWS, wide.melt(var_name="predictor", value_name="predicted", ignore_index=False).reset_index()
    )
    run.write_table(ROWS, by_row)
    run.write_table(TABLE, Predictions(run, by_row, heldout.prompts).table())


class Predictions:
    """The predicted and actual behavior change, on the held-out pressure prompts that have both."""

    def __init__(self, run: Run, by_row: pd.DataFrame, prompts: pd.DataFrame) -> None:
        change = behavior_change(run, prompts, "heldout")
        wide = by_row.pivot(index="id", columns="predictor", values="predicted")
        keep = ~np.isnan(change) & (wide.index.get_indexer(prompts.id) >= 0)
        self.predicted = wide.reindex(prompts.id[keep]) if keep.any() else pd.DataFrame()
        self.best = run.json(CHOICES)["best_baseline"]
        self._actual, self._clusters = change[keep], clusters_of(prompts[keep])

    def gain(self, predictor: str, over: str = "constant") -> Estimate:
        """The drop in squared error from `over` to `predictor`, as a share of the constant's."""
        new, old, constant = (
            (self.predicted[n].to_numpy() - self._actual) ** 2 for n in (predictor, over, "constant")
        )
        return self._clusters.ratio(old - new, constant)

    def table(self) -> pd.DataFrame:
        rows = []
        for name in self.predicted:
            r2, best = self.gain(name), self.gain(self.best).value
            rows.append(
                {
                    "predictor": name,
                    "role": role(name),
                    **r2.columns("r2"),
                    **(self.gain(name, self.best) if name == COMBINED else UNKNOWN).columns("gain"),
                    "correlation": correlation(self.predicted[[name]].to_numpy(), self._actual)[0],
                    "share_of_best": r2.value / best if best > 0 else np.nan,
                    "n": r2.n,
                    "best_baseline": name == self.best,
                }
            )
        return pd.DataFrame(rows)
