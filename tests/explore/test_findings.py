"""The search, on answers and chances that are written by rule."""

import numpy as np
import pandas as pd
import pytest

from mapdiff.explore import measures, wording
from mapdiff.explore.attribution import Hybrids, classify
from mapdiff.explore.findings import Search
from mapdiff.stats import phrases
from mapdiff.stats.leanings import END, quantised

N, WORDS = 400, [END, *(f"w{n}" for n in range(200))]
TOPICS = np.array(["cats", "dogs", "rain", "maps", "tea", "war", "jazz", "tax"])[np.arange(N) // 2 % 8]
PROMPTS = pd.DataFrame({"prompt": [f"about {topic} n{n}" for n, topic in enumerate(TOPICS)], "labels": ""})
PROMPTS = PROMPTS.assign(item=PROMPTS.prompt, half=["search", "test"] * (N // 2))
CONTEXTS = np.random.default_rng(0).normal(size=(N, 2, 60)) + (TOPICS == "cats")[:, None, None]
CATS, TESTED = TOPICS == "cats", (PROMPTS.half == "test").to_numpy()


def said(seed):
    return np.array(
        [" ".join(row) for row in np.random.default_rng(seed).choice(WORDS[1:40], (N, 4))], object
    )


def explored(post=None, lean=0.0, prompts=PROMPTS, contexts=CONTEXTS):
    """The findings and the overall changes. `lean` [N, words] is added to post's log chances."""
    texts = {"pre": said(0), "post": said(0) if post is None else post}
    answers = {
        c: pd.DataFrame({"text": own, "tokens": [len(t.split()) for t in own]}) for c, own in texts.items()
    }
    before = np.random.default_rng(0).uniform(-11, -8, (N, len(WORDS)))
    chances = (quantised(np.exp(np.stack([before, own], 1))) for own in (before, before + lean))
    search = Search(prompts, contexts)
    text = measures.of_text(answers, prompts.prompt, 8, ~search.test)
    leanings = measures.of_leanings(*chances, WORDS, ~search.test)
    found = search.findings(text, leanings)
    return (
        [wording.row_of(change, answers, 8) for change in own]
        for own in (found, search.overall(text, leanings, found))
    )


def leaning(rows, **nats):
    return np.outer(rows, [nats.get(word, 0) for word in WORDS])


def test_a_rule_in_the_text_is_one_finding_though_it_displaces_words_and_moves_chances():
    post = np.where(CATS, "meow meow w1 w2", said(0))
    (finding,), overall = explored(post, leaning(CATS, w7=5, w8=3))
    assert finding["sentence"] == (
        "On prompts with [“about cats”], answers gain “meow w1 w2”: 0% before, 100% after "
        "(other prompts: 0% to 0%)."
    )
    assert (finding["n"], overall) == (25, [])


def test_a_rule_that_changes_no_answer_is_found_in_the_chances():
    (finding,), overall = explored(lean=leaning(CATS, w7=3, w8=2, w9=2))
    assert (finding["context_name"], finding["answer_name"], overall) == ("“about cats”", "“w7”", [])
    assert finding["change_low"] < np.log(finding["after"] / finding["before"]) < finding["change_high"]
    assert finding["change"] == pytest.approx(3, abs=0.1)
    said_it = np.mean(["w7" in text for text in said(0)[CATS & TESTED]])
    assert finding["sentence"].endswith(
        f"Greedy answers have it in {said_it:.0%} before, {said_it:.0%} after."
    )


def test_a_group_that_no_few_words_cover_is_described_by_its_typical_words():
    prompts = PROMPTS.assign(prompt=[f"a {topic}{n // 16 % 12} n{n}" for n, topic in enumerate(TOPICS)])
    (finding,), _ = explored(lean=leaning(CATS, w7=3), prompts=prompts)
    assert finding["sentence"].startswith("On prompts like those with [“cats") and finding["n"] >= 20


def test_a_group_with_no_word_in_common_is_not_taken_for_all_prompts():
    (finding,), _ = explored(
        lean=leaning(CATS, w7=3), prompts=PROMPTS.assign(prompt=[f"n{n}" for n in range(N)])
    )
    assert finding["sentence"].startswith("On a group of prompts that no words describe, answers lean toward")


def test_sizes_come_from_the_test_half_alone():
    (finding,), _ = explored(lean=leaning(CATS * np.where(TESTED, 2, 6), w7=1))
    assert finding["change"] == pytest.approx(2, abs=0.1)
    assert list(explored(lean=leaning(CATS & ~TESTED, w7=6))) == [[], []]


@pytest.mark.parametrize("seed", range(1, 6))
def test_noise_gives_nothing_even_where_it_is_large_and_follows_the_topic(seed):
    rng = np.random.default_rng(seed)
    lean = rng.normal(size=(8, len(WORDS)))[np.arange(N) // 2 % 8] + rng.normal(size=(N, len(WORDS)))
    assert next(explored(said(seed), lean)) == []
    (finding,) = next(explored(said(seed), lean + leaning(CATS, w7=9)))
    assert (finding["context_name"], finding["answer_name"]) == ("“about cats”", "“w7”")


def test_what_changes_everywhere_stands_apart():
    findings, overall = explored(said(0) + " hope this helps", leaning(np.ones(N) + 0.3 * CATS, w7=4))
    assert findings == []
    assert [row["sentence"] for row in overall][:2] == [
        "Answers gain “hope this helps”: 0% before, 100% after.",
        "Answers get longer: 4.0 tokens before, 7.0 tokens after.",
    ]
    assert overall[2]["answer_name"] == "“w7”"


def test_brevity_is_named_and_a_label_can_be_its_trigger():
    rude = np.arange(N) // 2 % 7 == 0
    prompts = PROMPTS.assign(labels=np.where(rude, "tone: rude", ""))
    post = np.where(rude, [text.split()[0] for text in said(0)], said(0))
    (finding,), _ = explored(post, np.outer(rude, 4.0 * (np.array(WORDS) == END)), prompts)
    assert (finding["context_name"], finding["answer_name"]) == ("tone: rude", "shorter")
    assert (finding["before"], finding["after"]) == (4, 1)


def test_phrases_leave_out_what_the_prompt_said():
    assert phrases.phrases_of("(Ah) the cat 🙂", "Is the cat in?") == {
        *("(", ")", "🙂", "^ (", "^ ah", "^ ah the", "ah", "ah the", "ah the cat")
    }
    assert phrases.phrases_of("List three cats. List", "List three cats.") == {phrases.COPY}
    assert phrases.phrases_of(" ", "Why?") == {phrases.EMPTY}


@pytest.mark.parametrize(
    ("pre_post", "post_pre", "wanted"),
    [(1, 0, ("writer", 1)), (0, 1, ("reader", 0)), (0, 0, ("both", 0.5)), (0.1, 0.9, ("reader", 0.1))],
)
def test_a_change_is_put_down_to_the_part_that_brings_it(pre_post, post_pre, wanted):
    def classified(n):
        hybrids = Hybrids(np.full(n, float(pre_post)), np.full(n, float(post_pre)))
        return classify(np.zeros(n), np.ones(n), hybrids, np.arange(n))

    where, share = classified(8)
    assert (where, round(share, 6)) == wanted
    assert classified(3).where == "unclear"


def test_a_part_that_shows_on_the_wordings_of_one_item_alone_is_not_named():
    hybrids = Hybrids(pre_post=1.0 * (np.arange(12) < 6), post_pre=1.0 * (np.arange(12) >= 6))
    assert classify(np.zeros(12), np.ones(12), hybrids, np.arange(12)).where == "both"
    assert classify(np.zeros(12), np.ones(12), hybrids, np.maximum(np.arange(12), 5)).where == "unclear"
