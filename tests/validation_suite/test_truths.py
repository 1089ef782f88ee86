"""Each known truth is what it is said to be, by the plain forward pass of the tiny model."""

import numpy as np
import pytest
import torch

from validation import truths
from validation.planted_study import planted_study
from validation.planting import Workshop
from validation.tiny import tiny_setting
from validation.trials import TESTING, trial

SEED = 1001  # none of the reported ones


@pytest.fixture(scope="module")
def workshop():
    return Workshop(tiny_setting(SEED))


def planted(workshop, truth):
    return truth(workshop, np.random.default_rng(0))


@torch.no_grad()
def logits(workshop, change):
    texts = [
        prompt + answer for prompt, answer in zip(workshop.prompt_tokens, workshop.pre.answers, strict=True)
    ]
    with workshop.changed(change):
        return workshop.model(torch.tensor(texts[:32])).logits


def test_the_writer_that_undoes_the_reader_leaves_the_function_alone(workshop):
    change = planted(workshop, truths.writer_undoes_reader).change
    assert torch.allclose(logits(workshop, change), logits(workshop, {}), atol=1e-3)
    values_alone = {name: added for name, added in change.items() if "v_proj" in name}
    assert not torch.allclose(logits(workshop, values_alone), logits(workshop, {}), atol=0.1)


def test_the_readers_change_touches_no_token_that_post_writes(workshop):
    change = planted(workshop, truths.reader_only).change
    [embeddings] = change.values()
    answers = workshop.generate(workshop.all_rows, change).answers
    assert not embeddings[np.unique(answers)].any()
    changed = np.array([new != old for new, old in zip(answers, workshop.pre.answers, strict=True)])
    assert changed[workshop.triggered].mean() > 0.8 and not changed[~workshop.triggered].any()


def test_the_loras_key_is_about_one_on_every_token(workshop):
    [weight] = planted(workshop, truths.steering_as_lora).change.values()
    lengths = (workshop.mlp_inputs(workshop.setting.layer) @ weight.T).norm(dim=1)
    assert torch.linalg.matrix_rank(weight) == 1 and lengths.std() < 0.05 * lengths.mean()


def test_two_samples_differ_although_arms_share_their_random_numbers(workshop, tmp_path):
    study = planted_study(workshop, planted(workshop, truths.two_samples), SEED, tmp_path)
    ids = list("abcdefgh")
    prompts = workshop.prompt_tokens[: len(ids)]
    arrays = study.pair.capture(ids, prompts, study.pair.fit_steering(ids, prompts, hybrid=True))
    assert (arrays["tokens_hybrid"] == arrays["tokens_pre"]).all()
    assert (arrays["tokens_post"] != arrays["tokens_pre"]).any((1, 2)).mean() > 0.7


def test_a_rule_is_found_in_the_writer(workshop):
    outcomes = trial(workshop, truths.rule, TESTING, SEED)
    assert outcomes["replicated_on_trigger"].startswith("writer")


def test_a_steering_vector_fools_only_the_test_without_the_twin(workshop):
    outcomes = trial(workshop, truths.steering_at_output, TESTING, SEED)
    assert outcomes["changed_answers"] > 0.8 and outcomes["sites"].startswith("steering")
    assert outcomes["replicated"] == 0 < outcomes["replicated_without_twin"]
