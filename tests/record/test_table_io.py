import pandas as pd
import pandera.errors
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from mapdiff.record.table_io import load_table, parse_table, table_bytes

COVERAGE = "tables/coverage.csv"
TEXT = st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0"), min_size=1)


@given(TEXT, st.floats(allow_infinity=False))
@example("NA", 0.1)
@example("007", float("nan"))
@example("'=1+1", 1e-300)
@example("a\u2028b\rc", 1.0)
def test_text_and_numbers_survive_a_csv(text, number):
    table = parse_table(COVERAGE, table_bytes(COVERAGE, pd.DataFrame({"part": [text], "share": [number]})))
    assert table.part[0] == text and repr(float(table.share[0])) == repr(number)


def test_no_cell_is_a_formula():
    content = table_bytes(COVERAGE, pd.DataFrame({"part": ["=cmd()", "@x"], "share": [-1.0, 1.0]}))
    assert content.splitlines()[1:] == [b"'=cmd(),-1.0", b"'@x,1.0"]


def test_a_missing_flag_never_becomes_true():
    with pytest.raises(ValueError, match="chosen"):
        table_bytes("tables/penalty.csv", pd.DataFrame({"penalty": [1], "tune_error": [1], "chosen": [None]}))
    with pytest.raises(ValueError, match="chosen"):
        parse_table("tables/penalty.csv", b"penalty,tune_error,chosen\n1,1,\n")


def test_a_table_is_checked_when_written_and_when_read():
    with pytest.raises(pandera.errors.SchemaError):
        table_bytes(COVERAGE, pd.DataFrame({"part": ["a", "a"], "share": [1, 2]}))
    with pytest.raises(pandera.errors.SchemaError):
        parse_table("labels/labels.csv", b"id,checkpoint,draw,label\na,pre,0,7\n")


def test_a_table_that_is_read_again_is_neither_stale_nor_shared(tmp_path):
    path = tmp_path / "coverage.csv"
    for share in (0.25, 0.5, 0.25):
        path.write_bytes(table_bytes(COVERAGE, pd.DataFrame({"part": ["a"], "share": [share]})))
        table = load_table(COVERAGE, path)
        assert table.share.tolist() == [share]
        table.loc[0, "share"] = 1
