"""How much of the held-out change each frozen predictor predicts, and the two claims about the account."""

from dataclasses import replace

import numpy as np
import pandas as pd

from mapdiff.method.behavior import behavior_change
from mapdiff.method.columns import FIT_FIGURES
from mapdiff.method.features.codes import Encoded
from mapdiff.method.outcomes import Outcome, outcome_of
from mapdiff.method.predict.account import ACCOUNT, Account, load_accounts
from mapdiff.method.predict.freeze import CHOICES, load_predictors, predictor_inputs
from mapdiff.method.predict.predictors import COMBINED, TWIN, WITH_TWIN, combinations, role
from mapdiff.method.splits import clusters_of, load_split
from mapdiff.plan.schema import Plan
from mapdiff.record.column_types import counts, estimates, finite, flags, numbers, table, text
from mapdiff.record.run import Run
from mapdiff.record.schemas import register
from mapdiff.record.table_io import validated
from mapdiff.runner.stage_run import StageRun
from mapdiff.stats.arrays import Array, centred, correlation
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
            estimates("r2 gain beyond_controls"),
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
    run.write_table(ACCOUNT_CURVE, account_curve(accounts, rows, by_row["direct"]))


def account_curve(accounts: dict[str, Account], rows: Encoded, direct: dict[str, Array]) -> pd.DataFrame:
    """Each account's R² at each size, also as a share of that of the `direct` predictor's `fit_by_row`."""
    change = rows.states.answer_change
    clusters = rows.states.clusters
    spread = direct["spread"]
    explained_directly = spread - direct["error"]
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
    return pd.DataFrame(curve)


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
        self._spread = centred(self._actual) ** 2
        self._clusters = clusters_of(prompts[has_both])

    def r2(self, predictor: str) -> Estimate:
        """The ordinary R², about the held-out mean."""
        return self._clusters.explained(self._error(predictor), self._spread)

    def gain(self, predictor: str, over: str) -> Estimate:
        """The predictor's R² minus that of `over`, on the same prompts."""
        return self._clusters.ratio(self._error(over) - self._error(predictor), self._spread)

    def beyond_controls(self) -> Estimate:
        """The account's R² minus the mean of its matched random features'.

        The variance adds s² (1 + 1 / sets) for the spread s² between the sets, as in a prediction interval.
        """
        controls = [name for name in self.predicted if role(name) == "control"]
        if not controls:
            return UNKNOWN
        errors = np.column_stack([self._error(name) for name in controls])
        gain = self._clusters.ratio(errors.mean(1) - self._error(ACCOUNT), self._spread)
        between_sets = float(np.var([self.r2(name).value for name in controls], ddof=1))
        return gain.plus_variance(between_sets * (1 + 1 / len(controls)), len(controls) - 1)

    def _error(self, predictor: str) -> Array:
        return (self.predicted[predictor].to_numpy() - self._actual) ** 2

    def table(self) -> pd.DataFrame:
        rows = []
        for name in self.predicted:
            r2 = self.r2(name)
            best_r2 = self.r2(self.best).value
            baseline = combinations(self.best).get(name)
            rows.append(
                {
                    "predictor": name,
                    "role": role(name),
                    **r2.columns("r2"),
                    **(self.gain(name, baseline) if baseline else UNKNOWN).columns("gain"),
                    **(self.beyond_controls() if name == ACCOUNT else UNKNOWN).columns("beyond_controls"),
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
        "predicts_behavior": predicts_behavior(predictions, plan.claims.predicts_behavior.value),
        "beats_baselines": outcome_of(
            predictions.gain(COMBINED, predictions.best), plan.claims.beats_baselines.value
        ),
    }


def predicts_behavior(predictions: Predictions, delta: float) -> Outcome:
    """The account must predict, add to the twin's own change in score, and beat random features."""
    r2 = predictions.r2(ACCOUNT)
    beyond_controls = predictions.beyond_controls()
    outcome = alone = outcome_of(r2, delta)
    figures = f"The estimate is the account's R², {_with_interval(r2)}; there is no twin to hold it against."
    if TWIN in predictions.predicted:
        outcome = outcome_of(predictions.gain(WITH_TWIN, TWIN), delta)
        figures = (
            f"The estimate is the account's gain in R² over the twin. Alone, its R² is {_with_interval(r2)}."
        )
    figures += f" Its R² minus that of random features is {_with_interval(beyond_controls)}."

    if outcome.verdict == "supported" and alone.verdict != "supported":
        outcome = replace(
            outcome, verdict="inconclusive", reason="The account is not shown to predict by itself."
        )
    elif outcome.verdict == "supported" and not beyond_controls.low > 0:
        outcome = replace(
            outcome, verdict="inconclusive", reason="The account is not shown to beat random features."
        )
    return replace(outcome, reason=f"{outcome.reason} {figures}")


def _with_interval(estimate: Estimate) -> str:
    if np.isnan(estimate.low):
        return "unknown"
    return f"{estimate.value:.3f} ({estimate.low:.3f} to {estimate.high:.3f})"
