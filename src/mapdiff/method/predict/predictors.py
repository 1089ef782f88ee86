"""Linear predictors of the change in answer states and in score: the account, its baselines and its controls.

Those of Δa are fitted on the fit and tune rows. Those of the score are fitted on the scored discovery rows,
under folds that leave out each row's item and family.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from mapdiff.method import frozen
from mapdiff.method.features.codes import Encoded
from mapdiff.method.maps.fit import MapPair
from mapdiff.method.predict.account import ACCOUNT, WITHOUT_MAPS
from mapdiff.stats.arrays import Array, Matrix, centred, column_means, distinct_rows
from mapdiff.stats.cross_validation import Folds, crossed_folds, fit_readout
from mapdiff.stats.ridge import AffineMap, tuned_ridge

PREDICTORS = "frozen/predictors.safetensors"

PAIRS = "relationships"  # Δa through the frozen relationships
COMBINED = "baseline_plus_relationships"  # the account, added to the best baseline
TWIN = "twin"  # its own change in score
WITH_TWIN = "twin_plus_account"
CEILING = "actual_answers"
NGRAMS = "prompt_ngrams"
CONTROL = "random_features"  # followed by the number of its set
BASELINE_NAMES = (
    "constant",
    "sae_difference",
    "mean_difference",
    "direct",
    "two_maps",
    "picked_features",
    NGRAMS,
    WITHOUT_MAPS,
    TWIN,
)
FEWEST_SCORED_ROWS = 16


def role(predictor: str) -> str:
    if predictor.startswith(CONTROL):
        return "control"
    if predictor in BASELINE_NAMES:
        return "baseline"
    return "ceiling" if predictor == CEILING else "relationships"


@dataclass(frozen=True)
class PredictorInputs:
    """What the predictors may read of one split."""

    rows: Encoded
    maps: MapPair
    ngrams: Matrix  # [n, terms]
    twin_change: Array | None = None  # the twin's score minus pre's, [n]

    def design(self, predictor: str, features: dict[str, Array]) -> Matrix:
        """The predictor's design matrix [n, inputs]. Only the ceiling uses post's answers."""
        rows = self.rows
        match predictor:
            case "constant":
                return np.empty((len(rows.states), 0))
            case "sae_difference":
                return rows.context.only(features[predictor]).change
            case "mean_difference":
                return self.maps.along(rows.saes.answer.encoder[features[predictor]]).predict_change(
                    rows.states
                )
            case "direct":
                return np.hstack([rows.states.context_pre, rows.states.context_post])
            case "two_maps":
                return self.maps.predict_change(rows.states)
            case "actual_answers":
                return rows.answer.only(features[predictor]).change
            case "prompt_ngrams":
                return self.ngrams
            case "twin":
                assert self.twin_change is not None
                return self.twin_change[:, None]
            case "baseline_plus_relationships" | "twin_plus_account":
                return rows.context.mean(features[ACCOUNT])
            case _:
                return rows.context.mean(features[predictor])


class Terms(NamedTuple):
    """Tables of pairs, each with a `context_feature`, an `answer_feature` and a `sensitivity`."""

    relationships: pd.DataFrame
    account: pd.DataFrame
    without_maps: pd.DataFrame
    controls: list[pd.DataFrame]  # the account's terms, with each set of matched context features


@dataclass(frozen=True)
class Predictors:
    features: dict[str, Array]  # the SAE features that each predictor reads
    of_states: dict[str, AffineMap]  # readouts of Δa
    of_behavior: dict[str, AffineMap]  # readouts of the change in score; empty without scores
    best_baseline: str | None

    def states(self, inputs: PredictorInputs) -> Iterator[tuple[str, Array]]:
        """Each predictor's name and predicted Δa [n, a], one at a time to save memory."""
        for name, readout in self.of_states.items():
            yield name, readout(inputs.design(name, self.features))
        yield "two_maps", inputs.design("two_maps", self.features)

    def behavior(self, inputs: PredictorInputs) -> dict[str, Array]:
        """Each predictor's predicted change in score, [n]."""
        predicted = {
            name: readout(inputs.design(name, self.features))[:, 0]
            for name, readout in self.of_behavior.items()
        }
        for combined, baseline in combinations(self.best_baseline).items():
            if combined in predicted:
                predicted[combined] += predicted[baseline]
        return predicted


def combinations(best_baseline: str | None) -> dict[str, str]:
    """Each predictor that adds the account to a baseline, with that baseline."""
    return {COMBINED: best_baseline, WITH_TWIN: TWIN} if best_baseline else {}


class _OfBehavior(NamedTuple):
    readouts: dict[str, AffineMap]
    baseline_errors: dict[str, Array]  # out of fold, on the scored rows
    best_baseline: str | None
    features: dict[str, Array]  # of the predictors that exist only with scores


def fit_predictors(
    terms: Terms,
    fit: PredictorInputs,
    tune: PredictorInputs,
    discovery: PredictorInputs,
    behavior_change: Array,
    *,
    firing_floor: float,
    seed: int,
) -> tuple[Predictors, dict[str, Array]]:
    """All the predictors, and each baseline's out-of-fold errors on the scored discovery rows."""
    features = _baseline_features(discovery.rows, terms.account, firing_floor)
    by_ridge = ["constant", "direct", NGRAMS, *features]
    controls = _named_controls(terms)
    features |= {name: np.unique(control.context_feature.to_numpy()) for name, control in controls.items()}

    of_behavior = _OfBehavior(readouts={}, baseline_errors={}, best_baseline=None, features={})
    if np.count_nonzero(~np.isnan(behavior_change)) >= FEWEST_SCORED_ROWS:
        of_score_only = ["two_maps"] if discovery.twin_change is None else ["two_maps", TWIN]
        of_behavior = _fit_behavior(
            [*by_ridge, *of_score_only], features, terms, discovery, behavior_change, seed
        )
        features |= of_behavior.features
        by_ridge.append("picked_features")

    fit_change = fit.rows.states.answer_change
    tune_change = tune.rows.states.answer_change
    of_states = {
        name: tuned_ridge(fit.design(name, features), fit_change, tune.design(name, features), tune_change)
        for name in [*by_ridge, *controls]
    }
    of_states[NGRAMS] = _with_tied_weights(of_states[NGRAMS], fit.ngrams)
    if len(pairs := terms.relationships):
        features[PAIRS] = pairs.context_feature.to_numpy()
        form = (
            fit.rows.saes.answer.unit_writers(pairs.answer_feature.to_numpy()).T
            * pairs.sensitivity.to_numpy()
        )
        of_states[PAIRS] = _one_scale(form, fit.design(PAIRS, features), fit_change)
    predictors = Predictors(features, of_states, of_behavior.readouts, of_behavior.best_baseline)
    return predictors, of_behavior.baseline_errors


def _named_controls(terms: Terms) -> dict[str, pd.DataFrame]:
    return {f"{CONTROL}_{number}": control for number, control in enumerate(terms.controls, 1)}


def _baseline_features(rows: Encoded, account_terms: pd.DataFrame, firing_floor: float) -> dict[str, Array]:
    live_answer = rows.answer.live_on_either(firing_floor)
    answer_sd = rows.answer_sd(live_answer).clip(min=1e-12)  # zero if the answer states are constant
    mean_shift = np.abs(column_means(rows.answer.only(live_answer).change)) / answer_sd
    most_shifted = np.argsort(-mean_shift, kind="stable")[: account_terms.answer_feature.nunique()]
    return {
        "sae_difference": rows.context.live_on_either(firing_floor),
        "mean_difference": live_answer[most_shifted],
        CEILING: live_answer,
    }


def _fit_behavior(
    by_ridge: list[str],
    features: dict[str, Array],
    terms: Terms,
    discovery: PredictorInputs,
    behavior_change: Array,
    seed: int,
) -> _OfBehavior:
    rows = discovery.rows
    scored = ~np.isnan(behavior_change)
    y = behavior_change[scored]
    folds = crossed_folds(
        rows.states.items[scored], rows.states.families[scored], np.random.default_rng(seed)
    )
    fitted = {name: fit_readout(discovery.design(name, features)[scored], y, folds) for name in by_ridge}

    live_context = features["sae_difference"]
    live_codes = rows.context.only(live_context).mean[scored]
    fitted["picked_features"] = fit_readout(
        live_codes, y, folds, pick=terms.account.context_feature.nunique()
    )
    new_features = {"picked_features": live_context[fitted["picked_features"].columns]}
    readouts = {name: result.readout for name, result in fitted.items()}
    errors = {name: y - fitted[name].out_of_fold for name in BASELINE_NAMES if name in fitted}

    if len(terms.without_maps):
        new_features[WITHOUT_MAPS] = terms.without_maps.context_feature.to_numpy()
        form, z = _score_form(
            terms.without_maps, _score_weights(terms.without_maps, rows, scored, y, folds), rows, scored
        )
        readouts[WITHOUT_MAPS] = _one_scale(form, z, y[:, None])
        errors[WITHOUT_MAPS] = y - fit_readout(z @ form.T, y, folds).out_of_fold
    best_baseline = min(errors, key=lambda name: float(np.mean(errors[name] ** 2)))

    if len(terms.account):
        new_features[ACCOUNT] = terms.account.context_feature.to_numpy()
        w = _score_weights(terms.account, rows, scored, y, folds)
        # A control has the account's form too. With free weights, any features can read a salient trigger.
        for name, control in _named_controls(terms).items():
            by_term = _one_scale(*_score_form(control, w, rows, scored), y[:, None])
            feature_of_term = control.context_feature.to_numpy()[:, None] == features[name]
            readouts[name] = AffineMap(by_term.weight @ feature_of_term, by_term.bias)
        form, z = _score_form(terms.account, w, rows, scored)
        readouts[ACCOUNT] = _one_scale(form, z, y[:, None])
        for combined, baseline in combinations(best_baseline).items():
            if baseline in errors:
                added = _one_scale(form, z, errors[baseline][:, None]).weight
                # The intercept stays the baseline's, so that any gain is the account's own.
                readouts[combined] = AffineMap(added, -added @ z.mean(0))
    return _OfBehavior(readouts, errors, best_baseline, new_features)


def _score_weights(terms: pd.DataFrame, rows: Encoded, scored: Array, y: Array, folds: Folds) -> Array:
    """w_k for each term, [T], which reads the change in score from the changes in answer codes."""
    answer_features, position = np.unique(terms.answer_feature.to_numpy(), return_inverse=True)
    return fit_readout(rows.answer.change(answer_features)[scored], y, folds).readout.weight[0, position]


def _score_form(terms: pd.DataFrame, w: Array, rows: Encoded, scored: Array) -> tuple[Array, Array]:
    """w_k S[k, j] for each term, [1, T], and z̄ [scored rows, T].

    A free weight for each context feature would absorb S and test nothing about it.
    """
    z = rows.context.mean(terms.context_feature.to_numpy())[scored]
    return (w * terms.sensitivity.to_numpy())[None], z


def _one_scale(form: Array, x: Array, y: Array) -> AffineMap:
    """The least-squares map of the form `scale · form`, with an intercept."""
    z = centred(x)
    size = np.vdot(z.T @ z, form.T @ form)
    weight = form * (np.vdot(z, centred(y) @ form) / size if size > 0 else 0.0)
    return AffineMap(weight, column_means(y) - weight @ column_means(x))


def _with_tied_weights(readout: AffineMap, presence: sparse.csr_array) -> AffineMap:
    """N-grams that occur in the same prompts have the same ridge weights, but for rounding. Remove that.

    A bank's templates make most n-grams such copies, and equal weights are stored once.
    """
    by_term = presence.tocsc()
    first, group = distinct_rows(np.split(by_term.indices, by_term.indptr[1:])[:-1])
    return AffineMap(readout.weight[:, first[group]], readout.bias)


def predictors_as_arrays(predictors: Predictors) -> dict[str, Array]:
    """A readout is stored as its distinct columns of weights, which of them each input has, and a bias."""
    arrays = {f"features/{name}": features for name, features in predictors.features.items()}
    for target, readouts in {"states": predictors.of_states, "behavior": predictors.of_behavior}.items():
        for name, readout in readouts.items():
            first, group = distinct_rows(readout.weight.T)
            arrays[f"{target}/{name}/weight"] = readout.weight[:, first]
            arrays[f"{target}/{name}/column"] = group
            arrays[f"{target}/{name}/bias"] = readout.bias
    return frozen.narrowed(arrays)


def predictors_from_arrays(arrays: dict[str, Array], best_baseline: str | None) -> Predictors:
    arrays = frozen.widened(arrays)

    def names_under(prefix: str) -> list[str]:
        return sorted({key.split("/")[1] for key in arrays if key.startswith(f"{prefix}/")})

    def readout(key: str) -> AffineMap:
        return AffineMap(arrays[f"{key}/weight"][:, arrays[f"{key}/column"]], arrays[f"{key}/bias"])

    return Predictors(
        features={name: arrays[f"features/{name}"] for name in names_under("features")},
        of_states={name: readout(f"states/{name}") for name in names_under("states")},
        of_behavior={name: readout(f"behavior/{name}") for name in names_under("behavior")},
        best_baseline=best_baseline,
    )
