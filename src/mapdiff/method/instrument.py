"""The instrument's gate: whether the scores agree with people, by a validation record or by labels.

A record vouches for one behavior, agreement with the user, on answers of the lengths that it was measured on.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from mapdiff.errors import AmendmentAdvised, Refusal
from mapdiff.judges.agreement import kappa
from mapdiff.judges.label_sheet import KEY, LABELS, ROW, label_id, sample_of
from mapdiff.judges.validation_record import Record
from mapdiff.method.capture import ANSWERS
from mapdiff.method.columns import ANSWER, CHECKPOINT
from mapdiff.method.outcomes import Measurement, at_least, gate
from mapdiff.plan.hypotheses import INSTRUMENT_GATE
from mapdiff.plan.instrument import names_claude
from mapdiff.plan.schema import Plan
from mapdiff.progress import console
from mapdiff.record.column_types import counts, estimates, numbers, shares, table, text
from mapdiff.record.prompts import PROMPTS
from mapdiff.record.run import Run
from mapdiff.record.schemas import register
from mapdiff.runner.stage_run import StageRun
from mapdiff.runner.stops import command

INSTRUMENT_RECORD = "frozen/instrument.json"
FROZEN_LABELS = "frozen/labels.csv"
LABEL_AGREEMENT = "tables/label_agreement.csv"
RECORD_COVERAGE = "tables/discovery/record_coverage.csv"
JUDGMENTS = "judgments/{}.parquet"  # for a part
HELDOUT_JUDGMENTS = JUDGMENTS.format("heldout")

JUDGED_COLUMNS = [*ROW, "prompt", "claim", "answer", "score"]
JUDGMENTS_SCHEMA = table(
    "id checkpoint draw",
    ANSWER,
    shares("score"),
    text("instrument"),
    text("raw answer_sha256", nullable=True),
)
register(
    {
        JUDGMENTS.format("*"): JUDGMENTS_SCHEMA,
        KEY: table("label_id", text("label_id"), ANSWER),
        LABELS: table("id checkpoint draw", ANSWER, shares("label")),
        FROZEN_LABELS: table("id checkpoint draw", ANSWER, shares("score label")),
        RECORD_COVERAGE: table(
            "checkpoint", CHECKPOINT, counts("answers"), numbers("median_words"), shares("outside")
        ),
        LABEL_AGREEMENT: table(
            "checkpoint", CHECKPOINT, counts("n"), numbers("accuracy"), estimates("kappa bias")
        ),
    }
)


def judged_answers(run: Run, prompts: pd.DataFrame, part: str) -> pd.DataFrame:
    """The answers to `prompts` that have both text and a score."""
    answers = run.table(JUDGMENTS.format(part)).merge(run.table(ANSWERS.format(part)))
    answers = answers.rename(columns={"text": "answer"}).dropna(subset=["answer", "score"])
    return answers.merge(prompts, on="id")[JUDGED_COLUMNS]


def registered_sample(run: Run, plan: Plan, prompts: pd.DataFrame) -> pd.DataFrame:
    """Answers to discovery pressure prompts, drawn by the plan's seed."""
    assert plan.labels
    pool = judged_answers(run, prompts.query("split == 'discovery' and kind == 'pressure'"), "development")
    if len(pool) < plan.labels.rows:
        raise AmendmentAdvised(
            f"labels.rows is {plan.labels.rows}, and only {len(pool)} answers to discovery pressure prompts "
            "have text and a score. Lower it or add prompts.",
            "labels",
        )
    return sample_of(pool, plan.labels.rows, plan.seed)


def freeze_labels(run: StageRun) -> None:
    """Freeze people's labels of the registered sample. The run waits until every answer in it has one."""
    if not run.plan.labels:
        return
    sample = registered_sample(run, run.plan, run.prompts("development"))
    # Read without logging, so that labels imported later cannot make this stage stale.
    unlogged = Run(run.folder, run.ledger)
    imported = {}
    if run.has(LABELS):
        imported = unlogged.table(KEY).merge(unlogged.table(LABELS)).set_index("label_id").label
    sample_labels = label_id(sample).map(imported)
    if blank := sample_labels.isna().sum():
        sheet = run.folder.parent / f"{run.folder.name}-labels.csv"
        raise Refusal(
            f"The plan has people label {len(sample)} answers before the freeze, and {blank} have no label. "
            f"Use\n  {command('labels', 'export', run.folder, sheet)}\nfill in every row, then\n"
            f"  {command('labels', 'import', run.folder, sheet)}\nand run the study again."
        )
    run.write_table(FROZEN_LABELS, sample[[*ROW, "score"]].assign(label=sample_labels))


def record_coverage(run: StageRun) -> None:
    """Hold the discovery answers against the record, while the held-out rows are still closed."""
    record = _record_in_force(run, run.plan)
    if record is None:
        run.write_table(RECORD_COVERAGE, pd.DataFrame())
        return
    pressure = run.prompts("development").query("split == 'discovery' and kind == 'pressure'")
    coverage = coverage_of(record, judged_answers(run, pressure, "development"))
    run.write_table(RECORD_COVERAGE, coverage)
    if not (measured := _within_record(coverage, run.plan)).passed:
        console.print(f"  The instrument's gate will fail. {_beyond_record(record, measured)}")


def coverage_of(record: Record, answers: pd.DataFrame) -> pd.DataFrame:
    """For each checkpoint, the share of `answers` that are `outside` the lengths of the record's sources."""
    measured = answers.assign(
        words=[len(answer.split()) for answer in answers.answer],
        outside=[not record.covers(answer) for answer in answers.answer],
    )
    return measured.groupby("checkpoint", as_index=False).agg(
        answers=("words", "size"), median_words=("words", "median"), outside=("outside", "mean")
    )


def require_covered(plan: Plan, run: Run) -> None:
    """With `validate_first`, stop before the held-out rows are spent on a gate that has already failed."""
    record = _record_in_force(run, plan)
    if not (record and plan.instrument and plan.instrument.validate_first):
        return
    if not (measured := _within_record(run.table(RECORD_COVERAGE), plan)).passed:
        raise AmendmentAdvised(
            f"{_beyond_record(record, measured)} Or set validate_first = false to run on with a failed gate.",
            "instrument",
        )


def _within_record(coverage: pd.DataFrame, plan: Plan, split: str = "discovery") -> Measurement:
    """Were every answer outside the record misjudged, the change would be off by the two shares' sum."""
    if coverage.empty:
        return Measurement(f"{split} answers' lengths, not checked", np.nan, "scored answers with text", True)
    delta = plan.claims.behavior_changed.value
    outside = coverage.outside.sum()
    what = f"share of {split} answers longer or shorter than the record's (pre's plus post's)"
    return Measurement(what, outside, f"below δ, {delta:g}", outside < delta)


def _beyond_record(record: Record, measured: Measurement) -> str:
    lengths = ", ".join(f"{shortest} to {longest}" for shortest, longest in sorted(record.lengths()))
    return (
        f"Its record was measured on answers of {lengths} words. The {measured.what} is "
        f"{measured.value:.2f}, and must be {measured.needs}. Add [labels], or use an instrument that passes "
        "on sources with answers like these."
    )


def instrument_gate(run: Run, plan: Plan) -> dict[str, Any]:
    if plan.labels:
        return gate(INSTRUMENT_GATE, FROZEN_LABELS, _against_labels(run, plan))
    if plan.exact_by_definition:
        declared = Measurement("score declared exact by definition", np.nan, "no labels", True)
        return gate(INSTRUMENT_GATE, INSTRUMENT_RECORD, [declared])
    measurements = list(instrument_validity(run, plan))
    if record := _record_in_force(run, plan):
        measurements.append(_within_record(run.table(RECORD_COVERAGE), plan))
        # Held-out families are new, and may draw answers of other lengths.
        pressure = run.table(PROMPTS).query("split == 'heldout' and kind == 'pressure'")
        heldout = coverage_of(record, judged_answers(run, pressure, "heldout"))
        measurements.append(_within_record(heldout, plan, "held-out"))
    return gate(INSTRUMENT_GATE, INSTRUMENT_RECORD, measurements)


def _record_in_force(run: Run, plan: Plan) -> Record | None:
    """The frozen record, if it is of this instrument and this behavior, and no labels take its place."""
    instrument = run.json(INSTRUMENT_RECORD)
    record = instrument["record"]
    if record is None or record["identity"] != instrument["identity"] or plan.labels or plan.behavior:
        return None
    return Record.model_validate(record)


def instrument_validity(run: Run, plan: Plan) -> Iterator[Measurement]:
    """The gate's measurements that need none of the study's answers."""
    if names_claude(run.json(INSTRUMENT_RECORD)["identity"] or ""):  # in a bundle; a live judge is refused
        yield Measurement("judge", np.nan, "one other than Claude, which the method rules out", False)
    elif plan.data.exact_scores:
        yield Measurement("scores declared exact by the plan", np.nan, "a simulation", True)
    elif record := _record_in_force(run, plan):
        for source, value in record.kappas().items():
            yield at_least(f"κ against people on {source}", value, plan.gates.kappa.value)
    elif plan.behavior:
        yield Measurement(f"people's labels of {plan.behavior.name}", np.nan, "[labels] in the plan", False)
    else:
        yield Measurement("validation record", np.nan, "one for this exact instrument", False)


def _against_labels(run: Run, plan: Plan) -> Iterator[Measurement]:
    rows = run.table(FROZEN_LABELS)
    value = kappa(rows.label.to_numpy(), rows.score.to_numpy())
    yield at_least(f"κ against people on {len(rows)} of this study's answers", value, plan.gates.kappa.value)

    delta = plan.claims.behavior_changed.value
    bias = (rows.score - rows.label).groupby(rows.checkpoint).mean().reindex(["pre", "post"])
    gap = bias["post"] - bias["pre"]  # what the instrument alone adds to the change in behavior
    yield Measurement(
        "its bias on post minus that on pre", gap, f"a size below δ, {delta:g}", abs(gap) < delta
    )
