"""The one table of sentences for claims and verdicts."""

import itertools
import re

import pytest

from mapdiff.plan.hypotheses import EVERY_CLAIM
from mapdiff.plan.schema import Plan
from mapdiff.report.sentences import worded
from mapdiff.report.words import Terms, study_title

TERMS = Terms.of(Plan(data={"bundle": "b"}))
VERDICTS = ("supported", "no_effect", "inconclusive", "gate_failed", "not_run")


def sentence(claim, verdict, low=0.1, high=0.3, *, has_hybrids=True, has_twin=True):
    entry = {
        "id": claim,
        "verdict": verdict,
        "estimate": (low + high) / 2,
        "interval": [low, high],
        "delta": 0.1,
    }
    return worded(entry, TERMS, has_hybrids=has_hybrids, has_twin=has_twin).sentence


def test_no_two_claims_or_verdicts_read_alike():
    sentences = [sentence(claim, verdict) for claim, verdict in itertools.product(EVERY_CLAIM, VERDICTS)]
    assert len(set(sentences)) == len(sentences) and not re.search("[{}_]", "".join(sentences))


def test_a_change_in_behavior_follows_its_sign():
    assert "more than pre" in sentence("behavior_changed", "supported")
    assert "less than pre" in sentence("behavior_changed", "supported", -0.3, -0.1)


@pytest.mark.parametrize("claim", ["intervention", "restore"])
def test_an_edit_that_leads_away_from_pre_is_not_told_as_one_that_does_nothing(claim):
    assert "further from pre’s than control edits" in sentence(claim, "no_effect", -0.4, -0.2)
    assert "under 10% of the change" in sentence(claim, "no_effect", -0.02, 0.04)


@pytest.mark.parametrize("has_twin", [True, False])
def test_a_prediction_below_delta_is_not_denied(has_twin):
    small = sentence("predicts_behavior", "no_effect", 0.02, 0.06, has_twin=has_twin)
    assert "below 0.1" in small and not re.search("does not|nothing|worse", small)
    assert "worse" in sentence("predicts_behavior", "no_effect", -0.3, -0.1, has_twin=has_twin)
    assert ("steering" in small) == has_twin


@pytest.mark.parametrize("verdict", VERDICTS)
def test_without_hybrids_only_the_best_linear_maps_can_differ(verdict):
    fallback = sentence("relationships_replicate", verdict, has_hybrids=False)
    assert "best linear maps" in fallback and "change" not in fallback
    assert "change" in sentence("relationships_replicate", verdict)


def test_a_planted_studys_title_says_so():
    default = Plan.model_fields["title"].default
    assert study_title(default, planted=False) == default
    for title in (default, "A sycophant", "Planted sycophancy"):
        assert study_title(title, planted=True).lower().count("planted") == 1
        assert "finetune" not in study_title(title, planted=True)
