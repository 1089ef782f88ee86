"""Whole studies with an edit planted in a real model's writer or reader."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from mapdiff.commands.lock import lock
from mapdiff.commands.verify import verify
from mapdiff.engine.runner import run_study
from mapdiff.maths.arrays import correlation
from mapdiff.pipeline import PIPELINES
from mapdiff.rules.method1.paths import RELATIONSHIPS
from mapdiff.rules.method2.paths import REVERSAL, SWAP_BEHAVIOR
from mapdiff.store.run import CLAIMS, Run
from validation.planted import LEAST_CORRELATION, Row, claim_rows, row_of
from validation.planted_studies import PlantedStudy, planted_study
from validation.real_contexts import real_contexts

COLUMNS = ["measure", "result", "target", "value", "value_low", "value_high", "detectable", "status"]
CONTROLS = {
    "writer": "An edit in the writer",
    "reader": "An edit in the reader",
    "constant_shift": "The same shift on every answer",
}
REVERSED = 0.6


def run_control(name: str, folder: Path, quickstart: Path) -> pd.DataFrame:
    study = planted_study(name, folder / "study", Run(quickstart), method=2)
    lock(study)
    run_study(PIPELINES[2], study, folder / "run")
    verify(folder / "run")
    run = Run(folder / "run")
    rows = _constant_shift(run) if name == "constant_shift" else _control(name, run, _planted(study, run))
    return pd.DataFrame(rows, columns=COLUMNS).assign(control=CONTROLS[name])


def _planted(study: PlantedStudy, run: Run) -> pd.DataFrame:
    """The frozen pairs whose context feature follows the trigger."""
    real, pairs = real_contexts(run), run.table(RELATIONSHIPS)
    contexts = real.splits["heldout"]
    assert study.strength
    codes = real.saes.context.codes(contexts.context_post, pairs.context_feature.to_numpy())
    return pairs[correlation(codes, study.strength(contexts.context_pre)) >= LEAST_CORRELATION]


def _constant_shift(run: Run) -> Iterator[Row]:
    """It has no target: the shift changes some prompts' words more than others', so it is no null."""
    yield from claim_rows("constant_shift", run)
    replicated = run.table(RELATIONSHIPS).replicated
    yield row_of("relationships that replicate", f"{replicated.sum()} of {len(replicated)}", None, True)
    yield share_row(
        "share of the change that Undo reverses", run.table(REVERSAL).query("edit == 'undo'"), None
    )


def _control(name: str, run: Run, planted: pd.DataFrame) -> Iterator[Row]:
    """`name` is the part that holds the edit: `writer` or `reader`."""
    claims, sites = {c["id"]: c for c in run.json(CLAIMS)["claims"]}, planted.site.value_counts()
    yield row_of(
        "class of the pairs whose context feature follows the trigger",
        ", ".join(f"{count} {site}" for site, count in sites.items()) or "none frozen",
        f"all {name}",
        set(sites.index) == {name},
    )
    replicated = run.table(RELATIONSHIPS).replicated if name == "reader" else planted.replicated
    wanted = "some" if name == "writer" else "none"
    met = replicated.any() == (name == "writer")
    yield row_of("relationships that replicate", f"{replicated.sum()} of {len(replicated)}", wanted, met)
    yield share_row(
        f"the {name}’s share of the change in behavior",
        run.table(SWAP_BEHAVIOR).query("effect == @name"),
        None,
    )
    claim, edit = ("intervention", "undo") if name == "writer" else ("restore", "restore")
    yield share_row(
        f"share of the change that {edit.title()} reverses",
        run.table(REVERSAL).query("edit == @edit"),
        REVERSED,
    )
    for own in (claim, "beats_baselines"):
        yield row_of(f"the claim {own}", claims[own]["verdict"], None, True)
    # The reader's edit changes no answer state on fixed text, so Undo's site cannot move behavior.
    if name == "reader":
        verdict = claims["intervention"]["verdict"]
        yield row_of(
            "the claim intervention, at a site that cannot move behavior",
            verdict,
            "gate_failed",
            verdict == "gate_failed",
        )


def share_row(measure: str, rows: pd.DataFrame, least: float | None, column: str = "share") -> Row:
    value, low, high = (
        rows[[column, f"{column}_low", f"{column}_high"]].iloc[-1] if len(rows) else [np.nan] * 3
    )
    target = None if least is None else f"at least {least:.0%}"
    return row_of(
        measure, f"{value:z.0%}", target, value >= (least or 0), value=value, value_low=low, value_high=high
    )
