"""Whether the SAEs' features mean something, on discovery rows, which their training never saw.

Linear probes ask whether the codes keep the labels that the states carry. Coherence and consistency ask
whether a feature's top examples are alike. The splice puts the reconstructed context back into the model.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from mapdiff.method.behavior import scores
from mapdiff.method.capture import ANSWERS, at
from mapdiff.method.columns import SAE, STATUS
from mapdiff.method.features.codes import Codes, Saes, firing_rate
from mapdiff.method.features.saes import load_saes
from mapdiff.method.instrument import JUDGMENTS
from mapdiff.method.splits import Split, clusters_of, load_split
from mapdiff.models.edit import Edit
from mapdiff.models.embedding import embed
from mapdiff.record.column_types import numbers, table, text
from mapdiff.record.schemas import register
from mapdiff.runner.jobs import Models
from mapdiff.runner.stage_run import StageRun
from mapdiff.stats.algebra import gram
from mapdiff.stats.arrays import Array, Matrix, centred
from mapdiff.stats.cross_validation import fold_of
from mapdiff.stats.sae import Sae
from mapdiff.stats.states import CHECKPOINTS

SEMANTICS = "tables/sae_semantics.csv"
SEMANTICS_SCHEMA = table(
    "sae checkpoint check",
    SAE,
    text("checkpoint", "pre", "post", "both"),
    text("check"),
    STATUS,
    numbers("value null on_states"),
    text("note", nullable=True),
)
register({SEMANTICS: SEMANTICS_SCHEMA})

NULL_DRAWS = 99
TOP_EXAMPLES = 8
PROBED_ROWS = 2048
FEWEST_IN_CLASS = 8
# A probe that beats its null on the states by luck alone would then fail on the codes, and fail the gate.
CLEAR_MARGIN = 0.05
FEWEST_FEATURES = 5  # with fewer, no pairing of features is rare enough to beat the null

Finding = dict[str, Any]  # a row of the table


@dataclass(frozen=True)
class Check:
    """A statistic and the 95th percentile of its permutation null."""

    value: float
    null: float

    @property
    def passes(self) -> bool:
        return self.value > self.null


def _against_null(values: Array | list[float]) -> Check:
    """`values[0]` is the observed statistic, and the rest are draws from the null."""
    return Check(float(values[0]), float(np.quantile(values[1:], 0.95, method="higher")))


def semantics(run: StageRun) -> None:
    rows = load_split(run, "discovery")
    saes = load_saes(run)
    prompts = scores(run.table(JUDGMENTS.format("development")), rows.prompts)
    findings: list[Finding] = []
    for kind in Saes._fields:
        codes = getattr(rows.encoded(saes), kind)
        of_this_sae = [*_probes(run, prompts, codes), *_top_examples(run, prompts, kind, codes)]
        findings += [{"sae": kind} | finding for finding in of_this_sae]
    findings += [{"sae": "context"} | _splice(run, rows, saes.context, c) for c in CHECKPOINTS]
    run.write_table(SEMANTICS, pd.DataFrame(findings, columns=list(SEMANTICS_SCHEMA.columns)))


def _measured(checkpoint: str, name: str, check: Check, **more: Any) -> Finding:
    status = "pass" if check.passes else "fail"
    return {"checkpoint": checkpoint, "check": name, "status": status, **vars(check), **more}


def _not_run(checkpoint: str, name: str, why: str, **more: Any) -> Finding:
    return {"checkpoint": checkpoint, "check": name, "status": "not_run", "note": why, **more}


def _probes(run: StageRun, prompts: pd.DataFrame, codes: Codes) -> Iterator[Finding]:
    for checkpoint, states in zip(CHECKPOINTS, codes.states, strict=True):
        features = codes.sae.in_state_units(getattr(codes, checkpoint))
        shows_behavior = (prompts[checkpoint] > 0.5).astype("string").where(prompts[checkpoint].notna())
        targets = {
            "topic_probe": prompts.topic,
            "style_probe": prompts["style"],
            "behavior_probe": shows_behavior,
        }
        for name, values in targets.items():
            common = (values.map(values.value_counts()).fillna(0) >= FEWEST_IN_CLASS).to_numpy(bool)
            classes = values[common].to_numpy(str)
            items = prompts.item[common].to_numpy(str)
            if len(set(classes)) < 2 or len(set(items)) < 2:
                yield _not_run(checkpoint, name, "The rows have fewer than two common labels.")
                continue
            on_states = probe(states[common], classes, items, run.rng(name))
            if on_states.value > on_states.null + CLEAR_MARGIN:
                on_codes = probe(features[common], classes, items, run.rng(name))
                yield _measured(checkpoint, name, on_codes, on_states=on_states.value)
            else:
                why = "The states themselves do not clearly carry this label."
                yield _not_run(checkpoint, name, why, on_states=on_states.value)


def probe(x: Matrix, labels: Array, items: Array, rng: np.random.Generator) -> Check:
    """A ridge probe's balanced accuracy, cross-validated by item, against a label-permutation null.

    All columns share one scale, since standardising each would blow up rare features.
    """
    from sklearn.kernel_ridge import KernelRidge  # slow to import
    from sklearn.preprocessing import KernelCenterer

    if len(labels) > PROBED_ROWS:
        sample = np.sort(rng.permutation(len(labels))[:PROBED_ROWS])
        x = x[sample]
        labels = labels[sample]
        items = items[sample]
    classes, truth = np.unique(labels, return_inverse=True)
    targets = _with_permutations(truth, items, rng)  # [n, draws]
    one_hot = targets[:, :, None] == np.arange(len(classes))
    balanced = (one_hot / one_hot.mean(0)).reshape(len(labels), -1)

    # In the dual form, wide codes stay sparse.
    kernel = (x.astype(float) @ x.T).toarray() if sparse.issparse(x) else gram(centred(x).T)
    total_variance = max(kernel.diagonal().mean() - kernel.mean(), 1e-9 * kernel.mean(), 1e-24)
    fold = fold_of(items, rng)
    guesses = np.empty_like(targets)
    for number in np.unique(fold):
        test = fold == number
        to_train = kernel[:, ~test]
        to_train = KernelCenterer().fit(to_train[~test]).transform(to_train)
        model = KernelRidge(alpha=total_variance, kernel="precomputed").fit(
            to_train[~test], centred(balanced[~test])
        )
        guesses[test] = model.predict(to_train[test]).reshape(test.sum(), -1, len(classes)).argmax(2)
    recall = ((guesses == targets)[:, :, None] & one_hot).sum(0) / one_hot.sum(0)
    return _against_null(recall.mean(1))


def _with_permutations(truth: Array, items: Array, rng: np.random.Generator) -> Array:
    """The labels [n], then `NULL_DRAWS` permutations of them, as columns.

    A label that is constant within items is permuted by item, or the null would be too narrow.
    """
    _, first_row, item = np.unique(items, return_index=True, return_inverse=True)
    if (truth[first_row][item] == truth).all():
        permuted = [rng.permutation(truth[first_row])[item] for _ in range(NULL_DRAWS)]
    else:
        permuted = [rng.permutation(truth) for _ in range(NULL_DRAWS)]
    return np.stack([truth, *permuted], axis=1)


def _top_examples(run: StageRun, prompts: pd.DataFrame, kind: str, codes: Codes) -> Iterator[Finding]:
    embedder = run.plan.saes.embedder
    features = with_examples(codes.pre, codes.post)
    texts = dict.fromkeys(CHECKPOINTS, prompts.prompt)
    if kind == "answer":
        answers = run.table(ANSWERS.format("development")).query("draw == 0").set_index(["checkpoint", "id"])
        texts = {c: answers.text[c].reindex(prompts.id) for c in CHECKPOINTS}
    obstacles = {
        "The plan names no embedder.": embedder is None,
        "The answers' text is not given.": any(column.isna().all() for column in texts.values()),
        "Too few features fire often enough on both checkpoints.": len(features) < FEWEST_FEATURES,
    }
    if why := next((why for why, applies in obstacles.items() if applies), None):
        yield from (_not_run(c, "coherence", why) for c in CHECKPOINTS)
        yield _not_run("both", "consistency", why)
        return
    assert embedder
    vectors = np.split(embed(embedder, run.base, pd.concat(texts.values()).fillna("").tolist()), 2)
    examples = {}
    for checkpoint, embeddings in zip(CHECKPOINTS, vectors, strict=True):
        top = top_rows(getattr(codes, checkpoint), features)
        examples[checkpoint] = embeddings[top]
        yield _measured(checkpoint, "coherence", coherence(top, embeddings, run.rng("coherence")))
    yield _measured(
        "both", "consistency", consistency(examples["pre"], examples["post"], run.rng("consistency"))
    )


def with_examples(*codes: sparse.csr_array) -> Array:
    """The features that fire on at least `TOP_EXAMPLES` rows in each of `codes`."""
    firings = [np.rint(firing_rate(c) * c.shape[0]) for c in codes]
    return np.flatnonzero(np.min(firings, axis=0) >= TOP_EXAMPLES)


def top_rows(codes: sparse.csr_array, features: Array) -> Array:
    """Indices of each feature's top-activating rows, [len(features), TOP_EXAMPLES]. See `with_examples`."""
    entries = codes[:, features].tocoo()
    order = np.lexsort((entries.row, -entries.data, entries.col))
    firsts = np.searchsorted(entries.col[order], np.arange(len(features)))
    return entries.row[order][firsts[:, None] + np.arange(TOP_EXAMPLES)]


def coherence(top: Array, embeddings: Array, rng: np.random.Generator) -> Check:
    """Mean pairwise cosine of a feature's `top` examples' unit embeddings [n, e].

    The null deals the same examples to other features. Random rows would not do: top examples are the unusual
    ones, and where half of the answers are one formula, random rows are more alike than any feature's.
    """
    size = top.shape[1]

    def closeness(examples: Array) -> float:
        sums = embeddings[examples.reshape(top.shape)].sum(1)
        return float(((sums**2).sum(1).mean() - size) / (size * (size - 1)))

    dealt = (rng.permutation(top.ravel()) for _ in range(NULL_DRAWS))
    return _against_null([closeness(top), *map(closeness, dealt)])


def consistency(pre: Array, post: Array, rng: np.random.Generator) -> Check:
    """The cosine between a feature's examples on pre and on post, against pairing features at random.

    Both arguments are the embeddings of each feature's top examples, [features, examples, e].
    """
    pre, post = (v.mean(1) / np.linalg.norm(v.mean(1), axis=1, keepdims=True) for v in (pre, post))
    pairings = [post, *(rng.permutation(post) for _ in range(NULL_DRAWS))]
    return _against_null([float((pre * other).sum(1).mean()) for other in pairings])


def _splice(run: StageRun, rows: Split, context_sae: Sae, checkpoint: str) -> Finding:
    """The next token's KL that the reconstruction recovers: 1 − KL(reconstruction) / KL(mean context)."""
    pair = run.pair()
    if pair is None:
        return _not_run(checkpoint, "splice", "It needs the model.")
    chosen = np.sort(run.rng("splice").permutation(len(rows.prompts))[: run.plan.saes.splice_rows])
    prompts = rows.prompts.iloc[chosen]
    context = rows.states.context(checkpoint)[chosen]
    to_reconstruction = context_sae.decode(context_sae.encode(context)) - context
    to_mean = rows.states.context(checkpoint).mean(0) - context
    token_ids = [pair.prompter.encode(messages) for messages in prompts.messages]
    reconstruction_kl, mean_kl = run.with_models(
        partial(_divergences, checkpoint=checkpoint, prompts=token_ids, shifts=[to_reconstruction, to_mean])
    )
    recovered = clusters_of(prompts).explained(reconstruction_kl, mean_kl)
    if np.isnan(recovered.value):
        return _not_run(checkpoint, "splice", "The next token does not depend on this state.")
    note = f"KL {reconstruction_kl.mean():.3g} nats, against {mean_kl.mean():.3g} for the mean context."
    return _measured(checkpoint, "splice", Check(recovered.value, recovered.margin()), note=note)


def _divergences(models: Models, checkpoint: str, prompts: list[list[int]], shifts: list[Array]) -> Array:
    """The next token's KL under each shift of the context state: [shifts, prompts]."""
    model = models.pair.checkpoints[checkpoint]
    divergences = np.empty((len(shifts), len(prompts)))
    for batch in models.pair.batches(prompts):
        prefix = model.prefill(at(prompts, batch))
        no_answers = [()] * len(batch)
        unedited = model.log_probabilities(prefix, no_answers, None)[:, 0]
        for index, shift in enumerate(shifts):
            edited = model.log_probabilities(prefix, no_answers, Edit(shift[batch], False))[:, 0]
            divergences[index, batch] = (np.exp(unedited) * (unedited - edited)).sum(1)
    return divergences
