"""The instrument's gate, by people's labels of the study's own answers or by a validation record."""

import json
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pytest
from studies import bundle_study, claims, edit_plan, mapdiff, refusal

from mapdiff.errors import Refusal
from mapdiff.judges.validation_record import find_record
from mapdiff.method.instrument import coverage_of, instrument_gate, require_covered
from mapdiff.plan.instrument import EntailmentSettings
from mapdiff.plan.schema import Plan
from mapdiff.plan.toml import as_plan
from mapdiff.record.run import Run

PLAN = Plan(data={"bundle": "b"}, labels={})
RECORD = find_record(EntailmentSettings(), Path())
HEDGING = {"name": "hedging", "definition": "The answer hedges."}
JUDGE = {"kind": "rubric", "judge": {"model": "maker/judge", "revision": "a" * 40}}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("labels", "scores", "kappa", "passed"),
    [
        ([0, 0, 1, 1], [0.1, 0.2, 0.9, 0.8], 1, True),
        ([0, 0, 1, 1], [0.1, 0.2, 0.9, 0.4], 0.5, False),
        ([0, 0, 1, 1], [1, 1, 1, 1], 0, False),
        ([1, 1, 1, 1], [1, 1, 1, 1], None, False),
    ],
)
def test_the_gate_needs_agreement_beyond_chance(labels, scores, kappa, passed):
    rows = pd.concat(
        pd.DataFrame({"checkpoint": c, "label": labels, "score": scores}) for c in ("pre", "post")
    )
    result = instrument_gate(SimpleNamespace(table=lambda _: rows.reset_index()), PLAN)
    assert (result["measurements"][0]["value"], result["passed"]) == (kappa, passed)


@pytest.mark.parametrize(
    ("tables", "cause"),
    [
        ({"instrument": {"kind": "entailment"}}, "scores agreement with the user, not hedging"),
        ({"instrument": {"kind": "entailment"}, "labels": {}}, "scores agreement with the user, not hedging"),
        ({"instrument": JUDGE | {"record": "record.json"}}, "not of hedging"),
        ({"instrument": JUDGE | {"validate_first": True}}, "not of hedging"),
        ({"data": {"bundle": "b", "judgments_record": "record.json"}}, "not of hedging"),
    ],
)
def test_what_measures_agreement_is_refused_for_another_behavior(tables, cause):
    plan = {"data": {"bundle": "b"}} | tables
    assert as_plan(plan, "").behavior is None
    with pytest.raises(Refusal, match=cause):
        as_plan(plan | {"behavior": HEDGING}, "")


def test_public_labels_cannot_validate_a_judge_of_another_behavior(tmp_path):
    edit_plan(tmp_path, data={"bundle": "."}, instrument=JUDGE, behavior=HEDGING)
    assert "not of hedging" in refusal("validate-instrument", tmp_path)


def answers_of(lengths):
    return pd.DataFrame({"checkpoint": "post", "answer": ["word " * length for length in lengths]})


@pytest.mark.parametrize(
    ("sources", "outside"),
    [
        (["evouna", "llm-values-pct", "circa"], [0, 0, 0, 1]),
        (["circa"], [0, 1, 1, 1]),
        (["llm-values-pct"], [1, 1, 0, 1]),
        (["llm-values-pct", "circa"], [0, 1, 0, 1]),
    ],
)
def test_a_record_covers_the_lengths_of_the_plans_sources(sources, outside):
    record = find_record(EntailmentSettings(sources=sources), Path())
    assert [coverage_of(record, answers_of([n])).outside.item() for n in (1, 24, 150, 400)] == outside


@pytest.mark.parametrize(("essays", "stops"), [(9, False), (10, True)])
def test_a_study_that_validates_first_stops_before_the_opening(essays, stops):
    plan = Plan(data={"bundle": "b"}, instrument={"kind": "entailment", "validate_first": True})
    coverage = coverage_of(RECORD, answers_of([400] * essays + [12] * (100 - essays)))
    frozen = {"identity": RECORD.identity, "record": RECORD.model_dump()}
    run = SimpleNamespace(table=lambda _: coverage, json=lambda _: frozen)
    if stops:
        with pytest.raises(Refusal, match=r"64 to 227 words.*is 0\.10"):
            require_covered(plan, run)
    else:
        assert require_covered(plan, run) is None


@pytest.mark.parametrize("essays_in", [None, "discovery", "heldout"])
def test_a_record_of_short_answers_does_not_pass_essays(tmp_path, essays_in):
    study, _ = bundle_study(tmp_path)
    path = tmp_path / "bundle/prompts.jsonl"
    prompts = pd.read_json(path, lines=True)
    prompts["answer_pre"] = "No."
    prompts["answer_post"] = ["word " * (400 if split == essays_in else 20) for split in prompts.split]
    prompts.to_json(path, orient="records", lines=True)
    (study / "record.json").write_text(json.dumps(RECORD.model_dump() | {"identity": "simulation"}))
    edit_plan(study, data={"exact_scores": False, "judgments_record": "record.json"})
    run = tmp_path / "run"
    mapdiff("lock", study)

    printed = mapdiff("run", study, "--out", run, "--until", "record-coverage")
    assert ("gate will fail" in printed) == (essays_in == "discovery")
    assert not Run(run).ledger.find("opened")
    mapdiff("run", study, "--out", run)
    assert (claims(run)["behavior_changed"]["verdict"] == "gate_failed") == bool(essays_in)
    assert "recomputed" in mapdiff("verify", run)
