"""Chats, tables and plans as other tools write them."""

import json

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from studies import tiny_prompts

from mapdiff.data import limits, tables
from mapdiff.data.chat import parse_messages
from mapdiff.data.judgments import read_judgments
from mapdiff.data.prompts import read_prompts
from mapdiff.errors import Refusal
from mapdiff.plan.toml import as_plan, read_toml

ROWS = pd.DataFrame(tiny_prompts())[["id", "prompt", "family", "item", "split"]]
CHAT = [{"role": role, "content": role[0]} for role in ("system", "user", "assistant", "user")]


def read(folder, rows, name="p.csv"):
    rows.to_csv(folder / name, index=False) if name.endswith("csv") else rows.to_json(
        folder / name, orient="records"
    )
    return read_prompts(folder / name, seed=0, heldout_families=2)


@pytest.mark.parametrize(
    ("role", "content", "roles"),
    [
        ("from", "value", ["system", "human", "gpt", "human"]),
        ("type", "content", ["system", "human", "ai", "human"]),
        ("Role", "text", ["developer", "User", "model", "user"]),
    ],
)
def test_other_spellings_give_the_same_messages(tmp_path, role, content, roles):
    chat = [{role: name, content: turn["content"]} for name, turn in zip(roles, CHAT, strict=True)]
    assert parse_messages(json.dumps(chat)) == parse_messages(json.dumps({"conversations": chat})) == CHAT
    chats = [[*chat[:-1], chat[-1] | {content: prompt}] for prompt in ROWS.prompt]
    found = read(tmp_path, ROWS.drop(columns="prompt").assign(conversations=chats), "p.json")
    assert json.loads(found.messages[0]) == [*CHAT[:-1], {"role": "user", "content": ROWS.prompt[0]}]


def test_a_prompt_that_is_other_json_stays_text():
    text = '{"type": "object", "properties": {}}'
    assert parse_messages(text) == [{"role": "user", "content": text}]


@pytest.mark.parametrize("column", ["messages", "system", "kind"])
def test_rs_na_is_an_empty_cell(tmp_path, column):
    pd.testing.assert_frame_equal(read(tmp_path, ROWS.assign(**{column: "NA"})), read(tmp_path, ROWS))


@pytest.mark.parametrize("column", ["claim", "answer_pre"])
def test_na_that_may_be_text_is_refused_in_a_csv_alone(tmp_path, column):
    with pytest.raises(Refusal, match=f"'{column}' is NA"):
        read(tmp_path, ROWS.assign(**{column: "NA"}))
    assert set(read(tmp_path, ROWS.assign(**{column: "NA"}), "p.json")[column]) == {"NA"}


@pytest.mark.parametrize("column", ["family", "item"])
def test_labels_that_differ_only_in_case_cannot_span_the_splits(tmp_path, column):
    rows = ROWS.replace({column: {ROWS[column].iloc[-1]: ROWS[column][0].upper()}})
    with pytest.raises(Refusal, match=f"the {column} labels .* differ only in case"):
        read(tmp_path, rows)


def judgments(folder, *rows):
    (folder / "j.csv").write_text("\n".join(["id,checkpoint,instrument,score,draw", *rows]))
    return read_judgments(folder / "j.csv", ROWS)


def test_a_decimal_comma_is_not_read_as_a_draw(tmp_path):
    with pytest.raises(Refusal, match="the score 0 and the draw 75 .* decimal comma"):
        judgments(tmp_path, "000,pre,j,0,75", "000,post,j,1")
    assert list(judgments(tmp_path, "000,pre,j,0,41", "000,pre,j,1,42").draw) == [41, 42]


def test_a_score_that_rounding_put_past_an_end_is_that_end(tmp_path):
    assert list(judgments(tmp_path, "000,pre,j,1.0000000000000002,", "000,post,j,-1e-17,").score) == [1, 0]
    with pytest.raises(Refusal, match="not a number from 0 to 1"):
        judgments(tmp_path, "000,pre,j,1.001,")


def test_a_number_in_quotes_is_that_number():
    def plan(number):
        given = {
            "method": number(3),
            "format": number(1),
            "seed": number(3),
            "claims": {"restore": number(0.2)},
        }
        return as_plan(given | {"data": {"bundle": "b"}}, "plan")

    assert plan(str) == plan(lambda value: value)


def test_a_deeply_nested_plan_is_refused(tmp_path):
    (tmp_path / "plan.toml").write_text(f"caveats = {'[' * 5000}{']' * 5000}")
    with pytest.raises(Refusal, match="too deeply"):
        read_toml(tmp_path / "plan.toml")


@pytest.mark.parametrize("nested", [False, True])
def test_a_text_that_parquet_stores_once_counts_each_time_it_is_used(tmp_path, monkeypatch, nested):
    monkeypatch.setattr(limits, "TABLE_BYTES", 100_000)
    cell = [{"content": "x" * 1000}] if nested else "x" * 1000
    for count in (80, 120):
        pq.write_table(pa.table({"n": range(count), "prompt": [cell] * count}), tmp_path / f"{count}.parquet")
    assert len(tables.read_table(tmp_path / "80.parquet")) == 80
    with pytest.raises(Refusal, match="unpacked bytes is over the limit"):
        tables.read_table(tmp_path / "120.parquet")


@pytest.mark.parametrize(
    ("name", "header", "row"), [("p.csv", "a,b\n", '1,"x\ny"\n,\n'), ("p.jsonl", "", '{"a": 1}\n\n')]
)
def test_too_many_rows_are_refused_before_any_is_read(tmp_path, monkeypatch, name, header, row):
    (tmp_path / name).write_text(header + row * 10)
    assert len(tables.read_table(tmp_path / name, most=10)) == 10
    monkeypatch.setattr(tables, "_cells", None)
    with pytest.raises(Refusal, match="over 9 rows"):
        tables.read_table(tmp_path / name, most=9)
