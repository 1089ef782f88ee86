"""The account: Δa ≈ b + Σ_t weight_t · z̄_j(t) · D_k(t), over a few terms t, by forward selection.

Each step adds the context feature whose answer features most lower the error under crossed folds. All of it
works on sufficient statistics, so a step costs nothing per row.
"""

import warnings
from dataclasses import dataclass, fields
from typing import NamedTuple

import numpy as np
import pandas as pd

from mapdiff.method import frozen
from mapdiff.method.features.codes import Encoded, FeatureSets, Saes
from mapdiff.method.features.saes import load_saes
from mapdiff.method.maps.fit import load_maps
from mapdiff.method.splits import load_split
from mapdiff.record.run import Run
from mapdiff.runner.stage_run import StageRun
from mapdiff.stats.arrays import Array, column_means, column_variances
from mapdiff.stats.cross_validation import crossed_folds

ACCOUNTS = "frozen/accounts.safetensors"
ACCOUNT = "account"
WITHOUT_MAPS = "account_without_maps"  # its rival, which is chosen without ΔM

CONTEXT_POOL = 256  # context features that may be chosen
ANSWER_POOL = 64  # answer features that may be chosen for each
TRIED = 6  # context features whose sparse fit is tried at each step
RIDGE = 0.05  # as a share of each term's sum of squares


@dataclass(frozen=True)
class Account:
    """T terms, in the order chosen. Row s of `weights` and `biases` refits the first s + 1 features."""

    context: Array  # [T]
    answer: Array  # [T]
    weights: Array  # [sizes, T]
    biases: Array  # [sizes, a]

    def predict(self, rows: Encoded, size: int = -1) -> Array:
        """Δa [n, a], by row `size` of the weights."""
        amounts = rows.context.mean(self.context) * self.weights[size]
        return amounts @ rows.saes.answer.decoder[self.answer] + self.biases[size]

    def terms(self, rows: Encoded) -> pd.DataFrame:
        """As pairs, whose `sensitivity` is in preactivations of the answer feature, like S."""
        sae = rows.saes.answer
        self_gain = (sae.encoder[self.answer] * sae.decoder[self.answer]).sum(1)
        return pd.DataFrame(
            {
                "context_feature": self.context,
                "answer_feature": self.answer,
                "sensitivity": self.weights[-1] * self_gain,
            }
        )


def account(run: StageRun) -> None:
    """Fit the account and its rival on the fit and tune rows, which are all that the baselines of Δa get."""
    floor = run.plan.relationships.firing_floor.value
    saes = load_saes(run)
    rows = Encoded(load_split(run, "fit").states.join(load_split(run, "tune").states), saes)
    discovery = load_split(run, "discovery").encoded(saes)
    live = FeatureSets(discovery.context.live_on_either(floor), discovery.answer.live_on_either(floor))
    # At most half of the live features, so that as many others are left to be its controls.
    sizes = min(run.plan.account.context_features, len(live.context) // 2), run.plan.account.answer_features
    arrays: dict[str, Array] = {}
    for name, operator_change in {ACCOUNT: load_maps(run).operator_change, WITHOUT_MAPS: None}.items():
        fitted = fit_account(rows, live, operator_change, sizes, run.rng("account"))
        arrays |= {f"{name}/{part}": array for part, array in vars(fitted).items()}
    run.write_arrays(ACCOUNTS, frozen.narrowed(arrays))


def load_accounts(run: Run) -> dict[str, Account]:
    arrays = frozen.widened(run.arrays(ACCOUNTS))
    return {
        name: Account(*(arrays[f"{name}/{part.name}"] for part in fields(Account)))
        for name in (ACCOUNT, WITHOUT_MAPS)
    }


def sensitivities(terms: pd.DataFrame, operator_change: Array, saes: Saes) -> Array:
    """The entries of S = E ΔM D at these terms, [T]."""
    encoder_rows = saes.answer.encoder[terms.answer_feature.to_numpy()]
    decoder_rows = saes.context.decoder[terms.context_feature.to_numpy()]
    return ((encoder_rows @ operator_change) * decoder_rows).sum(1)


def fit_account(
    rows: Encoded,
    live: FeatureSets,
    operator_change: Array | None,
    sizes: tuple[int, int],
    rng: np.random.Generator,
) -> Account:
    """At most `sizes` of the `live` context features, and of answer features for each.

    They are drawn from the largest entries of S. Without `operator_change`, the covariance of z̄ with Δa
    takes its place, which gives the rival that does not use the maps.
    """
    most_context, most_answer = sizes
    y = rows.states.answer_change.astype(float)
    context_pool, answer_pools = _pools(rows, live, y, operator_change)
    z = rows.context.only(context_pool).mean.toarray()
    decoder = rows.saes.answer.decoder.astype(float)

    def moments(of_rows: Array, about_rows: Array) -> _Moments:
        centred_z = z[of_rows] - z[about_rows].mean(0)
        return _Moments(centred_z.T @ centred_z, centred_z.T @ (y[of_rows] - y[about_rows].mean(0)))

    all_rows = np.ones(len(y), bool)
    folds = crossed_folds(rows.states.items, rows.states.families, rng)
    selection = _Selection(
        whole=moments(all_rows, all_rows),
        folds=[(moments(train, train), moments(test, train)) for train, test in folds],
        decoder=decoder,
    )

    j = np.empty(0, int)  # each term's column of z
    k = np.empty(0, int)  # each term's answer feature
    path = [np.empty(0)]  # the weights after each step
    gain = 0.0
    while len(path) <= most_context:
        residual = selection.whole.residual(j, decoder[k], path[-1])
        steps = []
        for column in selection.promising(j, k):
            pool = answer_pools[column]
            written = pool[_matching_pursuit(residual[column], decoder[pool], most_answer)]
            terms = np.append(j, np.full(len(written), column)), np.append(k, written)
            steps.append((selection.gain(*terms), *terms))
        best = max(steps, key=lambda step: step[0], default=None)
        if best is None or best[0] <= gain:
            break
        gain, j, k = best
        path.append(selection.solve(selection.whole, j, k))
    weights = np.stack([np.pad(step, (0, len(j) - len(step))) for step in path[1:] or path])
    return Account(context_pool[j], k, weights, column_means(y) - (weights * z.mean(0)[j]) @ decoder[k])


def _pools(rows: Encoded, live: FeatureSets, y: Array, operator_change: Array | None) -> tuple[Array, Array]:
    """The context features that may be chosen, [J], and the answer features for each, [J, K]."""
    codes = rows.context.only(live.context).mean
    context_sd = np.sqrt(column_variances(codes))
    if operator_change is None:
        effects = codes.T @ (y - column_means(y)) / np.maximum(context_sd, 1e-12)[:, None]
    else:
        effects = (rows.saes.context.decoder[live.context] * context_sd[:, None]) @ operator_change.T
    strength = np.linalg.norm(effects, axis=1) * (context_sd > 0)
    strongest = np.argsort(-strength, kind="stable")[: min(CONTEXT_POOL, np.count_nonzero(strength))]
    on_answers = np.abs(effects[strongest] @ rows.saes.answer.encoder[live.answer].T)
    on_answers = on_answers / np.maximum(rows.answer_sd(live.answer), 1e-12)
    return live.context[strongest], live.answer[
        np.argsort(-on_answers, axis=1, kind="stable")[:, :ANSWER_POOL]
    ]


def _matching_pursuit(target: Array, atoms: Array, most: int) -> Array:
    """Up to `most` rows of `atoms` [K, a] that span `target` [a] best, the one with most weight first."""
    from sklearn.linear_model import orthogonal_mp  # slow to import
    from sklearn.preprocessing import normalize

    if not len(atoms):
        return np.empty(0, int)
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # that fewer atoms sufficed
        weights = orthogonal_mp(
            normalize(atoms).T, normalize(target[None])[0], n_nonzero_coefs=min(most, len(atoms))
        )
    return np.argsort(-np.abs(np.atleast_1d(weights)), kind="stable")[: np.count_nonzero(weights)]


class _Moments(NamedTuple):
    gram: Array  # ZᵀZ, [J, J]
    cross: Array  # ZᵀY, [J, a]

    def normal_equations(self, j: Array, decoder_rows: Array) -> tuple[Array, Array]:
        return self.gram[np.ix_(j, j)] * (decoder_rows @ decoder_rows.T), (self.cross[j] * decoder_rows).sum(
            1
        )

    def residual(self, j: Array, decoder_rows: Array, weights: Array) -> Array:
        """Zᵀ (Y − prediction), [J, a]."""
        return self.cross - (self.gram[:, j] * weights) @ decoder_rows


@dataclass(frozen=True)
class _Selection:
    """Ridge fits of a set of terms, each a column j of Z and an answer feature k."""

    whole: _Moments
    folds: list[tuple[_Moments, _Moments]]  # train and test
    decoder: Array

    def solve(self, moments: _Moments, j: Array, k: Array) -> Array:
        left, right = moments.normal_equations(j, self.decoder[k])
        penalty = RIDGE * np.diag(self.whole.gram)[j] * np.square(self.decoder[k]).sum(1)
        return np.linalg.solve(left + np.diag(penalty + 1e-12), right)

    def gain(self, j: Array, k: Array) -> float:
        """The out-of-fold squared error that these terms avoid."""
        total = 0.0
        for train, test in self.folds:
            weights = self.solve(train, j, k)
            left, right = test.normal_equations(j, self.decoder[k])
            total += weights @ (2 * right - left @ weights)
        return total

    def promising(self, j: Array, k: Array) -> Array:
        """The unused context features whose dense, best-shrunk fit to the residual gains most out of fold."""
        agreement = np.zeros(len(self.whole.gram))
        size = np.zeros(len(self.whole.gram))
        for train, test in self.folds:
            weights = self.solve(train, j, k)
            fitted = train.residual(j, self.decoder[k], weights)
            fitted /= (np.diag(train.gram) + RIDGE * np.diag(self.whole.gram))[:, None]
            agreement += (fitted * test.residual(j, self.decoder[k], weights)).sum(1)
            size += np.square(fitted).sum(1) * np.diag(test.gram)
        agreement[j] = 0
        gains = np.maximum(agreement, 0) ** 2 / np.maximum(size, 1e-300)
        return np.argsort(-gains, kind="stable")[: min(TRIED, np.count_nonzero(gains))]
