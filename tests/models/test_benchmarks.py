"""The generation benchmarks' comparisons, on a tiny pair. Their speeds are not tested."""

import numpy as np
import pytest

from validation.benchmarks import decoding, products
from validation.benchmarks.generation import (
    compare_capture,
    compare_intervention,
    compare_long,
    compare_patch,
    compare_swap,
)
from validation.benchmarks.work import Work

pytestmark = pytest.mark.usefixtures("prepacked")

PROMPTS = [[1, 9, *range(40 + n, 42 + n + n % 4)] for n in range(10)]


@pytest.fixture
def work(saved, pair_in):
    return Work(pair_in(saved("llama"), batch_size=4, generation={"max_tokens": 3}), PROMPTS)


def missed(figures):
    return [
        name
        for name, value, least, most in figures
        if not name.startswith("time") and not (least or -np.inf) <= value <= (most or np.inf)
    ]


def spoil(work, factor):
    work.pair.checkpoints["post"].model.base_model.layers[0].register_forward_hook(lambda *s: s[2] * factor)


def test_capture_agrees_with_the_peer_until_it_is_spoilt(work):
    assert missed(compare_capture(work)) == []
    spoil(work, 1.001)
    assert missed(compare_capture(work)) == ["largest relative error of a state"]
    spoil(work, -1)
    assert "share of prompts with the peer's answers" in missed(compare_capture(work))


def test_the_other_arms_answer_differently_and_as_they_do_one_at_a_time(work):
    figures = compare_swap(work)
    assert missed(figures) == []
    assert {f.name: f.value for f in figures}["share of the other arms' answers that differ from post's"] > 0


def test_a_patch_and_a_long_prompt_agree_with_their_peers_until_they_are_spoilt(work):
    assert missed([*compare_patch(work), *compare_long(work, 100)]) == []
    spoil(work, 1.01)
    assert missed(compare_patch(work))


def test_a_decoding_step_gives_pefts_tokens_and_blocks_only_twice():
    figures = decoding.step(blocks=3, steps=3)
    assert missed(figures) == []
    assert {figure.name: figure.value for figure in figures}["blocking copies"] >= 1


def test_prepacked_and_bfloat16_products_agree_with_float32(work):
    assert missed([*products.conv1d(width=8, blocks=1), *products.compare_capture(work)]) == []


def test_edits_agree_with_the_peer_until_they_are_spoilt(work):
    figures = compare_intervention(work)
    values = {figure.name: figure.value for figure in figures}
    assert missed(figures) == []
    assert values["share of answers that the edits change"] > 0.2
    spoil(work, -1)
    assert missed(compare_intervention(work)) == ["share of answers with the same tokens"]
