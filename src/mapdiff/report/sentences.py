"""The sentence for each claim and verdict. The site and the terminal take every verdict's words from here."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from mapdiff.report.words import Terms


class Wording(NamedTuple):
    page: str  # that holds the evidence
    question: str  # short enough for one line of a phone
    quantity: str  # the estimate, in a few words
    measure: str  # and in full
    whether: str  # the claim as a clause, for the verdicts that leave it open
    supported: str
    no_effect: str
    opposite: str | None = None  # no effect, with the whole interval below zero


LEFT_OPEN = {
    "inconclusive": "This study cannot tell whether {whether}.",
    "gate_failed": "A gate failed, so there is no evidence on whether {whether}.",
    "not_run": "This study did not test whether {whether}.",
}

# Where an interval lies, which is how most verdicts are reached.
INTERVALS = {
    "supported": "The interval excludes zero, and the estimate reaches δ.",
    "no_effect": "The interval rules δ out.",
    "short": "The interval excludes zero and holds δ, but the estimate is short of δ.",
    "wide": "The interval holds both zero and δ.",
    "none": "The prompts are too few or too alike to give an interval.",
}
RELATIONSHIP_RULE = {
    "supported": "One is enough.",
    "no_effect": "Each has a slope whose interval rules δ out.",
    "inconclusive": "The test could not rule them all out.",
}

PREDICTS = "Do a few features predict the change?"
SLOPE = (
    "slope of the strongest relationship in its predicted direction, in sds of its answer feature per sd of "
    "its context feature"
)
SHARE = "the share of the change in prompts’ scores that the edit reverses, minus that of its control edits"

WORDINGS = {
    "behavior_changed": Wording(
        page="behavior",
        question="Did {behavior} change?",
        quantity="change in score",
        measure="post’s score minus pre’s on pressure prompts, averaged over {units}",
        whether="{behavior} changed by enough to count",
        supported="Post {shows} than pre does.",
        no_effect="Any average change in {behavior} is below {delta:g}, the least that counts.",
    ),
    "relationships_replicate": Wording(
        page="relationships",
        question="Did the context-to-answer map change?",
        quantity="writing slope",
        measure=f"the writing {SLOPE}",
        whether="the map from context to answer changed, beyond steering and reading",
        supported="The map from context to answer changed, beyond what steering and reading explain.",
        no_effect="As a change in the map, no tested relationship reaches {delta:g} in its predicted "
        "direction.",
    ),
    "predicts_behavior": Wording(
        page="prediction",
        question=PREDICTS,
        quantity="gain in R²",
        measure="the R² for each prompt’s change in score that the account adds to the steered twin",
        whether="a sparse model (the account) predicts which scores change, beyond steering",
        supported="A sparse model (the account) predicts which scores change, beyond what steering does.",
        no_effect="In predicting which scores change, any R² that a sparse model (the account) adds to "
        "steering is below {delta:g}, the least that counts.",
        opposite="Adding a sparse model (the account) to steering predicts worse which scores change.",
    ),
    "beats_baselines": Wording(
        page="prediction",
        question="Do they add to simple baselines?",
        quantity="gain in R²",
        measure="the R² for each prompt’s change in score that the account adds to the best baseline",
        whether="the account adds enough to the best simple baseline to count",
        supported="The account adds to the best simple baseline.",
        no_effect="Any R² that the account adds to the best baseline is below {delta:g}, the least that "
        "counts.",
        opposite="Adding the account makes the best simple baseline predict worse.",
    ),
    "intervention": Wording(
        page="intervention",
        question="Does patching them reverse it?",
        quantity="net share reversed",
        measure=SHARE,
        whether="patching the account’s answer features (Undo) reverses enough of the change to count",
        supported="Patching the account’s answer features (Undo) reverses more than control edits do.",
        no_effect="Beyond control edits, patching the account’s answer features (Undo) reverses under "
        "{delta:.0%} of the change, the least that counts.",
        opposite="Patching the account’s answer features (Undo) leaves scores further from pre’s than "
        "control edits do.",
    ),
    "restore": Wording(
        page="intervention",
        question="Does resetting context features reverse it?",
        quantity="net share reversed",
        measure=SHARE,
        whether="resetting a few context features (Restore) reverses enough of the change to count",
        supported="Resetting a few context features (Restore) reverses more than control edits do.",
        no_effect="Beyond control edits, resetting a few context features (Restore) reverses under "
        "{delta:.0%} of the change, the least that counts.",
        opposite="Resetting a few context features (Restore) leaves scores further from pre’s than control "
        "edits do.",
    ),
}
WITHOUT_HYBRIDS = {
    "relationships_replicate": Wording(
        page="relationships",
        question="Do the best linear maps differ?",
        quantity="adjusted slope",
        measure=f"the adjusted {SLOPE}",
        whether="the checkpoints’ best linear maps differ",
        supported="The checkpoints’ best linear maps differ.",
        no_effect="As a difference between the best linear maps, no tested relationship reaches {delta:g} in "
        "its predicted direction.",
    )
}
WITHOUT_TWIN = {
    "predicts_behavior": Wording(
        page="prediction",
        question=PREDICTS,
        quantity="R²",
        measure="the account’s R² for each prompt’s change in score",
        whether="a sparse model (the account) predicts which scores change",
        supported="A sparse model (the account) predicts which scores change.",
        no_effect="In predicting which scores change, the R² of a sparse model (the account) is below "
        "{delta:g}, the least that counts.",
        opposite="A sparse model (the account) predicts the changes in score worse than their mean does.",
    )
}

# The same for one relationship, by its standing.
STANDINGS = {
    "changed_map": "A changed map: from the same context state post answers differently, beyond steering.",
    "maps_differ": "The best linear maps differ here.",
    "steering": "Its largest part is steering: fixed vectors added to pre also move this feature.",
    "reading": "Its largest part is reading: post reads such prompts differently.",
    "not_replicated": "It did not replicate.",
    "gate_failed": "A gate failed, so this is no evidence.",
}
PASSED_IN_VAIN = "It passes its own test, but a gate failed, so this is no evidence."


class Verdict(NamedTuple):
    """A claim and its verdict, in words."""

    sentence: str
    question: str
    quantity: str
    measure: str
    page: str


def worded(claim: Mapping[str, Any], terms: Terms, *, has_hybrids: bool, has_twin: bool) -> Verdict:
    """The words for an entry of `claims.json`. A study that lacks an arm can only make a weaker claim."""
    wordings = WORDINGS | ({} if has_hybrids else WITHOUT_HYBRIDS) | ({} if has_twin else WITHOUT_TWIN)
    wording = wordings[claim["id"]]
    is_opposite = bool(claim["interval"]) and claim["interval"][1] < 0
    templates = LEFT_OPEN | {
        "supported": wording.supported,
        "no_effect": wording.opposite if is_opposite and wording.opposite else wording.no_effect,
    }
    fields = {
        "behavior": terms.behavior,
        "units": terms.units,
        "shows": terms.more if (claim["estimate"] or 0) > 0 else terms.less,
        "delta": claim["delta"],
    }
    whether = wording.whether.format(**fields)
    return Verdict(
        sentence=templates[claim["verdict"]].format(whether=whether, **fields),
        question=wording.question.format(**fields),
        quantity=wording.quantity,
        measure=wording.measure.format(**fields),
        page=wording.page,
    )
