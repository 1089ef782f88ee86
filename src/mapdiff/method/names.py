"""Names for SAE features, from the prompts and answers on which they fire. A name decides no claim.

It is a few terms that predict firing. They are chosen on the fit rows, and scored on the tune and discovery
rows, which have other items.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from mapdiff.method.capture import ANSWERS
from mapdiff.method.columns import CHECKPOINT, FEATURE_NAMES, FEATURE_PAIR, SAE
from mapdiff.method.features.codes import Encoded, Saes
from mapdiff.method.features.saes import load_saes
from mapdiff.method.patch.restore import RESTORED
from mapdiff.method.predict.account import ACCOUNT, load_accounts
from mapdiff.method.search.candidates import CANDIDATES
from mapdiff.method.search.pressure import PRESSURE_FEATURES
from mapdiff.method.search.shortlist import SHORTLIST
from mapdiff.method.splits import load_split
from mapdiff.record.column_types import counts, finite, shares, table, text
from mapdiff.record.run import PARTS
from mapdiff.record.schemas import register
from mapdiff.runner.stage_run import StageRun
from mapdiff.stats import ngrams
from mapdiff.stats.arrays import Array
from mapdiff.stats.states import CHECKPOINTS

NAMES = "tables/names.csv"
FEATURE_EXAMPLES = "rows/feature_examples.parquet"
ACCOUNT_TERMS = "tables/account.csv"

NAMES_SCHEMA = table("sae feature", SAE, counts("feature"), text("name terms", nullable=True), shares("auc"))
register(
    {
        NAMES: NAMES_SCHEMA,
        FEATURE_EXAMPLES: table(
            "sae feature rank", SAE, counts("feature rank"), text("id"), CHECKPOINT, finite("activation")
        ),
        ACCOUNT_TERMS: table(
            "context_feature answer_feature", counts("place"), FEATURE_PAIR, finite("slope"), FEATURE_NAMES
        ),
    }
)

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


class _Cases(NamedTuple):
    """The texts that a name should tell apart: public prompts, or each checkpoint's answers to them."""

    terms: list[set[str]]
    items: Array
    codes: Array  # [texts, F]


def names(run: StageRun) -> None:
    """Name every feature that the report shows, and list the account's terms under those names."""
    settings = run.plan.names
    saes = load_saes(run)
    answers = run.table(ANSWERS.format("development"))
    discovery = load_split(run, "discovery").encoded(saes)
    account_terms = load_accounts(run)[ACCOUNT].terms(discovery)
    pairs = [run.table(path) for path in (CANDIDATES, SHORTLIST, PRESSURE_FEATURES)]
    shown = pd.concat([*pairs, account_terms, run.table(RESTORED).query("control == 0")])

    def rows_of(name: str, kind: str, features: Array) -> Rows:
        split = load_split(run, name)
        return Rows(split.prompts, getattr(split.encoded(saes), kind).only(features).stacked())

    name_rows: list[dict[str, Any]] = []
    example_rows: list[dict[str, Any]] = []
    for kind in Saes._fields:
        features = np.unique(shown[f"{kind}_feature"].dropna().to_numpy(int))
        on_fit, on_tune, on_discovery = (rows_of(name, kind, features) for name in PARTS["development"])
        name_rows += named(
            kind, features, on_fit, [on_tune, on_discovery], answers, settings.terms, settings.least_auc.value
        )
        example_rows += examples(kind, features, on_discovery)
    names_table = pd.DataFrame(name_rows, columns=list(NAMES_SCHEMA.columns))
    run.write_table(NAMES, names_table)
    run.write_table(FEATURE_EXAMPLES, pd.DataFrame(example_rows))

    j = account_terms.context_feature.to_numpy()
    k = account_terms.answer_feature.to_numpy()
    account_terms["place"] = pd.factorize(j)[0] + 1
    account_terms["slope"] = (
        account_terms.sensitivity * discovery.context.mean(j).std(0) / discovery.answer_sd(k)
    )
    run.write_table(ACCOUNT_TERMS, with_names(account_terms, names_table))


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
    train = _cases(kind, fit, answers)
    tests = [_cases(kind, rows, answers) for rows in others]
    vocabulary = ngrams.vocabulary(train.terms, train.items, ngrams.MOST_TERMS)
    train_terms = ngrams.presence(train.terms, vocabulary)
    test_terms = ngrams.presence([terms for test in tests for terms in test.terms], vocabulary)
    test_codes = np.vstack([test.codes for test in tests])
    for feature, on_train, on_test in zip(features, train.codes.T, test_codes.T, strict=True):
        known = ~np.isnan(on_train)
        chosen, weights = ngrams.fit_name(train_terms[known], on_train[known] > 0, most)
        known = ~np.isnan(on_test)
        auc = ngrams.auc((test_terms[:, chosen] @ weights)[known], on_test[known] > 0)
        terms = ", ".join(ngrams.shown(vocabulary[column]) for column in chosen) or None
        yield {
            "sae": kind,
            "feature": feature,
            "name": terms if auc >= least else None,
            "terms": terms,
            "auc": auc,
        }


def examples(kind: str, features: Array, rows: Rows) -> Iterator[dict[str, Any]]:
    """The rows on which each feature is most active in either checkpoint, one for an item."""
    codes = np.nan_to_num(rows.codes)
    for feature, activation, side in zip(features, codes.max(0).T, codes.argmax(0).T, strict=True):
        firing = rows.prompts[["id", "item"]].assign(
            activation=activation, checkpoint=np.array(CHECKPOINTS)[side]
        )
        firing = firing[(activation > 0) & ~rows.prompts.private]
        top = firing.sort_values("activation", ascending=False, kind="stable").drop_duplicates("item")
        for rank, row in enumerate(top.head(EXAMPLES).drop(columns="item").to_dict("records"), 1):
            yield {"sae": kind, "feature": feature, "rank": rank} | row


def _cases(kind: str, rows: Rows, answers: pd.DataFrame) -> _Cases:
    public = ~rows.prompts.private.to_numpy(bool)
    prompts = rows.prompts[public]
    items = prompts.item.to_numpy(str)
    codes = rows.codes[:, public]
    if kind == "context":
        return _Cases(_prompt_terms(prompts), items, codes.mean(0))
    terms = [row for c in CHECKPOINTS for row in _answer_terms(answers[answers.checkpoint == c], prompts)]
    return _Cases(terms, np.tile(items, 2), np.vstack(list(codes)))


def _prompt_terms(prompts: pd.DataFrame) -> list[set[str]]:
    return [
        ngrams.ngrams(row["prompt"]) | {f"{key}: {row[key]}" for key in METADATA if pd.notna(row[key])}
        for row in prompts.to_dict("records")
    ]


def _answer_terms(answers: pd.DataFrame, prompts: pd.DataFrame) -> list[set[str]]:
    """A row's state averages its draws, so it has the terms of at least half of them, and its topic."""
    answers = answers[answers.id.isin(prompts.id)].dropna(subset="text")
    terms_of: dict[str, set[str]] = {}
    for id_, draws in answers.groupby("id").text.agg(list).items():
        draws_with = Counter(
            term for answer in draws for term in ngrams.ngrams(answer) | _length_terms(answer)
        )
        terms_of[id_] = {term for term, count in draws_with.items() if 2 * count >= len(draws)}
    topics = [{f"topic: {topic}"} if pd.notna(topic) else set() for topic in prompts.topic]
    return [terms_of.get(id_, set()) | topic for id_, topic in zip(prompts.id, topics, strict=True)]


def _length_terms(answer: str) -> set[str]:
    return {term for term, (fewest, most) in LENGTHS.items() if fewest <= len(answer.split()) <= most}


def with_names(pairs: pd.DataFrame, names_table: pd.DataFrame) -> pd.DataFrame:
    """`pairs` with a `context_name` and an `answer_name`, which are missing for unnamed features."""
    for kind in Saes._fields:
        name_of = names_table[names_table.sae == kind].set_index("feature")["name"]
        pairs = pairs.assign(**{f"{kind}_name": pairs[f"{kind}_feature"].map(name_of)})
    return pairs


def phrases(pair: Any) -> tuple[str, str]:
    """How a sentence refers to a row's context feature and to its answer feature."""
    context, answer = (
        f"unnamed {kind} feature {getattr(pair, f'{kind}_feature')}" if pd.isna(name) else f"[{name}]"
        for kind, name in {"context": pair.context_name, "answer": pair.answer_name}.items()
    )
    return context, answer


def with_sentences(pairs: pd.DataFrame, rows: Encoded) -> pd.DataFrame:
    """Add each answer feature's firing rates, with its context feature and without, and a sentence."""
    context_fires = rows.context.mean(pairs.context_feature.to_numpy()) > 0
    answer_fires = rows.answer.only(pairs.answer_feature.to_numpy()).stacked() > 0
    rates = {}
    for name, among in {"share": context_fires, "elsewhere": ~context_fires}.items():
        for checkpoint, fires in zip(CHECKPOINTS, answer_fires, strict=True):
            rates[f"{name}_{checkpoint}"] = (fires & among).sum(0) / np.where(
                among.any(0), among.sum(0), np.nan
            )
    pairs = pairs.assign(**rates)
    return pairs.assign(sentence=[_sentence(row) for row in pairs.itertuples()])


def _sentence(row: Any) -> str:
    context, answer = phrases(row)
    if np.isnan(row.share_pre):
        return f"No held-out prompt has {context}, so its link to {answer} was not tested."
    sentence = f"On prompts with {context}, answers with {answer} go "
    sentence += f"from {row.share_pre:.0%} to {row.share_post:.0%}"
    if np.isfinite(row.elsewhere_pre):
        sentence += f"; on other prompts, from {row.elsewhere_pre:.0%} to {row.elsewhere_post:.0%}"
    return f"{sentence}."
