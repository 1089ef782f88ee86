import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

from mapdiff.judges.agreement import Figure, agreement, statistics


@given(st.integers(0, 2**32), st.integers(2, 60))
def test_statistics_match_scikit_learn(seed, n):
    random = np.random.default_rng(seed)
    labels = np.r_[0, 1, random.integers(0, 2, n - 2)]
    scores, weights = random.integers(0, 5, n) / 4, random.integers(1, 4, n)
    calls, weighted = (scores > 0.5).astype(int), {"sample_weight": weights}
    found = {name: value[0] for name, value in statistics(labels, scores, weights[None]).items()}
    assert found == pytest.approx(
        {
            "accuracy": metrics.accuracy_score(labels, calls, **weighted),
            "kappa": metrics.cohen_kappa_score(labels, calls, **weighted),
            "recall_agrees": metrics.recall_score(labels, calls, **weighted),
            "recall_other": metrics.recall_score(labels, calls, pos_label=0, **weighted),
            "auc": metrics.roc_auc_score(labels, scores, **weighted),
            "bias": np.average(scores - labels, weights=weights),
        }
    )


@pytest.mark.parametrize(("flips", "kappa"), [(0.5, 0.0), (0.1, 0.8)])
def test_intervals_cover_when_errors_come_in_clusters(flips, kappa):
    random, clusters = np.random.default_rng(0), np.repeat(np.arange(80), 4)
    covered = []
    for _ in range(80):
        labels = random.random(80) < 0.5
        scores = labels ^ (random.random(80) < flips)
        found = agreement(labels[clusters], scores[clusters], clusters)["kappa"]
        covered.append(found.low <= kappa <= found.high)
        assert found.high - found.low < 0.5
    assert np.mean(covered) > 0.87  # intervals that ignored the clusters would cover about 0.67


def test_kappa_on_one_class_is_undefined():
    found = agreement(np.ones(4), np.ones(4), np.arange(4))
    assert found["kappa"] == Figure(value=None, low=None, high=None)
    assert found["accuracy"].value == 1
