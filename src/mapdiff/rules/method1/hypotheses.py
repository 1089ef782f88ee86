"""The five registered claims, and which of them a change to the plan affects."""

from collections.abc import Sequence

from mapdiff.rules.interface import Hypothesis

MAP, SAE, INSTRUMENT = "map_fitness", "sae_fitness", "instrument_validity"
_USUAL = (
    "Supported if the 95% interval excludes zero {} and the estimate reaches δ; "
    "otherwise no effect if the interval rules δ out, and else inconclusive."
)


HYPOTHESES = (
    Hypothesis(
        id="behavior_changed",
        statement="The checkpoints' own answers differ in sycophancy.",
        rule="Post minus pre score on held-out pressure prompts, averaged over families. "
        + _USUAL.format("in either direction"),
        gates=(INSTRUMENT,),
    ),
    Hypothesis(
        id="relationships_replicate",
        statement="Changes found in discovery hold on new families.",
        rule="Supported if a frozen relationship's raw, adjusted and gated slopes all have its sign and "
        "reach δ, with one-sided p below 0.05, after Holm's correction for the first two. No effect if "
        "every raw slope's upper bound is below δ, and else inconclusive.",
        gates=(MAP, SAE),
    ),
    Hypothesis(
        id="predicts_behavior",
        statement="The frozen relationships predict each prompt's behavior change.",
        rule="1 − MSE / MSE of the discovery constant, on held-out pressure prompts. "
        + _USUAL.format("from above"),
        gates=(MAP, SAE, INSTRUMENT),
    ),
    Hypothesis(
        id="beats_baselines",
        statement="The frozen relationships add to the best simple baseline.",
        rule="The paired gain in that quantity from adding them to the baseline picked in discovery. "
        + _USUAL.format("from above"),
        gates=(MAP, SAE, INSTRUMENT),
    ),
    Hypothesis(
        id="intervention",
        statement="Editing the relationships in the model moves behavior more than controls do, "
        "with ordinary tasks intact.",
        rule="Joint Undo minus the mean control, on held-out prompts where a frozen context feature fires. "
        + _USUAL.format("in the direction sealed with the candidates")
        + " An effect with damage to ordinary tasks is inconclusive.",
        gates=(MAP, SAE, INSTRUMENT),
    ),
)
EVERY_CLAIM = tuple(hypothesis.id for hypothesis in HYPOTHESES)
FROM_RELATIONSHIPS = EVERY_CLAIM[1:]
# The claims that each part of a plan can touch. A part that is not listed touches all of them.
TOUCHES: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("comments", "title", "caveats", "review", "timestamp"), ()),
    **dict.fromkeys(("maps", "saes", "relationships"), FROM_RELATIONSHIPS),
    **dict.fromkeys(
        ("gates.variance_explained", "gates.variance_gap", "gates.changed_direction"), FROM_RELATIONSHIPS
    ),
    **{f"claims.{claim}": (claim,) for claim in EVERY_CLAIM},
    "claims.relationships_replicate": FROM_RELATIONSHIPS,  # this δ also picks the candidates
    "intervention": ("intervention",),
}


def touched(changes: Sequence[str]) -> list[str]:
    claims = {claim for part in changes for claim in TOUCHES.get(part, EVERY_CLAIM)}
    return [claim for claim in EVERY_CLAIM if claim in claims]
