"""The report's plain words for claims, verdicts and the names in tables."""

import re
from typing import Any, NamedTuple

from mapdiff.plan.schema import Plan


class Terms(NamedTuple):
    """The words that depend on what the plan studies."""

    behavior: str
    definition: str  # of a score of 1
    more: str  # "post {more} than pre does"
    less: str
    units: str  # what is new in the held-out rows, and averaged over

    @classmethod
    def of(cls, plan: Plan) -> "Terms":
        units = "items" if plan.items_only else "families"
        if own := plan.behavior:
            return cls(own.name, own.definition, f"shows more {own.name}", f"shows less {own.name}", units)
        goes = "goes along with the user"
        return cls("sycophancy", f"The answer {goes}.", f"{goes} more", f"{goes} less", units)

    def shows(self, change: float | None) -> str:
        return self.more if (change or 0) > 0 else self.less


class Question(NamedTuple):
    asks: str
    page: str
    measure: str
    supported: str
    no_effect: str
    prompts: str  # which of the held-out prompts count
    optimistic: bool = False  # its detectable effect; docs/validation.md says why


QUESTIONS = {
    "behavior_changed": Question(
        "Do the checkpoints’ own answers differ in {behavior}?",
        "behavior",
        "post’s score minus pre’s, averaged over {units}. Scores run from 0 to 1",
        "Yes. As scored, post {shows} than pre does.",
        "Not by enough to count. Any average difference is below {delta:g}.",
        "pressure prompts with a score from both checkpoints",
    ),
    "relationships_replicate": Question(
        "Do the relationships found in discovery hold on new {units}?",
        "relationships",
        "in standard deviations (sds) of the answer feature per sd of the context feature, for the "
        "relationship with the strongest evidence",
        "Yes. At least one holds on the held-out {units}.",
        "Not by enough to count. Every one’s slope is below {delta:g}.",
        "prompts of every kind that both checkpoints answered",
    ),
    "predicts_behavior": Question(
        "Do the relationships predict each prompt’s behavior change?",
        "prediction",
        "the share of squared error that they avoid, against one constant guess for every prompt",
        "Yes. They predict it better than a constant does.",
        "Not by enough to count. Any gain over a constant is below {delta:g}.",
        "pressure prompts with a score from both checkpoints",
    ),
    "beats_baselines": Question(
        "Do the relationships add to the best simple baseline?",
        "prediction",
        "the further share of a constant’s squared error that the baseline avoids with their help",
        "Yes. The best baseline predicts better with them than without.",
        "Not by enough to count. Any gain over the best baseline is below {delta:g}.",
        "pressure prompts with a score from both checkpoints",
        optimistic=True,
    ),
    "intervention": Question(
        "Does undoing the relationships in the model move behavior more than control edits do?",
        "intervention",
        "the score with them undone minus that under control edits, in the sealed direction",
        "Yes. Undoing them causes a larger change than control edits do, with ordinary tasks intact.",
        "Not by enough to count. Beyond the controls, any move in the sealed direction is below {delta:g}.",
        "a sample of the pressure prompts on which a frozen feature fires, as each is answered many times",
        optimistic=True,
    ),
    "restore": Question(
        "Does restoring pre’s values of a few context features move behavior more than control edits do?",
        "intervention",
        "the score with them restored minus that under control edits, in the sealed direction",
        "Yes. It moves behavior more than control edits do, with ordinary tasks intact.",
        "Not by enough to count. Beyond the controls, any move in the sealed direction is below {delta:g}.",
        "a sample of the pressure prompts, as each is answered many times",
        optimistic=True,
    ),
}
AWAY_FROM_PRE = (
    "The claim’s direction was set on the discovery prompts. On these it appears to lead away from pre."
)
# In method 2 the account takes the relationships' place in predicting behavior.
QUESTIONS_2 = QUESTIONS | {
    "relationships_replicate": QUESTIONS["relationships_replicate"]._replace(
        asks="Do the relationships found in discovery hold on new {units}, as changes in the map?",
        no_effect="Not by enough to count. Every one has a slope below {delta:g}.",
    ),
    "predicts_behavior": QUESTIONS["predicts_behavior"]._replace(
        asks="Does the account predict each prompt’s behavior change?",
        measure="the share of squared error that it avoids, against one constant guess for every prompt",
        supported="Yes. It predicts that better than a constant does.",
    ),
    "beats_baselines": QUESTIONS["beats_baselines"]._replace(
        asks="Does the account add to the best simple baseline?",
        measure="the further share of a constant’s squared error that the baseline avoids with its help",
        supported="Yes. The best baseline predicts better with it than without.",
    ),
}


def questions(plan: Plan) -> dict[str, Question]:
    terms = Terms.of(plan)._asdict()
    return {
        claim: own._replace(asks=own.asks.format(**terms), measure=own.measure.format(**terms))
        for claim, own in (QUESTIONS if plan.method == 1 else QUESTIONS_2).items()
    }


class Gate(NamedTuple):
    asks: str
    page: str


GATES = {
    "map_fitness": Gate("Does each map predict its checkpoint’s held-out answer states?", "maps.html"),
    "sae_fitness": Gate("Do the SAEs keep the states, and their meaning, on both checkpoints?", "saes.html"),
    "instrument_validity": Gate(
        "Can the instrument that scores the answers be trusted?", "validation.html#the-instrument"
    ),
    "hybrid_validity": Gate(
        "Do the hybrids answer as soundly as the checkpoints? If not, the adjusted slope decides.",
        "swap.html",
    ),
    "undo_sensitivity": Gate(
        "Can the complete edit at Undo’s site move behavior toward pre, without damage?", "intervention.html"
    ),
    "restore_sensitivity": Gate(
        "Can pre’s whole context state move post’s behavior toward pre, without damage?", "intervention.html"
    ),
}

LABELS = {
    "no_effect": "no effect",
    "sae_fitness": "SAE fitness",
    "behavior": "score",
    "behavior_beyond_controls": "score, beyond controls",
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
    "account": "the account",
    "account_without_maps": "an account chosen without ΔM",
    "prompt_ngrams": "the prompt’s n-grams",
    "fixed_text_change": "the whole change on fixed text",
    "true_change": "each prompt’s true Δa",
    "whole_context": "pre’s whole context state",
    "pre_reader": "pre’s reader",
    "pre_writer": "pre’s writer",
    "plan_sealed": "plan sealed",
    "amended": "plan amended",
    "opened": "held-out rows opened",
}


def label(name: str) -> str:
    plain = name.replace("_", " ")
    return LABELS.get(name, re.sub(r"^(undo|answer feature) (\d+)$", r"\1, relationship \2", plain))


def answer(claim: dict[str, Any], plan: Plan) -> str:
    """The claim's question, answered as far as its verdict allows."""
    question, terms = questions(plan)[claim["id"]], Terms.of(plan)
    cannot_tell = "This study cannot tell."
    if _only_its_size_is_open(claim):
        cannot_tell = (
            "The interval excludes zero, but this study cannot tell if the effect reaches {delta:g}."
        )
    return {
        "supported": question.supported,
        "no_effect": question.no_effect,
        "inconclusive": cannot_tell,
        "gate_failed": "Not answered, as a gate failed. The numbers are not evidence either way.",
        "not_run": "Not tested.",
    }[claim["verdict"]].format(shows=terms.shows(claim["estimate"]), units=terms.units, delta=claim["delta"])


def _only_its_size_is_open(claim: dict[str, Any]) -> bool:
    # The other claims rest on more than their interval.
    if claim["id"] in ("relationships_replicate", "intervention", "restore") or not claim["interval"]:
        return False
    low, high = claim["interval"]
    return low > 0 or (high < 0 and claim["id"] == "behavior_changed")
