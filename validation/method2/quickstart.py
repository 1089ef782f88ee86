"""What the quickstart shows of method 2's account, names and precision."""

from typing import Any

import numpy as np
import pandas as pd

from mapdiff.maths import feature_names
from mapdiff.plan.method2 import Plan2
from mapdiff.prereg import seals
from mapdiff.rules.interface import PROMPTS
from mapdiff.rules.method1.paths import RELATIONSHIPS
from mapdiff.rules.method2.paths import NAMES
from mapdiff.stages.artifacts import Split, load_saes
from mapdiff.store.run import PARTS, Run
from validation.method2.controls import COLUMNS, share_row
from validation.planted import row_of

ACCOUNTED, NAMED = 0.5, 0.75


def of_quickstart(run: Run) -> pd.DataFrame:
    curve, pairs = (
        run.table("tables/account_curve.csv").query("predictor == 'account'"),
        run.table(RELATIONSHIPS),
    )
    frozen = pd.concat([pairs, run.table("tables/account.csv")])
    rows = [
        share_row(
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
    named = live_names(run)["name"].notna()
    result, share = f"{named.sum()} of {len(named)}", named.mean()
    rows.append(row_of("named features of all that pass the firing floor", result, None, True, value=share))
    width = ((pairs.writer_high - pairs.writer_low) / 2).median()
    rows.append(row_of("median half-width of the writer slope", f"{width:.2f} sd", None, True, value=width))
    return pd.DataFrame(rows, columns=COLUMNS).assign(control="The quickstart")


def live_names(run: Run) -> pd.DataFrame:
    """The names of all features above the firing floor. A study names only those that it shows."""
    plan = seals.latest_plan(run.ledger).settings()
    assert isinstance(plan, Plan2)
    prompts = run.table(PROMPTS).query(f"split in {PARTS['development']}")
    states, saes = run.arrays("states/development.safetensors"), load_saes(run)
    splits = {name: Split(name, prompts, states) for name in PARTS["development"]}
    answers, named = run.table("answers/development.parquet"), list[dict[str, Any]]()
    for kind in ("context", "answer"):
        codes = {name: getattr(split.encoded(saes), kind) for name, split in splits.items()}
        live = np.sort(codes["discovery"].live(plan.relationships.firing_floor.value))
        fit, *others = (feature_names.Rows(splits[s].prompts, codes[s].only(live).stacked()) for s in splits)
        named += feature_names.named(
            kind, live, fit, others, answers, plan.names.terms, plan.names.least_auc.value
        )
    return pd.DataFrame(named)
