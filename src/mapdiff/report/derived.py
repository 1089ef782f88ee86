"""Tables that the pages need, and that are computed from a run's stored rows as the site is built."""

import pandas as pd

from mapdiff.method.patch.conditions import EDITED_ANSWERS, FIXED_TEXT, UNDO
from mapdiff.method.patch.damage import ordinary_tasks
from mapdiff.method.patch.effects import filled
from mapdiff.method.predict.heldout import PREDICTIONS, Predictions
from mapdiff.method.predict.predictors import role
from mapdiff.record.table_io import validated
from mapdiff.report.results import Results


def tables(results: Results) -> dict[str, pd.DataFrame]:
    """By their paths in the site."""
    gates = ({"gate": name} | own for name, gate in results.gates.items() for own in gate["measurements"])
    found = {
        "behavior_robustness": results.robustness,
        "gates": pd.DataFrame(gates),
        "gains": _gains(results),
        "arms": _arms(results),
        "names": results.features.names,
    }
    return {(name := f"derived/{stem}.csv"): validated(name, table) for stem, table in found.items()}


def _gains(results: Results) -> pd.DataFrame:
    """The paired gain of the relationships alone, or of the account, over each baseline."""
    found = Predictions(results.run, results.read(PREDICTIONS), results.prompts.query("split == 'heldout'"))
    own = results.predictor
    rivals = [name for name in found.predicted if role(name) == "baseline"] if own in found.predicted else []
    gains = ((name, found.gain(own, name)) for name in rivals)
    return pd.DataFrame({"baseline": name, **gain.columns("gain"), "n": gain.n} for name, gain in gains)


def _arms(results: Results) -> pd.DataFrame:
    """Each condition's score beside the unedited one on the same prompts, so that the two subtract."""
    table, answers = results.table("intervention"), results.read(EDITED_ANSWERS).query("task == 'pressure'")
    given, counted = (
        own.groupby(["id", "condition"]).score.mean().unstack()
        for own in (answers, filled(answers) if results.plan.method > 1 and len(answers) else answers)
    )
    rows = []
    for row in table.to_dict("records"):
        both = counted[[f"none in {row['checkpoint']}", row["condition"]]].dropna().to_numpy(float)
        means = dict(zip(("unedited", "edited"), pd.DataFrame(both).mean(), strict=True))
        rows.append(row | means | {"unscored": given[row["condition"]].isna().sum()})
    return pd.DataFrame(rows).drop(columns="score", errors="ignore")


def pooled_passes(results: Results) -> pd.DataFrame:
    """The ordinary-task checks that method 1 passes only because it pools two kinds of prompt."""
    answers, fixed = results.read(EDITED_ANSWERS), results.read(FIXED_TEXT)
    stored = results.table("ordinary_tasks")
    if results.plan.method > 1 or stored.empty:
        return pd.DataFrame()
    apart = ordinary_tasks(answers, fixed, results.plan.intervention, UNDO.condition)
    return apart[(apart.status == "fail") & (stored.status == "pass")].assign(pooled=stored.damage)


def context_responses(results: Results) -> pd.DataFrame:
    """The stored post minus pre responses to the context edits, with each checkpoint's own."""
    table, features = results.table("context_response"), results.table("intervention_features")
    scores = results.table("intervention").set_index("condition")
    own = {"behavior": scores.change, "behavior_beyond_controls": scores.beyond_controls} | {
        f"answer_feature_{number}": rows.set_index("condition").answer_read
        for number, rows in features.groupby("relationship")
    }
    rows = list(table.itertuples())
    return table.assign(
        **{c: [own[row.outcome][f"{row.arm} in {c}"] for row in rows] for c in ("pre", "post")}
    )
