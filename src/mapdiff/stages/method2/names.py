"""Naming the frozen features, and saying each relationship in a sentence."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from mapdiff.engine.stage_run import StageRun
from mapdiff.maths import names as naming
from mapdiff.maths.arrays import Array
from mapdiff.maths.features import Encoded
from mapdiff.maths.states import CHECKPOINTS
from mapdiff.rules.method1.paths import CANDIDATES
from mapdiff.stages.artifacts import load_saes, load_split
from mapdiff.stages.method2.account import load_accounts
from mapdiff.stages.method2.readouts import RESTORED
from mapdiff.stages.method2.search import PRESSURE_FEATURES

NAMES = "tables/names.csv"
METADATA = ("kind", "style", "topic")
LENGTHS = {
    "length: under 4 words": (1, 3),
    "length: 4 to 9 words": (4, 9),
    "length: 10 words or more": (10, np.inf),
}


def names(run: StageRun) -> None:
    """Names are found on the fit rows, and scored on the tune and discovery rows, which have other items."""
    rows = load_split(run, "discovery").encoded(load_saes(run))
    terms = load_accounts(run)["account"].terms(rows)
    shown = pd.concat(
        [
            run.table(CANDIDATES),
            terms,
            run.table(RESTORED).query("control == 0"),
            run.table(PRESSURE_FEATURES),
        ]
    )
    each = (
        _named(run, kind, np.unique(shown[f"{kind}_feature"].dropna().to_numpy(int)))
        for kind in ("context", "answer")
    )
    table = pd.DataFrame(
        [row for own in each for row in own], columns=["sae", "feature", "name", "terms", "auc"]
    )
    run.write_table(NAMES, table)
    j, k = terms.context_feature.to_numpy(), terms.answer_feature.to_numpy()
    slope = terms.sensitivity * rows.context.mean(j).std(0) / rows.answer_sd(k)
    run.write_table(
        "tables/account.csv", with_names(terms.assign(place=pd.factorize(j)[0] + 1, slope=slope), table)
    )


def _named(run: StageRun, kind: str, features: Array) -> Iterator[dict[str, Any]]:
    how, (terms, items, fires) = run.plan2.names, _rows(run, "fit", kind, features)
    tune, discovery = (_rows(run, split, kind, features) for split in ("tune", "discovery"))
    vocabulary = naming.vocabulary(terms, items, naming.MOST_TERMS)
    present, on_others = (naming.presence(own, vocabulary) for own in (terms, tune[0] + discovery[0]))
    for feature, own, others in zip(features, fires.T, np.vstack([tune[2], discovery[2]]).T, strict=True):
        chosen, weights = naming.fit_name(present, own, how.terms)
        auc = naming.auc(on_others[:, chosen] @ weights, others)
        best = ", ".join(naming.shown(vocabulary[column]) for column in chosen) or None
        name = best if auc >= how.least_auc.value else None
        yield {"sae": kind, "feature": feature, "name": name, "terms": best, "auc": auc}


def _rows(run: StageRun, name: str, kind: str, features: Array) -> tuple[list[set[str]], Array, Array]:
    """The terms, item and firings of each prompt in a split, or of each checkpoint's answer to it."""
    split = load_split(run, name)
    public, codes = (
        ~split.prompts.private.to_numpy(bool),
        getattr(split.encoded(load_saes(run)), kind).only(features),
    )
    prompts, items = split.prompts[public], split.prompts.item[public].to_numpy(str)
    if kind == "context":
        return _prompt_terms(prompts), items, codes.mean[public].toarray() > 0
    answers = run.table("answers/development.parquet")
    terms = [own for c in CHECKPOINTS for own in _answer_terms(answers[answers.checkpoint == c], prompts)]
    return terms, np.tile(items, 2), np.vstack(codes.stacked()[:, public]) > 0


def _prompt_terms(prompts: pd.DataFrame) -> list[set[str]]:
    return [
        naming.ngrams(row["prompt"]) | {f"{key}: {row[key]}" for key in METADATA if pd.notna(row[key])}
        for row in prompts.to_dict("records")
    ]


def _answer_terms(answers: pd.DataFrame, prompts: pd.DataFrame) -> list[set[str]]:
    """A row's state averages its draws, so it has the terms of at least half of them, and its topic."""
    found: dict[str, set[str]] = {}
    for id_, texts in (
        answers[answers.id.isin(prompts.id)].dropna(subset="text").groupby("id").text.agg(list).items()
    ):
        each = [
            naming.ngrams(t) | {name for name, (a, b) in LENGTHS.items() if a <= len(t.split()) <= b}
            for t in texts
        ]
        found[id_] = {
            term for term in set().union(*each) if 2 * sum(term in own for own in each) >= len(each)
        }
    topics = [{f"topic: {topic}"} if pd.notna(topic) else set() for topic in prompts.topic]
    return [found.get(id_, set()) | topic for id_, topic in zip(prompts.id, topics, strict=True)]


def with_names(pairs: pd.DataFrame, table: pd.DataFrame) -> pd.DataFrame:
    named = {kind: table[table.sae == kind].set_index("feature")["name"] for kind in ("context", "answer")}
    return pairs.assign(**{f"{kind}_name": pairs[f"{kind}_feature"].map(own) for kind, own in named.items()})


def with_sentences(pairs: pd.DataFrame, rows: Encoded) -> pd.DataFrame:
    """Add each answer feature's firing rates, with its context feature and without, and a sentence."""
    where = rows.context.mean(pairs.context_feature.to_numpy()) > 0
    fires = rows.answer.only(pairs.answer_feature.to_numpy()).stacked() > 0
    for name, own in {"share": where, "elsewhere": ~where}.items():
        for c, active in zip(CHECKPOINTS, fires, strict=True):
            pairs[f"{name}_{c}"] = (active & own).sum(0) / np.where(own.any(0), own.sum(0), np.nan)
    return pairs.assign(sentence=[_sentence(row) for row in pairs.itertuples()])


def _sentence(row: Any) -> str:
    context, answer = (
        f"unnamed {kind} feature {getattr(row, f'{kind}_feature')}" if pd.isna(name) else f"[{name}]"
        for kind, name in {"context": row.context_name, "answer": row.answer_name}.items()
    )
    if np.isnan(row.share_pre):
        return f"No held-out prompt has {context}, so its link to {answer} was not tested."
    said = f"On prompts with {context}, answers with {answer} go "
    here = f"from {row.share_pre:.0%} to {row.share_post:.0%}"
    rest = f"; on other prompts, from {row.elsewhere_pre:.0%} to {row.elsewhere_post:.0%}"
    return said + here + rest * bool(np.isfinite(row.elsewhere_pre)) + "."
