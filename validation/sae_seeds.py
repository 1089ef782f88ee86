"""The quickstart, analysed again from its captures with SAEs of other seeds."""

from pathlib import Path

from mapdiff.method.patch.conditions import UNDO
from mapdiff.method.test.heldout import RELATIONSHIPS
from mapdiff.record.run import Run
from mapdiff.runner.study import Study
from validation.measures import ALWAYS, Measure
from validation.memory import StudyInMemory
from validation.trials import EVERY_VERDICT, Outcomes, claim_verdicts

SEEDS = 3
PLANTED_CLAIMS = ["behavior_changed", "relationships_replicate", "predicts_behavior", "intervention"]

SAES = ("context-sae", "answer-sae")
CAPTURES = (
    "instrument",
    "twin",
    "capture",
    "judge",
    "swap",
    "heldout-capture",
    "heldout-judge",
    "heldout-swap",
)

QUICKSTART = [
    Measure(
        "behavior, relationships, prediction and Undo are supported",
        lambda trials: (trials[PLANTED_CLAIMS] == "supported").all(axis=1),
        ALWAYS,
    ),
    Measure(
        "all six verdicts are those of the first seed",
        lambda trials: trials.verdicts == trials.verdicts[0],
        ALWAYS,
    ),
    Measure(
        "the first relationship names the trigger and the agreement",
        lambda trials: trials.first_relationship.str.contains("years.*→.*right"),
        ALWAYS,
    ),
    Measure("Undo reverses at least 60%", lambda trials: trials.undo_share >= 0.6, ALWAYS),
]


def with_other_saes(study: Study, captured: Run, seed: int) -> StudyInMemory:
    """Seed 0 gives the study's own SAEs. Every other random choice stays the study's."""
    run = StudyInMemory(study, captured)
    run.plan = study.plan.model_copy(update={"seed": study.plan.seed + seed})
    run.run(*SAES)
    run.plan = study.plan
    return run


def verdicts_trial(study: Study, finished: Path, seed: int) -> Outcomes:
    run = with_other_saes(study, Run(finished), seed)
    run.run(*(stage for stage in EVERY_VERDICT if stage not in (*CAPTURES, *SAES)), "names", "effects")
    claims = claim_verdicts(run)
    undo_share = run.table(UNDO.table).set_index("condition").share.get(UNDO.name, float("nan"))
    first = run.table(RELATIONSHIPS).iloc[0]
    return claims | {
        "verdicts": " ".join(claims.values()),
        "undo_share": undo_share,
        "first_relationship": f"{first.context_name} → {first.answer_name}",
    }
