"""Running out of memory changes how work is batched, and nothing else."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from tiny import WIDTH, ration

from mapdiff.errors import Refusal
from mapdiff.models.conditions import under_edits
from mapdiff.models.edit import Edit, Patch

PROMPTS = [[1, *range(40, 40 + length)] for length in (11, 2, 7, 1, 9)]
IDS = list("abcde")
SAMPLED = {"temperature": 1, "draws": 3}
ONE_ROW, ALL_PROMPTS = 12 + 6, 5 * 11
CLOSE = {"atol": 2e-4, "rtol": 1e-4}
STEERING = dict.fromkeys(("twin", "steered_hybrid"), np.full((3, 2, 3, WIDTH), 0.1, np.float32))


@pytest.fixture(autouse=True)
def no_collection(monkeypatch):
    """Collecting garbage after each of hundreds of failures would take most of these tests' time."""
    monkeypatch.setattr("mapdiff.runtime.memory.release", lambda: None)


def edited(pair):
    """What the intervention and the splice ask of a checkpoint."""
    model, vectors = pair.checkpoints["post"], np.random.default_rng(0).normal(size=(15, WIDTH))
    prefix, edit = model.prefill(PROMPTS), Edit(vectors, onward=True)
    trace = pair.generate(model, prefix, IDS, edit)
    answers = [[7] * row for row in range(5)]
    scores = model.log_probabilities(prefix, answers, Edit(vectors[:5], onward=False))
    edits = [Edit(own, onward=True) for own in np.split(vectors, 3)]
    return {
        "together": np.stack([found["read"] for found in under_edits(pair, IDS, PROMPTS, edits)]),
        "patched": under_edits(pair, IDS, PROMPTS, [Patch(vectors, np.eye(5, 15) > 0)])[0]["read"],
        "tokens": pair.padded(trace.answers),
        "norms": prefix.typical_norm,
        "reached": np.vstack([trace.context, *trace.tokens]),
        "replayed": np.vstack(model.replay(prefix, pair.rows(prefix), trace.answers, edit).tokens),
        "scores": np.vstack([scores[row, : row + 1] for row in range(5)]),
    }


@pytest.mark.parametrize("tokens", [ONE_ROW, 2 * ONE_ROW + 1, ALL_PROMPTS])
@pytest.mark.parametrize(
    "work", [edited, lambda pair: pair.capture(IDS, PROMPTS, STEERING)], ids=["edits", "capture"]
)
def test_results_do_not_depend_on_memory(saved, pair_in, tokens, work):
    pair = pair_in(saved("qwen2"), generation=SAMPLED)
    wanted = work(pair)
    _, failed = (ration(checkpoint.model, lambda: tokens) for checkpoint in pair.checkpoints.values())
    found = work(pair)
    assert failed
    for name in wanted:
        assert_allclose(found[name], wanted[name], **CLOSE, err_msg=name)
    failed.clear()
    work(pair)
    assert not failed


def test_a_row_that_does_not_fit_is_refused(saved, pair_in):
    pair = pair_in(saved("qwen2"))
    ration(pair.checkpoints["post"].model, lambda: ONE_ROW - 1)
    with pytest.raises(Refusal, match="One row of 18 tokens does not fit.*nvidia-smi"):
        pair.capture(IDS, PROMPTS)


def test_the_other_checkpoints_cached_prompts_give_way_to_a_single_row(saved, pair_in):
    pair = pair_in(saved("qwen2"), generation=SAMPLED)
    wanted, other = edited(pair), pair.checkpoints["pre"].prefill(PROMPTS)
    before = pair.generate(pair.checkpoints["pre"], other, IDS).answers
    ration(pair.checkpoints["post"].model, lambda: 0 if other.cache.layers else ONE_ROW)
    assert_allclose(edited(pair)["reached"], wanted["reached"], **CLOSE)
    assert pair.generate(pair.checkpoints["pre"], other, IDS).answers == before


def test_weights_that_do_not_fit_are_refused(saved, pair_in, monkeypatch):
    def full(*_):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    monkeypatch.setattr(torch.nn.Module, "to", full)
    with pytest.raises(Refusal, match="pre does not fit in the GPU's memory"):
        _ = pair_in(saved("qwen2")).checkpoints
