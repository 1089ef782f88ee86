"""Ridge readouts, cross-validated over both items and families."""

from dataclasses import dataclass

import numpy as np

from mapdiff.stats.arrays import Array, Matrix, correlation
from mapdiff.stats.ridge import AffineMap, Inputs, RidgePath, input_scale, tune_penalty

FOLDS = 4

Folds = list[tuple[Array, Array]]  # train and test masks


@dataclass(frozen=True)
class Fitted:
    readout: AffineMap  # on `columns`
    columns: Array
    out_of_fold: Array  # [n]


def crossed_folds(items: Array, families: Array, rng: np.random.Generator) -> Folds:
    """Train and test masks. Each row is tested once, and training omits its item and family if it can."""
    item = fold_of(items, rng)
    family = fold_of(families, rng)
    folds = []
    for i, f in sorted(set(zip(item, family, strict=True))):
        test = (item == i) & (family == f)
        choices = ((item != i) & (family != f), item != i, ~test, test)
        folds.append((next(train for train in choices if train.any()), test))
    return folds


def fold_of(labels: Array, rng: np.random.Generator) -> Array:
    """A random fold [n] for each row, the same for rows with the same label."""
    groups, index = np.unique(labels, return_inverse=True)
    return rng.permutation(len(groups))[index] % FOLDS


def fit_readout(x: Matrix, y: Array, folds: Folds, pick: int | None = None) -> Fitted:
    """Cross-validated ridge of y [n] on x [n, m], or on the `pick` columns that correlate most with y.

    Columns are selected within each fold, so that the out-of-fold error is not optimistic.
    """
    # Scales use all rows, which leaks no label. Within one fold, a rare feature's sd can be near zero.
    scale = input_scale(x)

    def fit(rows: Array) -> tuple[Array, RidgePath]:
        columns = np.arange(x.shape[1])
        x_train = x[rows]
        if pick is not None:
            columns = np.sort(np.argsort(-np.abs(correlation(x_train, y[rows])), kind="stable")[:pick])
            x_train = x_train[:, columns]
        return columns, RidgePath(Inputs(x_train, scale[columns]), y[rows, None])

    predictors = []
    for train, test in folds:
        columns, path = fit(train)
        predictors.append((test, path.predictor(x[test][:, columns])))

    def out_of_fold(penalty: float) -> Array:
        predicted = np.empty(len(y))
        for test, predict in predictors:
            predicted[test] = predict(penalty)[:, 0]
        return predicted

    penalty, _ = tune_penalty(lambda penalty: float(np.mean((out_of_fold(penalty) - y) ** 2)))
    columns, path = fit(np.ones(len(y), bool))
    return Fitted(path.at(penalty), columns, out_of_fold(penalty))
