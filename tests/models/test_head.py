"""Logits in pieces, against those of transformers on each whole text."""

import numpy as np
import pytest
import torch
import transformers
from numpy.testing import assert_allclose
from scipy.stats import entropy

from mapdiff.models.head import divergence, log_likelihoods, per_position, skipping

PROMPTS = [[1, 40], [1, 50, 0, 60], [1, 9, 9]]
ANSWERS = [list(range(20, 29)), [], [11, 0]]


@pytest.mark.parametrize("architecture", ["gemma2", "gpt2"])  # Gemma caps what its head returns
@torch.no_grad()
def test_measures_are_those_of_whole_texts_from_a_few_positions_at_a_time(
    saved, pair_in, monkeypatch, architecture
):
    monkeypatch.setattr("mapdiff.models.head.POSITIONS", 4)
    monkeypatch.setattr("mapdiff.models.head.PIECE", 3)
    pair = pair_in(saved(architecture))
    prefixes = pair.prefixes(PROMPTS)
    held = []
    pair.checkpoints["post"].head.module.register_forward_hook(
        lambda *seen: held.append(seen[2].shape[:-1].numel())
    )

    def logits(checkpoint):
        return pair.checkpoints[checkpoint].logits(prefixes[checkpoint], ANSWERS)

    divergences = per_position(divergence, logits("post"), logits("pre"))
    likelihoods = log_likelihoods(logits("post"), ANSWERS)
    starts = [5, 0, 2]
    later = per_position(lambda piece: piece.softmax(1), skipping(logits("post"), starts))
    assert max(held) == 4

    models = [transformers.AutoModelForCausalLM.from_pretrained(pair.base / c) for c in ("pre", "post")]
    for row, (prompt, answer) in enumerate(zip(PROMPTS, ANSWERS, strict=True)):
        pre, post = (
            model(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 :].softmax(1).numpy()
            for model in models
        )
        assert_allclose(divergences[row], entropy(post, pre, axis=1), atol=1e-4)
        assert_allclose(likelihoods[row], np.log(post[range(len(answer)), answer]), atol=1e-4)
        assert_allclose(later[row], post[starts[row] :], atol=1e-4)
