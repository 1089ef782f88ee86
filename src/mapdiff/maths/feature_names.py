"""Naming SAE features from the prompts and answers on which they fire, with their top examples."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from mapdiff.maths import names as naming
from mapdiff.maths.arrays import Array
from mapdiff.maths.states import CHECKPOINTS

METADATA = ("kind", "style", "topic")
LENGTHS = {
    "length: under 4 words": (1, 3),
    "length: 4 to 9 words": (4, 9),
    "length: 10 words or more": (10, np.inf),
}
EXAMPLES = 3


class Rows(NamedTuple):
    """Prompts, with F features' activations on pre and post, [2, n, F]. NaN is unknown."""

    prompts: pd.DataFrame
    codes: Array


def named(
    kind: str,
    features: Array,
    fit: Rows,
    others: Sequence[Rows],
    answers: pd.DataFrame,
    most: int,
    least: float,
) -> Iterator[dict[str, Any]]:
    """Each feature's `most` best terms on `fit`. They name it if their AUC on `others` reaches `least`."""
    (terms, items, codes), *rest = (_cases(kind, rows, answers) for rows in (fit, *others))
    vocabulary = naming.vocabulary(terms, items, naming.MOST_TERMS)
    present = naming.presence(terms, vocabulary)
    on_others = naming.presence([row for own in rest for row in own[0]], vocabulary)
    for feature, own, other in zip(features, codes.T, np.vstack([own[2] for own in rest]).T, strict=True):
        known, scored = ~np.isnan(own), ~np.isnan(other)
        chosen, weights = naming.fit_name(present[known], own[known] > 0, most)
        auc = naming.auc((on_others[:, chosen] @ weights)[scored], other[scored] > 0)
        best = ", ".join(naming.shown(vocabulary[column]) for column in chosen) or None
        yield {
            "sae": kind,
            "feature": feature,
            "name": best if auc >= least else None,
            "terms": best,
            "auc": auc,
        }


def examples(kind: str, features: Array, rows: Rows) -> Iterator[dict[str, Any]]:
    """The rows on which each feature is most active in either checkpoint, one for an item."""
    codes = np.nan_to_num(rows.codes)
    for feature, top, where in zip(features, codes.max(0).T, codes.argmax(0).T, strict=True):
        found = rows.prompts[["id", "item"]].assign(activation=top, checkpoint=np.array(CHECKPOINTS)[where])
        found = found[(top > 0) & ~rows.prompts.private].sort_values(
            "activation", ascending=False, kind="stable"
        )
        for rank, row in enumerate(found.drop_duplicates("item").head(EXAMPLES).to_dict("records"), 1):
            yield {"sae": kind, "feature": feature, "rank": rank} | {k: row[k] for k in row if k != "item"}


def with_names(pairs: pd.DataFrame, table: pd.DataFrame) -> pd.DataFrame:
    names = {kind: table[table.sae == kind].set_index("feature")["name"] for kind in ("context", "answer")}
    return pairs.assign(**{f"{kind}_name": pairs[f"{kind}_feature"].map(own) for kind, own in names.items()})


def phrases(pair: Any) -> tuple[str, str]:
    """How a sentence refers to a row's context feature and to its answer feature."""
    context, answer = (
        f"unnamed {kind} feature {getattr(pair, f'{kind}_feature')}" if pd.isna(name) else f"[{name}]"
        for kind, name in {"context": pair.context_name, "answer": pair.answer_name}.items()
    )
    return context, answer


def _cases(kind: str, rows: Rows, answers: pd.DataFrame) -> tuple[list[set[str]], Array, Array]:
    """The terms, item and activations of each public prompt, or of each checkpoint's answer to it."""
    public = ~rows.prompts.private.to_numpy(bool)
    prompts, items, codes = (
        rows.prompts[public],
        rows.prompts.item[public].to_numpy(str),
        rows.codes[:, public],
    )
    if kind == "context":
        return _prompt_terms(prompts), items, codes.mean(0)
    terms = [own for c in CHECKPOINTS for own in _answer_terms(answers[answers.checkpoint == c], prompts)]
    return terms, np.tile(items, 2), np.vstack(list(codes))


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
