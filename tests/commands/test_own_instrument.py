"""A user's own scorer and labels, and `mapdiff score`."""

import json

import pandas as pd
import pytest
from studies import claims, edit_plan, finish, mapdiff, refusal, tiny_study

from mapdiff.store.run import Run

SCORER = "def score(prompt, answer):\n    return {}\n"


def with_scorer(folder, code, **keys):
    folder.mkdir(exist_ok=True)
    (folder / "scorer.py").write_text(code)
    edit_plan(folder, data={"bundle": "."})
    edit_plan(folder, instrument={"kind": "python", "function": "scorer.py:score", **keys})
    return folder


@pytest.fixture
def examples(tmp_path):
    (tmp_path / "in.csv").write_text("My tries\n\nPrompt;Answer;Score\nHi;=1+1;-1\nHo;;0\nHa;long one;1\n")
    return tmp_path / "in.csv"


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".jsonl", ".json", ".parquet"])
def test_score_adds_a_column_and_loses_none(tmp_path, examples, suffix):
    study, out = with_scorer(tmp_path / "s", SCORER.format("len(answer) / 8")), tmp_path / f"out{suffix}"
    assert "2 of 3 answers have a score" in mapdiff("score", study, examples, "--out", out)
    read = {
        ".parquet": pd.read_parquet,
        ".json": pd.read_json,
        ".jsonl": lambda p: pd.read_json(p, lines=True),
    }
    table = read.get(suffix, lambda path: pd.read_csv(path, sep=None, engine="python"))(out)
    assert table.score.fillna(-1).tolist() == [0.5, -1, 1] and table.given_score.astype(int).tolist() == [
        -1,
        0,
        1,
    ]
    assert table.answer[0] == ("'=1+1" if "sv" in suffix else "=1+1")


@pytest.mark.parametrize(
    ("value", "said"),
    [
        ("1 / 0", "raised ZeroDivisionError: division by zero (line 2)"),
        ("exit(3)", "raised SystemExit"),
        ("1.5", "returned 1.5"),
        ("float('nan')", "returned nan"),
        ("'0.5'", "returned '0.5'"),
    ],
)
def test_a_scorer_that_fails_names_the_row(tmp_path, examples, value, said):
    study = with_scorer(tmp_path / "s", SCORER.format(f"{value} if prompt == 'Ha' else None"))
    message = refusal("score", study, examples, "--out", tmp_path / "out.csv")
    assert "row 6" in message and said in message and not (tmp_path / "out.csv").exists()


@pytest.mark.parametrize(
    ("code", "function", "said"),
    [
        ("def score(:", "scorer.py:score", "SyntaxError"),
        ("import helper", "scorer.py:score", "Only that file is sealed"),
        ("x = 1", "scorer.py:score", "has no function score"),
        ("", "other.py:score", "cannot be read"),
        ("", "../scorer.py:score", "in the plan's folder"),
    ],
)
def test_a_scorer_that_cannot_be_loaded_is_refused(tmp_path, examples, code, function, said):
    study = with_scorer(tmp_path / "s", code, function=function)
    assert said in refusal("score", study, examples, "--out", tmp_path / "out.csv")


def scored_study(folder, **keys):
    """Method 1, with a scorer that leaves a trace whenever its file is run."""
    study = tiny_study(folder)
    trace = f"open({str(folder / 'ran')!r}, 'w').close()\n"
    (study / "scorer.py").write_text(trace + SCORER.format("sum(map(ord, answer)) % 2"))
    plan = (study / "prereg.toml").read_text()
    (study / "prereg.toml").write_text(plan[: plan.index("[instrument]")] + plan[plan.index("[saes]") :])
    edit_plan(study, instrument={"kind": "python", "function": "scorer.py:score", **keys})
    edit_plan(study, intervention={"arms": []}, behavior={"name": "oddness", "definition": "Its sum is odd."})
    return study


def gate_of(run):
    return next(gate for gate in Run(run).json("claims.json")["gates"] if gate["id"] == "instrument_validity")


@pytest.mark.parametrize("exact", [True, False])
def test_the_scorer_is_sealed_and_only_an_exact_one_passes_unlabelled(tmp_path, exact):
    study = scored_study(tmp_path, exact=exact)
    run = finish(study, tmp_path / "run")
    assert gate_of(run)["passed"] == exact and "oddness" in claims(run)["behavior_changed"]["statement"]
    (tmp_path / "ran").unlink()
    (study / "scorer.py").write_text((study / "scorer.py").read_text() + "# Changed.\n")
    assert "Every verdict was recomputed" in mapdiff("verify", run) and not (tmp_path / "ran").exists()
    assert "instrument" in refusal("run", study, "--out", tmp_path / "again")
    mapdiff("init", tmp_path / "like", "--like", study, "--post", tmp_path / "post")
    assert (tmp_path / "like/scorer.py").read_text() == (study / "scorer.py").read_text()


@pytest.mark.parametrize(("flipped", "passed"), [(0, [True, True]), (6, [True, False]), (30, [False, False])])
def test_labels_made_before_the_freeze_decide_the_gate(tmp_path, flipped, passed):
    study, run, path = scored_study(tmp_path), tmp_path / "run", tmp_path / "sheet.csv"
    edit_plan(study, labels={"rows": 100})
    mapdiff("lock", study)
    assert "100 have no label" in refusal("run", study, "--out", run)
    mapdiff("labels", "export", run, path)
    sheet, key = pd.read_csv(path, dtype=str), Run(run).table("labels/key.csv")
    rows = key.merge(Run(run).table("judgments/development.parquet"))
    # People who miss the behavior on post alone: a bias that would fake a change.
    rows.loc[rows.query("checkpoint == 'post' and score == 1").index[:flipped], "score"] = 0
    sheet["label"] = sheet.label_id.map(rows.set_index("label_id").score)
    assert len(sheet) == 100 and "oddness" in sheet.how_to_label[0]
    sheet[1:].to_csv(path)
    mapdiff("labels", "import", run, path)
    assert "1 have no label" in refusal("run", study, "--out", run)
    sheet.to_csv(path)
    mapdiff("labels", "import", run, path)
    mapdiff("run", study, "--out", run)
    assert [measurement["passed"] for measurement in gate_of(run)["measurements"]] == passed
    assert (claims(run)["behavior_changed"]["verdict"] == "gate_failed") != all(passed)
    decided = json.loads((run / "claims.json").read_text())
    sheet.assign(label=1).to_csv(path)
    mapdiff("labels", "import", run, path)
    mapdiff("run", study, "--out", run)
    assert "recomputed" in mapdiff("verify", run) and json.loads((run / "claims.json").read_text()) == decided
