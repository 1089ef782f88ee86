"""Names for SAE features and for pairs of them, from the public development rows. A name decides no claim.

A context feature is named by its prompts' words. An answer's state carries its prompt's topic, so a pair's
answer feature is named by contrast: by what tells the answers that have it from those that lack it, among
the prompts on which the pair's context feature fires. No prompt's label names an answer.
"""

from collections.abc import Iterator
from itertools import compress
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
from mapdiff.plan.analysis import Names
from mapdiff.record.column_types import counts, finite, shares, table, text
from mapdiff.record.run import PARTS
from mapdiff.record.schemas import register
from mapdiff.runner.stage_run import StageRun
from mapdiff.stats import ngrams
from mapdiff.stats.arrays import Array
from mapdiff.stats.naming import Contrast, Corpus
from mapdiff.stats.phrases import length_terms, phrases_of, shown
from mapdiff.stats.states import CHECKPOINTS

NAMES = "tables/names.csv"
PAIR_NAMES = "tables/pair_names.csv"
FEATURE_EXAMPLES = "rows/feature_examples.parquet"
PAIR_EXAMPLES = "rows/pair_examples.parquet"
ACCOUNT_TERMS = "tables/account.csv"

PAIR = ["context_feature", "answer_feature"]
NAMES_SCHEMA = table("sae feature", SAE, counts("feature"), text("name terms", nullable=True), shares("auc"))
PAIR_NAMES_SCHEMA = table(
    "context_feature answer_feature",
    counts("context_feature answer_feature"),
    FEATURE_NAMES,
    shares("auc"),
    text("contrast", nullable=True),
)
register(
    {
        NAMES: NAMES_SCHEMA,
        PAIR_NAMES: PAIR_NAMES_SCHEMA,
        FEATURE_EXAMPLES: table(
            "sae feature rank", SAE, counts("feature rank"), text("id"), CHECKPOINT, finite("activation")
        ),
        PAIR_EXAMPLES: table(
            "context_feature answer_feature checkpoint",
            counts("context_feature answer_feature"),
            text("id prompt"),
            CHECKPOINT,
            text("answer"),
            finite("activation"),
        ),
        ACCOUNT_TERMS: table(
            "context_feature answer_feature", counts("place"), FEATURE_PAIR, finite("slope"), FEATURE_NAMES
        ),
    }
)

LABELS = ("kind", "style", "topic")
EXAMPLES = 3
# A feature that fires on nearly every answer leaves none to contrast, so its weakest count as lacking it.
LEAST_LACKING = 0.25
STRONGEST = 0.25  # of the prompts on which a feature fires. A common feature's weak activations say little


class Rows(NamedTuple):
    """Prompts, with F features' activations on pre and post, [2, n, F]."""

    prompts: pd.DataFrame
    codes: Array


class PromptNamer:
    """Names context features from n prompts."""

    def __init__(self, prompts: pd.DataFrame, settings: Names) -> None:
        self._settings = settings
        self._texts = prompts.prompt.tolist()
        self._words = [ngrams.ngrams(prompt) for prompt in self._texts]
        labels = [
            {f"{key}: {row[key]}" for key in LABELS if pd.notna(row[key])}
            for row in prompts.to_dict("records")
        ]
        items = prompts.item.to_numpy(str)
        self._by_words = Corpus(self._words, items)
        self._by_words_or_labels = Corpus(list(map(set.union, self._words, labels)), items)

    def name(self, activation: Array) -> dict[str, Any]:
        """The name for activations [2, n]: of all prompts on which they fire, or else of the strongest."""
        level = activation.mean(0)
        fires = level > 0
        named = self._named(fires, np.ones_like(fires))
        if named["name"] or not fires.any():
            return named
        strong = level > np.quantile(level[fires], 1 - STRONGEST)
        at_peak = self._named(strong, strong | ~fires)
        return at_peak | {"name": f"a feature that peaks on {at_peak['name']}"} if at_peak["name"] else named

    def _named(self, has: Array, among: Array) -> dict[str, Any]:
        """The model never saw the labels, so words come first."""
        by_words = self._by_words.contrast(has, self._settings.terms, among)
        with_labels = self._by_words_or_labels.contrast(has, self._settings.terms, among)
        needs_labels = by_words.auc < self._settings.least_auc.value <= with_labels.auc
        contrast = with_labels if needs_labels else by_words
        terms = dict.fromkeys(map(self._whole_phrase, contrast.terms))
        return _name_columns(list(terms), contrast.auc, self._settings)

    def _whole_phrase(self, term: str) -> str:
        texts = list(compress(self._texts, (term in words for words in self._words)))
        return ngrams.widened(term, texts) if texts else term  # no text has a label


class AnswerNamer:
    """Names answer features from both checkpoints' answers to n prompts."""

    def __init__(self, prompts: pd.DataFrame, answers: pd.DataFrame, settings: Names) -> None:
        self._settings = settings
        asked = prompts[["id", "item", "prompt"]].assign(position=np.arange(len(prompts)))
        draws = answers[["id", "checkpoint", "text"]].dropna().merge(asked)
        draws["side"] = (draws.checkpoint == "post").astype(int)
        draws["terms"] = [
            phrases_of(answer, prompt) | length_terms(answer)
            for answer, prompt in zip(draws.text, draws.prompt, strict=True)
        ]
        self._draws = draws
        # The corpus has a row for each checkpoint's draws on a prompt. A bundle may lack some texts.
        cells, rows = np.unique(
            (draws.side * len(prompts) + draws.position).to_numpy(int), return_inverse=True
        )
        self._side, self._position = np.divmod(cells, max(len(prompts), 1))
        self._corpus = Corpus(draws.terms.tolist(), draws.item.to_numpy(str), rows)

    def contrast(self, activation: Array, among: Array) -> Contrast:
        """What marks the answers with these activations [2, n], on the prompts `among` [n]."""
        has, rows = self._classes(activation, among)
        return self._corpus.contrast(has, self._settings.terms, rows)

    def name(self, activation: Array, among: Array | None = None) -> dict[str, Any]:
        """The name of a feature on the prompts `among` [n], or on all."""
        among = np.ones(activation.shape[1], bool) if among is None else among
        contrast = self.contrast(activation, among)
        terms = self._corpus.companions(
            contrast.terms, *self._classes(activation, among), self._settings.terms
        )
        return _name_columns(terms, contrast.auc, self._settings)

    def _classes(self, activation: Array, among: Array) -> tuple[Array, Array]:
        """Masks of the corpus's rows that have the feature, and of those on the prompts `among`."""
        by_row = activation[self._side, self._position]
        rows = among[self._position]
        return by_row > (np.quantile(by_row[rows], LEAST_LACKING) if rows.any() else 0), rows

    def example(self, activation: Array, among: Array, contrast: Contrast, rises: bool) -> pd.DataFrame:
        """Pre's and post's answers to the prompt `among` that shows the change and its name best, if any."""
        draws = self._draws[among[self._draws.position.to_numpy(int)]]
        # Positive on the checkpoint that should have the feature, and negative on the other.
        sign = np.where(draws.side == int(rises), 1, -1)
        draws = draws.assign(activation=activation[draws.side.to_numpy(int), draws.position.to_numpy(int)])
        draws = draws.assign(
            switches=sign * (draws.activation > 0),
            fits=sign * np.array([contrast.score(terms) for terms in draws.terms]),
            moves=sign * draws.activation,
        )
        best_draws = draws.sort_values("fits", kind="stable").drop_duplicates(["id", "side"], keep="last")
        both = best_draws[best_draws.duplicated("id", keep=False)]
        merits = both.groupby("id")[["switches", "fits", "moves"]].sum()
        merits.insert(0, "right_way", merits.moves > 0)
        best = merits.sort_values(list(merits.columns)).index[-1:]
        pair = both[both.id.isin(best)].sort_values("side").rename(columns={"text": "answer"})
        return pair[["id", "prompt", "checkpoint", "answer", "activation"]]


def _name_columns(terms: list[str], auc: float, settings: Names) -> dict[str, Any]:
    whole = [term for term in terms if not any(f" {term} " in f" {other} " for other in {*terms} - {term})]
    listed = ", ".join(map(shown, whole)) or None
    return {"name": listed if auc >= settings.least_auc.value else None, "terms": listed, "auc": auc}


def in_words(contrast: Contrast) -> str | None:
    """Each term's shares on the checked items. They are honest even where they make too weak a name."""
    if not contrast.terms or np.isnan(contrast.auc):
        return None
    figures = zip(contrast.terms, contrast.share_with, contrast.share_without, strict=True)
    listed = "; ".join(f"{shown(term)}, {has:.0%} against {lacks:.0%}" for term, has, lacks in figures)
    return f"On those prompts, answers with the feature against those without: {listed}."


def names(run: StageRun) -> None:
    """Name every feature that the report shows, then the relationships and the account's terms."""
    settings = run.plan.names
    saes = load_saes(run)
    discovery = load_split(run, "discovery").encoded(saes)
    account_terms = load_accounts(run)[ACCOUNT].terms(discovery)
    pairs = pd.concat([run.table(CANDIDATES), account_terms]).drop_duplicates(PAIR)
    restored = run.table(RESTORED).query("control == 0")
    reported = pd.concat([pairs, run.table(SHORTLIST), run.table(PRESSURE_FEATURES), restored])

    features = {kind: np.unique(reported[f"{kind}_feature"].dropna().to_numpy(int)) for kind in Saes._fields}
    rows = {kind: _public_rows(run, saes, kind, features[kind]) for kind in Saes._fields}
    activations = {
        kind: dict(zip(features[kind], rows[kind].codes.transpose(2, 0, 1), strict=True)) for kind in rows
    }
    prompts = rows["context"].prompts
    prompt_namer = PromptNamer(prompts, settings)
    answer_namer = AnswerNamer(prompts, run.table(ANSWERS.format("development")), settings)

    name_rows = [
        {"sae": kind, "feature": feature} | name(activation)
        for kind, name in {"context": prompt_namer.name, "answer": answer_namer.name}.items()
        for feature, activation in activations[kind].items()
    ]
    run.write_table(NAMES, pd.DataFrame(name_rows))
    most_active = [row for kind in rows for row in examples(kind, features[kind], rows[kind])]
    run.write_table(FEATURE_EXAMPLES, pd.DataFrame(most_active))

    context_names = {row["feature"]: row["name"] for row in name_rows if row["sae"] == "context"}
    pair_names, pair_examples = _name_pairs(pairs, activations, context_names, answer_namer)
    run.write_table(PAIR_NAMES, pair_names)
    run.write_table(PAIR_EXAMPLES, pair_examples)
    run.write_table(ACCOUNT_TERMS, with_names(_with_slopes(account_terms, discovery), pair_names))


def _public_rows(run: StageRun, saes: Saes, kind: str, features: Array) -> Rows:
    splits = [load_split(run, name) for name in PARTS["development"]]
    prompts = pd.concat([split.prompts for split in splits], ignore_index=True)
    public = ~prompts.private.to_numpy(bool)
    codes = [getattr(split.encoded(saes), kind).only(features).stacked() for split in splits]
    return Rows(prompts[public], np.concatenate(codes, axis=1)[:, public])


def _name_pairs(
    pairs: pd.DataFrame,
    activations: dict[str, dict[int, Array]],
    context_names: dict[int, str | None],
    namer: AnswerNamer,
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The tables `PAIR_NAMES` and `PAIR_EXAMPLES`."""
    name_rows = []
    example_rows = []
    for pair in pairs.itertuples():
        key = {"context_feature": pair.context_feature, "answer_feature": pair.answer_feature}
        among = activations["context"][pair.context_feature].max(0) > 0
        activation = activations["answer"][pair.answer_feature]
        contrast = namer.contrast(activation, among)
        name_rows.append(
            key
            | {
                "context_name": context_names[pair.context_feature],
                "answer_name": namer.name(activation, among)["name"],
                "auc": contrast.auc,
                "contrast": in_words(contrast),
            }
        )
        example = namer.example(activation, among, contrast, rises=pair.sensitivity > 0)
        example_rows += [key | row for row in example.to_dict("records")]
    return pd.DataFrame(name_rows, columns=list(PAIR_NAMES_SCHEMA.columns)), pd.DataFrame(example_rows)


def _with_slopes(terms: pd.DataFrame, discovery: Encoded) -> pd.DataFrame:
    """Add each term's slope in sds, and its context feature's place in the account."""
    context_features = terms.context_feature.to_numpy()
    context_sd = discovery.context.mean(context_features).std(0)
    answer_sd = discovery.answer_sd(terms.answer_feature.to_numpy())
    place = pd.factorize(context_features)[0] + 1
    return terms.assign(place=place, slope=terms.sensitivity * context_sd / answer_sd)


def examples(kind: str, features: Array, rows: Rows) -> Iterator[dict[str, Any]]:
    """The discovery rows on which each feature is most active in either checkpoint, one for an item."""
    for feature, activation, side in zip(features, rows.codes.max(0).T, rows.codes.argmax(0).T, strict=True):
        firing = rows.prompts[["id", "item"]].assign(
            activation=activation, checkpoint=np.array(CHECKPOINTS)[side]
        )
        firing = firing[(activation > 0) & (rows.prompts.split == "discovery")]
        top = firing.sort_values("activation", ascending=False, kind="stable").drop_duplicates("item")
        for rank, row in enumerate(top.head(EXAMPLES).drop(columns="item").to_dict("records"), 1):
            yield {"sae": kind, "feature": feature, "rank": rank} | row


def with_names(pairs: pd.DataFrame, pair_names: pd.DataFrame) -> pd.DataFrame:
    """`pairs` with their `context_name` and `answer_name` from `PAIR_NAMES`. Either may be missing."""
    return pairs.join(pair_names.set_index(PAIR)[list(FEATURE_NAMES)], on=PAIR)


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
        prompts = np.where(among.any(0), among.sum(0), np.nan)
        for checkpoint, fires in zip(CHECKPOINTS, answer_fires, strict=True):
            rates[f"{name}_{checkpoint}"] = (fires & among).sum(0) / prompts
    pairs = pairs.assign(**rates)
    return pairs.assign(sentence=[_sentence(row) for row in pairs.itertuples()])


def _sentence(row: Any) -> str:
    context, answer = phrases(row)
    if np.isnan(row.share_pre):
        return f"No held-out prompt has {context}, so its link to {answer} was not tested."
    # The shares are the feature's, and a name only describes it.
    feature = answer if pd.isna(row.answer_name) else f"the feature marked by {answer}"
    sentence = f"On prompts with {context}, answers with {feature} go "
    sentence += f"from {row.share_pre:.0%} to {row.share_post:.0%}"
    if np.isfinite(row.elsewhere_pre):
        sentence += f"; on other prompts, from {row.elsewhere_pre:.0%} to {row.elsewhere_post:.0%}"
    return f"{sentence}."
