"""What each verdict rests on: its figure, how the rule read it, and what the study could have detected."""

from collections.abc import Iterator

import numpy as np
from scipy import special

from mapdiff.method.instrument import HELDOUT_JUDGMENTS
from mapdiff.method.outcomes import REASONS
from mapdiff.method.patch.conditions import ARMS, Arm
from mapdiff.method.patch.reversal import Reversal, share_reversed
from mapdiff.method.splits import clusters_of
from mapdiff.report.findings import deciding_slopes, strongest
from mapdiff.report.results import Results, Row
from mapdiff.report.sentences import INTERVALS, RELATIONSHIP_RULE
from mapdiff.report.text import claimed_interval, count, show
from mapdiff.report.words import in_words
from mapdiff.stats.intervals import ALPHA, Estimate
from mapdiff.stats.power import Test

RELATIONSHIPS = "relationships_replicate"


def figure(results: Results, name: str) -> str:
    """A claim's result in a few words, whether or not its gates passed. Empty if it has none."""
    claim = results.claims[name]
    if claim["verdict"] == "not_run":
        return ""
    if name == RELATIONSHIPS:  # its estimate is the strongest of several, which would flatter
        replicated = results.table("relationships").replicated
        outcome = "passed their own test" if claim["verdict"] == "gate_failed" else "replicated"
        return f"{replicated.sum()} of {len(replicated)} {outcome}"
    if claim["estimate"] is None:
        return ""
    return f"{results.verdicts[name].quantity} {show(claim['estimate'])} ({claimed_interval(claim)})"


def why(results: Results, name: str) -> Iterator[str]:
    """How the sealed rule gives the verdict. Under a failed gate it gives none."""
    claim = results.claims[name]
    if name == RELATIONSHIPS and claim["verdict"] != "not_run":
        yield from _why_of_relationships(results)
    elif claim["verdict"] == "gate_failed":
        return
    elif claim["estimate"] is None:
        yield _recorded_condition(claim)
    else:
        yield INTERVALS[_place_of_interval(claim)]
        yield from _unmet_condition(claim)
        if claim["verdict"] != "inconclusive" and (missing := _missing_scores(results, name)):
            yield f"The verdict holds with the {count(missing, 'missing score')} filled the worst way round."


def doubts(results: Results, name: str) -> Iterator[str]:
    """What a claim's estimate does not show by itself."""
    if name == "behavior_changed" and results.may_be_truncation:
        yield "Cut-off answers could account for this."
    if name == "behavior_changed" and results.decisive_family:
        yield "The verdict rests on one family."
    if name != RELATIONSHIPS:
        yield from _unmet_condition(results.claims[name])
    for arm in ARMS:
        if arm.claim == name and results.claims[name]["verdict"] == "supported":
            score, share = constant_edit(results, arm)
            if share >= results.read(arm.table).set_index("condition").share_low[arm.name]:
                constant = f"A score of {score:.3g} on every prompt"
                yield f"{constant} would reverse about as much as the edit itself, or more."


def constant_edit(results: Results, arm: Arm) -> tuple[float, float]:
    """The single score that reverses most if every prompt gets it, which is pre's median, and that share.

    Where pre seldom shows the behavior, an edit that merely suppresses it earns that share.
    """
    scores = Reversal(results.read(arm.answers), results.prompts).scores[["pre", "post", arm.name]].dropna()
    pre, post, _ = scores.to_numpy().T
    score = float(scores.pre.quantile(0.5, interpolation="lower"))
    clusters = clusters_of(results.prompts.set_index("id").loc[scores.index])
    return score, share_reversed(pre, post, np.full_like(pre, score), clusters).value


def _why_of_relationships(results: Results) -> Iterator[str]:
    yield f"{figure(results, RELATIONSHIPS)}."
    if rule := RELATIONSHIP_RULE.get(results.claims[RELATIONSHIPS]["verdict"]):
        yield rule
    row = strongest(results)
    yield (
        f"The strongest is relationship {row['relationship']}. Its interval does not allow for that choice, "
        f"and its p after Holm’s correction is {show(row['p_holm'])}."
    )


def _place_of_interval(claim: Row) -> str:
    """A key of `INTERVALS`."""
    if not claim["interval"]:
        return "none"
    sign = -1 if claim["id"] == "behavior_changed" and claim["estimate"] < 0 else 1
    low, high = sorted(sign * end for end in claim["interval"])
    if low > 0 and sign * claim["estimate"] >= claim["delta"]:
        return "supported"
    if high < claim["delta"]:
        return "no_effect"
    return "short" if low > 0 else "wide"


def _unmet_condition(claim: Row) -> Iterator[str]:
    """The rule's further condition, if that alone left the claim open."""
    if claim["verdict"] == "inconclusive" and _place_of_interval(claim) in ("supported", "no_effect"):
        yield _recorded_condition(claim)


def _recorded_condition(claim: Row) -> str:
    """Only the record knows which condition decided, and its reason opens with that."""
    sentence, *_ = claim["reason"].removeprefix(REASONS["no_effect"]).strip().partition(". ")
    return f"{in_words(sentence).rstrip('.')}."


def _missing_scores(results: Results, name: str) -> int:
    """How many the claim's rule had to fill."""
    heldout = results.prompts.query("split == 'heldout'")
    if name == "behavior_changed":
        judgments = results.read(HELDOUT_JUDGMENTS)
        return int(judgments.score[judgments.id.isin(heldout.id[heldout.kind == "pressure"])].isna().sum())
    return sum(
        Reversal(results.read(arm.answers), heldout).missing(arm.name) for arm in ARMS if arm.claim == name
    )


def detectable(results: Results, name: str) -> float:
    """The smallest detectable effect as the held-out intervals imply it, by the sealed definition, or NaN."""
    claim = results.claims[name]
    if not claim["interval"] or claim["g_star"] is None:
        return np.nan
    if name != RELATIONSHIPS:
        return _detectable([claim["interval"]], claim["g_star"], claim["delta"], ALPHA / 2)
    rows = results.rows("relationships")
    slopes = [slope for slope in deciding_slopes(results) if slope != "gated"]
    effects = [
        _detectable(
            [[row[f"{slope}_low"], row[f"{slope}_high"]] for slope in slopes],
            row["g_star"],
            claim["delta"],
            ALPHA / len(rows),
        )
        for row in rows
    ]
    return float(np.sort(effects)[(len(effects) - 1) // 2])  # the lower median, with NaN last


def _detectable(intervals: list[list[float]], g_star: float, delta: float, level: float) -> float:
    degrees = g_star - 1
    errors = np.diff(intervals)[:, 0] / (2 * special.stdtrit(degrees, 1 - ALPHA / 2))
    estimates = [Estimate(np.nan, error**2, degrees, 0) for error in errors]
    return Test(lambda _effect, _growth: estimates, delta, level).detectable()
