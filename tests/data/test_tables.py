import csv
import io
import json

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mapdiff.data import limits
from mapdiff.data.tables import read_table
from mapdiff.errors import Refusal

ROWS = [{"id": "007", "prompt": "NA"}, {"id": "1e3", "prompt": "Oui, né; null"}]


@pytest.fixture
def read(tmp_path):
    def read(name, content, required=()):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(tmp_path / name, required)

    return read


@pytest.mark.parametrize("required", [(), ("id", "prompt")])
@pytest.mark.parametrize(
    ("name", "text", "numbers"),
    [
        ("a.csv", 'id,prompt\n007,NA\n1e3,"Oui, né; null"\n', [2, 3]),
        ("a.CSV", '\ufeff ID ;Prompt\r\n007;NA\r\n;\r\n\r\n1e3;"Oui, né; null"', [2, 5]),
        ("a.csv", 'id,prompt\r007,NA\r1e3,"Oui, né; null"\r', [2, 3]),
        ("a.csv", 'sep=;\nid;prompt\n007;NA\n1e3;"Oui, né; null"\n', [3, 4]),
        ("a.csv", 'My bank,\n\nid,prompt\n007,NA\n1e3,"Oui, né; null"\n', [4, 5]),
        ("a.csv", 'id, prompt\n007, NA\n1e3, "Oui, né; null"\n', [2, 3]),
        ("a.csv", ',id,prompt,,\n0,007,NA,,\n1,1e3,"Oui, né; null",,\n', [2, 3]),
        ("a.csv", 'id,prompt\n007,NA\nid,prompt\n1e3,"Oui, né; null"\n', [2, 4]),
        ("a.csv", "id\tprompt\n007\tNA\n1e3\tOui, né; null\n", [2, 3]),
        ("a.tsv", "id\tprompt\n007\tNA\n1e3\tOui, né; null\n", [2, 3]),
        ("a.csv", '```csv\r\nid,prompt\r\n007,NA\r\n1e3,"Oui, né; null"\r\n```\r\n', [3, 4]),
        ("a.json", f"```json\n{json.dumps(ROWS)}\n```", [1, 2]),
        ("a.json", json.dumps(ROWS, indent=1), [1, 2]),
        ("a.json", json.dumps({"version": 2, "prompts": ROWS}), [1, 2]),
        ("a.json", json.dumps(pd.DataFrame(ROWS).to_dict("list")), [1, 2]),
        *[("a.json", pd.DataFrame(ROWS).to_json(orient=o), [1, 2]) for o in ("columns", "split", "table")],
        ("a.json", "\n".join(map(json.dumps, ROWS)), [1, 2]),
        ("a.jsonl", "\ufeff" + "\r\n\r\n".join(map(json.dumps, ROWS)) + "\r\n", [1, 3]),
        ("a.parquet", pd.DataFrame(ROWS).rename(columns=str.upper).to_parquet(), [1, 2]),
    ],
    ids=lambda value: str(value)[:24],
)
def test_every_way_of_saving_gives_the_same_text(read, name, text, numbers, required):
    table = read(name, text, required)
    assert table.drop(columns="index", errors="ignore").to_dict("records") == ROWS
    assert list(table.index) == numbers


def test_code_fences_inside_a_cell_stay(read):
    assert read("a.csv", 'id,prompt\n1,"```py\nx\n```"\n2,see ```').prompt.tolist() == [
        "```py\nx\n```",
        "see ```",
    ]


def test_required_columns_find_the_header_below_a_title_with_commas(read):
    table = read("a.csv", "Bank, second try, June\nid;prompt\n1;a, b, c\n", ["id", "prompt"])
    assert table.to_dict("index") == {3: {"id": "1", "prompt": "a, b, c"}}


def test_json_values_become_text_and_a_unicode_line_break_survives(read):
    first = {"id": 7, "a": "x\u2028y\x85z", "b": [{"k": 1}], "c": True, "d": float("nan")}
    table = read("a.jsonl", json.dumps(first, ensure_ascii=False) + '\n{"id": 8, "e": 0.5, "a": " "}')
    assert table.to_dict("list") == {
        "id": ["7", "8"],
        "a": ["x\u2028y\x85z", None],
        "b": ['[{"k": 1}]', None],
        "c": ["true", None],
        "d": [None, None],
        "e": [None, "0.5"],
    }


@pytest.mark.parametrize("orient", ["records", "columns", "split", "list"])
def test_json_numbers_keep_their_spelling_and_order_beside_a_null(read, orient):
    frame = pd.DataFrame({"id": [2**60 + 1, None, 7], "score": [1, 0.5, 0]}, ["2", "10", "1"], dtype=object)
    content = json.dumps(frame.to_dict("dict" if orient == "columns" else orient))
    assert read("a.json", content).to_dict("list") == {
        "id": [str(2**60 + 1), None, "7"],
        "score": ["1", "0.5", "0"],
    }


@given(
    st.lists(st.text(' a,;|"\t\r\n\u2028é', min_size=1).filter(str.strip), min_size=1, max_size=5),
    st.sampled_from(",;\t"),
)
def test_cells_survive_a_round_trip(tmp_path_factory, cells, delimiter):
    out = io.StringIO()
    csv.writer(out, delimiter=delimiter).writerows([("id", "prompt"), *enumerate(cells)])
    path = tmp_path_factory.getbasetemp() / "round.csv"
    path.write_bytes(out.getvalue().encode())
    assert list(read_table(path, ["id", "prompt"])["prompt"]) == cells


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "id,prompt\n1,né\n".encode("cp1252"), "line 2: the text is not UTF-8. Save"),
        ("a.csv", "id,prompt\n".encode("utf-16"), "not UTF-8"),
        ("a.csv", "id,prompt\n1,a\n2,b, c\n", "row 3: ' c' lies beyond"),
        ("a.csv", 'id,prompt\n1,"a\n2,b\n', "row 2: the double quotes"),
        ("a.csv", "id,prompt,Prompt\n1,a,b\n", "two columns are named 'prompt'"),
        ("a.csv", "id,promt\n1,a\n", "Rename 'promt' to 'prompt'"),
        ("a.csv", "\n\n", "is empty"),
        ("a.csv", "id,prompt\n", "no rows"),
        ("a.xlsx", "PK", "Save it as one of .csv"),
        ("a.jsonl", '{"id": 1}\n{"id": ', "line 2, column 8: not valid JSON"),
        ("a.jsonl", '{"id": 1}\n"hello"', "row 2: 'hello' is not an object"),
        ("a.jsonl", '{"id": 1, "ID": 2}', "row 1: two keys"),
        ("a.jsonl", '{"id": 1, "prompt": "\\ud83d"}', "row 1: a cell is not valid Unicode"),
        ("a.json", '{"id": [1, 2], "prompt": ["a"]}', "differ in length"),
        ("a.json", '{"columns": ["id", "prompt"], "data": [[1, "a"], [2]]}', "differ in length"),
        ("a.json", '{"columns": ["id", "prompt", "id"], "data": [[1, "a", 2]]}', "'id' is given twice"),
        ("a.json", '[{"id": 1, "prompt": "a", "id": 2}]', "'id' is given twice"),
        ("a.jsonl", '{"id": 1}\n{"id": 2, "prompt": "a", "prompt": "b"}', "line 2.*'prompt' is given twice"),
        ("a.json", '[\n{"id": 1}\n{"id": 2}\n]', "line 3, column 1: not valid JSON"),
        ("a.json", '[\n{"id": 1}\n]\n]', "line 4, column 1: not valid JSON"),
        ("a.json", pd.DataFrame(ROWS).to_json(orient="index"), "no column 'id'"),
        ("a.json", pd.DataFrame(ROWS).to_json(orient="values"), "row 1: .* is not an object"),
        ("a.jsonl", "\n", "no rows"),
        ("a.json", "[" * 100_000, "not usable JSON"),
        ("a.parquet", pd.DataFrame(ROWS).to_parquet()[:-9], "not a whole Parquet file"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_refusals_name_the_file_and_the_cause(read, name, content, message):
    with pytest.raises(Refusal, match=f"{name}.*{message}"):
        read(name, content, ["id", "prompt"])


def test_a_missing_file_is_refused(tmp_path):
    with pytest.raises(Refusal, match="gone.csv cannot be read"):
        read_table(tmp_path / "gone.csv")


@pytest.mark.parametrize("limit", ["TABLE_BYTES", "TABLE_ROWS"])
@pytest.mark.parametrize("name", ["a.json", "a.parquet"])
def test_limits_are_enforced(read, monkeypatch, limit, name):
    monkeypatch.setattr(limits, limit, 1)
    with pytest.raises(Refusal, match="limit"):
        read(name, json.dumps(ROWS) if name == "a.json" else pd.DataFrame(ROWS).to_parquet())
