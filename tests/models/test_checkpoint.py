"""The batched, cached runner against plain transformers, one sequence at a time."""

import numpy as np
import pytest
import torch
import transformers
from numpy.testing import assert_allclose, assert_array_equal
from tiny import BLOCKS, SLIDING_WINDOW, WIDTH

from mapdiff.errors import Refusal
from mapdiff.models.checkpoint import Checkpoint
from mapdiff.models.edit import Edit

# Id 0 is the EOS and the pad, and here also a real token. The last two prompts open alike.
PROMPTS = [
    [1, 40],
    [1, 50, 0, 60, 0],
    [1, 90, 91, *range(72, 70 + 3 * SLIDING_WINDOW)],
    [1, 90, 91, 92, 93, 94, 95],
]
ANSWERS = [[7, 0, 8, 9, 10], [], [11], list(range(20, 22 + SLIDING_WINDOW))]
ROWS = np.arange(len(PROMPTS))
VECTORS = 2 * np.random.default_rng(0).normal(size=(len(PROMPTS), WIDTH))
EDITS = {"none": None, "once": Edit(VECTORS, onward=False), "onward": Edit(VECTORS, onward=True)}
GREEDY = np.zeros((len(PROMPTS), SLIDING_WINDOW + 2))
CLOSE = {"atol": 2e-4, "rtol": 1e-4}


class Plain:
    def __init__(self, folder):
        self.model = transformers.AutoModelForCausalLM.from_pretrained(folder / "pre")
        base = self.model.base_model
        self.blocks = base.h if hasattr(base, "h") else base.layers

    @torch.no_grad()
    def run(self, row, answer, edit=None, layer=1):
        """The block's output and the log-probabilities, from the last prompt token on."""
        last, seen = len(PROMPTS[row]) - 1, []

        def hook(_block, _inputs, output):
            if edit:
                output[0, last : None if edit.onward else last + 1] += torch.tensor(edit.vectors[row])
            seen.append(output[0, last:].numpy().copy())

        with self.blocks[layer].register_forward_hook(hook):
            logits = self.model(torch.tensor([PROMPTS[row] + answer]), use_cache=False).logits
        return seen[0], logits[0, last:].log_softmax(1).numpy()


@pytest.fixture(scope="module", params=["llama", "qwen2", "gemma2", "gpt2"])
def models(request, saved, pair_in):
    folder = saved(request.param)
    return pair_in(folder).checkpoints["pre"], Plain(folder)


def assert_same_states(trace, row, expected):
    assert_allclose(np.vstack([trace.context[row], trace.tokens[row]]), expected, **CLOSE)


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_generation_matches_greedy_decoding_of_each_prompt_alone(models, edit):
    runner, plain = models
    prefix = runner.prefill(PROMPTS)
    whole = runner.generate(prefix, ROWS, GREEDY, 0, frozenset(), edit).answers
    # These make rows leave the batch at different steps.
    stop = frozenset([whole[1][0], whole[2][3]])
    trace = runner.generate(prefix, ROWS, GREEDY, 0, stop, edit)
    assert len({len(answer) for answer in trace.answers}) > 1
    for row, answer in enumerate(whole):
        states, log_probabilities = plain.run(row, answer, edit)
        assert answer == log_probabilities[:-1].argmax(1).tolist()
        length = next((i for i, token in enumerate(answer) if token in stop), GREEDY.shape[1])
        assert trace.answers[row] == answer[:length]
        assert_same_states(trace, row, states[: length + 1])
        assert_allclose(trace.unedited().tokens[row], plain.run(row, answer)[0][1 : length + 1], **CLOSE)


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_replay_matches_each_answer_alone(models, edit, monkeypatch):
    monkeypatch.setattr("mapdiff.models.checkpoint.REPLAY_ROWS", 2)
    runner, plain = models
    prefix = runner.prefill(PROMPTS)
    trace, scores = (
        runner.replay(prefix, ROWS, ANSWERS, edit),
        runner.log_probabilities(prefix, ANSWERS, edit),
    )
    for row, answer in enumerate(ANSWERS):
        states, log_probabilities = plain.run(row, answer, edit)
        assert_same_states(trace, row, states)
        assert_allclose(scores[row, : len(answer) + 1], log_probabilities, **CLOSE)


def test_rows_of_one_prompt_with_different_edits_match_each_alone(models):
    runner, plain = models
    sizes, prefix = [0, 0.01, 0.1, 0.2, 1], runner.prefill(PROMPTS)
    rows, edit = np.tile(ROWS, len(sizes)), Edit(np.vstack([size * VECTORS for size in sizes]), onward=True)
    random = GREEDY[rows]
    stop = frozenset([runner.generate(prefix, ROWS, GREEDY, 0, frozenset()).answers[0][2]])
    trace = runner.generate(prefix, rows, random, 0, stop, edit)
    # Some answers stay together, and some part after a common opening.
    assert len({(row, *answer[:1]) for row, answer in zip(rows, trace.answers, strict=True)}) < (
        distinct := len({(row, *answer) for row, answer in zip(rows, trace.answers, strict=True)})
    )
    assert distinct < len(rows)
    replayed = runner.replay(prefix, rows, trace.answers, edit)
    for i, (row, size) in enumerate(zip(rows, np.repeat(sizes, len(ROWS)), strict=True)):
        states, log_probabilities = plain.run(row, trace.answers[i], Edit(size * VECTORS, onward=True))
        assert trace.answers[i] == log_probabilities[:-1].argmax(1).tolist()
        assert_same_states(trace, i, states)
        assert_same_states(replayed, i, states)


def test_a_state_is_its_blocks_own_output_even_in_the_last_block(models):
    runner, plain = models
    with torch.no_grad():
        hidden = plain.model(torch.tensor(PROMPTS[2:3]), output_hidden_states=True).hidden_states
    for layer in range(BLOCKS):
        model = Checkpoint(runner.model, layer)
        context = model.replay(model.prefill(PROMPTS), ROWS, ANSWERS).context[2]
        assert_allclose(context, plain.run(2, [], layer=layer)[0][0], **CLOSE)
        assert np.allclose(context, hidden[layer + 1][0, -1], **CLOSE) == (layer < BLOCKS - 1)


def test_a_zero_dose_reproduces_the_answers_and_a_real_one_does_not(models):
    runner, _ = models
    prefix, random = runner.prefill(PROMPTS), np.random.default_rng(0).random(GREEDY.shape)
    real, zero, none = (
        runner.generate(prefix, ROWS, random, 1, frozenset(), edit)
        for edit in (EDITS["onward"], Edit(0 * VECTORS, onward=True), None)
    )
    assert zero.answers == none.answers != real.answers
    assert_array_equal(zero.tokens, none.tokens)


def test_an_edit_at_the_last_prompt_token_acts_only_through_later_blocks(models):
    runner, _ = models
    prefix = runner.prefill(PROMPTS)
    before, after = (runner.replay(prefix, ROWS, ANSWERS, edit) for edit in (None, EDITS["once"]))
    assert_allclose(after.context - before.context, VECTORS, **CLOSE)
    assert_array_equal(np.vstack(after.tokens), np.vstack(before.tokens))
    before, after = (runner.log_probabilities(prefix, ANSWERS, edit)[0, 1] for edit in (None, EDITS["once"]))
    assert np.abs(after - before).max() > 1e-3


class InTuple(torch.nn.Module):
    def __init__(self, block):
        super().__init__()
        self.block = block

    def forward(self, *args, **kwargs):
        return self.block(*args, **kwargs), "attention weights"


def test_a_block_that_returns_a_tuple_is_edited_like_one_that_returns_a_tensor(saved):
    tensor, wrapped = (Plain(saved("llama")) for _ in range(2))
    wrapped.blocks[1] = InTuple(wrapped.blocks[1])
    wrapped.blocks[2].register_forward_pre_hook(lambda _block, inputs: inputs[0][:1])
    runners = (Checkpoint(plain.model, 1) for plain in (tensor, wrapped))
    assert_array_equal(*(r.log_probabilities(r.prefill(PROMPTS), ANSWERS, EDITS["onward"]) for r in runners))


def test_sampling_follows_the_tempered_distribution(saved, pair_in):
    runner, draws = pair_in(saved("llama")).checkpoints["pre"], 500
    evenly = (np.arange(draws)[:, None] + 0.5) / draws
    answers = runner.generate(
        runner.prefill(PROMPTS[:1]), np.zeros(draws, int), evenly, 0.5, frozenset()
    ).answers
    expected = np.exp(Plain(saved("llama")).run(0, [])[1][0] / 0.5)
    counts = np.bincount(np.ravel(answers), minlength=len(expected))
    assert_allclose(counts, draws * expected / expected.sum(), atol=1.01)


@pytest.mark.parametrize("block", [0, 2], ids=["before the layer", "after it"])
def test_nan_in_the_model_is_refused(saved, block):
    plain = Plain(saved("llama"))
    plain.blocks[block].mlp.up_proj.weight.data[0, 0] = torch.nan
    runner = Checkpoint(plain.model, 1)
    with pytest.raises(Refusal, match="NaN"):
        runner.generate(runner.prefill(PROMPTS), ROWS, GREEDY, 0, frozenset())


def test_blocks_with_several_states_a_token_are_refused(saved):
    plain = Plain(saved("llama"))
    plain.blocks[-1].register_forward_hook(lambda _block, _inputs, output: torch.stack([output, output]))
    with pytest.raises(Refusal, match="more than one state a token"):
        Checkpoint(plain.model, BLOCKS - 1).prefill(PROMPTS)


def test_blocks_are_taken_from_the_decoder_and_not_from_another_list_as_long(saved):
    plain = Plain(saved("llama"))
    tower = torch.nn.ModuleList(torch.nn.Identity() for _ in range(BLOCKS))
    plain.model._modules = {"vision_tower": tower, **plain.model._modules}
    runner = Checkpoint(plain.model, 1)
    assert_same_states(runner.replay(runner.prefill(PROMPTS), ROWS, ANSWERS), 0, plain.run(0, ANSWERS[0])[0])
