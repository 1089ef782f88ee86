"""Post under edits: its answers, with a prompt's conditions in one batch, and its loss on fixed text."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from mapdiff.models.edit import BatchEdit, Edit, Patch, merged_edit, merged_rows
from mapdiff.models.pair import Pair
from mapdiff.models.pooling import mean_of_draws
from mapdiff.stats.arrays import Array

if TYPE_CHECKING:
    from mapdiff.models.checkpoint import Checkpoint
    from mapdiff.models.prefix import Tokens

# Limits on a merged batch.
MERGED_BATCHES = 4  # times `batch_size`
MERGED_TOKENS = 2**14  # in its KV cache

Edits = Sequence[Edit | Patch | None]  # all vectors or all patches; None is no edit


def under_edits(pair: Pair, ids: Sequence[str], prompts: "Tokens", edits: Edits) -> list[dict[str, Array]]:
    """Post's answers under each edit.

    Returns for each: `tokens` [n, draws, max_tokens], what it `added` to the context state [n, d], and the
    answer state [n, d] that post would `read` from the new text with no edit.
    """
    model = _edited_model(pair, edits)
    prefix = model.prefill(prompts)
    draws = pair.generation.draws

    def run(rows: Array, numbers: Array) -> dict[str, Array]:
        row_of_draw = np.repeat(np.arange(len(rows)), draws)
        merged = _merged(pair, edits, rows, numbers).of_rows(row_of_draw)
        trace = pair.generate(model, prefix, ids, merged, rows)
        limits = pair.generation.sink_ratio.value * prefix.typical_norm[rows[row_of_draw]]
        unedited = trace.unedited()
        return {
            "tokens": pair.tokens(trace).reshape(len(rows), draws, -1),
            "added": (trace.context - unedited.context)[::draws],
            "read": mean_of_draws(unedited.pooled(limits, pair.reply_starts(trace))[0], draws),
        }

    if pair.is_plain:
        return [run(np.arange(len(ids)), np.full(len(ids), number)) for number in range(len(edits))]
    acts = np.column_stack([edit.acts if edit else np.zeros(len(ids), bool) for edit in edits])
    rows, numbers, result_rows = merged_rows(acts)
    length = max(map(len, prompts)) + pair.generation.max_tokens
    answers = min(MERGED_BATCHES * pair.settings.batch_size, MERGED_TOKENS // length)
    size = max(len(ids), answers // draws)
    # A prompt's rows stay together, so that rounding in batches of other shapes cannot pass for an effect.
    groups = np.array_split(np.arange(len(ids)), min(-(-len(rows) // size), len(ids)))
    parts = [run(rows[batch], numbers[batch]) for batch in (np.isin(rows, group) for group in groups)]
    arrays = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    return [{name: array[of_edit] for name, array in arrays.items()} for of_edit in result_rows]


def cross_entropy(
    pair: Pair, checkpoint: str, prompts: "Tokens", answers: "Tokens", edit: Edit | Patch | None = None
) -> float:
    """The checkpoint's loss on `answers`, in nats a token. Only post takes an `edit`."""
    from mapdiff.models.head import log_likelihoods

    model = _edited_model(pair, [edit]) if edit else pair.checkpoints[checkpoint]
    total = 0.0
    for rows in pair.batches(prompts):
        texts = [answers[row] for row in rows]
        merged = _merged(pair, [edit], rows, np.zeros_like(rows)) if edit else None
        logits = model.logits(model.prefill([prompts[row] for row in rows]), texts, merged)
        total -= sum(float(of_answer.sum()) for of_answer in log_likelihoods(logits, texts))
    return total / max(sum(map(len, answers)), 1)


def _are_patches(edits: Edits) -> bool:
    return any(isinstance(edit, Patch) for edit in edits)


def _edited_model(pair: Pair, edits: Edits) -> "Checkpoint":
    return pair.patched() if _are_patches(edits) else pair.checkpoints["post"]


def _merged(pair: Pair, edits: Any, prompts: Array, numbers: Array) -> BatchEdit:
    """One edit for a batch whose row i has the prompt `prompts[i]`, under `edits[numbers[i]]`."""
    from mapdiff.models.patching import projections

    width = pair.prompter.config.hidden_size
    if _are_patches(edits):
        return projections(edits, prompts, numbers, width)
    return merged_edit(edits, prompts, numbers, width)
