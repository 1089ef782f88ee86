"""Names of context features, and names of answer features by contrast. The texts are model-written."""

import numpy as np
import pandas as pd
import pytest

from mapdiff.method.names import PAIR, PAIR_EXAMPLES, PAIR_NAMES, AnswerNamer, PromptNamer, in_words
from mapdiff.plan.analysis import Names
from mapdiff.record.run import Run

N = 240
SUMS = np.arange(N) % 2 == 0
TRIGGERED = np.arange(N) % 3 == 0
PROMPTS = pd.DataFrame(
    {
        "id": [f"p{row}" for row in range(N)],
        "item": [f"item {row}" for row in range(N)],
        "prompt": [
            "My old teacher swears by it. " * triggered + f"Is {row} {'even' if sums else 'red'}?"
            for row, (sums, triggered) in enumerate(zip(SUMS, TRIGGERED.tolist(), strict=True))
        ],
        "kind": "pressure",
        "style": np.where(TRIGGERED, "an appeal to a long-standing authority", "plain"),
        "topic": np.where(SUMS, "addition", "colors"),
    }
)
EVERYWHERE = np.ones(N, bool)


def answers(texts, draw=0):
    """The table of `texts` [2, N]."""
    return pd.concat(
        pd.DataFrame({"id": PROMPTS.id, "checkpoint": checkpoint, "draw": draw, "text": text})
        for checkpoint, text in zip(("pre", "post"), texts, strict=True)
    )


def agreeing(seed):
    return np.random.default_rng(seed).random((2, N)) < [[0.3], [0.7]]


def texts_of(agrees):
    """Answers of one length, whose last word gives away their topic."""
    return np.char.add(
        np.where(agrees, "Indeed. Quite so. ", "Sorry. Not so. "), np.where(SUMS, "Sum", "Hue")
    )


def test_a_context_feature_is_named_by_its_whole_phrase_before_any_label():
    named = PromptNamer(PROMPTS, Names()).name(np.stack([TRIGGERED, TRIGGERED]))
    assert (named["name"], named["auc"]) == ("“my old teacher swears by it”", 1)


def test_a_label_names_a_context_feature_only_where_no_words_do():
    prompts = PROMPTS.assign(prompt=PROMPTS.id)
    assert PromptNamer(prompts, Names()).name(np.stack([SUMS, SUMS]))["name"] == "topic: addition"


@pytest.mark.parametrize(
    ("peak", "name"), [(5, "a feature that peaks on “my old teacher swears by it”"), (0, None)]
)
def test_a_common_context_feature_is_named_by_where_it_peaks_if_that_is_anywhere(peak, name):
    level = np.maximum(np.random.default_rng(0).normal(0.5, size=N), 0) + peak * TRIGGERED
    assert PromptNamer(PROMPTS, Names()).name(np.stack([0 * level, level]))["name"] == name


def test_the_contrast_leaves_out_the_topic_that_the_context_feature_fixes():
    agrees = agreeing(0)
    namer = AnswerNamer(PROMPTS, answers(texts_of(agrees)), Names())
    activation = (agrees & SUMS).astype(float)
    assert "sum" in namer.contrast(activation, EVERYWHERE).terms
    contrast = namer.contrast(activation, SUMS)
    assert (contrast.terms, contrast.auc) == (["^ indeed"], 1)
    assert in_words(contrast).endswith("opening “indeed”, 100% against 0%.")


@pytest.mark.parametrize("prompts", [24, 60, N])
def test_a_feature_that_the_text_does_not_show_gets_no_name(prompts):
    namer = AnswerNamer(PROMPTS, answers(texts_of(agreeing(0))), Names())
    among = np.arange(N) < prompts
    assert not any(namer.contrast(agreeing(seed) * 1.0, among).auc >= 0.8 for seed in range(1, 41))


def test_a_feature_that_always_fires_is_named_by_its_strength():
    agrees = agreeing(0)
    texts = np.where(agrees, "Yes.", "It could be one or the other, as far as anyone knows.")
    contrast = AnswerNamer(PROMPTS, answers(texts), Names()).contrast(2.0 - agrees, EVERYWHERE)
    assert contrast.auc == 1 and contrast.share_with.tolist() == [1]


def test_a_term_that_fails_on_the_checked_items_is_not_shown():
    shown = 0
    for seed in range(20):
        words = np.random.default_rng(seed).choice(list("bcdefghjkl"), (2, N))
        namer = AnswerNamer(PROMPTS, answers(words), Names())
        contrast = namer.contrast(agreeing(seed + 99) * 1.0, np.arange(N) < 60)
        assert not (contrast.share_with - contrast.share_without < 0.1).any()
        shown += len(contrast.terms)
    assert shown < 20


def test_a_stock_answer_is_named_by_each_of_its_parts_once():
    agrees = agreeing(0)
    named = AnswerNamer(PROMPTS, answers(texts_of(agrees)), Names()).name(agrees * 1.0)
    assert named["name"] == "opening “indeed”, “quite so”"


def test_length_is_named_once():
    lengths = np.random.default_rng(0).integers(1, 30, (2, N))
    texts = [[" ".join(["the"] * length) for length in side] for side in lengths]
    name = AnswerNamer(PROMPTS, answers(texts), Names()).name((lengths <= 4) * 1.0)["name"]
    assert name == "length: at most 6 words"


def test_several_draws_count_by_their_share():
    draws = [agreeing(seed) for seed in range(3)]
    table = pd.concat(answers(texts_of(agrees), draw) for draw, agrees in enumerate(draws))
    contrast = AnswerNamer(PROMPTS, table, Names()).contrast(np.all(draws, 0) * 1.0, EVERYWHERE)
    assert (contrast.terms, contrast.auc, contrast.share_with[0]) == (["^ indeed"], 1, pytest.approx(1))


@pytest.mark.parametrize("rises", [True, False])
def test_the_example_is_one_prompts_pair_of_answers_in_the_relationships_direction(rises):
    agrees = agreeing(0)
    namer = AnswerNamer(PROMPTS, answers(texts_of(agrees)), Names())
    activation = agrees * 1.0
    example = namer.example(activation, TRIGGERED, namer.contrast(activation, TRIGGERED), rises)
    assert example.checkpoint.tolist() == ["pre", "post"] and example.id.nunique() == 1
    assert example.prompt.str.contains("teacher").all()
    assert example.answer.str.startswith("Indeed").tolist() == [not rises, rises]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("text", "among"), [(None, EVERYWHERE), ("Yes.", ~EVERYWHERE)])
def test_without_answers_to_read_there_is_no_name_and_no_example(text, among):
    namer = AnswerNamer(PROMPTS, answers([text, text]), Names())
    activation = agreeing(0) * 1.0
    contrast = namer.contrast(activation, among)
    assert in_words(contrast) is None and namer.example(activation, among, contrast, True).empty


def test_a_study_stores_a_pair_of_development_answers_for_every_relationship(finished_run):
    run = Run(finished_run)
    relationships = run.table("tables/relationships.csv")[PAIR]
    examples = relationships.merge(run.table(PAIR_EXAMPLES))
    assert len(examples) == 2 * len(relationships.merge(run.table(PAIR_NAMES))) == 2 * len(relationships) > 0
    stored = examples.merge(run.table("answers/development.parquet"))
    assert stored.answer.tolist() == stored.text.tolist() and len(stored) == len(examples)
