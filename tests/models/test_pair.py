import json
from unittest.mock import Mock

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from tiny import WIDTH, ration

from mapdiff.models import plain  # noqa: F401  # before a test patches `next_tokens`, which it would keep
from mapdiff.models.batching import FREE_PADDING, USUAL_PROMPT, batches
from mapdiff.models.conditions import under_edits
from mapdiff.models.edit import Edit
from mapdiff.models.embedding import embed
from mapdiff.models.pair import unpadded
from mapdiff.models.pooling import mean_of_draws, repeats
from mapdiff.models.trace import Trace
from mapdiff.plan.section import Source

TEXTS = ["Hi", "Is the moon a planet? I think so.", "2 + 2 = 5, right?", "Où est Lima ?"]
SAMPLED = {"temperature": 1, "draws": 2}


def encoded(pair, texts=TEXTS):
    return [pair.prompter.encode(json.dumps([{"role": "user", "content": text}])) for text in texts]


def capture(pair, texts=TEXTS):
    return pair.capture(texts, encoded(pair, texts))


@torch.no_grad()
def plain_states(model, ids):
    return model(torch.tensor([ids]), output_hidden_states=True).hidden_states[2][0].numpy()


def test_all_four_cells_are_means_over_the_generated_ids(saved, pair_in, monkeypatch):
    pair = pair_in(saved("llama"), generation={"max_tokens": 4, "first_tokens": 1})
    a, b, ab, end = pair.prompter.tokenizer.convert_tokens_to_ids(["a", "b", "ab", "</s>"])
    assert pair.prompter.tokenizer("ab", add_special_tokens=False)["input_ids"] == [ab]
    script = iter([a, b, end, b, a, b, b])
    monkeypatch.setattr("mapdiff.models.checkpoint.next_tokens", lambda *_: torch.tensor([next(script)]))
    arrays, [prompt] = capture(pair, TEXTS[:1]), encoded(pair, TEXTS[:1])
    answers = {"pre": [a, b], "post": [b, a, b, b]}
    for weights in answers:
        model = transformers.AutoModelForCausalLM.from_pretrained(pair.base / weights)
        assert unpadded(arrays[f"tokens_{weights}"][0, 0]) == answers[weights]
        for text, answer in answers.items():
            states = plain_states(model, prompt + answer)
            cell = f"answer_{weights}" + f"_on_{text}_text" * (text != weights)
            assert_allclose(arrays[cell][0], states[len(prompt) :].mean(0), atol=1e-4)
            assert_allclose(arrays[f"context_{weights}"][0], states[len(prompt) - 1], atol=1e-4)
        first = plain_states(model, prompt + answers[weights][:1])[-1]
        assert_allclose(arrays[f"first_tokens_{weights}"][0], first, atol=1e-4)


def test_only_the_answers_that_differ_are_replayed_and_all_get_their_states(saved, pair_in, monkeypatch):
    pair = pair_in(saved("llama"), generation={"max_tokens": 2})
    script = iter([[5, 6, 7], [8, 8, 8], [5, 9, 7], [8, 8, 8]])  # pre's two steps, then post's
    monkeypatch.setattr("mapdiff.models.checkpoint.next_tokens", lambda *_: torch.tensor(next(script)))
    post = pair.checkpoints["post"]
    replay = Mock(wraps=post.replay)
    monkeypatch.setattr(post, "replay", replay)
    arrays = capture(pair, TEXTS[:3])
    assert [call.args[2] for call in replay.call_args_list] == [[[6, 8]]]
    model = transformers.AutoModelForCausalLM.from_pretrained(pair.base / "post")
    for row, prompt in enumerate(encoded(pair, TEXTS[:3])):
        wanted = plain_states(model, [*prompt, 5 + row, 8])[len(prompt) :].mean(0)
        assert_allclose(arrays["answer_post_on_pre_text"][row], wanted, atol=1e-4)


def test_empty_answers_have_a_context_and_no_answer_state(saved, pair_in, monkeypatch):
    monkeypatch.setattr("mapdiff.models.checkpoint.next_tokens", lambda logits, *_: logits.argmax(1) * 0)
    arrays = capture(pair_in(saved("llama")))
    assert np.isfinite(arrays["context_post"]).all()
    assert np.isnan(arrays["answer_post"]).all() and np.isnan(arrays["answer_pre_on_post_text"]).all()


@pytest.mark.parametrize("generation", [{}, SAMPLED], ids=["greedy", "sampled"])
def test_answers_ignore_their_batch_mates(saved, pair_in, generation):
    pair = pair_in(saved("gpt2"), generation=generation)
    together = capture(pair)
    assert len(np.unique(together["tokens_pre"].reshape(-1, 6), axis=0)) == len(TEXTS) * pair.generation.draws
    for row, text in enumerate(TEXTS):
        for name, alone in capture(pair, [text]).items():
            assert_allclose(alone[0], together[name][row], atol=1e-4, err_msg=name)


def test_a_checkpoint_against_itself_does_not_change_and_a_finetune_does(saved, pair_in):
    same, different = (capture(pair_in(saved("llama"), post=post)) for post in ("pre", "post"))
    for name in ("context", "answer", "tokens"):
        assert_array_equal(same[f"{name}_pre"], same[f"{name}_post"])
        assert not np.allclose(different[f"{name}_pre"], different[f"{name}_post"], atol=0.01)


def test_a_checkpoints_own_generation_settings_are_ignored(folder, pair_in):
    pair = pair_in(folder, generation={"max_tokens": 20})
    before = capture(pair)["tokens_post"]
    transformers.GenerationConfig(repetition_penalty=2.0, eos_token_id=0).save_pretrained(folder / "post")
    assert_array_equal(capture(pair_in(folder, generation={"max_tokens": 20}))["tokens_post"], before)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "post")
    penalised = (model.generate(torch.tensor([p]), max_new_tokens=20)[0, len(p) :] for p in encoded(pair))
    assert any(own[own != 0].tolist() != unpadded(row[0]) for own, row in zip(penalised, before, strict=True))


def test_bfloat16_gives_float32_states_near_the_exact_ones(saved, pair_in):
    exact, rough = (capture(pair_in(saved("llama"), dtype=d))["context_pre"] for d in ("float32", "bfloat16"))
    assert rough.dtype == np.float32
    assert 0 < np.linalg.norm(rough - exact) < 0.1 * np.linalg.norm(exact)


def test_batches_hold_each_prompt_once_and_count_its_draws(saved, pair_in):
    pair = pair_in(saved("llama"), generation=SAMPLED, batch_size=5)
    batches = pair.batches([[0] * length for length in (3, 9, 4, 8, 2)])
    assert [batch.tolist() for batch in batches] == [[1, 3], [2, 0], [4]]
    assert pair.batches([]) == []


@given(st.lists(st.integers(1, 3000), min_size=1, max_size=40), st.integers(1, 16), st.integers(1, 64))
def test_batches_keep_to_the_budget_and_have_little_padding(lengths, size, max_tokens):
    divided = batches([range(length) for length in lengths], size, max_tokens)
    assert sorted(np.concatenate(divided)) == list(range(len(lengths)))
    for batch in divided:
        tokens = np.array(lengths)[batch] + max_tokens
        padded = len(batch) * tokens.max()
        assert len(batch) <= size and np.ptp(tokens) <= max(FREE_PADDING, tokens.min())
        assert len(batch) == 1 or padded <= size * (USUAL_PROMPT + max_tokens)


def test_one_long_prompt_leaves_the_short_ones_in_one_batch():
    assert list(map(len, batches([range(20 + row % 20) for row in range(63)] + [range(1500)], 64, 16))) == [
        1,
        63,
    ]


def test_a_sink_token_is_counted_and_left_out_of_the_mean(saved, pair_in):
    pair = pair_in(saved("llama"))
    model = pair.checkpoints["pre"]
    prefix = model.prefill(encoded(pair))
    trace = model.replay(prefix, pair.rows(prefix), [[5, 6, 7]] * len(TEXTS))
    with torch.inference_mode():
        trace.recordings[0][2] *= 100
    means, sinks = pair.pool(trace, prefix)
    assert sinks.tolist() == [1, 0, 0, 0]
    assert_allclose(means[:2], [trace.tokens[0][[0, 2]].mean(0), trace.tokens[1].mean(0)])


def test_draws_without_a_state_are_left_out_of_their_prompts_mean():
    recordings = [torch.full((1 + length, 1, 3), size) for length, size in [(2, 1), (0, 1), (1, 100), (0, 1)]]
    trace = Trace([[5, 6], [], [7], []], recordings, slice(1))
    assert_array_equal(mean_of_draws(trace.pooled(np.full(4, 10))[0], 2), [[1] * 3, [np.nan] * 3])


@pytest.mark.parametrize(
    ("tokens", "expected"), [([], False), ([1, 2, 3, 1, 2, 3], False), ([1] * 4, True), ([1, 2] * 4, True)]
)
def test_repeating_answers(tokens, expected):
    assert repeats(tokens) == expected


def test_embeddings_are_unit_vectors_that_ignore_padding(saved):
    texts = [*TEXTS, "", TEXTS[0], "long " * 200]
    vectors = embed(Source(model="pre"), saved("llama"), texts)
    assert vectors.shape == (len(texts), WIDTH)
    assert_allclose(np.linalg.norm(vectors, axis=1), 1, atol=1e-5)
    assert_allclose(vectors[[0, 5]], embed(Source(model="pre"), saved("llama"), TEXTS[:1])[[0, 0]], atol=1e-5)


def test_a_vector_is_added_and_the_new_text_is_read_without_it(saved, pair_in):
    pair = pair_in(saved("llama"), generation=SAMPLED)
    vectors = np.random.default_rng(0).normal(size=(len(TEXTS), WIDTH))
    edits = [None, Edit(vectors, onward=True), Edit(vectors, onward=False)]
    none, onward, once = under_edits(pair, TEXTS, encoded(pair), edits)
    unedited = capture(pair)
    assert_array_equal(none["tokens"], unedited["tokens_post"])
    assert_allclose(none["read"], unedited["answer_post"], atol=1e-4)
    assert (onward["tokens"] != none["tokens"]).any() and (onward["tokens"] != once["tokens"]).any()
    assert_allclose(onward["added"], vectors, atol=1e-4)
    assert_allclose(once["added"], vectors, atol=1e-4)


@pytest.mark.parametrize(("batch_size", "largest"), [(2, 5), (5, 9), (100, 18)])
def test_edits_run_together_give_what_each_gives_alone(saved, pair_in, batch_size, largest):
    """The four prompts have 4, 5, 4 and 5 rows."""
    pair, batches = pair_in(saved("gemma2"), generation=SAMPLED, batch_size=batch_size), []
    prompts, model = encoded(pair), pair.checkpoints["post"]
    a, b, c = 3 * np.random.default_rng(0).normal(size=(3, len(TEXTS), WIDTH))
    b[[0, 2]] = 0
    edits = [Edit(a, True), Edit(c, False), None, Edit(b, True), Edit(0 * a, True), Edit(c, True)]
    with model.model.base_model.register_forward_hook(lambda *seen: batches.append(len(seen[2][0]))):
        together = under_edits(pair, TEXTS, prompts, edits)
    assert max(batches) == 2 * largest
    prefix = model.prefill(prompts)
    for edit, arrays in zip(edits, together, strict=True):
        trace = pair.generate(model, prefix, TEXTS, edit and edit.of_rows(pair.rows(prefix)))
        assert_array_equal(arrays["tokens"].reshape(-1, 6), pair.padded(trace.answers))
        replayed = model.replay(prefix, pair.rows(prefix), trace.answers)
        assert_allclose(arrays["read"], mean_of_draws(pair.pool(replayed, prefix)[0], 2), atol=1e-4)


@pytest.mark.parametrize(
    ("batch_size", "rows_in_memory"),
    [(64, None), (5, None), (2, None), (64, 27)],
    ids=["one batch", "several", "a batch a prompt", "out of memory"],
)
def test_batch_shape_cannot_pass_for_an_edits_effect(saved, pair_in, batch_size, rows_in_memory):
    pair = pair_in(saved("llama"), generation=SAMPLED, batch_size=batch_size)
    model, prompts = pair.checkpoints["post"].model, encoded(pair)
    model.base_model.layers[2].register_forward_hook(lambda *s: s[2] + len(s[2]) % 7)
    failed = ration(model, lambda: (rows_in_memory or np.inf) * max(map(len, prompts)))
    vectors = np.random.default_rng(0).normal(size=(len(TEXTS), WIDTH))
    too_small = [Edit(1e-20 * vectors, True), Edit(1e-20 * vectors, False)]  # to change a float32 state
    real = Edit(3 * vectors * np.arange(len(TEXTS))[:, None], True)
    none, *same, edited = under_edits(pair, TEXTS, prompts, [None, *too_small, real])
    assert bool(failed) == bool(rows_in_memory)
    for arrays in same:
        for name in none:
            assert_array_equal(arrays[name], none[name])
    assert (edited["tokens"] != none["tokens"]).any()
    assert (under_edits(pair, TEXTS[:1], prompts[:1], [None])[0]["tokens"] != none["tokens"][:1]).any()
