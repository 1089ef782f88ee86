"""SAE quality metrics: reconstruction, and semantic checks against permutation nulls."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from mapdiff.maths.algebra import gram, solve
from mapdiff.maths.arrays import Array, Matrix, centred
from mapdiff.maths.features import Codes, firing_rate
from mapdiff.maths.goodness import squared_error
from mapdiff.maths.intervals import Clusters, indicator
from mapdiff.maths.readouts import fold_of

DENSE_RATE = 0.5
NULL_DRAWS = 99
TOP_EXAMPLES = 8
PROBED_ROWS = 2048


@dataclass(frozen=True)
class Check:
    """A statistic and the 95th percentile of its permutation null."""

    value: float
    null: float

    @property
    def passes(self) -> bool:
        return self.value > self.null


def _against_null(values: Array | list[float]) -> Check:
    """`values[0]` is the observed statistic, and the rest are draws from the null."""
    return Check(float(values[0]), float(np.quantile(values[1:], 0.95, method="higher")))


def reconstruction(codes: Codes, clusters: Clusters) -> list[dict[str, float]]:
    """Variance explained, L0 and feature counts, for pre and then post. A constant offset counts as error."""
    sae, (pre, post) = codes.sae, codes.states
    rebuilt = sae.decode(codes.pre), sae.decode(codes.post)
    change = post - pre
    kept = clusters.explained(squared_error(rebuilt[1] - rebuilt[0], change), np.square(change).sum(1))
    figures = []
    for side, states in enumerate((pre, post)):
        rate, other = codes.rates[side], codes.rates[1 - side]
        spread = squared_error(states.mean(0, dtype=float), states)
        figures.append(
            {
                **clusters.explained(squared_error(rebuilt[side], states), spread).columns(
                    "variance_explained"
                ),
                "l0": rate.sum(),
                "features": len(rate),
                "dead": int((rate == 0).sum()),
                "dense": int((rate > DENSE_RATE).sum()),
                "only_here": int(((rate > 0) & (other == 0)).sum()),
                "difference_kept": kept.value,
            }
        )
    return figures


def probe(x: Matrix, labels: Array, items: Array, rng: np.random.Generator) -> Check:
    """A ridge probe's balanced accuracy, cross-validated by item, against a label-permutation null.

    All columns share one scale, since standardising each would blow up rare features.
    """
    if len(labels) > PROBED_ROWS:
        sample = np.sort(rng.permutation(len(labels))[:PROBED_ROWS])
        x, labels, items = x[sample], labels[sample], items[sample]
    classes, truth = np.unique(labels, return_inverse=True)
    by_item = indicator(items)
    first = by_item.indices[by_item.indptr[:-1]]
    item = np.unique(items, return_inverse=True)[1]
    # A label that is constant within items is permuted by item, or the null would be too narrow.
    unit, owner = (first, item) if (truth[first][item] == truth).all() else (np.arange(len(labels)),) * 2
    targets = np.stack([truth, *(rng.permutation(truth[unit])[owner] for _ in range(NULL_DRAWS))], axis=1)
    one_hot = targets[:, :, None] == np.arange(len(classes))
    balanced = (one_hot / one_hot.mean(0)).reshape(len(labels), -1)
    # Kernel ridge (the dual form), so that wide codes stay sparse.
    kernel = (x.astype(float) @ x.T).toarray() if sparse.issparse(x) else gram(centred(x).T)
    penalty = max(kernel.diagonal().mean() - kernel.mean(), 1e-9 * kernel.mean(), 1e-24)  # the total variance
    fold, guess = fold_of(items, rng), np.empty_like(targets)
    for test in (fold == f for f in np.unique(fold)):
        inner = kernel[:, ~test] - kernel[np.ix_(~test, ~test)].mean(0)
        inner -= inner.mean(1, keepdims=True)
        scores = solve(inner[~test], penalty, inner[test].T).T @ centred(balanced[~test])
        guess[test] = scores.reshape(test.sum(), -1, len(classes)).argmax(2)
    recall = ((guess == targets)[:, :, None] & one_hot).sum(0) / one_hot.sum(0)
    return _against_null(recall.mean(1))


def top_rows(codes: sparse.csr_array, features: Array) -> Array:
    """Indices of each feature's top-activating rows, [len(features), TOP_EXAMPLES]. See `with_examples`."""
    own = codes[:, features].tocoo()
    order = np.lexsort((own.row, -own.data, own.col))
    firsts = np.searchsorted(own.col[order], np.arange(len(features)))
    return own.row[order][firsts[:, None] + np.arange(TOP_EXAMPLES)]


def with_examples(*codes: sparse.csr_array) -> Array:
    """The features that fire on at least `TOP_EXAMPLES` rows in each of `codes`."""
    counts = [np.rint(firing_rate(c) * c.shape[0]) for c in codes]
    return np.flatnonzero(np.min(counts, axis=0) >= TOP_EXAMPLES)


def coherence(top: Array, embeddings: Array, rng: np.random.Generator) -> Check:
    """Mean pairwise cosine of a feature's `top` examples' unit embeddings [n, e], against shuffled rows."""

    def closeness(vectors: Array) -> float:
        size = top.shape[1]
        return float(((vectors[top].sum(1) ** 2).sum(1).mean() - size) / (size * (size - 1)))

    return _against_null(
        [closeness(embeddings), *(closeness(rng.permutation(embeddings)) for _ in range(NULL_DRAWS))]
    )


def consistency(pre: Array, post: Array, rng: np.random.Generator) -> Check:
    """The cosine between a feature's examples on pre and on post, against pairing features at random.

    Both arguments are the embeddings of each feature's top examples, [features, examples, e].
    """
    pre, post = (v.mean(1) / np.linalg.norm(v.mean(1), axis=1, keepdims=True) for v in (pre, post))
    pairings = [post, *(rng.permutation(post) for _ in range(NULL_DRAWS))]
    return _against_null([float((pre * other).sum(1).mean()) for other in pairings])
