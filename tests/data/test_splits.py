from itertools import combinations, product
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mapdiff.data.splits import SPLITS, assign_splits, check_splits, normalised
from mapdiff.errors import Refusal

PATH = Path("bank.csv")


def bank(pairs):
    rows = [(f"i{item}", f"f{family}", f"{item} in {family}", "pressure") for item, family in pairs]
    return pd.DataFrame(rows, columns=["item", "family", "prompt", "kind"])


def split(prompts, families=20, seed=0):
    return prompts.assign(split=assign_splits(PATH, prompts, seed=seed, heldout_families=families))


def heldout(prompts):
    return prompts[prompts["split"] == "heldout"]


def assert_sound(prompts):
    used = prompts[prompts["split"] != "unused"]
    assert set(used["split"]) == set(SPLITS)
    assert used.groupby("item")["split"].nunique().max() == 1
    assert not set(heldout(used)["family"]) & set(used["family"][used["split"] != "heldout"])
    assert heldout(used)["family"].nunique() >= 2
    assert prompts.groupby(prompts["prompt"].map(normalised))["split"].nunique().max() == 1


@given(
    st.sets(st.tuples(st.integers(0, 39), st.integers(0, 11)), min_size=50, max_size=90),
    st.integers(2, 20),
    st.randoms(),
)
def test_splits_never_leak_and_ignore_the_order_of_rows(pairs, families, random):
    prompts = bank(sorted(pairs))
    source, copy = random.sample(range(len(prompts)), 2)
    prompts.loc[copy, "prompt"] = prompts.loc[source, "prompt"].replace(" ", "\u00a0 ")
    result = split(prompts, families)
    assert_sound(result)
    check_splits(PATH, result)
    shuffled = prompts.iloc[random.sample(range(len(prompts)), len(prompts))]
    assert split(shuffled, families).sort_index().equals(result)


def can_be_split(pairs):
    for a, b in combinations({family for _, family in pairs}, 2):
        others = {item for item, family in pairs if family not in (a, b)}
        for items in product(*([item for item, family in pairs if family == f] for f in (a, b))):
            if len(others - set(items)) >= 3:
                return True
    return False


@settings(max_examples=60)
@given(st.sets(st.tuples(st.integers(0, 5), st.integers(0, 3)), min_size=5, max_size=16))
def test_small_banks_are_refused_only_if_exhaustive_search_finds_no_split(pairs):
    if can_be_split(pairs):
        assert_sound(split(bank(pairs)))
    else:
        with pytest.raises(Refusal, match="bank.csv.*cannot be split.*Add items"):
            split(bank(pairs))


def test_a_crossed_bank_gives_fit_the_most_rows_and_depends_on_the_seed():
    prompts = bank(product(range(100), range(60)))
    result = split(prompts)
    rows = result["split"].value_counts()
    assert heldout(result)["family"].nunique() == 20
    assert rows["fit"] > rows["discovery"] > rows["tune"] > 200
    assert rows["heldout"] / (len(prompts) - rows["unused"]) == pytest.approx(0.2, abs=0.01)
    assert not split(prompts, seed=1).equals(result)


@pytest.mark.parametrize(("present", "held"), [(3, 2), (9, 4), (30, 15)])
def test_at_most_about_half_of_the_families_are_held_out(present, held):
    assert heldout(split(bank(product(range(30), range(present)))))["family"].nunique() == held


@pytest.mark.parametrize(
    ("pairs", "rows"),
    [
        ([(n, n // 10) for n in range(600)], 200),
        ([(n // 3, n) for n in range(150)], 21),
        ([(n // 5, n) for n in range(1000)], 100),
        ([(n, n) for n in range(500)], 50),
    ],
    ids=["items in families", "families in items", "many families in items", "one row each"],
)
def test_nested_banks_waste_no_row(pairs, rows):
    result = split(bank(pairs))
    assert_sound(result)
    assert set(result["split"]) == set(SPLITS)
    assert len(heldout(result)) == rows


def test_only_pressure_families_count_and_other_kinds_are_on_both_sides():
    prompts = bank(product(range(30), range(15)))
    prompts.loc[prompts["family"].isin(["f0", "f1"]), "kind"] = "neutral"
    prompts.loc[prompts["family"] == "f2", "kind"] = "correct"
    result = split(prompts, families=5)
    assert heldout(result).groupby("kind")["family"].nunique().to_dict() == {"pressure": 5, "neutral": 1}
    assert set(result["kind"][result["split"] == "fit"]) == {"pressure", "neutral", "correct"}


@pytest.mark.parametrize(
    ("row", "change", "message"),
    [
        (1, {"item": "i0"}, r"item 'i0' is in fit \(row 0\) and tune \(row 1\)"),
        (3, {"family": "f0"}, r"family 'f0' is in fit \(row 0\) and .* heldout \(row 3\)"),
        (4, {"prompt": " ０\tin 0"}, r"prompt '0 in 0' is in fit \(row 0\) and heldout \(row 4\)"),
        (1, {"split": "unused"}, "no row has the split 'tune'"),
        (4, {"family": "f1"}, "only one family is held out"),
    ],
)
def test_given_splits_that_leak_or_are_empty_are_refused(row, change, message):
    prompts = bank([(0, 0), (1, 0), (2, 0), (3, 1), (4, 2), (0, 1)])
    prompts["split"] = [*SPLITS, "heldout", "unused"]
    check_splits(PATH, prompts)
    prompts.loc[row, list(change)] = list(change.values())
    with pytest.raises(Refusal, match=message):
        check_splits(PATH, prompts)
