"""Empirical coverage of each kind of 95% interval, on 100 simulated items in 24 families."""

import numpy as np
import pandas as pd
from scipy import special

from mapdiff.method.features.codes import Encoded, Saes
from mapdiff.method.maps.shared import SharedMap
from mapdiff.method.patch.reversal import beyond_controls
from mapdiff.method.test.adjusted import with_adjusted, with_shared_error
from mapdiff.method.test.slopes import measure, slopes
from mapdiff.stats.arrays import Array
from mapdiff.stats.intervals import Clusters, Estimate, of_scores
from mapdiff.stats.sae import Sae
from mapdiff.stats.states import States
from validation.worlds import FAMILIES, Rows

SEEDS = 2000
ITEMS = 100
SLOPE = 0.5
SPARSE = 0.05  # the share of rows on which a sparse feature fires
WIDTH = 16
CONTROL_SETS = 19
REVERSED = 0.3


def coverage(seed: int) -> dict[str, float]:
    """For each kind of interval, 1 if it covers the true value, 0 if not, and NaN if it has no estimate."""
    rng = np.random.default_rng(seed)
    rows = Rows(rng, {"fit": ITEMS})
    clusters = Clusters(rows.item, rows.family)
    cases = _scores(rows, clusters) | _slopes(rows, clusters) | _shares(rows, clusters)
    cases["adjusted slope, with M₀’s error"] = _adjusted(rng), SLOPE
    return {
        name: float(estimate.low <= truth <= estimate.high) if np.isfinite(estimate.low) else np.nan
        for name, (estimate, truth) in cases.items()
    }


def _scores(rows: Rows, clusters: Clusters) -> dict[str, tuple[Estimate, float]]:
    def change(before: float, after: float) -> tuple[Estimate, float]:
        both, pre, post = rows.normal(3).T
        pre, post = (
            0.6 * both + 0.8 * noise < special.ndtri(rate) for noise, rate in ((pre, before), (post, after))
        )
        return of_scores(clusters.mean_of_families(1.0 * post - pre)), after - before

    return {
        "change in score": change(0.25, 0.45),
        "change in a rare score": change(0.01, 0.03),
        "share reversed beyond rotating controls": (_reversal(rows, clusters), REVERSED),
    }


def _reversal(rows: Rows, clusters: Clusters) -> Estimate:
    """Post flips 40% of the scores. Each edit flips some back, and the real one `REVERSED` more."""
    count = len(rows.item)
    post = rows.normal(1)[:, 0] < special.ndtri(0.4)
    side_effects = rows.rng.normal(0.2, 0.05, 1 + CONTROL_SETS)
    sets = 1 + rows.rng.random((count, CONTROL_SETS)).argsort(1)[:, :2]
    chances = np.column_stack([np.full(count, side_effects[0] + REVERSED), side_effects[sets]])
    edited = 1.0 * (post[:, None] & (special.ndtr(rows.normal(3)) > chances))
    return beyond_controls(np.zeros(count), 1.0 * post, edited[:, 0], edited[:, 1:], sets, clusters)


def _features(rows: Rows) -> dict[str, Array]:
    rng, count = rows.rng, len(rows.item)
    by_item = rng.random(ITEMS)[rows.item] < SPARSE
    by_family = rng.permutation(FAMILIES)[rows.family] < 4
    return {
        "dense feature": np.maximum(rows.normal(1)[:, 0] + 1, 0),
        "sparse feature": (rows.normal(1)[:, 0] > -special.ndtri(SPARSE)) * (1 + rng.exponential(1, count)),
        "feature of about 5 items": by_item * (1 + rng.exponential(1, count)),
        "feature of 4 families": by_family * (rng.random(count) < 0.5) * (1 + rng.exponential(1, count)),
    }


def _slopes(rows: Rows, clusters: Clusters) -> dict[str, tuple[Estimate, float]]:
    """Slope estimates and their true value, with random slopes and intercepts by item and by family."""
    features = _features(rows)
    x = np.column_stack(list(features.values()))
    y = x * (SLOPE + 0.5 * rows.normal(len(features))) + rows.normal(len(features))
    return {
        f"slope on a {name}": (e, SLOPE) for name, e in zip(features, slopes(clusters, x, y), strict=True)
    }


def _shares(rows: Rows, clusters: Clusters) -> dict[str, tuple[Estimate, float]]:
    fires = rows.normal(1)[:, 0] > -special.ndtri(SPARSE)
    signals = {"dense": rows.normal(1)[:, 0], "sparse": (fires - SPARSE) / np.sqrt(SPARSE * (1 - SPARSE))}
    cases = {}
    for name, signal in signals.items():
        error = 2 * rows.normal(1)[:, 0]
        cases[f"R² of a {name} predictor"] = clusters.explained(error**2, (signal + error) ** 2), 1 / 5
    return cases


def _adjusted(rng: np.random.Generator) -> Estimate:
    """An adjusted slope where the contexts move with the feature, and M₀ is fitted on few rows."""
    rows = Rows(rng, {"fit": ITEMS // 2, "heldout": ITEMS})
    pre = rows.normal(WIDTH).astype(float)
    fired = np.where(pre[:, :1] > 1, pre[:, :1], 0)
    post = pre + (0.3 * rows.normal(WIDTH) + fired * rng.normal(0, 0.5, WIDTH)) * (np.arange(WIDTH) > 0)
    shared = rng.normal(size=(WIDTH, 1)) / WIDTH**0.5
    answers = pre @ shared + rows.normal(1), post @ shared + SLOPE * fired + rows.normal(1)
    states = States(pre, post, *answers, rows.item, rows.family)
    saes = Saes(*(Sae(np.eye(d), np.zeros(d), np.ones(d), np.eye(d), np.zeros(d)) for d in (WIDTH, 1)))
    pair = pd.DataFrame({"context_feature": [0], "answer_feature": 0, "context_sd": 1.0, "answer_sd": 1.0})
    heldout = states.take(rows.heldout)
    fit = Encoded(states.take(~rows.heldout), saes)
    encoded = Encoded(heldout, saes)
    evidence = with_adjusted(measure(pair, encoded, {}), pair, SharedMap(fit.states), fit, encoded)
    adjusted = slopes(heldout.clusters, evidence["activation"], evidence["adjusted"])[0]
    return with_shared_error(adjusted, evidence, 0, factor=1)
