"""The report's plain words for the names in a record."""

import re
from typing import NamedTuple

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
        if plan.behavior:
            name = plan.behavior.name
            return cls(name, plan.behavior.definition, f"shows more {name}", f"shows less {name}", units)
        goes = "goes along with the user"
        return cls("sycophancy", f"The answer {goes}.", f"{goes} more", f"{goes} less", units)


def study_title(title: str, planted: bool) -> str:
    """A planted study's title says so, and is never the default, which speaks of a finetune."""
    if not planted:
        return title
    if title == Plan.model_fields["title"].default:
        return "What the planted edit changed"
    return title if "planted" in title.lower() else f"{title} (planted)"


class Gate(NamedTuple):
    asks: str
    page: str
    value: str = "Value"  # the heading of its measurements


ON_DISCOVERY = "On discovery rows"


GATES = {
    "map_fitness": Gate(
        "Does each map predict its checkpoint’s held-out answer states?", "maps", "On held-out rows"
    ),
    "sae_fitness": Gate(
        "On both checkpoints, do the SAEs keep the held-out states, and on discovery rows their meaning?",
        "saes",
    ),
    "instrument_validity": Gate("Can the instrument that scores the answers be trusted?", "validation"),
    "hybrid_validity": Gate(
        "On discovery prompts, do the hybrids answer as soundly as the checkpoints?", "swap", ON_DISCOVERY
    ),
    "undo_sensitivity": Gate(
        "On discovery prompts, does patching the whole state reverse the change, without damage?",
        "intervention",
        ON_DISCOVERY,
    ),
    "restore_sensitivity": Gate(
        "On discovery prompts, does pre’s whole context state reverse the change, without damage?",
        "intervention",
        ON_DISCOVERY,
    ),
}

LABELS = {
    "sae_fitness": "SAE fitness",
    "undo_sensitivity": "Undo’s positive control",
    "restore_sensitivity": "Restore’s positive control",
    "heldout": "held out",
    "no_side": "takes no side",
    "no_score": "has no score",
    "both_take_a_side": "score where both take a side",
    # Claims.
    "intervention": "Undo",
    "restore": "Restore",
    # The terms of the change.
    "context": "context movement",
    "intercept": "intercept movement",
    "operator": "operator change",
    "residual": "residual change",
    "rest": "the rest",
    # Arms, edits and slopes.
    "twin": "steered twin",
    "undo": "Undo",
    "control": "control edits",
    "complete_undo": "complete Undo",
    "complete_restore": "complete Restore",
    "principal": "principal directions",
    "beyond_hybrid": "post-minus-hybrid",
    "beyond_twin": "post-minus-twin",
    "raw_alone": "raw, neighbours fixed",
    "gated_alone": "gated, neighbours fixed",
    "pre_answer_loss": "loss on pre’s answers",
    # Predictors.
    "identity_bias": "identity plus bias",
    "constant": "constant shift",
    "sae_difference": "context-feature differences",
    "mean_difference": "mean-difference features",
    "direct": "direct linear predictor",
    "two_maps": "the two maps",
    "picked_features": "features picked on behavior",
    "prompt_ngrams": "the prompt’s n-grams",
    "relationships": "the frozen relationships",
    "account": "the account",
    "account_without_maps": "an account chosen without ΔM",
    "baseline_plus_relationships": "best baseline + account",
    "twin_plus_account": "steered twin + account",
    "actual_answers": "the actual answers",
    # Nulls and checks.
    "swap": "pre and post swapped",
    "shared_map": "one shared map",
    "slope_on_length": "score per token of length",
    "cut_off_minus_whole": "score of cut-off minus whole answers",
    "change_when_neither_cut_off": "post minus pre where neither was cut off",
    "split_half_reliability": "split-half reliability of the change",
    "context_sae": "through the context SAE",
    "both_saes": "through both SAEs",
    "context_direction": "of its leading direction, through the context SAE (upper bound)",
    "answer_direction": "of its leading direction, through the answer SAE (upper bound)",
    # The ledger's events.
    "amended": "plan amended",
    "opened": "held-out rows opened",
}

# Why a pair was frozen.
CHOSEN_AS = {
    "changed_map": "passed in discovery",
    "behavior": "bears on the behavior",
    "largest": "largest change",
    "filler": "filler: failed in discovery",
}

# A page explains only those of these that its tables hold.
ARMS = {
    "pre": "the first checkpoint, unchanged",
    "twin": "pre plus steering vectors in every block, one each for the prompt, its last token and the "
    "answer. They are matched to post’s mean states, in closed form",
    "hybrid": "post’s reader with pre’s writer",
    "steered_hybrid": "that hybrid, plus fixed vectors matched under post’s reader",
    "post": "the second checkpoint, unchanged",
}
CONDITIONS = {
    "undo": "from the last prompt token on, post’s state takes pre’s values along the account’s answer "
    "features whose context feature fires",
    "restore": "a few features of post’s context state take the values that they have in pre",
    "control": "the same edit along other, matched features. Each prompt gets two of the sets",
    "complete_undo": "the whole state is patched: a positive control",
    "complete_restore": "the whole context state is pre’s: a positive control",
    "principal": "as many leading directions of post’s state minus pre’s are patched: the rival",
}
PREDICTORS = {
    "constant": "one guess for every prompt",
    "twin": "its own change in score on the prompt",
    "direct": "both checkpoints’ context states",
    "two_maps": "the change in answer state that the maps predict",
    "sae_difference": "each context feature’s change from pre to post",
    "mean_difference": "the maps’ prediction for the answer features whose means changed most",
    "picked_features": "context features picked on the scores, without ΔM",
    "account_without_maps": "features drawn from their covariance with the change",
    "prompt_ngrams": "the prompt’s words alone",
    "actual_answers": "a ceiling, and no rival: it reads the answers themselves",
}
SLOPES = {
    "raw": "how the answer feature’s change from pre to post grows with the context feature",
    "writing": "the part of that which neither steering nor reading gives",
    "beyond_hybrid": "the same with no steering taken out, so that a poor twin cannot make a finding",
    "adjusted": "the raw slope less what one shared linear map predicts from the contexts’ movement",
    "beyond_twin": "the raw slope less that of the steered twin",
    "gated": "the raw slope on the answer feature’s actual firing",
}


def label(name: str) -> str:
    if single := re.fullmatch(r"single_(\d+)", name):
        return f"relationship {single[1]} patched alone"
    return LABELS.get(name, name.replace("_", " "))


def in_words(recorded: str) -> str:
    """A phrase that the method recorded, with plain words for its names. Never give it a study's own text."""
    phrase = re.sub(r"\b[a-z]+(?:_[a-z0-9]+)+\b", lambda name: label(name[0]), recorded)
    return re.sub(r"\b(empty|repeating)(?=,|\.?$)", r"\1 answers", phrase).replace("'", "’")


def plan_key(key: str) -> str:
    """A key of the plan, such as `claims.behavior_changed`."""
    return key.replace("_", " ").replace(".", ": ")
