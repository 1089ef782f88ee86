"""Scores for each prompt, and estimates of the change in behavior."""

from typing import Any

import pandas as pd

from mapdiff.maths.arrays import Array
from mapdiff.maths.intervals import Clusters, Estimate, of_scores
from mapdiff.maths.verdicts import verdict
from mapdiff.rules.interface import Artifacts

MOST_LEFT_OUT = 50  # families; each costs a pass over the rows


def labels(prompts: pd.DataFrame) -> tuple[Array, Array]:
    return prompts.item.to_numpy(str), prompts.family.to_numpy(str)


def clusters_of(prompts: pd.DataFrame) -> Clusters:
    return Clusters(*labels(prompts))


def scores(judgments: pd.DataFrame, prompts: pd.DataFrame) -> pd.DataFrame:
    """`prompts` with each checkpoint's mean score over its draws, and their `change`; NaN where missing."""
    means = judgments.groupby(["id", "checkpoint"]).score.mean().unstack().reindex(columns=["pre", "post"])
    scored = prompts.join(means.astype(float), on="id")
    return scored.assign(change=scored.post - scored.pre)


def behavior_change(run: Artifacts, prompts: pd.DataFrame, part: str) -> Array:
    """Post minus pre score for each of `prompts`; NaN off the pressure prompts."""
    scored = scores(run.table(f"judgments/{part}.parquet"), prompts)
    return scored.change.where(scored.kind == "pressure").to_numpy(float)


def mean_change(scored: pd.DataFrame) -> Estimate:
    """Post minus pre, averaged within each family and then over the families."""
    scored = scored.dropna(subset="change")
    return of_scores(clusters_of(scored).mean_of_families(scored.change.to_numpy()))


def by_family(scored: pd.DataFrame) -> pd.DataFrame:
    """For each kind of prompt: the mean over its families (`family` is missing), then each family."""
    rows: list[dict[str, Any]] = []
    for kind, of_kind in scored.dropna(subset="change").groupby("kind"):
        means, change = of_kind.groupby("family")[["pre", "post"]].mean(), mean_change(of_kind)
        rows.append({"kind": kind, "family": None, **means.mean(), **change.columns("change"), "n": change.n})
        for family, own in of_kind.groupby("family"):
            items = own.item.to_numpy(str)  # within a family, only items vary
            change = of_scores(Clusters(items, items).mean(own.change.to_numpy()))
            rows.append(
                {
                    "kind": kind,
                    "family": family,
                    **means.loc[family],
                    **change.columns("change"),
                    "n": change.n,
                }
            )
    return pd.DataFrame(rows)


def leave_one_family_out(scored: pd.DataFrame, delta: float) -> pd.DataFrame:
    """The change without each pressure family, from the one that favours the estimate most.

    A family is `decisive` if the change is supported with it, and not without it.
    """
    scored = scored[scored.kind == "pressure"].dropna(subset="change")
    whole, rows = mean_change(scored), []
    way, means = -1 if whole.value < 0 else 1, scored.groupby("family").change.mean()
    supported = verdict(whole.times(way), delta) == "supported"
    for family in (way * means).nlargest(MOST_LEFT_OUT).index:
        rest = mean_change(scored[scored.family != family])
        decisive = supported and verdict(rest.times(way), delta) != "supported"
        which = {"family": family, "family_change": means[family]}
        rows.append(which | rest.columns("change") | {"n": rest.n, "decisive": decisive})
    return pd.DataFrame(rows)
