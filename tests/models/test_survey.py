"""The survey against plain transformers, on each prompt alone."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

from mapdiff.models.pair import unpadded
from mapdiff.stats.leanings import END, STEP, log_chances

TEXTS = ["a cat", "the other one is a long way in", "an ant"]


@pytest.mark.parametrize(("architecture", "plain"), [("llama", False), ("gemma2", False), ("gpt2", True)])
@torch.no_grad()
def test_states_and_chances_are_those_of_transformers(saved, pair_in, architecture, plain):
    pair = replace(pair_in(saved(architecture)), plain=plain)
    tokenizer = pair.prompter.tokenizer
    prompts = [tokenizer(text)["input_ids"] for text in TEXTS]
    arrays = pair.surveying((0, 1)).capture(TEXTS, prompts)
    assert (arrays["tokens_pre"] != arrays["tokens_post"]).any()
    spellings = {"a": tokenizer.convert_tokens_to_ids(["a", "A", "Ġa"]), END: [0]}
    for checkpoint, on_pre_text in {"pre": "answer_pre", "post": "answer_post_on_pre_text"}.items():
        model = transformers.AutoModelForCausalLM.from_pretrained(saved(architecture) / checkpoint)
        chances = log_chances(arrays[f"chances_{checkpoint}"])
        for row, prompt in enumerate(prompts):
            text = prompt + unpadded(arrays["tokens_pre"][row, 0])
            wanted = model(torch.tensor([text]), output_hidden_states=True)
            states = torch.cat(wanted.hidden_states[1:3], dim=2)[0]
            last = len(prompt) - 1
            np.testing.assert_allclose(arrays[f"context_{checkpoint}"][row], states[last], atol=2e-3)
            np.testing.assert_allclose(arrays[on_pre_text][row], states[last + 1 :].mean(0), atol=2e-3)
            for word, tokens in spellings.items():
                by_position = wanted.logits[0, last:].softmax(1)[:, tokens].sum(1)
                expected = np.log([by_position[0], by_position.sum()]).clip(max=0)
                column = pair.prompter.words.names.index(word)
                np.testing.assert_allclose(chances[row, :, column], expected, atol=0.51 * STEP)


def test_a_survey_captures_what_a_study_does_at_its_layer(saved, pair_in):
    pair = pair_in(saved("llama"), template="plain", generation={"stop_at_newline": True})
    prompts = [pair.prompter.tokenizer(text)["input_ids"] for text in TEXTS]
    studied = pair.capture(TEXTS, prompts)
    surveyed = pair.surveying((pair.settings.layer,)).capture(TEXTS, prompts)
    assert studied.keys() ^ surveyed.keys() == {"answer_pre_on_post_text", "chances_pre", "chances_post"}
    for name in studied.keys() & surveyed.keys():
        np.testing.assert_allclose(surveyed[name], studied[name], atol=1e-4, err_msg=name)


@pytest.mark.parametrize("plain", [False, True])
def test_a_hybrid_replays_its_own_answer_to_the_same_states(saved, pair_in, plain):
    pair = pair_in(saved("llama"))
    pair = replace(pair, plain=plain)
    hybrid = pair.hybrid("pre", "post")
    prefix = hybrid.prefill([pair.prompter.tokenizer(text)["input_ids"] for text in TEXTS])
    trace = hybrid.generate(prefix, np.arange(3), np.zeros((3, 5)), 0, frozenset())
    np.testing.assert_allclose(
        hybrid.replay(prefix, np.arange(3), trace.answers).tokens, trace.tokens, atol=2e-3
    )
    assert hybrid.log_probabilities(prefix, trace.answers).argmax(2)[:, :5].tolist() == trace.answers
