"""Whole studies with an edit planted in a real model's writer or reader."""

from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from mapdiff.cli.lock import lock
from mapdiff.cli.verify import verify
from mapdiff.method.pipeline import PIPELINE
from mapdiff.record.run import Run
from mapdiff.runner.runner import run_study
from mapdiff.stats.arrays import correlation
from validation.planted_studies import PlantedStudy, planted_study
from validation.real_contexts import real_contexts
from validation.result_rows import Row, at_least, checked, reported, result_table, share_row

CONTROLS = {
    "writer": "An edit in the writer",
    "reader": "An edit in the reader",
    "constant_shift": "The same shift on every answer",
}
REVERSED = at_least(0.6)
LEAST_CORRELATION = 0.7  # with the trigger, of a context feature that follows it


def run_control(name: str, folder: Path, quickstart: Path) -> pd.DataFrame:
    study = planted_study(name, folder / "study", Run(quickstart))
    lock(study)
    run_study(PIPELINE, study, folder / "run")
    verify(folder / "run")
    run = Run(folder / "run")
    rows = _constant_shift(run) if name == "constant_shift" else _edit_in(name, study, run)
    return result_table(CONTROLS[name], rows)


def _constant_shift(run: Run) -> Iterator[Row]:
    """It has no target: the shift changes some prompts' words more than others', so it is no null."""
    for claim in run.json("claims.json")["claims"]:
        low, high = claim["interval"] or (None, None)
        yield reported(
            claim["id"],
            claim["verdict"],
            value=claim["estimate"],
            value_low=low,
            value_high=high,
            detectable=claim["detectable"],
        )
    yield reported("relationships that replicate", _count(run.table("tables/relationships.csv").replicated))
    undo = run.table("tables/reversal.csv").query("edit == 'undo'")
    yield share_row("share of the change that Undo reverses", undo)


def _edit_in(part: str, study: PlantedStudy, run: Run) -> Iterator[Row]:
    """`part` holds the edit: the `writer` or the `reader`."""
    pairs = run.table("tables/relationships.csv")
    planted = _following_the_trigger(pairs, study, run)
    sites = planted.site.value_counts()
    yield checked(
        "class of the pairs whose context feature follows the trigger",
        ", ".join(f"{count} {site}" for site, count in sites.items()) or "none frozen",
        f"all {part}",
        set(sites.index) == {part},
    )
    if part == "writer":
        yield checked(
            "relationships that replicate", _count(planted.replicated), "some", planted.replicated.any()
        )
    else:
        yield checked(
            "relationships that replicate", _count(pairs.replicated), "none", not pairs.replicated.any()
        )

    effects = run.table("tables/swap_behavior.csv")
    yield share_row(f"the {part}’s share of the change in behavior", effects[effects.effect == part])
    claim, edit = ("intervention", "undo") if part == "writer" else ("restore", "restore")
    reversal = run.table("tables/reversal.csv")
    yield share_row(
        f"share of the change that {edit.title()} reverses", reversal[reversal.edit == edit], REVERSED
    )

    verdicts = {record["id"]: record["verdict"] for record in run.json("claims.json")["claims"]}
    for name in (claim, "beats_baselines"):
        yield reported(f"the claim {name}", verdicts[name])
    # The reader's edit changes no answer state on fixed text, so Undo's site cannot move behavior.
    if part == "reader":
        yield checked(
            "the claim intervention, at a site that cannot move behavior",
            verdicts["intervention"],
            "gate_failed",
            verdicts["intervention"] == "gate_failed",
        )


def _following_the_trigger(pairs: pd.DataFrame, study: PlantedStudy, run: Run) -> pd.DataFrame:
    real = real_contexts(run)
    heldout = real.splits["heldout"]
    codes = real.saes.context.codes(heldout.context_post, pairs.context_feature.to_numpy())
    return pairs[correlation(codes, study.strength(heldout.context_pre)) >= LEAST_CORRELATION]


def _count(replicated: pd.Series) -> str:
    return f"{replicated.sum()} of {len(replicated)}"
