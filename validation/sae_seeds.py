"""Real studies, analysed again from their captures with SAEs of other seeds."""

import shutil
from pathlib import Path

import pandas as pd
import tomlkit

from mapdiff.cli.lock import lock
from mapdiff.files import write_atomic
from mapdiff.method.patch.conditions import UNDO
from mapdiff.method.pipeline import PIPELINE
from mapdiff.method.predict.account import ACCOUNT
from mapdiff.method.predict.heldout import ACCOUNT_CURVE
from mapdiff.plan.toml import PLAN_FILE
from mapdiff.record.run import Run
from mapdiff.runner.runner import run_study
from mapdiff.runner.stage import Pipeline
from mapdiff.runner.study import Study
from validation.measures import ALWAYS, Estimated, Measure, at_least
from validation.memory import StudyInMemory
from validation.trials import EVERY_VERDICT, Outcomes, claim_verdicts

SEEDS = 3
SPENT_BANKS = ("smollm2", "smollm2-swap")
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
ACCOUNTING = ("maps", "map-fit", "screen", "candidates", "account", "readouts", "state-baselines")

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
    Measure("Undo reverses at least 60%", lambda trials: trials.undo_share >= 0.6, ALWAYS),
]
ACCOUNT_SHARE = [
    Estimated(
        "its R² as a share of the direct predictor’s",
        lambda trials: trials[["share_of_direct", "share_of_direct_low", "share_of_direct_high"]].iloc[0],
        at_least(0.5),
    )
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
    run.run(*(stage for stage in EVERY_VERDICT if stage not in (*CAPTURES, *SAES)), "effects")
    claims = claim_verdicts(run)
    undo_share = run.table(UNDO.table).set_index("condition").share.get(UNDO.name, float("nan"))
    return claims | {"verdicts": " ".join(claims.values()), "undo_share": undo_share}


def account_trial(recorded: Path, folder: Path, seed: int) -> Outcomes:
    study = _spent_study(recorded, folder / "study")
    stages = (PIPELINE.before_freeze, PIPELINE.after_freeze)
    needed = (*CAPTURES, "hybrid-gate")
    capturing = Pipeline(*([stage for stage in part if stage.name in needed] for part in stages))
    lock(study)
    run_study(capturing, study, folder / "run")
    run = with_other_saes(study, Run(folder / "run"), seed).run(*ACCOUNTING)
    curve: pd.DataFrame = run.table(ACCOUNT_CURVE)
    return curve[curve.predictor == ACCOUNT].filter(like="share_of_direct").iloc[-1].to_dict()


def _spent_study(source: Path, folder: Path) -> Study:
    """The recorded study's pair and prompts. The account of states needs no scores, twin or hybrids."""
    recorded = tomlkit.parse((source / PLAN_FILE).read_text(encoding="utf-8")).unwrap()
    plan = {name: recorded[name] for name in ("data", "checkpoints", "generation")} | {
        "twin": {"enabled": False}
    }
    write_atomic(folder / PLAN_FILE, tomlkit.dumps(plan).encode())
    shutil.copy(source / recorded["data"]["prompts"], folder)
    return Study(folder)
