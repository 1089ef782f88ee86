"""Work is shared between tokens with the same history, and between no others."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from tiny import WIDTH

from mapdiff.models.edit import Edit
from mapdiff.models.prefix_sharing import histories, once_each, tokenwise


@given(
    st.lists(st.tuples(st.integers(0, 1), st.lists(st.integers(0, 2), max_size=4)), min_size=1, max_size=6)
)
def test_histories_are_equal_just_where_the_texts_so_far_are(rows):
    starts, texts = zip(*rows, strict=True)
    real = np.arange(4)[::-1] < np.array([len(text) for text in texts])[:, None]
    so_far = [
        (start, *text[: len(text) - after]) if after < len(text) else "padding"
        for start, text in rows
        for after in (3, 2, 1, 0)
    ]
    numbers = histories(starts, texts, real).ravel().tolist()
    assert len(set(numbers)) == len(set(so_far)) == len(set(zip(numbers, so_far, strict=True)))


def test_a_block_multiplies_each_distinct_token_once_and_later_blocks_each_edit(saved, pair_in):
    model, counts = pair_in(saved("llama")).checkpoints["pre"], []
    for block in model.model.base_model.layers:
        block.mlp.act_fn.register_forward_hook(lambda *seen: counts.append(seen[2].shape[:-1].numel()))
    prefix = model.prefill([[1, 2, 3, 4, 9], [1, 2, 3, 5, 9], [1, 2, 9]])
    assert counts == [5 + 1] * 2  # one for all the padding; of the last block only keys and values are needed
    counts.clear()
    edit = Edit(np.random.default_rng(0).normal(size=(6, WIDTH)), onward=True)
    model.generate(prefix, np.repeat([0, 1], 3), np.zeros((6, 1)), 0, frozenset(), edit)
    assert counts[:3] == [2, 2, 6]


class Mlp(torch.nn.Module):
    """As Bloom's takes the residual, and as a mixture of experts returns its router's scores."""

    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(WIDTH, WIDTH)

    def forward(self, x, residual=0):
        return self.linear(x) + residual, "scores"


@pytest.mark.parametrize("how", ["alone", "by position", "by name"])
@torch.no_grad()
def test_mlps_with_other_inputs_and_outputs_give_the_same(how):
    block, history = torch.nn.ModuleDict({"mlp": Mlp()}), np.array([[0, 1, 2], [0, 1, 3]])
    x = torch.linspace(-1, 1, 4 * WIDTH).view(4, WIDTH)[history]
    more, named = [x] * (how == "by position"), {"residual": x} if how == "by name" else {}
    with once_each(tokenwise([block]), history, x.device):
        state, scores = block.mlp(x, *more, **named)
    assert_allclose(state, block.mlp(x, *more, **named)[0], atol=1e-6)
    assert scores == "scores"
