"""Exact splits of the change in the answer states."""

import numpy as np
import pandas as pd

from mapdiff.maths.arrays import Array
from mapdiff.maths.intervals import Clusters
from mapdiff.maths.maps import MapPair
from mapdiff.maths.states import States

FIGURES = ("norm", "share", "share_low", "share_high", "mean_norm", "mean_share", "total_norm")


def five_terms(maps: MapPair, states: States) -> dict[str, Array]:
    """Five [n, a] terms that sum to Δa on every row."""
    change, moved = maps.operator_change, states.context_post.astype(float) - states.context_pre
    intercept = change @ maps.centre + maps.post.bias - maps.pre.bias
    return {
        "context": moved @ maps.pre.weight.T,
        "intercept": np.tile(intercept, (len(states), 1)),
        "operator": (states.context_pre - maps.centre) @ change.T,
        "interaction": moved @ change.T,
        "residual": states.answer_change - maps.predict_change(states),
    }


def weights_and_text(pre: Array, post: Array, pre_on_post: Array, post_on_pre: Array) -> dict[str, Array]:
    """Three terms that sum to `post − pre`. `pre_on_post` is pre's weights run over post's text."""
    weights, text = post_on_pre - pre, pre_on_post - pre
    return {"weights": weights, "text": text, "interaction": post - pre - weights - text}


def summarise(terms: dict[str, Array], clusters: Clusters) -> pd.DataFrame:
    """Each term's root-mean-square norm and signed share of the terms' sum, per row and in the mean shift.

    A share is the term's projection on the sum, so shares add to 1 and terms that cancel exceed it.
    """
    if not clusters.n:
        return pd.DataFrame({"term": list(terms)}).reindex(columns=["term", *FIGURES])
    total = np.sum(list(terms.values()), axis=0, dtype=float)
    shift = total.mean(0)
    return pd.DataFrame(
        {
            "term": name,
            "norm": np.sqrt(np.square(term, dtype=float).sum(1).mean()),
            **clusters.ratio((term * total).sum(1), (total**2).sum(1)).columns("share"),
            "mean_norm": np.linalg.norm(term.mean(0, dtype=float)),
            "mean_share": term.mean(0, dtype=float) @ shift / (shift @ shift) if shift.any() else np.nan,
            "total_norm": np.sqrt((total**2).sum(1).mean()),
        }
        for name, term in terms.items()
    )
