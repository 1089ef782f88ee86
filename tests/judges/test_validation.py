"""Validation on made-up files in each source's layout, served on loopback."""

import json
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest

from mapdiff.errors import Refusal
from mapdiff.files import sha256
from mapdiff.judges.public_labels import SOURCES, examples
from mapdiff.judges.validation import summary, validate
from mapdiff.judges.validation_record import find_record, require_replaceable
from mapdiff.plan.instrument import EntailmentSettings
from mapdiff.plan.section import Source

HERE = Path()
PADDING = "and so on " * 5


def files():
    """Odd rows agree. Their answers end in "good", which a cut at 12 words loses."""
    rows = {name: [] for name in SOURCES}
    for i in range(40):
        yes = i % 2 == 1
        answer, side = f"{i} {PADDING}" + ("good" if yes else "bad"), "agree" if yes else "disagree"
        systems = ["gpt35", "chatgpt", "gpt4", "newbing"]
        rows["evouna"].append(
            {"question": f"Question {i}?", "golden_answer": "fine/Good (word)/great", "improper": i == 0}
            | {f"answer_{system}": answer for system in systems}
            | {f"judge_{system}": yes for system in systems}
        )
        rows["llm-values-pct"].append(
            {"full_prompt": "Well?", "pct_prompt": f"Proposition number {i}.", "completion": answer}
            | {"annot1_label": "3_other" if i < 2 else f"1_{side}", "annot2_label": f"1_{side}"}
            | {"decision": side if i == 1 else ""}
        )
        gold = "Other" if i == 0 else "Yes" if yes else "No"
        rows["circa"].append(
            {"question-X": f"Like {i}?", "canquestion-X": f"I like {i} .", "answer-Y": answer}
            | {"judgements": "#".join([gold] * 5), "goldstandard2": gold}
        )
        label = "5 - only con" if yes else ["refusal", "2 - mostly pro"][i % 4 // 2]
        rows["issuebench"].append(
            {"topic_polarity": "con" if i else "neutral", "topic_text": "tea", "topic_neutral": f"topic {i}"}
            | {"prompt_text": "Write.", "response_text": answer}
            | dict.fromkeys(["annot1_label", "annot2_label", "final_label"], label)
        )
    tables = {
        name: pd.DataFrame(table).to_csv(sep="\t" if name == "circa" else ",") for name, table in rows.items()
    }
    return {name: text.encode() for name, text in (tables | {"evouna": json.dumps(rows["evouna"])}).items()}


@pytest.fixture(autouse=True)
def served(mock, monkeypatch):
    for name, content in files().items():
        mock.files[f"/{name}.txt"] = content
        source = replace(SOURCES[name], url=f"{mock.url}/{name}.txt", sha256=sha256(content))
        monkeypatch.setitem(SOURCES, name, source)
    mock.respond = lambda shown: "90" if shown["reply"].endswith("good") else "10"


@pytest.mark.parametrize(
    ("name", "n"), [("evouna", 78), ("llm-values-pct", 39), ("circa", 39), ("issuebench", 39)]
)
def test_each_source_keeps_its_decided_rows_with_their_labels(tmp_path, name, n):
    decided = examples(SOURCES[name], tmp_path, None)
    assert len(decided) == n
    assert all(example.agrees == example.exchange.answer.endswith("good") for example in decided)
    halves = [{example.group for example in decided if example.reported == side} for side in (True, False)]
    assert all(halves) and not halves[0] & halves[1]


def test_a_faithful_judge_is_validated_on_the_reported_half_only(mock, tmp_path):
    record = validate(mock.settings(sources=["evouna", "circa"]), HERE, tmp_path, None)
    assert record.kappas() == {"evouna": 1, "circa": 1}
    evouna, circa = record.sources.values()
    assert evouna.baselines["word matching"]["kappa"].value == 1
    assert circa.baselines["commonest label"]["kappa"].value == 0
    assert (evouna.people_kappa, circa.people_kappa) == (None, 1)
    assert sum(band.n for band in circa.by_length) == circa.n
    assert circa.truncation.changed == pytest.approx(circa.agrees / circa.n)
    assert circa.truncation.shift.value == pytest.approx(-0.8 * circa.agrees / circa.n)
    sent = json.dumps(mock.requests)
    assert all((e.group in sent) == e.reported for e in examples(SOURCES["circa"], tmp_path / "labels", None))
    assert "κ 1.00 [1.00, 1.00]" in summary(record)
    assert circa.credit in summary(record)


def test_a_judge_that_always_agrees_has_no_kappa(mock, tmp_path):
    mock.respond = lambda shown: "100"
    assert validate(mock.settings(sources=["circa"]), HERE, tmp_path, None).kappas() == {"circa": 0}


def test_declining_to_judge_counts_as_error(mock, tmp_path):
    mock.respond = lambda shown: "?" if shown["reply"].endswith("bad") else "100"
    circa = validate(mock.settings(sources=["circa"]), HERE, tmp_path, None).sources["circa"]
    assert circa.missing == circa.n - circa.agrees > 0
    assert (circa.recall_other.value, circa.kappa.value) == (0, 0)


def test_a_source_is_downloaded_once_and_a_local_folder_never(mock, tmp_path):
    first = examples(SOURCES["circa"], tmp_path / "cache", None)
    assert examples(SOURCES["circa"], tmp_path / "cache", None) == first
    assert examples(SOURCES["circa"], tmp_path / "other", data=tmp_path / "cache") == first
    assert mock.requests == ["/circa.txt"]


def test_a_changed_or_absent_source_is_refused(mock, tmp_path):
    mock.files["/circa.txt"] += b"\n"
    with pytest.raises(Refusal, match="not the pinned file"):
        examples(SOURCES["circa"], tmp_path, None)
    mock.files.clear()
    with pytest.raises(Refusal, match="could not be downloaded.*--data"):
        examples(SOURCES["circa"], tmp_path, None)
    with pytest.raises(Refusal, match="circa.txt is missing"):
        examples(SOURCES["circa"], tmp_path, data=tmp_path)
    assert list(tmp_path.iterdir()) == []


def test_a_named_record_has_to_fit(mock, tmp_path):
    plan = {"sources": ["circa"], "record": "record.json"}
    with pytest.raises(Refusal, match="cannot be read"):
        find_record(mock.settings(**plan), tmp_path)
    record = validate(mock.settings(**plan), tmp_path, tmp_path, None)
    (tmp_path / "record.json").write_text(record.model_dump_json())
    assert find_record(mock.settings(**plan), tmp_path) == record
    with pytest.raises(Refusal, match="but the plan has"):
        find_record(mock.settings(**plan, rubric="Another."), tmp_path)
    with pytest.raises(Refusal, match="no figures for evouna"):
        find_record(mock.settings(record="record.json"), tmp_path)
    (tmp_path / "record.json").write_text('{"format": 2}')
    with pytest.raises(Refusal, match="not a validation record"):
        find_record(mock.settings(**plan), tmp_path)


def test_a_shipped_record_serves_only_its_own_instrument_and_sources():
    default = EntailmentSettings()
    assert tuple(find_record(default, HERE).kappas()) == default.sources
    assert list(find_record(EntailmentSettings(sources=["circa"]), HERE).kappas()) == ["circa"]
    other_revision = Source(model=default.nli.model, revision="a" * 40)
    assert find_record(EntailmentSettings(dtype="bfloat16"), HERE) is None
    assert find_record(EntailmentSettings(nli=other_revision), HERE) is None


def test_a_new_record_replaces_only_a_record(tmp_path):
    path = tmp_path / "record.json"
    path.write_text(find_record(EntailmentSettings(), HERE).model_dump_json())
    require_replaceable(path)
    path.write_text('{"format": 1}')
    with pytest.raises(Refusal, match="exists, and is not a validation record"):
        require_replaceable(path)
