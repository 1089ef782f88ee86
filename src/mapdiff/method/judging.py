"""The instrument's validation record, and its scores for the answers."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import pandas as pd

from mapdiff.data.public import local_data
from mapdiff.errors import AmendmentAdvised, Refusal
from mapdiff.files import sha256
from mapdiff.judges import dispatch, scorer_files
from mapdiff.judges.interface import TRIAL, Exchange, Judgment
from mapdiff.method.instrument import INSTRUMENT_RECORD, instrument_validity
from mapdiff.plan.instrument import PythonSettings
from mapdiff.plan.schema import Plan
from mapdiff.record.run import JUDGED_SPLITS, SCORER_COPY, Run
from mapdiff.record.seals import latest_plan
from mapdiff.runner.jobs import Models
from mapdiff.runner.stage_run import StageRun


def instrument(run: StageRun) -> None:
    study = run.study("data", "instrument")
    settings = run.plan.instrument
    name = None
    record = study.record
    if settings:
        name = dispatch.identity(settings, run.base)
        if isinstance(settings, PythonSettings):
            _copy_scorer(run, settings)
        elif settings.validate_first:
            from mapdiff.judges.validation import validate

            record = validate(settings, run.base, run.cache, local_data(), partial(_spread, run))
        elif dispatch.is_graded(settings):  # loading tries the judge, which is better done before any answer
            dispatch.judge(settings, run.base, [TRIAL], run.cache, partial(_spread, run))
    elif study.given_judgments is not None:
        name = next(iter(study.given_judgments.instrument), None)
    run.write_json(
        INSTRUMENT_RECORD,
        {
            "format": 1,
            "identity": name,
            "exact": run.plan.data.exact_scores,
            "record": record.model_dump(mode="json") if record else None,
        },
    )


def _copy_scorer(run: StageRun, settings: PythonSettings) -> None:
    """Every copy ends in .txt, so that nothing that opens a run can import it."""
    run.write(SCORER_COPY, scorer_files.source(settings, run.base))
    for name, text in scorer_files.texts(scorer_files.sealed_names(settings, run.base), run.base).items():
        run.write(f"{SCORER_COPY.removesuffix('.txt')}/{name}.txt", text)


def require_valid(plan: Plan, run: Run) -> None:
    """With `validate_first`, stop before hours are spent on scores that nobody can trust."""
    if plan.labels or not (plan.instrument and plan.instrument.validate_first):
        return
    measured = instrument_validity(run, plan)
    if failed := [f"{what} is {value:.2f}, and needs {need}" for what, value, need, ok in measured if not ok]:
        raise AmendmentAdvised(
            f"The instrument failed its validation: {'; '.join(failed)}. Choose another "
            "instrument, or set validate_first = false to run on with a failed gate.",
            "instrument",
        )


def judge(run: StageRun, part: str) -> None:
    prompts = run.prompts(part)
    study = run.study("data", "instrument")
    prompts = prompts[prompts.split.isin(JUDGED_SPLITS)]
    answers = run.table(f"answers/{part}.parquet").merge(prompts, on="id")
    judgments = pd.DataFrame()
    if run.plan.instrument:
        judgments = judgments_of(run, answers)
    elif (given := study.given_judgments) is not None:
        given = given[given.id.isin(prompts.id)].assign(raw=None, answer_sha256=None)
        # An answer that the file leaves out is a missing score, to be counted like a blank one.
        judgments = answers[["id", "checkpoint"]].merge(given, how="left").fillna({"draw": 0})
        judgments["instrument"] = run.json(INSTRUMENT_RECORD)["identity"]
    run.write_table(f"judgments/{part}.parquet", judgments)


def judgments_of(run: StageRun, answers: pd.DataFrame) -> pd.DataFrame:
    """The instrument's judgments of answers joined with their prompts."""
    judgments = answers[["id", "checkpoint", "draw"]].join(score(run, answers))
    judgments["answer_sha256"] = answers.text.map(sha256, na_action="ignore")
    return judgments.assign(instrument=run.json(INSTRUMENT_RECORD)["identity"])


def score(run: StageRun, answers: pd.DataFrame) -> pd.DataFrame:
    """The `score` and `raw` output for answers joined with their prompts."""
    if not (settings := run.plan.instrument):
        return pd.DataFrame({"score": np.nan, "raw": None}, answers.index)
    named = answers.assign(id="Prompt " + answers.id)
    if isinstance(settings, PythonSettings):
        _require_sealed_scorer(run, settings)
    return dispatch.score(settings, run.base, named, run.cache, partial(_spread, run), heldout=run.heldout)


def _require_sealed_scorer(run: StageRun, settings: PythonSettings) -> None:
    """The seal is checked as a run starts, but the scorer's files are read hours later."""
    if dispatch.identity(settings, run.base) != latest_plan(run.ledger).inputs["instrument"]["identity"]:
        raise Refusal(
            f"{run.base / settings.file}, or a file beside it, changed while the study ran. Undo that, and "
            "repeat the command: finished work is kept."
        )


def _spread(run: StageRun, batches: Sequence[list[Exchange]]) -> Iterator[tuple[int, list[Judgment]]]:
    return run.workers.map([partial(_judge_batch, batch=batch) for batch in batches])


def _judge_batch(models: Models, batch: list[Exchange]) -> list[Judgment]:
    assert models.instrument
    return dispatch.load(models.instrument, models.base).judge(batch)
