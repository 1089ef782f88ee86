"""How well each frozen predictor predicts the held-out change in behavior."""

import numpy as np
import pandas as pd

from mapdiff.maths.arrays import correlation
from mapdiff.maths.intervals import UNKNOWN, Estimate
from mapdiff.maths.predictors import COMBINED, role
from mapdiff.rules.interface import Artifacts
from mapdiff.rules.method1.behavior import behavior_change, clusters_of
from mapdiff.rules.method1.paths import CHOICES


class Predictions:
    """The predicted and actual behavior change, on the held-out pressure prompts that have both."""

    def __init__(self, run: Artifacts, by_row: pd.DataFrame, prompts: pd.DataFrame) -> None:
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
