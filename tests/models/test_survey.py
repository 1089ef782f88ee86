"""The survey against plain transformers, on each prompt alone."""

import numpy as np
import pytest
import torch
import transformers

from mapdiff.maths.leanings import END, STEP, log_chances
from mapdiff.models.survey import PlainSurvey, Survey, Words

TEXTS = ["a cat", "the other one is a long way in", "an ant"]


@pytest.mark.parametrize(
    ("architecture", "kind"), [("llama", Survey), ("gemma2", Survey), ("gpt2", PlainSurvey)]
)
@torch.no_grad()
def test_states_and_chances_are_those_of_transformers(saved, pair_in, architecture, kind):
    pair = pair_in(saved(architecture))
    tokenizer, survey = pair.prompter.tokenizer, kind(pair.checkpoints["pre"].model, [0, 1])
    prompts, words = [tokenizer(text)["input_ids"] for text in TEXTS], Words(tokenizer, frozenset([0]))
    prefix, rows = survey.prefill(prompts), np.arange(3)
    generated = survey.generate(prefix, rows, np.zeros((3, 5)), 0, frozenset([0]))
    model = transformers.AutoModelForCausalLM.from_pretrained(saved(architecture) / "pre")
    spellings = {"a": tokenizer.convert_tokens_to_ids(["a", "A", "Ġa"]), END: [0]}
    for trace in (generated, survey.replay(prefix, rows, generated.answers)):
        (contexts, answers), chances = (
            survey.states(trace, [0] * 3, 10),
            log_chances(survey.chances(trace, [0] * 3, words)),
        )
        for row, (prompt, answer) in enumerate(zip(prompts, trace.answers, strict=True)):
            wanted = model(torch.tensor([prompt + answer]), output_hidden_states=True)
            states, last = torch.cat(wanted.hidden_states[1:3]), len(prompt) - 1
            np.testing.assert_allclose(contexts[row], states[:, last], atol=2e-3)
            np.testing.assert_allclose(answers[row], states[:, last + 1 :].mean(1), atol=2e-3)
            for word, tokens in spellings.items():
                each = wanted.logits[0, last:].softmax(1)[:, tokens].sum(1)
                expected = np.log([each[0], each.sum()]).clip(max=0)
                np.testing.assert_allclose(
                    chances[row, :, words.names.index(word)], expected, atol=0.51 * STEP
                )


@pytest.mark.parametrize("plain", [False, True])
def test_a_hybrid_replays_its_own_answer_to_the_same_states(saved, pair_in, plain):
    pair = pair_in(saved("llama"))
    pair = type(pair)(pair.settings, pair.generation, 0, pair.base, plain=plain)
    hybrid = pair.hybrid("pre", "post")
    prefix = hybrid.prefill([pair.prompter.tokenizer(text)["input_ids"] for text in TEXTS])
    own = hybrid.generate(prefix, np.arange(3), np.zeros((3, 5)), 0, frozenset())
    np.testing.assert_allclose(hybrid.replay(prefix, np.arange(3), own.answers).tokens, own.tokens, atol=2e-3)
    assert hybrid.log_probabilities(prefix, own.answers).argmax(2)[:, :5].tolist() == own.answers


def test_without_a_template_an_answer_is_its_first_line_of_text(saved, pair_in):
    plain, chat = (pair_in(saved("llama"), template=name).prompter for name in ("plain", "chat"))
    answer = plain.tokenizer.encode("\n\nYes.\nUser: no", add_special_tokens=False)
    assert plain.text(plain.own_turn(answer)) == "Yes." and chat.own_turn(answer) == answer
