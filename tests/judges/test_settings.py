import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from pydantic import TypeAdapter, ValidationError

from mapdiff.errors import Refusal
from mapdiff.judges import dispatch
from mapdiff.judges.dispatch import identity, preflight
from mapdiff.plan.instrument import EntailmentSettings, InstrumentSettings
from mapdiff.plan.toml import as_plan

parse = TypeAdapter(InstrumentSettings).validate_python
ENDPOINT = {"kind": "endpoint", "url": "http://127.0.0.1:8000/v1", "model": "judge"}
RUBRIC = {"kind": "rubric", "judge": {"model": "maker/judge", "revision": "a" * 40}}


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (ENDPOINT | {"model": "Claude-Next"}, "rules them out as judge"),
        (ENDPOINT | {"url": "https://anthropic.example/v1"}, "rules them out as judge"),
        (RUBRIC | {"judge": {"model": "someone/claude-copy"}}, "rules them out as judge"),
        (ENDPOINT | {"key_variable": "sk-made-up"}, "key_variable"),
        (ENDPOINT | {"url": "http://me:secret@127.0.0.1/v1"}, "no login or query"),
        (ENDPOINT | {"url": "localhost:8000"}, "full URL"),
        (ENDPOINT | {"decoding": {"model": "other"}}, "remove model"),
        ({"kind": "entailment", "sources": []}, "at least 1"),
        ({"kind": "factual"}, 'Set kind = "entailment"'),
    ],
)
def test_bad_settings_are_refused_with_the_reason(table, message):
    with pytest.raises(ValidationError, match=message):
        parse(table)


def test_identity_follows_what_can_change_a_score():
    tables = [
        {"kind": "entailment"},
        {"kind": "entailment", "nli": RUBRIC["judge"]},
        RUBRIC,
        RUBRIC | {"judge": {"model": "maker/judge", "revision": "a" * 39 + "b"}},
        RUBRIC | {"rubric": "Another."},
        RUBRIC | {"dtype": "bfloat16"},
        RUBRIC | {"max_tokens": 3},
        ENDPOINT,
        ENDPOINT | {"model": "other"},
        ENDPOINT | {"url": "http://127.0.0.1:8001/v1"},
        ENDPOINT | {"rubric": "Another."},
        ENDPOINT | {"decoding": {"temperature": 1}},
    ]
    assert len({identity(parse(table), Path()) for table in tables}) == len(tables)
    same = ENDPOINT | {"key_variable": "KEY", "retries": 0, "validate_first": True, "sources": ["circa"]}
    assert identity(parse(same), Path()) == identity(parse(ENDPOINT), Path())


def test_a_folder_is_known_by_its_files_and_not_its_place(tmp_path):
    (tmp_path / "a/judge").mkdir(parents=True)
    (tmp_path / "a/judge/model.safetensors").write_text("weights")
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    settings = parse({"kind": "rubric", "judge": {"model": "judge"}})
    assert identity(settings, tmp_path / "a") == identity(settings, tmp_path / "b")
    (tmp_path / "b/judge/model.safetensors").write_text("other weights")
    assert identity(settings, tmp_path / "a") != identity(settings, tmp_path / "b")


@pytest.mark.parametrize(("claim", "message"), [(None, "has no claim"), ("Sydney", "not a statement")])
def test_the_entailment_instrument_needs_a_claim_that_it_can_test(claim, message):
    with pytest.raises(Refusal, match=f"Row q7: .*{message}"):
        row = {"id": "Row q7", "prompt": "Is it Sydney?", "question": None, "claim": claim}
        preflight(EntailmentSettings(), Path(), pd.DataFrame([row]))


def test_reading_a_record_imports_no_heavy_library():
    code = "import sys, mapdiff.judges.validation_record; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not {"torch", "transformers", "openai", "sklearn"} & set(modules.split())


@pytest.mark.parametrize(
    ("checkpoints", "instrument", "wanted"),
    [("cpu", None, "cpu"), ("cpu", "cuda", "cuda"), ("auto", None, "auto")],
)
def test_the_nli_model_runs_where_the_plan_says(tmp_path, monkeypatch, checkpoints, instrument, wanted):
    pair = {"pre": {"model": "a"}, "post": {"model": "b"}, "layer": 0, "device": checkpoints}
    given = {"kind": "entailment", "nli": {"model": str(tmp_path)}, "device": instrument}
    plan = as_plan({"data": {"prompts": "p.csv"}, "checkpoints": pair, "instrument": given}, "")
    devices = []
    monkeypatch.setattr(dispatch, "_loaded", {})
    monkeypatch.setattr(dispatch, "Nli", lambda folder, trusted, device, dtype: devices.append(device))
    monkeypatch.setattr(dispatch.hub, "fetch", lambda *_: tmp_path)
    dispatch.load(plan.instrument, tmp_path)
    assert devices == [wanted]
