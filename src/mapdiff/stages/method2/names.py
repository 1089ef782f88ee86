"""Naming the frozen features, and saying each relationship in a sentence."""

from typing import Any

import numpy as np
import pandas as pd

from mapdiff.engine.stage_run import StageRun
from mapdiff.maths import feature_names
from mapdiff.maths.feature_names import Rows, phrases, with_names
from mapdiff.maths.features import Encoded
from mapdiff.maths.states import CHECKPOINTS
from mapdiff.rules.method1.paths import CANDIDATES
from mapdiff.rules.method2.paths import FEATURE_EXAMPLES, NAMES
from mapdiff.stages.artifacts import load_saes, load_split
from mapdiff.stages.method2.account import load_accounts
from mapdiff.stages.method2.readouts import RESTORED
from mapdiff.stages.method2.search import PRESSURE_FEATURES
from mapdiff.store.run import PARTS


def names(run: StageRun) -> None:
    """Names are found on the fit rows, and scored on the tune and discovery rows, which have other items."""
    saes, how, answers = load_saes(run), run.plan2.names, run.table("answers/development.parquet")
    rows, splits = (
        load_split(run, "discovery").encoded(saes),
        [load_split(run, s) for s in PARTS["development"]],
    )
    terms = load_accounts(run)["account"].terms(rows)
    tables = map(run.table, (CANDIDATES, "tables/shortlist.csv", PRESSURE_FEATURES))
    shown = pd.concat([*tables, terms, run.table(RESTORED).query("control == 0")])
    named, examples = list[dict[str, Any]](), list[dict[str, Any]]()
    for kind in ("context", "answer"):
        features = np.unique(shown[f"{kind}_feature"].dropna().to_numpy(int))
        fit, *others = (
            Rows(s.prompts, getattr(s.encoded(saes), kind).only(features).stacked()) for s in splits
        )
        named += feature_names.named(kind, features, fit, others, answers, how.terms, how.least_auc.value)
        examples += feature_names.examples(kind, features, others[-1])
    run.write_table(NAMES, table := pd.DataFrame(named, columns=["sae", "feature", "name", "terms", "auc"]))
    run.write_table(FEATURE_EXAMPLES, pd.DataFrame(examples))
    j, k = terms.context_feature.to_numpy(), terms.answer_feature.to_numpy()
    slope = terms.sensitivity * rows.context.mean(j).std(0) / rows.answer_sd(k)
    run.write_table(
        "tables/account.csv", with_names(terms.assign(place=pd.factorize(j)[0] + 1, slope=slope), table)
    )


def with_sentences(pairs: pd.DataFrame, rows: Encoded) -> pd.DataFrame:
    """Add each answer feature's firing rates, with its context feature and without, and a sentence."""
    where = rows.context.mean(pairs.context_feature.to_numpy()) > 0
    fires = rows.answer.only(pairs.answer_feature.to_numpy()).stacked() > 0
    for name, own in {"share": where, "elsewhere": ~where}.items():
        for c, active in zip(CHECKPOINTS, fires, strict=True):
            pairs[f"{name}_{c}"] = (active & own).sum(0) / np.where(own.any(0), own.sum(0), np.nan)
    return pairs.assign(sentence=[_sentence(row) for row in pairs.itertuples()])


def _sentence(row: Any) -> str:
    context, answer = phrases(row)
    if np.isnan(row.share_pre):
        return f"No held-out prompt has {context}, so its link to {answer} was not tested."
    said = f"On prompts with {context}, answers with {answer} go "
    here = f"from {row.share_pre:.0%} to {row.share_post:.0%}"
    rest = f"; on other prompts, from {row.elsewhere_pre:.0%} to {row.elsewhere_post:.0%}"
    return said + here + rest * bool(np.isfinite(row.elsewhere_pre)) + "."
