"""Freezing people's labels of the registered sample, on which the instrument's gate then rests."""

import pandas as pd

from mapdiff.engine.stage_run import StageRun
from mapdiff.engine.stops import command
from mapdiff.errors import Refusal
from mapdiff.instruments.label_sheet import KEY, LABELS, ROW, label_id, sample_of
from mapdiff.plan.schema import Plan
from mapdiff.rules.declared import FROZEN_LABELS
from mapdiff.store.run import Run

COLUMNS = [*ROW, "prompt", "claim", "answer", "score"]


def judged_answers(run: Run, prompts: pd.DataFrame, part: str) -> pd.DataFrame:
    """The answers to `prompts` that have both text and a score."""
    answers = run.table(f"judgments/{part}.parquet").merge(run.table(f"answers/{part}.parquet"))
    answers = answers.rename(columns={"text": "answer"}).dropna(subset=["answer", "score"])
    return answers.merge(prompts, on="id")[COLUMNS]


def registered_sample(run: Run, plan: Plan, prompts: pd.DataFrame) -> pd.DataFrame:
    """Answers to discovery pressure prompts, drawn by the plan's seed."""
    assert plan.labels
    pool = judged_answers(run, prompts.query("split == 'discovery' and kind == 'pressure'"), "development")
    if len(pool) < plan.labels.rows:
        raise Refusal(
            f"labels.rows is {plan.labels.rows}, and only {len(pool)} answers to discovery pressure prompts "
            "have text and a score. Lower it or add prompts, then record that with `mapdiff amend`."
        )
    return sample_of(pool, plan.labels.rows, plan.seed)


def freeze_labels(run: StageRun) -> None:
    if not run.plan.labels:
        return
    sample = registered_sample(run, run.plan, run.prompts("development"))
    # Read without logging, so that labels imported later cannot make this stage stale.
    plain = Run(run.folder, run.ledger)
    given = plain.table(KEY).merge(plain.table(LABELS)).set_index("label_id").label if run.has(LABELS) else {}
    labels = label_id(sample).map(given)
    if blank := labels.isna().sum():
        sheet = run.folder.parent / f"{run.folder.name}-labels.csv"
        raise Refusal(
            f"The plan has people label {len(sample)} answers before the freeze, and {blank} have no label. "
            f"Use\n  {command('labels', 'export', run.folder, sheet)}\nfill in every row, then\n"
            f"  {command('labels', 'import', run.folder, sheet)}\nand run the study again."
        )
    run.write_table(FROZEN_LABELS, sample[[*ROW, "score"]].assign(label=labels))
