import numpy as np
import pandas as pd
import pytest

from mapdiff.data.judgments import judgments_file, read_judgments
from mapdiff.errors import Refusal
from mapdiff.files import sha256

PROMPTS = pd.DataFrame({"id": ["007", "b"], "answer_pre": [" Yes.", None], "answer_post": [None, None]})
YES, NO = sha256(" Yes."), sha256(" No.")


@pytest.fixture
def read(tmp_path):
    def read(*rows):
        path = tmp_path / "judgments.csv"
        path.write_text("\n".join(["ID;Checkpoint;Score;Instrument;Draw;answer_sha256", *rows]))
        return read_judgments(path, PROMPTS)

    return read


def test_rows_come_back_typed_and_in_order(read):
    judgments = read("b;POST ;0.25;judge v1;2.0", "007;pre;1;judge v1")
    assert judgments.to_dict("index") == {
        0: {"id": "b", "checkpoint": "post", "draw": 2, "score": 0.25, "instrument": "judge v1"},
        1: {"id": "007", "checkpoint": "pre", "draw": 0, "score": 1.0, "instrument": "judge v1"},
    }
    assert (judgments["draw"].dtype, judgments["score"].dtype) == (np.int64, np.float64)


@pytest.mark.parametrize(
    ("cell", "score"),
    [("0,25", 0.25), ("1,000", 1), (".5", 0.5), ("5E-02", 0.05), ("75 %", 0.75), ("TRUE", 1), ("False", 0)]
    + [(cell, np.nan) for cell in ("", " ", "NA", "#N/A", "nan", "null", "None")],
)
def test_scores_as_spreadsheets_spell_them(read, cell, score):
    np.testing.assert_equal(read(f"b;pre;{cell};j")["score"][0], score)


def test_json_booleans_are_scores_and_null_stays_missing(tmp_path):
    rows = {
        "id": "b",
        "checkpoint": "pre",
        "draw": [0, 1, 2],
        "score": [True, None, False],
        "instrument": "j",
    }
    pd.DataFrame(rows).to_json(tmp_path / "judgments.jsonl", orient="records", lines=True)
    scores = read_judgments(judgments_file(tmp_path), PROMPTS)["score"]
    np.testing.assert_array_equal(scores, [1, np.nan, 0])


def test_a_hash_is_checked_where_there_is_a_text_and_one_draw_must_match(read):
    rows = [
        f"007;pre;1;j;0;{NO}",
        f"007;pre;1;j;1;{YES.upper()}",
        f"007;post;1;j;0;{NO}",
        f"b;pre;1;j;0;{NO}",
    ]
    assert len(read(*rows)) == 4


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("c;pre;1;j", "row 3: no prompt has the id 'c'"),
        ("7;pre;1;j", "row 3: .*The prompts have '007'"),
        ("b;pre;0;j;0", "rows 2, 3: duplicate id 'b', checkpoint 'pre', draw '0'"),
        ("b;base;1;j", "row 3: 'base' is not a checkpoint"),
        ("b;;1;j", "row 3: 'checkpoint' is empty"),
        ("b;post;1;", "row 3: 'instrument' is empty"),
        ("b;post;1;k", r"rows 2, 3: .*several instruments \('j', 'k'\)"),
        *[(f"b;post;{cell};j", f"row 3: the score '{cell}'") for cell in ("1.01", "-1", "inf", "yes", "0_1")],
        *[(f"b;post;1;j;{cell}", f"row 3: '{cell}' is not a draw") for cell in ("-1", "0.5")],
        (f"007;pre;1;j;0;{NO}", "row 3: answer_sha256 is not the hash of answer_pre for the id '007'"),
    ],
)
def test_refusals_name_the_row(read, row, message):
    with pytest.raises(Refusal, match=f"judgments.csv, {message}"):
        read("b;pre;1;j", row)


def test_judgments_are_optional_but_a_workbook_is_not_passed_over(tmp_path):
    assert judgments_file(tmp_path) is None
    (tmp_path / "judgments.xlsx").touch()
    with pytest.raises(Refusal, match="Save it as one of .csv"):
        read_judgments(judgments_file(tmp_path), PROMPTS)
