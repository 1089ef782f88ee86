"""What the quickstart shows of the account, names and precision."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from mapdiff.maths import feature_names

from mapdiff.method.features.saes import load_saes
from mapdiff.method.splits import Split
from mapdiff.plan.schema import Plan as Plan2
from mapdiff.record import seals
from mapdiff.record.prompts import PROMPTS
from mapdiff.record.run import PARTS, Run
from validation.result_rows import Row, Target, at_least, numeric_row, reported, result_table, share_row

ACCOUNTED = at_least(0.5)
NAMED = at_least(0.75)


def quickstart_results(run: Run) -> pd.DataFrame:
    return result_table("The quickstart", _rows(run))


def _rows(run: Run) -> Iterator[Row]:
    curve = run.table("tables/account_curve.csv").query("predictor == 'account'")
    yield share_row(
        "the account’s R² for Δa, as a share of the direct predictor’s", curve, ACCOUNTED, "share_of_direct"
    )
    pairs = run.table("tables/relationships.csv")
    with_account = pd.concat([pairs, run.table("tables/account.csv")])
    yield _named_share("the relationships", _names_in(pairs, run), NAMED)
    yield _named_share("the relationships and account", _names_in(with_account, run), NAMED)
    yield _named_share("all that pass the firing floor", live_names(run), None)
    half_width = ((pairs.writer_high - pairs.writer_low) / 2).median()
    yield reported("median half-width of the writer slope", f"{half_width:.2f} sd", value=half_width)


def _names_in(pairs: pd.DataFrame, run: Run) -> pd.DataFrame:
    features = pd.concat(
        pd.DataFrame({"sae": kind, "feature": pairs[f"{kind}_feature"].unique()})
        for kind in ("context", "answer")
    )
    return features.merge(run.table("tables/names.csv"))


def _named_share(features: str, names: pd.DataFrame, target: Target | None) -> Row:
    named = names["name"].notna()
    return numeric_row(
        f"named features of {features}", f"{named.sum()} of {len(named)}", target, named.mean()
    )


def live_names(run: Run) -> pd.DataFrame:
    """The names of all features above the firing floor. A study names only those that it shows."""
    plan = seals.latest_plan(run.ledger).settings()
    assert isinstance(plan, Plan2)
    prompts = run.table(PROMPTS).query(f"split in {PARTS['development']}")
    states = run.arrays("states/development.safetensors")
    saes = load_saes(run)
    splits = {name: Split(name, prompts, states) for name in PARTS["development"]}
    answers = run.table("answers/development.parquet")
    named: list[dict[str, Any]] = []
    for kind in ("context", "answer"):
        codes = {name: getattr(split.encoded(saes), kind) for name, split in splits.items()}
        live = np.sort(codes["discovery"].live(plan.relationships.firing_floor.value))
        fit, *others = (feature_names.Rows(splits[s].prompts, codes[s].only(live).stacked()) for s in splits)
        named += feature_names.named(
            kind, live, fit, others, answers, plan.names.terms, plan.names.least_auc.value
        )
    return pd.DataFrame(named)
