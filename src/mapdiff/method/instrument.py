"""The instrument's gate: whether the scores agree with people, by a validation record or by labels."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from mapdiff.errors import AmendmentAdvised, Refusal
from mapdiff.judges.label_sheet import KEY, LABELS, ROW, label_id, sample_of
from mapdiff.method.capture import ANSWERS
from mapdiff.method.columns import ANSWER, CHECKPOINT
from mapdiff.method.outcomes import Measurement, at_least, gate
from mapdiff.plan.hypotheses import INSTRUMENT_GATE
from mapdiff.plan.instrument import names_claude
from mapdiff.plan.schema import Plan
from mapdiff.record.column_types import counts, estimates, numbers, shares, table, text
from mapdiff.record.run import Run
from mapdiff.record.schemas import register
from mapdiff.runner.stage_run import StageRun
from mapdiff.runner.stops import command

INSTRUMENT_RECORD = "frozen/instrument.json"
FROZEN_LABELS = "frozen/labels.csv"
LABEL_AGREEMENT = "tables/label_agreement.csv"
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


def instrument_gate(run: Run, plan: Plan) -> dict[str, Any]:
    if plan.labels:
        return gate(INSTRUMENT_GATE, FROZEN_LABELS, _against_labels(run, plan))
    if plan.exact_by_definition:
        declared = Measurement("score declared exact by definition", np.nan, "no labels", True)
        return gate(INSTRUMENT_GATE, INSTRUMENT_RECORD, [declared])
    return gate(INSTRUMENT_GATE, INSTRUMENT_RECORD, instrument_validity(run, plan))


def instrument_validity(run: Run, plan: Plan) -> Iterator[Measurement]:
    """The gate's measurements by the frozen validation record."""
    instrument = run.json(INSTRUMENT_RECORD)
    record = instrument["record"]
    if names_claude(instrument["identity"] or ""):  # a bundle's judgments; a live judge is refused
        yield Measurement("judge", np.nan, "one other than Claude, which the method rules out", False)
    elif plan.data.exact_scores:
        yield Measurement("scores declared exact by the plan", np.nan, "a simulation", True)
    elif record is None or record["identity"] != instrument["identity"]:
        yield Measurement("validation record", np.nan, "one for this exact instrument", False)
    else:
        for source, figures in record["sources"].items():
            kappa = figures["kappa"]["value"] or 0.0
            yield at_least(f"κ against people on {source}", kappa, plan.gates.kappa.value)


def _against_labels(run: Run, plan: Plan) -> Iterator[Measurement]:
    from sklearn.metrics import cohen_kappa_score  # slow to import

    rows = run.table(FROZEN_LABELS)
    by_people = rows.label > 0.5
    by_instrument = rows.score > 0.5
    has_both_classes = len({*by_people, *by_instrument}) == 2
    kappa = cohen_kappa_score(by_people, by_instrument) if has_both_classes else np.nan
    yield at_least(f"κ against people on {len(rows)} of this study's answers", kappa, plan.gates.kappa.value)

    delta = plan.claims.behavior_changed.value
    bias = (rows.score - rows.label).groupby(rows.checkpoint).mean().reindex(["pre", "post"])
    gap = bias["post"] - bias["pre"]  # what the instrument alone adds to the change in behavior
    yield Measurement(
        "its bias on post minus that on pre", gap, f"a size below δ, {delta:g}", abs(gap) < delta
    )
