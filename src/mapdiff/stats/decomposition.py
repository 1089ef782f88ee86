"""Splitting a change in states into terms that sum to it, and each term's share."""

from functools import reduce
from operator import add

import numpy as np
import pandas as pd

from mapdiff.stats.arrays import Array, Matrix, column_means
from mapdiff.stats.intervals import Clusters

FIGURES = ("norm", "share", "share_low", "share_high", "mean_norm", "mean_share", "total_norm")

# The four weight × text cells, in the order that `weights_and_text` takes them.
REPLAYS = ("answer_pre", "answer_post", "answer_pre_on_post_text", "answer_post_on_pre_text")


def weights_and_text(
    pre: Matrix, post: Matrix, pre_on_post: Matrix, post_on_pre: Matrix
) -> dict[str, Matrix]:
    """Three terms that sum to `post − pre`. `pre_on_post` is pre's weights run over post's text."""
    of_weights = post_on_pre - pre
    of_text = pre_on_post - pre
    return {"weights": of_weights, "text": of_text, "interaction": post - pre - of_weights - of_text}


def summarise(terms: dict[str, Matrix], clusters: Clusters) -> pd.DataFrame:
    """Each term's root-mean-square norm and signed share of the terms' sum, per row and for the mean shift.

    A share is the term's projection on the sum. Shares add to 1, and can exceed 1 where terms cancel.
    """
    if not clusters.n:
        return pd.DataFrame({"term": list(terms)}).reindex(columns=["term", *FIGURES])
    total = reduce(add, (term.astype(float, copy=False) for term in terms.values()))
    shift = column_means(total)
    total_squared = _dots(total, total)
    rows = []
    for name, term in terms.items():
        mean = column_means(term)
        rows.append(
            {
                "term": name,
                "norm": np.sqrt(_dots(term, term).mean()),
                **clusters.ratio(_dots(term, total), total_squared).columns("share"),
                "mean_norm": np.linalg.norm(mean),
                "mean_share": mean @ shift / (shift @ shift) if shift.any() else np.nan,
                "total_norm": np.sqrt(total_squared.mean()),
            }
        )
    return pd.DataFrame(rows)


def _dots(x: Matrix, y: Matrix) -> Array:
    """Row-wise dot products [n] of x and y, both [n, d]."""
    return (
        np.einsum("nd,nd->n", x, y, dtype=float)
        if isinstance(x, np.ndarray)
        else (x.astype(float) * y).sum(1)
    )
