"""Whole studies with an edit planted in a real model's writer or reader, and the quickstart's figures."""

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
from mapdiff.rules.method2.paths import NAMES, REVERSAL, SWAP_BEHAVIOR
from mapdiff.store.run import CLAIMS, Run
from validation.planted import LEAST_CORRELATION, Row, row_of
from validation.planted_studies import planted_study
from validation.real_contexts import real_contexts

COLUMNS = ["measure", "result", "target", "value", "value_low", "value_high", "detectable", "status"]
REVERSED, ACCOUNTED, NAMED = 0.6, 0.5, 0.75


def run_control(name: str, folder: Path, quickstart: Path) -> pd.DataFrame:
    """`name` is the part that holds the edit: `writer` or `reader`."""
    study = planted_study(name, folder / "study", Run(quickstart))
    lock(study)
    run_study(PIPELINES[2], study, folder / "run")
    verify(folder / "run")
    run = Run(folder / "run")
    real, pairs = real_contexts(run), run.table(RELATIONSHIPS)
    contexts = real.splits["heldout"]
    assert study.strength
    codes = real.saes.context.codes(contexts.context_post, pairs.context_feature.to_numpy())
    planted = pairs[correlation(codes, study.strength(contexts.context_pre)) >= LEAST_CORRELATION]
    return pd.DataFrame(_control(name, run, planted), columns=COLUMNS).assign(
        control=f"An edit in the {name}"
    )


def _control(name: str, run: Run, planted: pd.DataFrame) -> Iterator[Row]:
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
    yield _share(
        f"the {name}’s share of the change in behavior",
        run.table(SWAP_BEHAVIOR).query("effect == @name"),
        None,
    )
    claim, edit = ("intervention", "undo") if name == "writer" else ("restore", "restore")
    yield _share(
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


def _share(measure: str, rows: pd.DataFrame, least: float | None, column: str = "share") -> Row:
    value, low, high = (
        rows[[column, f"{column}_low", f"{column}_high"]].iloc[-1] if len(rows) else [np.nan] * 3
    )
    target = None if least is None else f"at least {least:.0%}"
    return row_of(
        measure, f"{value:.0%}", target, value >= (least or 0), value=value, value_low=low, value_high=high
    )


def of_quickstart(run: Run) -> pd.DataFrame:
    curve, pairs = (
        run.table("tables/account_curve.csv").query("predictor == 'account'"),
        run.table(RELATIONSHIPS),
    )
    frozen = pd.concat([pairs, run.table("tables/account.csv")])
    rows = [
        _share(
            "the account’s R² for Δa, as a share of the direct predictor’s",
            curve,
            ACCOUNTED,
            "share_of_direct",
        )
    ]
    for what, own in {"relationships": pairs, "relationships and account": frozen}.items():
        features = pd.concat(
            pd.DataFrame({"sae": kind, "feature": own[f"{kind}_feature"].unique()})
            for kind in ("context", "answer")
        )
        named = features.merge(run.table(NAMES))["name"].notna()
        result, share = f"{named.sum()} of {len(named)}", named.mean()
        rows.append(
            row_of(
                f"named features of the {what}", result, f"at least {NAMED:.0%}", share >= NAMED, value=share
            )
        )
    width = ((pairs.writer_high - pairs.writer_low) / 2).median()
    rows.append(row_of("median half-width of the writer slope", f"{width:.2f} sd", None, True, value=width))
    return pd.DataFrame(rows, columns=COLUMNS).assign(control="The quickstart")
