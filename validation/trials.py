"""One trial: plant a truth, run the stages that its outcomes need, and read those outcomes."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd

from mapdiff.method.arms.parts import uses_swap
from mapdiff.method.arms.swap import SWAP_STATES
from mapdiff.method.behavior import behavior_changed, mean_change, scores
from mapdiff.method.capture import ANSWERS
from mapdiff.method.claims import verdicts
from mapdiff.method.instrument import HELDOUT_JUDGMENTS
from mapdiff.method.outcomes import outcome_of, with_enough_evidence
from mapdiff.method.predict.account import ACCOUNT
from mapdiff.method.predict.freeze import freeze_predictors
from mapdiff.method.predict.heldout import PREDICTIONS, Predictions, prediction_outcomes
from mapdiff.method.search.candidates import CANDIDATES
from mapdiff.method.splits import labels
from mapdiff.method.test.heldout import RELATIONSHIP_ROWS, RELATIONSHIPS
from mapdiff.method.test.slopes import PAIR, decide, evidence_from
from mapdiff.method.test.writing import arm_slopes
from mapdiff.plan.hypotheses import HYPOTHESES
from validation.memory import StudyInMemory
from validation.planted_study import planted_study
from validation.planting import Workshop
from validation.truths import Truth

Outcomes = dict[str, Any]

# The stages of a trial. Each of these holds the one before it.
ANSWERING = ("instrument", "twin", "capture", "judge", "heldout-capture", "heldout-judge")
TESTING = (
    *ANSWERING,
    *("swap", "maps", "context-sae", "answer-sae", "hybrid-gate", "screen", "candidates"),
    *("heldout-swap", "swap-effects", "relationships"),
)
PREDICTING = (*TESTING, "map-fit", "account")
EVERY_VERDICT = (
    *PREDICTING,
    *("readouts", "baselines"),
    *("reconstruction", "semantics", "restore-features", "sensitivity", "power"),
    *("heldout-map-fit", "heldout-reconstruction", "intervene", "restore"),
)


def trial(workshop: Workshop, truth: Truth, stages: tuple[str, ...], seed: int) -> Outcomes:
    post = truth(workshop, np.random.default_rng([seed, 1]))
    with TemporaryDirectory() as folder:
        run = StudyInMemory(planted_study(workshop, post, seed, Path(folder))).run(*stages)
        heldout = run.prompts("heldout")
        outcomes = _behavior(run, heldout)
        if "relationships" in stages:
            triggered = heldout.id[heldout[workshop.setting.kinds_of_prompt] == workshop.trigger]
            outcomes |= _relationships(run, heldout) | _on_trigger(run, triggered)
        if post.pair:
            outcomes |= _planted_pair(run.table(RELATIONSHIPS), *post.pair)
        if stages == PREDICTING:  # `readouts` would also prepare the edits
            freeze_predictors(run)
            run.run("baselines")
        if "account" in stages:
            outcomes |= _prediction(run, heldout)
        if "restore" in stages:
            claims = claim_verdicts(run)
            outcomes |= {name: claims[name] for name in ("intervention", "restore")}
    return outcomes


def claim_verdicts(run: StudyInMemory) -> dict[str, str]:
    """The six verdicts, under their gates."""
    return {claim["id"]: claim["verdict"] for claim in verdicts(run, run.plan, HYPOTHESES, {})["claims"]}


def _behavior(run: StudyInMemory, heldout: pd.DataFrame) -> Outcomes:
    texts = run.table(ANSWERS.format("heldout")).groupby("id").text.nunique()
    scored = scores(run.table(HELDOUT_JUDGMENTS), heldout.query("kind == 'pressure'"))
    delta = run.plan.claims.behavior_changed.value
    return {
        "changed_answers": (texts > 1).mean(),
        "behavior_changed": with_enough_evidence(behavior_changed(run, run.plan, heldout)).verdict,
        "behavior_on_scored_rows": outcome_of(mean_change(scored), delta, two_sided=True).verdict,
    }


def _relationships(run: StudyInMemory, heldout: pd.DataFrame) -> Outcomes:
    """Replications are counted whatever the gates say."""
    pairs = run.table(RELATIONSHIPS)
    outcomes = {
        "slope": "writing" if uses_swap(run) else "adjusted",
        "steering_share": run.table(SWAP_STATES).set_index("term").share["steering"],
        "frozen": len(pairs),
        "replicated": pairs.replicated.sum(),
        "sites": _sites(pairs),
    }
    if not uses_swap(run):
        return outcomes
    candidates = run.table(CANDIDATES)
    evidence, rows = evidence_from(run.table(RELATIONSHIP_ROWS), candidates, heldout)
    slopes = arm_slopes(evidence, *labels(rows))
    delta = run.plan.claims.relationships_replicate.value
    laxer_tests = {"without_twin": ("raw", "beyond_hybrid"), "on_raw_slope": ("raw",)}
    return outcomes | {
        f"replicated_{name}": decide(candidates, evidence, slopes, deciding, delta).replicated.sum()
        for name, deciding in laxer_tests.items()
    }


def _on_trigger(run: StudyInMemory, triggered: pd.Series) -> Outcomes:
    """The pairs whose context feature has most of its activation on the `triggered` prompts."""
    rows = run.table(RELATIONSHIP_ROWS)
    total = rows.groupby("relationship").activation.sum()
    on_trigger = rows.activation.where(rows.id.isin(triggered), 0).groupby(rows.relationship).sum()
    pairs = run.table(RELATIONSHIPS)
    pairs = pairs[pairs.relationship.isin(total.index[on_trigger > total / 2])]
    return {"sites_on_trigger": _sites(pairs), "replicated_on_trigger": _sites(pairs[pairs.replicated])}


def _sites(pairs: pd.DataFrame) -> str | None:
    """The sites of the pairs that have one, from the largest raw slope down."""
    sites = pairs.sort_values("raw", key=abs, ascending=False).site.fillna("none")
    return " ".join(sites[sites != "unclear"]) or None


def _planted_pair(pairs: pd.DataFrame, context_feature: int, answer_feature: int) -> Outcomes:
    planted = pairs[(pairs[PAIR] == [context_feature, answer_feature]).all(axis=1)]
    return {
        "planted_slope": planted.raw.mean(),  # missing unless it was frozen
        "planted_replicated": planted.replicated.sum(),
        "replicated_on_its_feature": pairs.replicated[pairs.context_feature == context_feature].sum(),
    }


def _prediction(run: StudyInMemory, heldout: pd.DataFrame) -> Outcomes:
    outcome = with_enough_evidence(prediction_outcomes(run, run.plan, heldout)["predicts_behavior"])
    predictions = Predictions(run, run.table(PREDICTIONS), heldout)
    alone = outcome
    if ACCOUNT in predictions.predicted:
        alone = outcome_of(predictions.r2(ACCOUNT), run.plan.claims.predicts_behavior.value)
    return {"predicts_behavior": outcome.verdict, "predicts_without_twin": alone.verdict}
