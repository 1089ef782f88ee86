"""How much of the held-out change each frozen predictor predicts, and the two claims about the account."""

import numpy as np
import pandas as pd

from mapdiff.method.behavior import behavior_change
from mapdiff.method.columns import FIT_FIGURES
from mapdiff.method.frozen import CHOICES
from mapdiff.method.outcomes import Outcome, outcome_of
from mapdiff.method.predict.account import ACCOUNT, load_accounts
from mapdiff.method.predict.freeze import load_predictors, predictor_inputs
from mapdiff.method.predict.predictors import COMBINED, role
from mapdiff.method.splits import clusters_of, load_split
from mapdiff.plan.schema import Plan
from mapdiff.record.column_types import counts, estimates, finite, flags, numbers, table, text
from mapdiff.record.run import Run
from mapdiff.record.schemas import register
from mapdiff.record.table_io import validated
from mapdiff.runner.stage_run import StageRun
from mapdiff.stats.arrays import Array, correlation
from mapdiff.stats.goodness import fit_by_row, fit_figures
from mapdiff.stats.intervals import UNKNOWN, Estimate

STATE_BASELINES = "tables/state_baselines.csv"
ACCOUNT_CURVE = "tables/account_curve.csv"
PREDICTIONS = "rows/predictions.parquet"
BASELINES = "tables/baselines.csv"

register(
    {
        STATE_BASELINES: table("predictor", text("predictor role"), FIT_FIGURES),
        ACCOUNT_CURVE: table(
            "predictor size", text("predictor"), counts("size"), estimates("r2 share_of_direct")
        ),
        PREDICTIONS: table("predictor id", text("predictor id"), finite("predicted")),
        BASELINES: table(
            "predictor",
            text("predictor role"),
            estimates("r2 gain"),
            numbers("correlation share_of_best"),
            counts("n"),
            flags("best_baseline"),
        ),
    }
)


def state_baselines(run: StageRun) -> None:
    """Each predictor of Δa, and each account at every size beside the direct predictor."""
    inputs = predictor_inputs(run, load_split(run, "heldout"))
    rows = inputs.rows
    change = rows.states.answer_change
    clusters = rows.states.clusters
    accounts = load_accounts(run)

    by_row = {name: fit_by_row(predicted, change) for name, predicted in load_predictors(run).states(inputs)}
    by_row |= {name: fit_by_row(fitted.predict(rows), change) for name, fitted in accounts.items()}
    summary = [
        {"predictor": name, "role": role(name), **fit_figures(errors, clusters)}
        for name, errors in by_row.items()
    ]
    run.write_table(STATE_BASELINES, pd.DataFrame(summary))

    spread = by_row["direct"]["spread"]
    explained_directly = spread - by_row["direct"]["error"]
    curve = []
    for name, fitted in accounts.items():
        for size in range(len(set(fitted.context))):
            error = np.square(fitted.predict(rows, size) - change).sum(1)
            curve.append(
                {
                    "predictor": name,
                    "size": size + 1,
                    **clusters.explained(error, spread).columns("r2"),
                    **clusters.ratio(spread - error, explained_directly).columns("share_of_direct"),
                }
            )
    run.write_table(ACCOUNT_CURVE, pd.DataFrame(curve))


def baselines(run: StageRun) -> None:
    """Each predictor of the change in score."""
    heldout = load_split(run, "heldout")
    predicted = load_predictors(run).behavior(predictor_inputs(run, heldout))
    by_row = pd.DataFrame(predicted, index=heldout.prompts.id)
    by_row = by_row.melt(var_name="predictor", value_name="predicted", ignore_index=False).reset_index()
    by_row = validated(PREDICTIONS, by_row)
    run.write_table(PREDICTIONS, by_row)
    run.write_table(BASELINES, Predictions(run, by_row, heldout.prompts).table())


class Predictions:
    """The predicted and actual change in score, on the held-out pressure prompts that have both."""

    def __init__(self, run: Run, by_row: pd.DataFrame, prompts: pd.DataFrame) -> None:
        change = behavior_change(run, prompts, "heldout")
        predicted = by_row.pivot(index="id", columns="predictor", values="predicted")
        has_both = ~np.isnan(change) & (predicted.index.get_indexer(prompts.id) >= 0)
        self.predicted = predicted.reindex(prompts.id[has_both]) if has_both.any() else pd.DataFrame()
        self.best = run.json(CHOICES)["best_baseline"]
        self._actual = change[has_both]
        self._clusters = clusters_of(prompts[has_both])

    def gain(self, predictor: str, over: str = "constant") -> Estimate:
        """The drop in squared error from `over` to `predictor`, as a share of the constant's."""
        return self._clusters.ratio(self._error(over) - self._error(predictor), self._error("constant"))

    def _error(self, predictor: str) -> Array:
        return (self.predicted[predictor].to_numpy() - self._actual) ** 2

    def table(self) -> pd.DataFrame:
        rows = []
        for name in self.predicted:
            r2 = self.gain(name)
            best_r2 = self.gain(self.best).value
            rows.append(
                {
                    "predictor": name,
                    "role": role(name),
                    **r2.columns("r2"),
                    **(self.gain(name, self.best) if name == COMBINED else UNKNOWN).columns("gain"),
                    "correlation": correlation(self.predicted[[name]].to_numpy(), self._actual)[0],
                    "share_of_best": r2.value / best_r2 if best_r2 > 0 else np.nan,
                    "n": r2.n,
                    "best_baseline": name == self.best,
                }
            )
        return pd.DataFrame(rows)


def prediction_outcomes(run: Run, plan: Plan, prompts: pd.DataFrame) -> dict[str, Outcome]:
    """The outcomes of `predicts_behavior` and `beats_baselines`."""
    predictions = Predictions(run, run.table(PREDICTIONS), prompts)
    if ACCOUNT not in predictions.predicted:
        absent = Outcome("not_run", "It needs an account, and scores on discovery and held-out rows.")
        return {"predicts_behavior": absent, "beats_baselines": absent}
    return {
        "predicts_behavior": outcome_of(predictions.gain(ACCOUNT), plan.claims.predicts_behavior.value),
        "beats_baselines": outcome_of(
            predictions.gain(COMBINED, predictions.best), plan.claims.beats_baselines.value
        ),
    }
