"""Whether the stored states are those of the plan's checkpoints: a sample, captured again."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from mapdiff.importers.interface import Finding, WithPair, finding
from mapdiff.importers.qwen.checks import cosines
from mapdiff.importers.qwen.layouts import join, read_answers
from mapdiff.importers.qwen.source import StoredFiles
from mapdiff.models.pair import Pair
from mapdiff.plan.captures import Captures
from mapdiff.runtime.memory import release
from mapdiff.stats.arrays import Array
from mapdiff.stats.states import CHECKPOINTS

Tokens = list[list[int]]
CHECK = "compatibility"


def findings(
    files: StoredFiles, states: dict[str, Array], pair: Pair, with_pair: WithPair, rng: np.random.Generator
) -> Iterator[Finding]:
    stored = files.settings
    keys = files.corpus.keys()
    folder = files.folder
    sample = np.sort(rng.permutation(len(keys))[: stored.recapture_rows])
    answers: dict[str, Tokens] = {}
    for checkpoint in CHECKPOINTS:
        generated = read_answers(folder / name for name in stored.generations.names(checkpoint))
        positions = join([keys[row] for row in sample], generated.keys)
        prompts, answers[checkpoint] = (
            [ids[i].tolist() for i in positions] for ids in (generated.prompts, generated.answers)
        )

    rendered = (pair.prompter.encode(files.corpus.messages(row)) for row in sample)
    differ = sum(ids != given for ids, given in zip(rendered, prompts, strict=True))
    detail = f"The plan's tokenizer and template give other ids for {differ} of {len(sample)} prompts."
    yield finding(CHECK, "generations", "prompt token ids", not differ, detail)
    config = pair.prompter.config
    largest = max(map(max, [*prompts, *answers["pre"], *answers["post"]]))
    fits = stored.width == config.hidden_size and largest < config.vocab_size
    detail = (
        f"The files have width {stored.width:,} and token ids up to {largest:,}; the model has width "
        f"{config.hidden_size:,} and {config.vocab_size:,} tokens."
    )
    yield finding(CHECK, "all files", "width and vocabulary", fits, detail)
    if not fits:
        return
    states = {name: array[sample].astype(np.float32) for name, array in states.items()}
    again, unmerged = with_pair(partial(_both_ways, prompts=prompts, answers=answers))
    yield from (_compared(name, states[name], again[name], stored) for name, _ in stored.states)
    yield from _changes(states, unmerged, stored)


def _both_ways(pair: Pair, prompts: Tokens, answers: dict[str, Tokens]) -> list[dict[str, Array]]:
    return [as_stored(pair, prompts, answers), _as_the_study_would(pair, prompts, answers["pre"])]


def _compared(name: str, states: Array, again: Array, stored: Captures) -> Finding:
    similarity = cosines(states, again)
    least = stored.least_cosine.value
    median = stored.median_cosine.value
    # A cosine is blind to a sum stored for a mean. Rows of one length at the least cosine are this far apart.
    ratio = float(np.median(np.linalg.norm(states, axis=1) / np.linalg.norm(again, axis=1)))
    holds = (
        similarity.min() >= least
        and np.median(similarity) >= median
        and abs(ratio - 1) <= np.sqrt(2 - 2 * least)
    )
    detail = (
        f"On {len(similarity)} rows, the least cosine is {similarity.min():.5f} (needs {least:g}), the "
        f"median {np.median(similarity):.5f} (needs {median:g}), and the median ratio of norms {ratio:.3f}."
    )
    return finding(CHECK, name, "recapture", bool(holds), detail)


def _as_the_study_would(pair: Pair, prompts: Tokens, answers: Tokens) -> dict[str, Array]:
    """Post minus pre on fixed text, with an adapter left unmerged and sinks left out of the mean."""
    shape = len(prompts), pair.prompter.config.hidden_size
    changes = {"context": np.zeros(shape), "answer": np.zeros(shape)}
    for checkpoint, sign in zip(CHECKPOINTS, (-1, 1), strict=True):
        for batch in pair.batches(prompts):
            model = pair.checkpoints[checkpoint]
            prefix = model.prefill([prompts[i] for i in batch], for_replay=True)
            trace = model.replay(prefix, np.arange(len(batch)), [answers[i] for i in batch])
            pooled, _ = trace.pooled(pair.generation.sink_ratio.value * prefix.typical_norm)
            changes["context"][batch] += sign * trace.context
            changes["answer"][batch] += sign * pooled
    return changes


def _changes(states: dict[str, Array], unmerged: dict[str, Array], stored: Captures) -> Iterator[Finding]:
    """Compare post minus pre too: states can agree closely while their small difference does not."""
    needs = stored.change_cosine.value
    for kind, post in {"context": "context_post", "answer": "answer_post_on_pre_text"}.items():
        change = states[post] - states[f"{kind}_pre"]
        median = float(np.median(cosines(change, unmerged[kind])))
        detail = f"The median cosine with the study's own, unmerged post is {median:.4f} (needs {needs:g})."
        yield finding(CHECK, post, "change from pre", median >= needs, detail)
        yield _size(post, change, unmerged[kind], stored.change_size.value if stored.change_size else 0)


def _size(name: str, change: Array, unmerged: Array, least: float) -> Finding:
    """A bfloat16 merge rounds away part of a small update, and a cosine cannot see that."""
    kept = float((change * unmerged).sum() / max(np.square(unmerged).sum(), 1e-30))
    holds = not least or least <= kept <= 1 / least
    detail = f"The stored change is {kept:.0%} of the unmerged post's, along its direction"
    detail += f" (needs {least:.0%} to {1 / least:.0%})." if least else "; the plan sets no limit."
    if kept < 0.95:
        detail += " Maps fitted on these rows would understate ΔM by up to that much, and so find less."
    return finding(CHECK, name, "size of the change", holds, detail)


def as_stored(pair: Pair, prompts: Tokens, answers: dict[str, Tokens]) -> dict[str, Array]:
    """The contexts and the four weight × text cells, each [n, d], captured as the stored ones were.

    An adapter is merged, and an answer's state is the plain mean over its ids, or NaN without any.
    The models are loaded anew, one at a time, and none is left on the device.
    """
    pair.unload()
    arrays: dict[str, Array] = {}
    for checkpoint in CHECKPOINTS:
        release()
        arrays |= _merged_cells(pair, checkpoint, prompts, answers)
    release()
    return arrays


def _merged_cells(
    pair: Pair, checkpoint: str, prompts: Tokens, answers: dict[str, Tokens]
) -> dict[str, Array]:
    model = pair.load(checkpoint, merged=True)
    cells = {
        f"answer_{checkpoint}" if text == checkpoint else f"answer_{checkpoint}_on_{text}_text": text
        for text in CHECKPOINTS
    }
    shape = len(prompts), model.model.config.get_text_config().hidden_size
    arrays = {name: np.empty(shape, np.float32) for name in (f"context_{checkpoint}", *cells)}
    for batch in pair.batches(prompts):
        prefix = model.prefill([prompts[i] for i in batch], for_replay=True)
        for name, text in cells.items():
            trace = model.replay(prefix, np.arange(len(batch)), [answers[text][i] for i in batch])
            arrays[name][batch], _ = trace.pooled(np.full(len(batch), np.inf))
            arrays[f"context_{checkpoint}"][batch] = trace.context
    return arrays
