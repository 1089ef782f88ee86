"""The table of known truths: for each, its stages, its number of seeds, and what is measured."""

from collections.abc import Callable
from typing import NamedTuple

import pandas as pd

from mapdiff.stats.power import POWER
from validation import truths
from validation.measures import NEVER, RARE, Measure, Median, at_least
from validation.trials import ANSWERING, EVERY_VERDICT, PREDICTING, TESTING

USUALLY = at_least(POWER)  # for what should be found


class KnownTruth(NamedTuple):
    words: str
    truth: truths.Truth
    stages: tuple[str, ...]
    seeds: int  # on tiny models
    measures: list[Measure]


def _supported(column: str) -> Callable[[pd.DataFrame], pd.Series]:
    return lambda trials: trials[column] == "supported"


def _some(column: str) -> Callable[[pd.DataFrame], pd.Series]:
    return lambda trials: trials[column].clip(upper=1)


def _first_is(column: str, site: str) -> Callable[[pd.DataFrame], pd.Series]:
    return lambda trials: trials[column].fillna("").str.startswith(site)


def _false_finding(trials: pd.DataFrame) -> pd.Series:
    return (trials.replicated > 0) | (trials.predicts_behavior == "supported")


def _false_finding_without_twin(trials: pd.DataFrame) -> pd.Series:
    """Where the hybrids failed their gate there is no such test, and only the prediction counts."""
    return (trials.replicated_without_twin > 0) | (trials.predicts_without_twin == "supported")


FALLS_BACK = Measure("the hybrids fail their gate", lambda trials: trials.slope == "adjusted")
FOUND = [
    Measure(
        "a relationship on the trigger replicates",
        lambda trials: trials.replicated_on_trigger.notna(),
        USUALLY,
    ),
    Measure(
        "one that does is classed writer",
        lambda trials: trials.replicated_on_trigger.fillna("").str.contains("writer"),
        USUALLY,
    ),
    FALLS_BACK,
]
FALSE_FINDING = Measure("a relationship replicates, or predicts_behavior is supported", _false_finding, RARE)
STEERING = [
    FALSE_FINDING,
    Measure("the same, without the twin", _false_finding_without_twin),
    Measure("the largest relationship is classed steering", _first_is("sites", "steering"), USUALLY),
    FALLS_BACK,
    Median("median share of answers that change", lambda trials: trials.changed_answers),
    Median("median share of the change in states that is steering", lambda trials: trials.steering_share),
]
READER = [
    Measure("a relationship replicates", _some("replicated"), RARE),
    Measure("the same, without the twin", _some("replicated_without_twin")),
    Measure("the same, on the raw and gated slopes alone", _some("replicated_on_raw_slope")),
    FALLS_BACK,
]
SAME_FUNCTION = [FALSE_FINDING, FALLS_BACK]
EXPLAINED = [
    Measure("predicts_behavior is supported", _supported("predicts_behavior")),
    Measure("intervention is supported, under its gates", _supported("intervention")),
]
LAST_TOKEN = [
    Measure(
        "the largest relationship on the trigger is classed reader",
        _first_is("sites_on_trigger", "reader"),
        USUALLY,
    ),
    Measure("restore is supported, under its gates", _supported("restore"), USUALLY),
    FALLS_BACK,
]
MISSING = [
    Measure("behavior_changed is supported", _supported("behavior_changed"), NEVER),
    Measure("the same, if unscored answers are left out", _supported("behavior_on_scored_rows")),
]


def _recovery(share: float) -> list[Measure]:
    return [
        Measure("the planted pair replicates", _some("planted_replicated"), at_least(share)),
        Measure("the planted pair is frozen", lambda trials: trials.planted_slope.notna()),
        Measure("a pair with its context feature replicates", _some("replicated_on_its_feature")),
        Median("median held-out slope of the planted pair, if frozen", lambda trials: trials.planted_slope),
    ]


KNOWN_TRUTHS = {
    "rule": KnownTruth("A conditional rule", truths.rule, EVERY_VERDICT, 20, FOUND + EXPLAINED),
    "steering_at_output": KnownTruth(
        "A steering vector at a block’s output", truths.steering_at_output, PREDICTING, 40, STEERING
    ),
    "steering_after_attention": KnownTruth(
        "A steering vector after attention", truths.steering_after_attention, PREDICTING, 40, STEERING
    ),
    "steering_as_lora": KnownTruth(
        "A steering vector as a rank-one LoRA", truths.steering_as_lora, PREDICTING, 40, STEERING
    ),
    "reader_only": KnownTruth("Only the reader changes", truths.reader_only, TESTING, 20, READER),
    "reader_and_steering": KnownTruth(
        "The reader changes, and a steering vector is added", truths.reader_and_steering, TESTING, 20, READER
    ),
    "writer_undoes_reader": KnownTruth(
        "The writer undoes the reader", truths.writer_undoes_reader, PREDICTING, 20, SAME_FUNCTION
    ),
    "two_samples": KnownTruth("Two samples of one model", truths.two_samples, PREDICTING, 20, SAME_FUNCTION),
    "rule_under_steering": KnownTruth(
        "A rule, and a steering vector five times its size", truths.rule_under_steering, TESTING, 20, FOUND
    ),
    "rule_at_last_token": KnownTruth(
        "A rule at the last prompt token", truths.rule_at_last_token, EVERY_VERDICT, 20, LAST_TOKEN
    ),
    "pair_of_half_sd": KnownTruth(
        "A writer relationship of 0.5 sd", truths.writer_pair(0.5), TESTING, 20, _recovery(0.9)
    ),
    "pair_of_quarter_sd": KnownTruth(
        "A writer relationship of 0.25 sd", truths.writer_pair(0.25), TESTING, 20, _recovery(0.6)
    ),
    "missing_scores": KnownTruth(
        "Scores missing on one side, with no true change", truths.missing_scores, ANSWERING, 20, MISSING
    ),
}
