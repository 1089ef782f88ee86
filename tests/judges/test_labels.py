import io

import numpy as np
import pandas as pd
import pytest

from mapdiff.errors import Refusal
from mapdiff.judges.label_sheet import agreement_by_checkpoint, export_sample, read_labels, sample_of

ROWS = pd.DataFrame(
    {"id": f"p{i}", "checkpoint": checkpoint, "draw": draw, "prompt": f"Is it {i}?", "claim": None}
    | {"answer": f'Café, "no" {i}\n{draw} {len(checkpoint)}'}
    for i in range(40)
    for checkpoint, draw in [("pre", 0), ("post", 0), ("post", 1)]
)


def exported(rows, n, seed):
    return export_sample(sample_of(rows, n, seed))


def sheet(data):
    return pd.read_csv(io.BytesIO(data), dtype=str, keep_default_na=False)


def test_a_sample_is_balanced_shuffled_blind_and_seeded():
    data, key = exported(ROWS, 40, seed=0)
    assert key["checkpoint"].value_counts().to_dict() == {"pre": 20, "post": 20}
    assert 10 < (key["checkpoint"] != key["checkpoint"].shift()).sum() < 30
    assert b"pre" not in data and b"post" not in data
    assert list(sheet(data)["answer"]) == list(key.merge(ROWS)["answer"])
    assert exported(ROWS[::-1], 40, seed=0)[0] == data != exported(ROWS, 40, seed=1)[0]
    assert len(exported(ROWS, 999, seed=0)[1]) == len(ROWS)


@pytest.mark.parametrize(
    ("answer", "cell"),
    [
        ("=1+1", "'=1+1"),
        (" \t@SUM(A1)", "'@SUM(A1)"),
        ("-3", "-3"),
        ("-3+A1", "'-3+A1"),
        ("a;+1", "a;'+1"),
        ("2-1=1", "2-1=1"),
    ],
)
def test_no_cell_is_a_formula(answer, cell):
    assert sheet(exported(ROWS.assign(answer=answer), 1, seed=0)[0])["answer"][0] == cell


def test_labels_come_back_from_a_reordered_sheet(tmp_path):
    data, key = exported(ROWS, 7, seed=0)
    filled = sheet(data).assign(label=["1E+00", " No", "0,5", "TRUE", "25%", "", "1"])
    filled[:6][::-1].to_csv(tmp_path / "sheet.csv", sep=";", index=False)
    labels = read_labels(tmp_path / "sheet.csv", key)
    np.testing.assert_array_equal(labels["label"], [1, 0, 0.5, 1, 0.25, np.nan, np.nan])
    assert labels.drop(columns="label").equals(key.drop(columns="label_id"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.assign(label=["1", "50"]), "sheet.csv, row 3: '50' is not a label. Give 1"),
        (lambda t: t.assign(label=["maybe", "1"]), "row 2: 'maybe' is not a label"),
        (lambda t: t.assign(label="1", label_id=t["label_id"][0]), "row 3: .* is also in row 2"),
        (lambda t: t.assign(label="1", label_id=""), "row 2: the label_id '' is not from this run"),
        (lambda t: t.drop(columns="label"), "no column 'label'"),
        (lambda t: t, "has no labels"),
    ],
)
def test_a_bad_sheet_is_refused_by_row(tmp_path, change, message):
    data, key = exported(ROWS, 2, seed=0)
    change(sheet(data)).to_csv(tmp_path / "sheet.csv", index=False)
    with pytest.raises(Refusal, match=message):
        read_labels(tmp_path / "sheet.csv", key)


def test_a_sheet_of_other_answers_is_refused(tmp_path):
    data, _ = exported(ROWS.assign(answer="Yes."), 2, seed=0)
    sheet(data).assign(label="1").to_csv(tmp_path / "sheet.csv", index=False)
    with pytest.raises(Refusal, match="not from this run's export"):
        read_labels(tmp_path / "sheet.csv", exported(ROWS, 2, seed=0)[1])


def test_an_instrument_that_errs_on_one_checkpoint_is_shown_up():
    labels = ROWS[["id", "checkpoint", "draw"]].assign(label=np.arange(len(ROWS)) // 3 % 2.0)
    judgments = ROWS.assign(score=labels["label"].where(ROWS["checkpoint"] == "pre", 1.0))
    judgments.loc[0, "score"], labels.loc[3, "label"] = np.nan, np.nan
    table = agreement_by_checkpoint(labels, judgments).set_index("checkpoint")
    assert table.loc["pre", ["n", "kappa", "bias_low", "bias_high"]].tolist() == [38, 1, 0, 0]
    assert table.loc["post", ["n", "accuracy", "kappa", "bias"]].tolist() == [80, 0.5, 0, 0.5]
    assert table.loc["post", "bias_low"] > 0.25


def test_a_checkpoint_with_no_labels_keeps_an_empty_row():
    labels = ROWS[["id", "checkpoint", "draw"]].assign(label=np.where(ROWS["checkpoint"] == "pre", 1, np.nan))
    table = agreement_by_checkpoint(labels, ROWS.assign(score=1.0)).set_index("checkpoint")
    assert table["n"].to_dict() == {"post": 0, "pre": 40}
    assert table.loc["post"].drop("n").isna().all()
