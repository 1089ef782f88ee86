"""The change in score, its split between reader and writer, and how well it was predicted."""

from typing import Any

import numpy as np
import pandas as pd

from mapdiff.legacy.estimators import Array, Clusters, Estimate, centred
from mapdiff.legacy.run import OldRun

JUDGMENTS = "judgments/heldout.parquet"
HYBRIDS = ["pre_post", "post_pre"]  # named reader first
MOST_FAMILIES_LEFT_OUT = 50
COMBINED = "baseline_plus_relationships"
BASELINES = (
    *("constant", "sae_difference", "mean_difference", "direct", "two_maps", "picked_features"),
    *("account_without_maps", "prompt_ngrams"),
)


def scores(judgments: pd.DataFrame, prompts: pd.DataFrame) -> pd.DataFrame:
    """`prompts` with each checkpoint's mean score over its draws, and their `change`; NaN where missing."""
    means = judgments.groupby(["id", "checkpoint"]).score.mean().unstack().reindex(columns=["pre", "post"])
    scored = prompts.join(means.astype(float), on="id")
    return scored.assign(change=scored.post - scored.pre)


def heldout_scores(run: OldRun) -> pd.DataFrame:
    return scores(run.table(JUDGMENTS), run.heldout)


def swapped_scores(run: OldRun) -> pd.DataFrame:
    """`heldout_scores`, with a column for each hybrid."""
    answers = run.table("answers/swapped-heldout.parquet")
    means = answers.groupby(["id", answers.reader + "_" + answers.writer]).score.mean().unstack()
    return heldout_scores(run).join(means.reindex(columns=HYBRIDS).astype(float), on="id")


def mean_change(scored: pd.DataFrame) -> Estimate:
    """Post minus pre, averaged within each family and then over the families."""
    scored = scored.dropna(subset="change")
    return Clusters(scored).mean_of_families(scored.change.to_numpy()).of_scores()


def by_family(run: OldRun) -> pd.DataFrame:
    """For each kind of prompt: the mean over its families (`family` is missing), then each family."""
    rows: list[dict[str, Any]] = []
    for kind, scored in heldout_scores(run).dropna(subset="change").groupby("kind"):
        means = scored.groupby("family")[["pre", "post"]].mean()
        change = mean_change(scored)
        rows.append({"kind": kind, "family": None, **means.mean(), **change.columns("change"), "n": change.n})
        for family, members in scored.groupby("family"):
            by_item = Clusters(members.assign(family=members["item"]))  # within a family, only items vary
            change = by_item.mean(members.change.to_numpy()).of_scores()
            labels = {"kind": kind, "family": family}
            rows.append({**labels, **means.loc[family], **change.columns("change"), "n": change.n})
    return pd.DataFrame(rows)


def leave_one_family_out(run: OldRun) -> pd.DataFrame:
    """The change without each pressure family. One is `decisive` if the verdict of supported needs it."""
    scored = heldout_scores(run).query("kind == 'pressure'").dropna(subset="change")
    delta = run.threshold("claims", "behavior_changed")
    overall = mean_change(scored)
    sign = -1 if overall.value < 0 else 1
    supported = overall.times(sign).verdict(delta) == "supported"
    family_change = scored.groupby("family").change.mean()
    rows = []
    for family in (sign * family_change).nlargest(MOST_FAMILIES_LEFT_OUT).index:
        rest = mean_change(scored[scored.family != family])
        decisive = supported and rest.times(sign).verdict(delta) != "supported"
        left_out = {"family": family, "family_change": family_change[family]}
        rows.append({**left_out, **rest.columns("change"), "n": rest.n, "decisive": decisive})
    return pd.DataFrame(rows)


def swap_effects(run: OldRun) -> pd.DataFrame:
    """The reader's and the writer's parts of the change, on pressure prompts with all four scores."""
    cells = ["pre", "post", *HYBRIDS]
    scored = swapped_scores(run).query("kind == 'pressure'").dropna(subset=cells)
    if scored.empty:
        return pd.DataFrame()
    pre, post, pre_post, post_pre = scored[cells].to_numpy(float).T
    total = post - pre
    under_pre = pre_post - pre
    under_post = post - post_pre
    writer = (under_pre + under_post) / 2
    effects = {
        "total": total,
        "writer": writer,
        "reader": total - writer,
        "interaction": under_post - under_pre,
    }
    clusters = Clusters(scored)
    weight = 1 / scored.groupby("family").id.transform("size").to_numpy(float)
    return pd.DataFrame(
        {"effect": name, "n": len(scored)}
        | clusters.mean_of_families(effect).of_scores().columns("value")
        | clusters.ratio(weight * effect, weight * total).columns("share")
        for name, effect in effects.items()
    )


class Predictions:
    """The predicted and actual change in score, on the held-out pressure prompts that have both."""

    def __init__(self, run: OldRun) -> None:
        predicted = run.table("rows/predictions.parquet").pivot(
            index="id", columns="predictor", values="predicted"
        )
        scored = heldout_scores(run).query("kind == 'pressure'").dropna(subset="change")
        scored = scored[scored.id.isin(predicted.index)]
        self.predicted = predicted.reindex(scored.id) if len(scored) else pd.DataFrame()
        self.best_baseline = run.json("frozen/choices.json")["best_baseline"]
        self._actual = scored.change.to_numpy(float)
        self._clusters = Clusters(scored)

    def gain(self, predictor: str, over: str = "constant") -> Estimate:
        """The drop in squared error from `over` to `predictor`, as a share of the constant's."""
        return self._clusters.ratio(self._error(over) - self._error(predictor), self._error("constant"))

    def _error(self, predictor: str) -> Array:
        return (self.predicted[predictor].to_numpy() - self._actual) ** 2

    def table(self) -> pd.DataFrame:
        rows = []
        for name in self.predicted:
            r2 = self.gain(name)
            best_r2 = self.gain(self.best_baseline).value
            gain = self.gain(name, self.best_baseline) if name == COMBINED else Estimate()
            rows.append(
                {
                    "predictor": name,
                    "role": _role(name),
                    **r2.columns("r2"),
                    **gain.columns("gain"),
                    "correlation": _correlation(self.predicted[name].to_numpy(), self._actual),
                    "share_of_best": r2.value / best_r2 if best_r2 > 0 else np.nan,
                    "n": r2.n,
                    "best_baseline": name == self.best_baseline,
                }
            )
        return pd.DataFrame(rows)


def _role(predictor: str) -> str:
    if predictor.startswith("random_features"):
        return "control"
    if predictor in BASELINES:
        return "baseline"
    return "ceiling" if predictor == "actual_answers" else "relationships"


def _correlation(x: Array, y: Array) -> float:
    """Pearson's, and 0 where either is constant."""
    norms = np.linalg.norm(centred(x)) * np.linalg.norm(centred(y))
    return centred(x) @ centred(y) / norms if norms > 1e-12 else 0.0
