import re
import subprocess
import sys
from dataclasses import fields, replace
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from worlds import world, write_bundle

import mapdiff
from mapdiff import Refusal, States, decompose, fit_maps, screen, test_relationships
from mapdiff.plan.analysis import Relationships

PAGE = (Path(__file__).parents[1] / "docs" / "python.md").read_text(encoding="utf-8")
MADE = world(0, planted=2, context_width=8, answer_width=5)


def split(name, convert=np.asarray, **changes):
    own = {field.name: getattr(MADE.split(name), field.name) for field in fields(States)}
    states = {key: value if key in ("items", "families") else convert(value) for key, value in own.items()}
    return States(**states | changes)


def replicated(table):
    return set(table[table.replicated].set_index(["context_feature", "answer_feature"]).index)


@pytest.fixture(scope="module")
def maps():
    return fit_maps(split("fit"), split("tune"))


@pytest.fixture(scope="module")
def candidates(maps):
    return screen(maps, split("discovery"), *MADE.saes)


def test_the_documented_example_finds_its_planted_pair():
    names = {}
    exec(re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1], names)
    assert replicated(names["result"]) == {(2, 5)}
    assert names["result"].chosen_as[0] == "changed_map" and len(names["result"]) == 3
    columns = {re.sub("_(low|high)$", "", column) for column in names["result"]}
    assert [name for name in [*columns, *mapdiff.__all__] if f"`{name}" not in PAGE] == []


def test_importing_loads_nothing_heavy_and_the_api_needs_no_torch():
    code = (
        "import sys, mapdiff; print('numpy' in sys.modules); from mapdiff import *;"
        "print('numpy' in sys.modules, 'torch' in sys.modules, hasattr(mapdiff, 'ridge'))"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert result.stdout.split() == ["False", "True", "False", "False"]


def test_pytest_does_not_collect_the_imported_test_function(request):
    assert "test_relationships" not in [item.name for item in request.session.items]


@pytest.mark.parametrize(
    "convert", [np.ndarray.tolist, lambda x: x.astype(np.float16)], ids=["lists", "float16"]
)
def test_lists_and_float16_give_the_same_findings(candidates, convert):
    saes = (mapdiff.Sae(*(convert(getattr(sae, f.name)) for f in fields(sae)[:-1])) for sae in MADE.saes)
    found = screen(
        fit_maps(split("fit", convert), split("tune", convert)), split("discovery", convert), *saes
    )
    table, exact = (
        test_relationships(found, split("heldout", convert)),
        test_relationships(candidates, split("heldout")),
    )
    assert replicated(table) == replicated(exact) == set(MADE.planted)
    assert_allclose(table.raw[:2], exact.raw[:2], atol=0.01)


def test_the_maps_and_terms_account_for_the_change(maps):
    states = split("heldout")
    result = decompose(maps, states)
    assert result.table.term.tolist() == list(result.terms)
    predicted = maps.post(states.context_post) - maps.pre(states.context_pre)
    assert_allclose(result.terms["residual"], states.answer_post - states.answer_pre - predicted)
    assert_array_equal(maps.operator_change, maps.post.weight - maps.pre.weight)


def test_the_options_of_the_screen_reach_the_choice_and_the_test(maps):
    discovery, change = split("discovery"), [None, *MADE.behavior_change("discovery")[1:]]
    found = screen(maps, discovery, *MADE.saes, behavior_change=change, most=2)
    assert found.table.chosen_as.tolist() == ["changed_map", "behavior"]
    strict = screen(maps, discovery, *MADE.saes, most=1, delta=5)
    assert test_relationships(strict, split("heldout")).replicated.tolist() == [False]


def test_identical_checkpoints_give_empty_tables():
    fit, tune, discovery, heldout = (
        split(name, context_post=MADE.split(name).context_pre, answer_post=MADE.split(name).answer_pre)
        for name in ("fit", "tune", "discovery", "heldout")
    )
    table = test_relationships(screen(fit_maps(fit, tune), discovery, *MADE.saes), heldout)
    assert table.empty and replicated(table) == set()


def test_with_too_few_fit_rows_nothing_replicates(monkeypatch):
    monkeypatch.setattr("mapdiff.api._PLAN", Relationships(rows_per_dimension=5))

    def tested(rows):
        maps = fit_maps(split("fit").take(np.arange(rows) * 5), split("tune"))
        return test_relationships(screen(maps, split("discovery"), *MADE.saes), split("heldout"))

    assert tested(20).replicated.any()
    with pytest.warns(UserWarning, match="needs 5 pooled fit rows.*has 4.75"):
        table = tested(19)
    assert table.passes.any() and not table.replicated.any()


def test_a_saved_sae_loads_from_a_string(tmp_path):
    write_bundle(tmp_path, context_width=8, answer_width=5)
    assert_allclose(
        mapdiff.load_sae(str(tmp_path / "answer_sae")).encoder, MADE.saes.answer.encoder, atol=1e-6
    )
    with pytest.raises(Refusal, match="holds no SAE"):
        mapdiff.load_sae(tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"answer_pre": [[0.0] * 5] * 119 + [[0, 0, np.nan, 0, 0]]}, r"answer_pre is NaN .* \[119, 2\]"),
        ({"answer_pre": np.full((120, 5), np.inf, np.float16)}, "NaN or infinite"),
        ({"answer_pre": np.zeros((119, 5))}, "rows differ.*answer_pre 119"),
        ({"context_post": np.zeros((120, 9))}, "context_post has the width 9, and context_pre has 8"),
        ({"context_pre": np.zeros((120, 3, 8))}, r"shape \(120, 3, 8\)"),
        ({"context_pre": np.zeros((0, 8))}, "not empty"),
        ({"context_pre": [[1, 2], [3]]}, "not an array of numbers"),
        ({"context_pre": [["a"] * 8] * 120}, "not an array of numbers"),
        ({"items": ["a"] * 119 + [np.nan]}, "none missing"),
        ({"families": "one"}, "one label for each row"),
    ],
)
def test_unusable_states_are_refused(changes, message):
    with pytest.raises(Refusal, match=message):
        split("tune", **changes)


@pytest.mark.parametrize("labels", ["items", "families"])
@pytest.mark.parametrize("other", ["fit", "tune", "discovery"])
def test_heldout_rows_that_leak_are_refused(candidates, labels, other):
    leaked = [getattr(MADE.split(other), labels)[0], *getattr(MADE.split("heldout"), labels)[1:]]
    with pytest.raises(Refusal, match=f"heldout shares {labels} with .*{leaked[0]}"):
        test_relationships(candidates, split("heldout", **{labels: leaked}))


def test_splits_that_share_items_or_do_not_suit_the_maps_are_refused(maps):
    with pytest.raises(Refusal, match="tune shares items with fit"):
        fit_maps(split("fit", items=np.arange(600)), split("tune", items=np.arange(120.0)))
    with pytest.raises(Refusal, match="discovery shares items with tune"):
        screen(maps, split("tune"), *MADE.saes)
    with pytest.raises(Refusal, match="fit has 2 items"):
        fit_maps(split("fit").take(np.arange(10)), split("tune"))
    with pytest.raises(Refusal, match="states.context_pre has the width 4, and fit has 8"):
        decompose(maps, split("tune", lambda x: x[:, :4]))
    with pytest.raises(Refusal, match="Give a mapdiff.States"):
        fit_maps(np.zeros((3, 3)), split("tune"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"context_sae": MADE.saes.answer}, r"context_sae.encoder has the shape \(5, 5\).*\(5, 8\)"),
        ({"context_sae": "folder"}, "such as load_sae returns"),
        ({"answer_sae": replace(MADE.saes.answer, bias=np.full(5, np.nan))}, "answer_sae.bias is NaN"),
        ({"answer_sae": replace(MADE.saes.answer, threshold=-np.ones(5))}, "at least 0"),
        ({"behavior_change": [0.5] * 3}, "each of 400 discovery rows"),
        ({"delta": np.nan}, "finite delta"),
        ({"most": 0}, "most ≥ 1"),
    ],
)
def test_unusable_arguments_of_the_screen_are_refused(maps, changes, message):
    saes = {"context_sae": MADE.saes.context, "answer_sae": MADE.saes.answer}
    with pytest.raises(Refusal, match=message):
        screen(maps, split("discovery"), **saes | changes)


def test_one_context_feature_may_drive_more_than_two_answer_features():
    made = world(0, planted=0, movement=0)
    drive = made.saes.context.codes(made.states.context_post, np.array([3]))
    answer_post = made.states.answer_post + 1.5 * drive * made.saes.answer.decoder[[1, 2, 4]].sum(0)
    states = States(*(getattr(replace(made.states, answer_post=answer_post), f.name) for f in fields(States)))
    fit, tune, discovery, heldout = (
        states.take(made.rows(name)) for name in ("fit", "tune", "discovery", "heldout")
    )
    table = test_relationships(screen(fit_maps(fit, tune), discovery, *made.saes), heldout)
    assert replicated(table) == {(3, 1), (3, 2), (3, 4)}
