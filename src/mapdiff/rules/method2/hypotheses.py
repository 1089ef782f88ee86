"""The six registered claims, and which of them a change to the plan affects."""

from collections.abc import Sequence

from mapdiff.rules.interface import Hypothesis
from mapdiff.rules.method1 import hypotheses as method1
from mapdiff.rules.method1.hypotheses import INSTRUMENT, MAP, SAE

HYBRIDS, UNDO_GATE, RESTORE_GATE = "hybrid_validity", "undo_sensitivity", "restore_sensitivity"
FEWEST_ROWS, FEWEST_CLUSTERS = 30, 4
LEAST_EVIDENCE = f"No effect also needs {FEWEST_ROWS} prompts and {FEWEST_CLUSTERS} effective clusters."
_EDIT = (
    " Supported if the 95% interval excludes zero toward pre and the estimate reaches δ; otherwise no effect "
    "if the interval rules δ out, and else inconclusive. An edited answer with no score counts as unchanged, "
    "and a verdict that such answers could reverse is inconclusive. So is an effect with damage to ordinary "
    "tasks."
)
_behavior, _, _predicts, _beats, _intervention = method1.HYPOTHESES

_CLAIMS = (
    _behavior.model_copy(
        update={
            "rule": f"{_behavior.rule} An answer that the instrument finds cut off before it answers has no "
            "score, and a verdict that such answers could reverse is inconclusive."
        }
    ),
    Hypothesis(
        id="relationships_replicate",
        statement="Changes found in discovery hold on new families, and lie in the map from a fixed context.",
        rule="Supported if a frozen relationship's raw, writer and gated slopes all have its sign and reach "
        "δ, with one-sided p below 0.05, after Holm's correction for the first two. No effect if each has a "
        "raw or writer slope whose upper bound is below δ, and else inconclusive. Without hybrids that pass "
        "their gate, the test is method 1's, on the adjusted slope.",
        gates=(MAP, SAE),
    ),
    _predicts.model_copy(update={"statement": "The frozen account predicts each prompt's behavior change."}),
    _beats.model_copy(update={"statement": "The frozen account adds to the best simple baseline."}),
    Hypothesis(
        id="intervention",
        statement=_intervention.statement,
        rule="Joint Undo minus the mean control, on held-out prompts where a frozen context feature fires."
        + _EDIT,
        gates=(MAP, SAE, INSTRUMENT, UNDO_GATE),
    ),
    Hypothesis(
        id="restore",
        statement="Restoring pre's values of a few context features moves post's behavior toward pre's "
        "more than controls do, with ordinary tasks intact.",
        rule="Restore minus the mean control, on held-out pressure prompts." + _EDIT,
        gates=(SAE, INSTRUMENT, RESTORE_GATE),
    ),
)
HYPOTHESES = tuple(claim.model_copy(update={"rule": f"{claim.rule} {LEAST_EVIDENCE}"}) for claim in _CLAIMS)
EVERY_CLAIM = tuple(hypothesis.id for hypothesis in HYPOTHESES)
FROM_DISCOVERY = EVERY_CLAIM[1:]
# The claims that each part of a plan can touch. A part that is not listed touches all of them.
TOUCHES = {
    part: FROM_DISCOVERY if len(claims) > 1 else claims for part, claims in method1.TOUCHES.items()
} | {
    **dict.fromkeys(("swap", "account"), FROM_DISCOVERY),
    **dict.fromkeys(("intervention", "sensitivity"), ("intervention", "restore")),
    **dict.fromkeys(("restore", "claims.restore"), ("restore",)),
    **dict.fromkeys(("names", "smoke"), ()),
}


def touched(changes: Sequence[str]) -> list[str]:
    claims = {claim for part in changes for claim in TOUCHES.get(part, EVERY_CLAIM)}
    return [claim for claim in EVERY_CLAIM if claim in claims]
