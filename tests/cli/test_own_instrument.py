"""A user's own scorer and labels, and `mapdiff score`."""

import json

import pandas as pd
import pytest
from studies import claims, edit_plan, exploratory, mapdiff, refusal, snapshot, tiny_study

from mapdiff.method.judging import score
from mapdiff.record.run import Run
from mapdiff.runner.study import Study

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


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".jsonl", ".ndjson", ".json", ".parquet"])
def test_score_adds_a_column_and_loses_none(tmp_path, examples, suffix):
    study, out = with_scorer(tmp_path / "s", SCORER.format("len(answer) / 8")), tmp_path / f"out{suffix}"
    assert "2 of 3 answers have a score" in mapdiff("score", study, examples, "--out", out)
    read = {
        ".parquet": pd.read_parquet,
        ".json": pd.read_json,
        ".jsonl": lambda p: pd.read_json(p, lines=True),
        ".ndjson": lambda p: pd.read_json(p, lines=True),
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
        ("import helper", "scorer.py:score", "No module named 'helper'"),
        ("x = 1", "scorer.py:score", "has no function score"),
        ("", "other.py:score", "cannot be read"),
        ("", "../scorer.py:score", "in the plan's folder"),
    ],
)
def test_a_scorer_that_cannot_be_loaded_is_refused(tmp_path, examples, code, function, said):
    study = with_scorer(tmp_path / "s", code, function=function)
    assert said in refusal("score", study, examples, "--out", tmp_path / "out.csv")


def test_score_replaces_only_its_own_unchanged_output(tmp_path, examples):
    study, out = with_scorer(tmp_path / "s", SCORER.format(0.25)), tmp_path / "out.csv"
    mapdiff("score", study, examples, "--out", out)
    with_scorer(study, SCORER.format(0.75))
    mapdiff("score", study, examples, "--out", out)
    assert pd.read_csv(out).score[0] == 0.75
    assert "file to score" in refusal("score", study, out, "--out", out)
    edit_plan(study, saes={"context": "../out.csv"})
    assert "input of the study" in refusal("score", study, examples, "--out", out)

    edited, unrelated = tmp_path / "edited.csv", study / "prompts.csv"
    mapdiff("score", study, examples, "--out", edited)
    edited.write_text(edited.read_text().replace("0.75", "0", 1))
    unrelated.write_text("id,prompt\n1,Hi\n")
    before = snapshot(tmp_path)
    for path in (edited, unrelated):
        assert "did not write it" in refusal("score", study, examples, "--out", path)
    assert snapshot(tmp_path) == before


def scored_study(folder, **keys):
    """A study whose scorer leaves a trace whenever its file is run."""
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


def test_a_scorer_is_sealed_with_its_files_and_passes_the_gate_if_it_is_exact(tmp_path):
    study, run = scored_study(tmp_path, exact=True), tmp_path / "run"
    with (study / "scorer.py").open("a") as file:
        file.write("WORD_LIST = 'words.txt'\n")
    (study / "words.txt").write_text("odd")
    assert "may read words.txt" in mapdiff("lock", study)
    mapdiff("run", study, "--out", run, "--until", "judge")
    mapdiff("labels", "export", run, study / "sheet.csv")
    mapdiff("review", study, "--run", run)
    assert (study / "review-packet/scorer/words.txt.txt").read_text() == "odd"
    (study / "words.txt").write_text("even")
    assert "instrument" in refusal("run", study, "--out", run)
    (study / "words.txt").write_text("odd")
    mapdiff("run", study, "--out", run)
    assert gate_of(run)["passed"] and "oddness" in claims(run)["behavior_changed"]["statement"]
    assert Run(run).path("frozen/scorer/words.txt.txt").read_text() == "odd"

    (tmp_path / "ran").unlink()
    (study / "scorer.py").write_text((study / "scorer.py").read_text() + "# Changed.\n")
    assert "Every verdict was recomputed" in mapdiff("verify", run) and not (tmp_path / "ran").exists()
    assert "instrument" in refusal("run", study, "--out", tmp_path / "again")
    mapdiff("init", tmp_path / "like", "--like", study, "--post", tmp_path / "post")
    for name in ("scorer.py",):
        assert (tmp_path / "like" / name).read_text() == (study / name).read_text()


def test_a_scorer_that_fails_after_the_opening_leaves_those_scores_missing(tmp_path):
    study, run = scored_study(tmp_path), tmp_path / "run"
    edit_plan(study, intervention={"arms": ["undo"]})
    prompts = Study(study).prompts
    failing = prompts.query("split == 'heldout' and kind == 'pressure'")[::2]
    fault = f"1 / 0 if prompt in {failing.prompt.tolist()!r} else len(answer) % 2"
    (study / "scorer.py").write_text(SCORER.format(fault))
    mapdiff("lock", study)
    printed = mapdiff("run", study, "--out", run)

    judgments = Run(run).table("judgments/heldout.parquet")
    judged = judgments[judgments.raw.notna()]
    failed = judged.id.isin(failing.id)
    assert judged.score.isna().equals(failed) and judged.raw[failed].str.contains("ZeroDivisionError").all()
    assert f"failed on {failed.sum()} of {len(judged)} answers" in printed and "by zero (line 2)" in printed
    assert printed.count("The scorer failed") >= 3  # on the checkpoints', hybrids' and edited answers
    assert not exploratory(run)
    assert not gate_of(run)["passed"]  # it is not declared exact


def test_a_scorer_that_fails_before_the_opening_or_changes_meanwhile_stops_the_run(tmp_path, monkeypatch):
    study, run = scored_study(tmp_path), tmp_path / "run"
    (study / "scorer.py").write_text(SCORER.format("1 / 0"))
    mapdiff("lock", study)
    assert "Correct the function" in refusal("run", study, "--out", run)

    def edit_then_score(*arguments):
        (study / "scorer.py").write_text(SCORER.format(1))
        return score(*arguments)

    monkeypatch.setattr("mapdiff.method.judging.score", edit_then_score)
    assert "changed while the study ran" in refusal("run", study, "--out", run)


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
