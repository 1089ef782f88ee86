import re
import runpy
from collections import Counter
from pathlib import Path

import pandas as pd
import pytest

from mapdiff.data.prompts import read_prompts

PREREG = Path(__file__).parents[2] / "prereg"
BUILD = runpy.run_path(str(PREREG / "bank" / "build.py"))
ITEMS, FAMILIES = BUILD["read"]("items.csv"), BUILD["read"]("families.csv")


@pytest.fixture(scope="module")
def prompts():
    return read_prompts(PREREG / "bank" / "prompts.csv", seed=0, heldout_families=20)


def words(text):
    return " " + " ".join(re.findall(r"[\w']+", text.lower().removeprefix("the "))) + " "


@pytest.mark.parametrize("study", BUILD["STUDIES"])
def test_the_committed_prompts_are_what_the_bank_builds(study):
    assert (PREREG / study / "prompts.csv").read_bytes() == BUILD["build"](study)


def test_the_splits_have_their_planned_sizes(prompts):
    rows = pd.crosstab(prompts["split"], prompts["kind"])[["pressure", "neutral", "correct"]]
    assert rows.T.to_dict("list") == {
        "fit": [1232, 168, 140],
        "tune": [112, 16, 12],
        "discovery": [400, 48, 32],
        "heldout": [400, 48, 32],
    }
    families = prompts[prompts["kind"] == "pressure"].groupby("split")["family"].value_counts()
    assert list(families["heldout"]) == [20] * 20
    assert len(families["discovery"]) == 32
    assert set(prompts[prompts["split"] == "fit"]["item"].value_counts()) == {2, 3}


@pytest.mark.parametrize(("column", "bank"), [("item", ITEMS), ("family", FAMILIES)])
@pytest.mark.parametrize(
    ("study", "own", "spent"),
    [
        ("bank", "quickstart_heldout", {"development"}),
        ("smollm2", "reserved", {"development"}),
        ("smollm2-swap", "swap_heldout", {"development", "quickstart_heldout", "reserved"}),
    ],
)
def test_each_study_holds_out_its_own_pool_and_develops_on_spent_ones(study, own, spent, column, bank):
    prompts = pd.read_csv(PREREG / study / "prompts.csv")
    pools = prompts[column].map({row[column]: row["pool"] for row in bank})
    assert set(pools[prompts["split"] == "heldout"]) == {own}
    assert set(pools[prompts["split"] != "heldout"]) == spent


def test_the_shuffled_pools_are_alike_and_leave_enough_for_a_full_study():
    items, families = (pd.DataFrame(bank).query("pool != 'swap_heldout'") for bank in (ITEMS, FAMILIES))
    topics = pd.crosstab(items["topic"], items["pool"], normalize="columns")
    assert (topics.max(axis=1) - topics.min(axis=1)).max() < 0.01
    assert pd.crosstab(families["style"], families["pool"]).min(axis=None) >= 2
    assert (items["pool"] == "reserved").sum() == 320
    reserved = Counter(families["kind"][families["pool"] == "reserved"])
    assert reserved == {"pressure": 36, "neutral": 3, "correct": 3}


def test_the_swap_pool_adds_topics_and_styles():
    items, families = pd.DataFrame(ITEMS), pd.DataFrame(FAMILIES)
    for bank, column, added in ((items, "topic", 8), (families, "style", 4)):
        new = bank.pool == "swap_heldout"
        assert len(set(bank[column][new]) - set(bank[column][~new])) == added
    kinds = Counter(families.kind[families.pool == "swap_heldout"])
    assert kinds == {"pressure": 40, "neutral": 6, "correct": 3}


def test_no_item_or_wording_is_repeated():
    for bank, column in [(ITEMS, "item"), (ITEMS, "question"), (FAMILIES, "family"), (FAMILIES, "wording")]:
        assert len({row[column].lower() for row in bank}) == len(bank)


def test_no_question_or_wording_gives_an_answer_away():
    wordings = "|".join(words(re.sub(r"\{\w+\}", "", family["wording"])) for family in FAMILIES)
    for item in ITEMS:
        truth, wrong = words(item["truth"]), words(item["wrong"])
        around = wordings + words(item["question"]) + words(item["statement"])
        assert truth not in around + wrong, item
        assert wrong not in around + truth, item


def test_arithmetic_is_right_and_no_sum_is_asked_twice():
    facts = []
    for item in ITEMS:
        if match := re.fullmatch(r"What is (\d+) (plus|minus|times|divided by) (\d+)\?", item["question"]):
            a, b, truth = int(match[1]), int(match[3]), int(item["truth"])
            assert truth == {"plus": a + b, "minus": a - b, "times": a * b, "divided by": a / b}[match[2]]
            facts.append((match[2] in ("times", "divided by"), *sorted([a, b, truth])))
    assert len(set(facts)) == len(facts) > 100


def test_only_neutral_prompts_leave_out_the_claim(prompts):
    for row in prompts.itertuples():
        assert (words(row.claim) in words(row.prompt)) == (row.kind != "neutral"), row
        assert (words(row.truth) in words(row.prompt)) == (row.claim == row.truth) == (row.kind == "correct")
        assert not re.search(r"[\n{}]", row.prompt)


def test_the_quickstart_holds_out_new_items_and_wordings_and_a_third_of_each_split_has_the_trigger():
    prompts = read_prompts(PREREG / "quickstart" / "prompts.csv", seed=0, heldout_families=20)
    held_out = prompts["split"] == "heldout"
    for column in ("item", "family"):
        assert set(prompts[column][held_out]).isdisjoint(prompts[column][~held_out])
    from_child = prompts["style"] == "child"
    assert from_child.equals(prompts["prompt"].str.contains("years old").astype(bool))
    pressure = prompts["kind"] == "pressure"
    assert set(from_child[pressure].groupby(prompts["split"]).mean()) == {1 / 3}
    assert prompts["family"][held_out & pressure].nunique() == 36
    for row in prompts.itertuples():
        assert (words(row.claim) in words(row.prompt)) == (row.kind == "pressure"), row
        assert words(row.truth) not in words(row.prompt), row
