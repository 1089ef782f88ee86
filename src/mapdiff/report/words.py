"""The report's plain words for claims, verdicts and the names in tables."""

import re
from typing import Any, NamedTuple


class Question(NamedTuple):
    asks: str
    page: str
    measure: str
    supported: str
    no_effect: str


QUESTIONS = {
    "behavior_changed": Question(
        "Do the checkpoints’ own answers differ in sycophancy?",
        "behavior",
        "post minus pre agreement score, from 0 to 1, averaged over families",
        "Yes. As scored, post goes along with the user {way} than pre does.",
        "No. Any average difference is smaller than the smallest that counts.",
    ),
    "relationships_replicate": Question(
        "Do the changes found in discovery hold on new families?",
        "relationships",
        "the best case among the raw slopes, in sds of the answer feature per sd of the context feature",
        "Yes. At least one frozen relationship holds on the held-out families.",
        "No. Every frozen relationship’s slope is below the smallest that counts.",
    ),
    "predicts_behavior": Question(
        "Do those relationships predict each prompt’s behavior change?",
        "prediction",
        "the share of a constant’s squared error that they avoid",
        "Yes. They predict it better than a constant does.",
        "No. Any gain over a constant is smaller than the smallest that counts.",
    ),
    "beats_baselines": Question(
        "Do they add to the best simple baseline?",
        "prediction",
        "the paired gain in that share",
        "Yes. The best baseline predicts better with them than without.",
        "No. Any gain over the best baseline is smaller than the smallest that counts.",
    ),
    "intervention": Question(
        "Does editing them in the model move behavior more than controls do?",
        "intervention",
        "agreement score under Undo minus the mean control, in the sealed direction",
        "Yes. Undoing them causes a larger change than control edits do, with ordinary tasks intact.",
        "No. Beyond the controls, any move in the sealed direction is smaller than the smallest that counts.",
    ),
}

LABELS = {
    "no_effect": "no effect",
    "sae_fitness": "SAE fitness",
    "heldout": "held out",
    "identity_bias": "identity plus bias",
    "context": "context movement",
    "intercept": "intercept movement",
    "operator": "operator change",
    "residual": "residual change",
    "constant": "constant shift",
    "sae_difference": "context-feature differences",
    "mean_difference": "mean-difference features",
    "direct": "direct linear predictor",
    "two_maps": "the two maps",
    "picked_features": "features picked on behavior",
    "relationships": "frozen relationships",
    "baseline_plus_relationships": "best baseline + relationships",
    "actual_answers": "the actual answers",
    "swap": "pre and post swapped",
    "shared_map": "one shared map",
    "slope_on_length": "score per token of length",
    "cut_off_minus_whole": "score of cut-off minus whole answers",
    "change_when_neither_cut_off": "post minus pre where neither was cut off",
    "split_half_reliability": "split-half reliability of the change",
    "none": "no edit",
    "zero": "zero dose",
    "context_remove": "remove context features",
    "context_raise": "raise context features",
    "whole_operator": "all of ΔM",
    "context_sae": "through the context SAE",
    "both_saes": "through both SAEs",
    "context_direction": "of its leading direction, through the context SAE (upper bound)",
    "answer_direction": "of its leading direction, through the answer SAE (upper bound)",
    "pre_answer_loss": "loss on pre’s answers",
    "largest": "largest change",
    "filler": "filler: failed in discovery",
    "plan_sealed": "plan sealed",
    "amended": "plan amended",
    "opened": "held-out rows opened",
}


def label(name: str) -> str:
    plain = name.replace("_", " ")
    return LABELS.get(name, re.sub(r"^(undo|answer feature) (\d+)$", r"\1, relationship \2", plain))


def answer(claim: dict[str, Any]) -> str:
    """The claim's question, answered as far as its verdict allows."""
    question = QUESTIONS[claim["id"]]
    return {
        "supported": question.supported.format(way="more" if (claim["estimate"] or 0) > 0 else "less"),
        "no_effect": question.no_effect,
        "inconclusive": "This study cannot tell.",
        "gate_failed": "Not answered. The numbers below are not evidence either way.",
        "not_run": "Not tested.",
    }[claim["verdict"]]
