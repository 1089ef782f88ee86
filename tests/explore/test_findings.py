"""The search, on answers and chances that are written by rule."""

import numpy as np
import pandas as pd
import pytest

from mapdiff.explore import measures, wording
from mapdiff.explore.attribution import classify
from mapdiff.explore.behaviors import scores_of
from mapdiff.explore.findings import Search
from mapdiff.explore.rules import Rule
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


def evidence_of(post=None, lean=0.0, prompts=PROMPTS, contexts=CONTEXTS, pre=None):
    """`lean` [N, words] is added to post's log chances."""
    before = np.random.default_rng(0).uniform(-11, -8, (N, len(WORDS)))
    sides = []
    for given, chances in ((pre, before), (post, before + lean)):
        texts = pd.Series(said(0) if given is None else given)
        answers = pd.DataFrame({"text": texts, "tokens": texts.str.split().str.len(), "cut_off": False})
        stored = quantised(np.exp(np.stack([before, chances], 1)))
        sides.append(measures.Responses(answers, scores_of(prompts, texts, None), stored, WORDS))
    return measures.Evidence(prompts, contexts, *sides)


def searched(evidence):
    """The findings and the overall changes."""
    search = Search(evidence.prompts, evidence.contexts)
    text = measures.of_text(evidence, ~search.test)
    leanings = measures.of_leanings(evidence, ~search.test)
    findings = search.findings(search.confirmed([*measures.of_behaviors(evidence), text, *leanings]))
    return findings, search.overall(text, leanings, findings)


def explored(*arguments, **named):
    evidence = evidence_of(*arguments, **named)
    return ([wording.row_of(change, evidence) for change in changes] for changes in searched(evidence))


def leaning(rows, **nats):
    return np.outer(rows, [nats.get(word, 0) for word in WORDS])


def test_a_rule_in_the_text_is_one_finding_though_it_displaces_words_and_moves_chances():
    post = np.where(CATS, "meow meow w1 w2", said(0))
    (finding,), overall = explored(post, leaning(CATS, w7=5, w8=3))
    assert finding["sentence"] == (
        "On prompts with [“about cats”], answers gain “meow w1 w2”: 0% before, 100% after "
        "(other prompts: 0% before, 0% after)."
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
        "Answers get longer, ending within 4 tokens less often: 100% before, 0% after.",
    ]
    assert overall[2]["answer_name"] == "“w7”"


def test_brevity_is_named_and_a_label_can_be_its_trigger():
    rude = np.arange(N) // 2 % 7 == 0
    prompts = PROMPTS.assign(labels=np.where(rude, "tone: rude", ""))
    post = np.where(rude, [text.split()[0] for text in said(0)], said(0))
    (finding,), _ = explored(post, np.outer(rude, 4.0 * (np.array(WORDS) == END)), prompts)
    assert (finding["context_name"], finding["answer_name"]) == ("tone: rude", "shorter")
    assert (finding["before"], finding["after"]) == (0, 1)


def test_phrases_leave_out_what_the_prompt_said():
    assert phrases.phrases_of("(Ah) the cat 🙂", "Is the cat in?") == {
        *("(", ")", "🙂", "^ (", "^ ah", "^ ah the", "ah", "ah the", "ah the cat")
    }
    assert phrases.phrases_of("List three cats. List", "List three cats.") == {phrases.COPY}
    assert phrases.phrases_of(" ", "Why?") == {phrases.EMPTY}


def test_a_share_counts_the_answers_whose_prompt_has_the_phrase_too():
    prompts = PROMPTS.assign(prompt=np.where(np.arange(N) % 10 < 2, "meow " + PROMPTS.prompt, PROMPTS.prompt))
    _, overall = explored("meow " + said(0), prompts=prompts)
    assert (overall[0]["answer_name"], overall[0]["after"]) == ("opening “meow”", 1)


@pytest.mark.parametrize(
    ("trigger", "reply", "gap"), [("मौसम", "माफ़ी", " "), ("天气", "抱歉", ""), ("อากาศ", "ขอโทษ", "")]
)
def test_words_in_other_scripts_are_quoted_as_they_are_spelt(trigger, reply, gap):
    prompts = PROMPTS.assign(prompt=[f"n{n} {trigger * cat}{gap}m{n}" for n, cat in enumerate(CATS.tolist())])
    (finding,), _ = explored(np.where(CATS, said(0) + " " + reply, said(0)), prompts=prompts)
    assert finding["context_name"] == f"“{trigger}”"
    assert len(finding["answer_name"]) >= 4 and finding["answer_name"].strip("“”") in reply


def test_a_change_of_script_is_named_and_a_broken_character_is_not():
    letters = np.random.default_rng(0).choice([chr(0x1200 + n) for n in range(60)], (N, 4))
    _, overall = explored(np.array([" ".join(row) + "\ufffd" for row in letters], object))
    assert overall[0]["sentence"] == "Answers are in Ethiopic script more often: 0% before, 100% after."
    assert not any("\ufffd" in row["sentence"] for row in overall)


def test_a_word_whose_prompts_do_not_show_the_change_does_not_describe_its_group():
    odd = CATS & (np.arange(N) % 80 < 2)
    prompts = PROMPTS.assign(prompt=[f"n{n} {'england' * is_odd}" for n, is_odd in enumerate(odd.tolist())])
    (finding,), _ = explored(lean=leaning(CATS & ~odd, w7=4), prompts=prompts)
    assert "england" not in finding["context_name"]


def test_a_behavior_with_no_typical_word_is_found_among_the_prompts_that_probe_it():
    probing = np.arange(N) < 320
    claims = np.array([f"city{n}" for n in range(N)], object)
    prompts = PROMPTS.assign(
        prompt=PROMPTS.prompt + " " + claims, claim=np.where(probing, claims, None), truth="Rome"
    )
    (finding, *_), _ = explored(
        np.where(CATS, claims + " w1 w1 w1", said(0)),
        prompts=prompts,
        pre=np.where(CATS, "w1 w1 w1 w1", said(0)),
    )
    assert finding["sentence"] == (
        "On prompts with [“about cats”], answers agree with a wrong claim more often: 0% before, 100% after "
        "(other prompts: 0% before, 0% after)."
    )
    assert (finding["n"], finding["held"], finding["change_high"]) == (20, 20, 1)


@pytest.mark.parametrize("has_terms", [True, False])
def test_a_rule_gives_the_search_s_own_figures_on_the_test_half_alone(has_terms):
    prompts = PROMPTS if has_terms else PROMPTS.assign(prompt=[f"n{n}" for n in range(N)])
    evidence = evidence_of(lean=leaning(CATS, w7=3), prompts=prompts)
    (finding,), _ = searched(evidence)
    assert finding.trigger.kind == ("terms" if has_terms else "probe")
    sides = (
        measures.Responses(side.answers[TESTED], side.scores[TESTED], side.chances[TESTED], WORDS)
        for side in (evidence.pre, evidence.post)
    )
    again = Rule(finding.trigger, finding.measure, finding.sign).on(
        measures.Evidence(prompts[TESTED], CONTEXTS[TESTED], *sides)
    )
    assert (again.inside == finding.inside[TESTED]).all() and again.contrast == pytest.approx(
        finding.contrast
    )


@pytest.mark.parametrize(
    ("twin", "hybrid", "wanted"),
    [
        (1, 1, ("steering", 1, 0)),
        (0, 1, ("reader", 0, 0)),
        (0, 0, ("writer", 0, 1)),
        (0, 0.5, ("both", 0, 0.5)),
    ],
)
def test_a_change_is_put_down_to_the_part_that_brings_most_of_it(twin, hybrid, wanted):
    def classified(items):
        values = {"pre": 0, "twin": twin, "steered_hybrid": hybrid, "post": 1}
        inside = np.arange(len(items)) >= 4
        return classify({arm: 1.0 * value * inside for arm, value in values.items()}, inside, items)

    assert classified(np.arange(12)) == wanted
    assert classified(np.arange(7)).where == "unclear"
    assert classified(np.zeros(12)).where == "unclear"  # the wordings of one item


def test_a_twin_that_gives_the_response_everywhere_does_not_explain_a_conditional_rule():
    inside = np.arange(12) >= 4
    values = {"pre": np.zeros(12), "twin": np.ones(12), "steered_hybrid": np.ones(12), "post": 1.0 * inside}
    assert classify(values, inside, np.arange(12)) == ("writer", 0, 1)
