"""Linear predictors of the change in answer states and in behavior: the relationships and their baselines."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from mapdiff.maths.arrays import Array, Matrix, centred, column_means
from mapdiff.maths.features import Encoded
from mapdiff.maths.maps import MapPair
from mapdiff.maths.readouts import Folds, crossed_folds, fit_readout
from mapdiff.maths.ridge import AffineMap, tuned_ridge

CEILING = "actual_answers"
COMBINED = "baseline_plus_relationships"
RIVALS = ("constant", "sae_difference", "mean_difference", "direct", "two_maps", "picked_features")
WITHOUT_MAPS, NGRAMS = "account_without_maps", "prompt_ngrams"  # the rivals that method 2 adds
FEWEST_SCORED_ROWS = 16


def role(predictor: str) -> str:
    if predictor.startswith("random_features"):
        return "control"
    return (
        "baseline"
        if predictor in (*RIVALS, WITHOUT_MAPS, NGRAMS)
        else "ceiling"
        if predictor == CEILING
        else "relationships"
    )


def view(name: str, features: Array, rows: Encoded, maps: MapPair, ngrams: Matrix = None) -> Matrix:
    """The design matrix [n, inputs] of the predictor `name`. Only the ceiling uses the answers."""
    match name:
        case "constant":
            return np.empty((len(rows.states), 0))
        case "sae_difference":
            return rows.context.only(features).change
        case "mean_difference":
            return maps.along(rows.saes.answer.encoder[features]).predict_change(rows.states)
        case "direct":
            return np.hstack([rows.states.context_pre, rows.states.context_post])
        case "two_maps":
            return maps.predict_change(rows.states)
        case "actual_answers":
            return rows.answer.only(features).change
        case "prompt_ngrams":
            return ngrams
        case _:
            return rows.context.mean(features)


@dataclass(frozen=True)
class Predictors:
    features: dict[str, Array]  # the SAE features that each predictor reads
    of_states: dict[str, AffineMap]  # readouts of Δa
    of_behavior: dict[str, AffineMap]  # readouts of the behavior change; empty without scores
    best_baseline: str | None
    answer_weights: Array  # w_k for each relationship, [R]

    def states(self, rows: Encoded, maps: MapPair, ngrams: Matrix = None) -> Iterator[tuple[str, Array]]:
        """Each predictor's name and predicted Δa [n, a], one at a time to save memory."""
        for name, readout in self.of_states.items():
            yield name, readout(view(name, self.features[name], rows, maps, ngrams))
        yield "two_maps", maps.predict_change(rows.states)

    def behavior(self, rows: Encoded, maps: MapPair, ngrams: Matrix = None) -> dict[str, Array]:
        predicted = {
            name: readout(view(name, self.features[name], rows, maps, ngrams))[:, 0]
            for name, readout in self.of_behavior.items()
        }
        if COMBINED in predicted and self.best_baseline:
            predicted[COMBINED] += predicted[self.best_baseline]
        return predicted


def fit_predictors(
    pairs: pd.DataFrame,
    random_sets: Array,
    maps: MapPair,
    splits: tuple[Encoded, Encoded, Encoded],
    behavior_change: Array,
    *,
    firing_floor: float,
    seed: int,
    rival: pd.DataFrame | None = None,
    ngrams: Sequence[Matrix] = (None, None, None),
) -> tuple[Predictors, dict[str, Array]]:
    """Fit predictors of Δa on the fit and tune rows, and of behavior on the scored discovery rows.

    Also returns each baseline's out-of-fold residuals on the scored rows, which select the best one.
    Method 2 adds the `rival` account's terms, and each split's `ngrams` [n, terms].
    """
    fit, tune, discovery = splits
    j, k = pairs.context_feature.to_numpy(), pairs.answer_feature.to_numpy()
    live_context, live_answer = (
        c.live_on_either(firing_floor) for c in (discovery.context, discovery.answer)
    )
    spread = discovery.answer_sd(live_answer).clip(min=1e-12)  # zero if the answer states are constant
    shift = np.abs(column_means(discovery.answer.only(live_answer).change)) / spread
    features = {
        **dict.fromkeys(("constant", "direct", "two_maps"), np.empty(0, int)),
        "sae_difference": live_context,
        "mean_difference": live_answer[np.argsort(-shift, kind="stable")[: len(set(k))]],
        CEILING: live_answer,
        **{f"random_features_{i + 1}": np.unique(chosen) for i, chosen in enumerate(random_sets)},
    }
    if ngrams[0] is not None:
        features[NGRAMS] = np.empty(0, int)
    free = list(features)
    if len(pairs):
        features |= {"relationships": j, COMBINED: j}

    of_behavior: dict[str, AffineMap] = {}
    errors: dict[str, Array] = {}
    best, weights = None, np.zeros(len(pairs))
    scored = ~np.isnan(behavior_change)
    if scored.sum() >= FEWEST_SCORED_ROWS:
        states, y = discovery.states, behavior_change[scored]
        folds = crossed_folds(states.items[scored], states.families[scored], np.random.default_rng(seed))
        fitted = {
            name: fit_readout(view(name, features[name], discovery, maps, ngrams[2])[scored], y, folds)
            for name in free
        }
        every = discovery.context.only(live_context).mean[scored]
        fitted["picked_features"] = fit_readout(every, y, folds, pick=len(set(j)))
        features["picked_features"] = live_context[fitted["picked_features"].columns]
        of_behavior = {name: result.readout for name, result in fitted.items()}
        errors = {name: y - fitted[name].out_of_fold for name in (*RIVALS, NGRAMS) if name in fitted}
        if rival is not None and len(rival):
            features[WITHOUT_MAPS] = rival.context_feature.to_numpy()
            _, form, z = _constrained(rival, discovery, scored, y, folds)
            of_behavior[WITHOUT_MAPS] = one_scale(form, z, y[:, None])
            errors[WITHOUT_MAPS] = y - fit_readout(z @ form.T, y, folds).out_of_fold
        best = min(errors, key=lambda name: float(np.mean(errors[name] ** 2)))
        if len(pairs):
            weights, form, z = _constrained(pairs, discovery, scored, y, folds)
            of_behavior["relationships"] = one_scale(form, z, y[:, None])
            added = one_scale(form, z, errors[best][:, None]).weight
            # The intercept stays the baseline's, so that any gain is the relationships' own.
            of_behavior[COMBINED] = AffineMap(added, -added @ z.mean(0))

    change, tune_change = fit.states.answer_change, tune.states.answer_change
    of_states = {
        name: tuned_ridge(
            view(name, features[name], fit, maps, ngrams[0]),
            change,
            view(name, features[name], tune, maps, ngrams[1]),
            tune_change,
        )
        for name in features
        if name not in ("two_maps", "relationships", COMBINED, WITHOUT_MAPS)
    }
    if len(pairs):
        of_states["relationships"] = through_pairs(pairs, fit)
    return Predictors(features, of_states, of_behavior, best, weights), errors


def through_pairs(pairs: pd.DataFrame, fit: Encoded) -> AffineMap:
    """Δa from z̄ of each pair, in proportion to its sensitivity, with one fitted scale."""
    form = fit.saes.answer.unit_writers(pairs.answer_feature.to_numpy()).T * pairs.sensitivity.to_numpy()
    return one_scale(form, fit.context.mean(pairs.context_feature.to_numpy()), fit.states.answer_change)


def _constrained(
    pairs: pd.DataFrame, rows: Encoded, scored: Array, y: Array, folds: Folds
) -> tuple[Array, Array, Array]:
    """Each pair's w_k [R], the form w_k S[k, j] [1, R], and z̄ [scored rows, R].

    A free weight for each context feature would absorb S and test nothing about it.
    """
    distinct, position = np.unique(pairs.answer_feature.to_numpy(), return_inverse=True)
    weights = fit_readout(rows.answer.change(distinct)[scored], y, folds).readout.weight[0, position]
    z = rows.context.mean(pairs.context_feature.to_numpy())[scored]
    return weights, (weights * pairs.sensitivity.to_numpy())[None], z


def one_scale(form: Array, x: Array, y: Array) -> AffineMap:
    """The least-squares map of the form `scale · form`, with an intercept."""
    z = centred(x)
    size = np.vdot(z.T @ z, form.T @ form)
    weight = form * (np.vdot(z, centred(y) @ form) / size if size > 0 else 0.0)
    return AffineMap(weight, column_means(y) - weight @ column_means(x))
