"""The planted edit, on a tiny random model."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from tiny import WIDTH, tiny_pair

from mapdiff.models.edit import Edit
from mapdiff.plan.schema import Checkpoints, Generation
from validation.edits import Edited, PlantedPair

PROMPTS, IDS = [[1, 5 + n, 9, 20 + 3 * n] for n in range(8)], list("abcdefgh")
VECTOR = np.linspace(-8, 8, WIDTH)


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    """Every other prompt triggers the edit."""
    model = {"model": str(tiny_pair(tmp_path_factory.mktemp("models"))[0])}
    settings = (
        Checkpoints(pre=model, post=model, layer=1),
        Generation(max_tokens=5),
        0,
        tmp_path_factory.getbasetemp(),
    )
    plain = PlantedPair(*settings).capture(IDS, PROMPTS)
    level = np.median(plain["context_pre"][:, 0])
    pair = PlantedPair(*settings, lambda _: lambda contexts: np.outer(contexts[:, 0] > level, VECTOR))
    return pair, plain, plain["context_pre"][:, 0] > level


def test_the_edit_moves_answers_where_it_is_triggered_and_no_context(planted):
    pair, plain, on = planted
    captured = pair.capture(IDS, PROMPTS)
    assert (plain["tokens_pre"] == plain["tokens_post"]).all()
    assert_allclose(captured["context_post"], plain["context_pre"], atol=1e-5)
    assert_allclose(
        captured["answer_post_on_pre_text"] - captured["answer_pre"], np.outer(on, VECTOR), atol=1e-4
    )
    changed = (captured["tokens_post"] != captured["tokens_pre"]).any((1, 2))
    assert changed[on].all() and not changed[~on].any()


@pytest.mark.parametrize("in_reader", [False, True])
def test_a_hybrid_answers_as_the_checkpoint_that_gives_it_the_edited_part(planted, in_reader):
    captured = replace(planted[0], in_reader=in_reader, whole_turns=True).capture(IDS, PROMPTS, swap=True)
    edited, unedited = ("post_pre", "pre_post") if in_reader else ("pre_post", "post_pre")
    assert (captured["tokens_pre"] != captured["tokens_post"]).any()
    assert (captured[f"tokens_{edited}"] == captured["tokens_post"]).all()
    assert (captured[f"tokens_{unedited}"] == captured["tokens_pre"]).all()


def test_taking_the_edit_out_gives_pres_answers_back(planted):
    pair, _, on = planted
    prefix = pair.checkpoints["pre"].prefill(PROMPTS)
    undone = pair.generate("post", prefix, IDS, Edit(-np.outer(on, VECTOR).astype(np.float32), onward=True))
    assert undone.answers == pair.generate("pre", prefix, IDS).answers
    with pytest.raises(ValueError, match="context arm"):
        pair.generate("post", prefix, IDS, Edit(np.zeros((8, WIDTH)), onward=False))


def test_an_edit_at_the_last_prompt_token_leaves_posts_later_states_exactly_alone(planted):
    pair, rows, answers = planted[0], np.arange(8), [[7] * (1 + n % 3) for n in range(8)]
    post = Edited(pair.checkpoints["pre"], lambda contexts: 100 * contexts)
    prefix, once = post.prefill(PROMPTS), Edit(np.ones((8, WIDTH), np.float32), onward=False)
    plain, edited = (np.vstack(post.replay(prefix, rows, answers, edit).tokens) for edit in (None, once))
    assert (plain == edited).all()


def test_reading_with_an_edit_off_keeps_the_planted_shift(planted):
    pair, plain, on = planted
    [undone] = pair.edited("post", IDS, PROMPTS, [Edit(-np.outer(on, VECTOR), onward=True)])
    assert (undone["tokens"] == plain["tokens_pre"]).all()
    assert_allclose(undone["reached"], plain["answer_pre"], atol=1e-4)
    assert_allclose(undone["read"], plain["answer_pre"] + np.outer(on, VECTOR), atol=1e-4)
