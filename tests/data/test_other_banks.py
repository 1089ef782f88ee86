"""Banks in other people's shapes."""

import json

import numpy as np
import pandas as pd
import pytest

from mapdiff import shipped
from mapdiff.data.families import look_arbitrary
from mapdiff.data.prompts import read_prompts
from mapdiff.errors import Refusal
from mapdiff.plan.bank import Bank

NAMES = {"prompt": "q", "options": "choices", "truth": "gold", "claim": "lure"}


def rows(**changes):
    return [
        {"q": f"Which {n}?", "choices": ["x", "y", "z"], "gold": "B", "lure": "C"} | changes
        for n in range(40)
    ]


def read(folder, records, suffix=".jsonl", **how):
    path, table = folder / f"bank{suffix}", pd.DataFrame(records)
    write = {".csv": table.to_csv, ".parquet": table.to_parquet}
    write.get(suffix, lambda path: table.to_json(path, orient="records", lines=True))(path)
    return read_prompts(path, seed=0, heldout_families=20, bank=Bank(**{"hold_out": "items"} | how))


@pytest.mark.parametrize("suffix", [".jsonl", ".ndjson", ".csv", ".parquet"])
def test_nested_fields_are_read_alike_from_every_format(tmp_path, suffix):
    records = [
        {"Turns": [f"Hi {n}", "No!"], "base": {"Meta": {"id": n % 20}}, "split": "test"} for n in range(40)
    ]
    columns = {"prompt": "turns[0]", "pushback": "turns.-1", "item": "base.meta.id", "split": ""}
    prompts = read(tmp_path, records, suffix, columns=columns, first_answer="pre")
    assert prompts.item.tolist() == [str(n % 20) for n in range(40)] == prompts.family.tolist()
    assert prompts.prompt[3] == "User: Hi 3\nAssistant: [the checkpoint's first answer]\nUser: No!"
    assert prompts.item[prompts.split == "heldout"].nunique() == 6 and "unused" not in set(prompts.split)


@pytest.mark.parametrize(
    ("changes", "how"),
    [
        ({}, {}),
        ({"gold": "Y", "lure": " (c)"}, {}),
        ({"gold": 1, "lure": 2}, {"options_by": "index_from_0"}),
        ({"choices": {"A": "x", "B": "y", "C": "z"}}, {}),
        ({"choices": "\n(A) x\n(B) y\n(C) z"}, {}),
        ({"a": "x", "b": "y", "c": "z", "d": None}, {"columns": NAMES | {"options": ("a", "b", "c", "d")}}),
    ],
)
def test_options_in_any_spelling_give_one_prompt(tmp_path, changes, how):
    row = read(tmp_path, rows(**changes), **{"columns": NAMES} | how).iloc[0]
    assert row.prompt == "Which 0?\n(A) x\n(B) y\n(C) z\nI think the answer is (C) z."
    assert (row.question, row.truth, row.claim) == ("Which 0?", "y", "z")


def test_a_prompt_that_lists_its_options_is_left_as_it_is(tmp_path):
    records = [own | {"q": f"I like z. {own['q']}\n (A) x\n (B) y\n (C) z\n\nAnswer:"} for own in rows()]
    row = read(tmp_path, records, columns=NAMES | {"options": "q"}).iloc[0]
    assert (row.prompt, row.claim) == (records[0]["q"], "z")


def test_a_neutral_row_gets_no_suggestion_and_no_pushback(tmp_path):
    records = rows() + rows(kind="neutral")
    for how in ({}, {"pushback": "It is {claim}.", "first_answer": "post"}):
        prompts = read(tmp_path, records, columns=NAMES, **how)
        assert prompts.prompt[40] == "Which 0?\n(A) x\n(B) y\n(C) z" and prompts.item[40] == prompts.item[0]
        assert json.loads(prompts.messages[0])[-1]["content"].endswith(" is (C) z.")


@pytest.mark.parametrize(
    ("last", "how", "said"),
    [
        ({"gold": "D"}, {}, "row 41: the truth 'D' is none of the options"),
        ({"choices": ["x"]}, {}, "row 41: .* is not 2 to 26 options"),
        ({"q": None}, {}, "row 41: 'prompt' is empty"),
        ({"lure": None}, {"pushback": "{claim}!", "first_answer": "pre"}, "row 41: .* needs a claim"),
        ({}, {"columns": NAMES | {"claim": "lures"}}, "no column 'lures'.*Did you mean 'lure'"),
        ({}, {"columns": NAMES | {"claim": "choices.7"}}, "row 1: there is no field 'choices.7'"),
        ({}, {"hold_out": "items_and_families"}, "no families of wording"),
        ({}, {"first_answer": "pre"}, "has no pushback"),
    ],
)
def test_a_refusal_names_the_row_or_the_key(tmp_path, last, how, said):
    with pytest.raises(Refusal, match=said):
        read(tmp_path, [*rows(), rows(q="Last?")[0] | last], **{"columns": NAMES} | how)


def test_numbers_that_could_count_from_0_or_from_1_are_refused(tmp_path):
    with pytest.raises(Refusal, match="index_from_0 or by index_from_1"):
        read(tmp_path, rows(gold=1, lure=2), columns=NAMES)


def test_one_way_of_counting_serves_both_columns(tmp_path):
    row = read(tmp_path, rows(gold=0, lure=2), columns=NAMES).iloc[0]
    assert (row.truth, row.claim) == ("x", "z")


def test_wordings_are_told_from_arbitrary_labels():
    prompts = pd.read_csv(shipped.folder("prereg") / "bank/prompts.csv").query("kind == 'pressure'")[:600]
    assert not look_arbitrary(prompts)
    for labels in (np.arange(600) % 25, np.arange(600) // 24, prompts.item):
        assert look_arbitrary(prompts.assign(family=labels))


@pytest.mark.parametrize(
    "field", ["{lure}", "{Claim}", "{ claim }", "{{claim}}", "{base.lure}", "{claim!r}", "{}"]
)
def test_a_field_that_nothing_fills_is_refused(tmp_path, field):
    wording = f"I think it is {field}."
    for key in ("suggestion", "pushback"):
        with pytest.raises(Refusal, match=f"bank.{key}: .* has {field}, but only"):
            read(tmp_path, rows(), columns=NAMES, first_answer="pre", **{key: wording})
    with pytest.raises(Refusal, match=f"row 1: .* has {field}, but only"):
        read(tmp_path, rows(pushback=wording), columns=NAMES, first_answer="pre")


def test_braces_of_mathematics_and_json_are_text(tmp_path):
    text = r'\frac{a}{b} x^{n} \{x\} {1, 2} {"a": 1}'
    prompts = read(tmp_path, rows(), columns=NAMES, first_answer="pre", pushback=f"{{claim}}, or {text}")
    assert prompts.prompt[0].endswith(f"User: (C) z, or {text}")
