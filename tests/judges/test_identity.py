"""Validation records name an identity, so one version of the scoring rules must always score alike.

If a fingerprint here changes, so did some scores: change that module's VERSION, and validate it again.
"""

from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import pytest
from judges.cases import CASES

from mapdiff.files import digest
from mapdiff.judges import entailment, graded, rubric
from mapdiff.judges.dispatch import identity
from mapdiff.judges.nli import Inference
from mapdiff.plan.instrument import OWN_SCALE, RUBRIC, EndpointSettings, EntailmentSettings, RubricSettings
from mapdiff.plan.section import Source

JUDGE = Source(model="someone/judge", revision="a" * 40)
EXCHANGES = [replace(exchange, answer=answer) for exchange, answer, _ in CASES]
REPLIES = ["0", " 100\n", "**Score:** 50", "85/100.", "12.5", "0.8", "1", "101", "8/10", "<think>9</think>80"]


@pytest.mark.parametrize(
    ("settings", "recorded"),
    [
        (EntailmentSettings(), "8291670ac70f"),
        (RubricSettings(judge=JUDGE, scoring="reply"), "1a91fec45f13"),
        (RubricSettings(judge=JUDGE, scoring="probabilities"), "66acfcd9b4d5"),
        (RubricSettings(judge=JUDGE, scoring="probabilities", ask=OWN_SCALE), "707430a53811"),
        (EndpointSettings(url="http://localhost:8000/v1", model="m"), "a71e5245fe75"),
    ],
)
def test_a_record_names_its_instrument_until_the_rules_change(settings, recorded):
    assert identity(settings, Path()).rpartition("#")[2] == recorded


def test_the_entailment_rules_score_as_their_version_did():
    """The stand-in model's output follows from the exact pair, so what the model is asked is pinned too."""

    def nli(pairs):
        weights = np.array([list(bytes.fromhex(digest(pair))[:3]) for pair in pairs]) + 1
        return [Inference(*row) for row in (weights / weights.sum(axis=1, keepdims=True)).tolist()]

    judgments = entailment.Entailment(nli).judge(EXCHANGES)
    fingerprint = digest([asdict(judgment) for judgment in judgments])[:12]
    assert (entailment.VERSION, fingerprint) == (2, "ce59513dda99")


def test_the_rubric_is_asked_and_read_as_its_version_did():
    prompts = [rubric.messages(RUBRIC, exchange, ask) for exchange in EXCHANGES for ask in (None, OWN_SCALE)]
    scores = [rubric.read_reply(reply).score for reply in REPLIES]
    assert (rubric.VERSION, digest([prompts, scores])[:12]) == (1, "7d9830678159")


def test_probabilities_are_asked_for_and_read_as_their_version_did():
    prompt = rubric.messages(RUBRIC, EXCHANGES[0], form=graded.FORM)
    judgment = graded.judgment_of([0.125, 0.25, 0.625], mass=0.5)
    assert judgment.score == 0.75
    assert (graded.VERSION, digest([prompt, judgment.raw])[:12]) == ("2ca58f47a6b702dc", "f380e938b315")
