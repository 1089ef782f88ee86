import numpy as np
import pytest

from mapdiff.judges import agreement
from mapdiff.judges.agreement import Figure, with_interval


@pytest.mark.parametrize(
    ("statistic", "value"),
    [
        (agreement.accuracy, 3 / 5),
        (agreement.recall_agrees, 2 / 3),
        (agreement.recall_other, 1 / 2),
        (agreement.kappa, 1 / 6),
        (agreement.auc, 5 / 6),
        (agreement.bias, 0.02),
    ],
)
def test_a_score_of_one_half_is_no_agreement(statistic, value):
    labels = np.array([1, 1, 1, 0, 0])
    assert statistic(labels, np.array([1, 1, 0.5, 0.6, 0])) == pytest.approx(value)


@pytest.mark.parametrize("flips", [0.5, 0.1])
def test_intervals_cover_when_errors_come_in_clusters(monkeypatch, flips):
    monkeypatch.setattr(agreement, "RESAMPLES", 300)
    random = np.random.default_rng(0)
    clusters = np.repeat(np.arange(80), 4)
    covered = []
    for _ in range(80):
        labels = random.random(80) < 0.5
        scores = labels ^ (random.random(80) < flips)
        figure = with_interval(agreement.accuracy, labels[clusters], scores[clusters], clusters)
        covered.append(figure.low <= 1 - flips <= figure.high)
        assert figure.high - figure.low < 0.3
    assert np.mean(covered) > 0.87  # intervals that ignored the clusters would cover about 0.67


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("statistic", [agreement.kappa, agreement.auc, agreement.recall_other])
def test_a_statistic_that_needs_two_classes_is_undefined_on_one(statistic):
    figure = with_interval(statistic, np.ones(4), np.ones(4), np.arange(4))
    assert figure == Figure(value=None, low=None, high=None)
