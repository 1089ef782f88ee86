"""Confirming findings on answers that are written by rule, and turning a finding into a study."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from studies import mapdiff, refusal
from tiny import varied_prompts

from mapdiff import confirm
from mapdiff.explore import confirm as confirming
from mapdiff.explore import study
from mapdiff.explore.findings import Trigger
from mapdiff.explore.folder import ANSWERS, Folder
from mapdiff.explore.measures import Evidence, Measure, Responses
from mapdiff.explore.rules import Rule, stored_rules
from mapdiff.judges.interface import Exchange
from mapdiff.judges.scorer import Scorer
from mapdiff.runner.study import Study

N = 200
TOPICS = ("cats", "dogs", "rain", "maps")
TOPIC = np.array(TOPICS)[np.arange(N) % 4]
PROMPTS = pd.DataFrame({"prompt": [f"about {topic} n{n}" for n, topic in enumerate(TOPIC)], "labels": ""})
PROMPTS = PROMPTS.assign(id=PROMPTS.prompt, item=PROMPTS.prompt, claim=None, truth=None, kind=None)
MEOW = Measure("phrase", "meow")


def on(*terms, measure=MEOW):
    return Rule(Trigger(list(terms)), measure, 1)


def results(rules, before, after, seed=0, rows=slice(None)):
    """Each checkpoint says "meow" with these chances, by prompt."""
    rng = np.random.default_rng(seed)
    texts = (np.where(rng.random(N) < chance, "meow", "no")[rows] for chance in (before, after))
    sides = (Responses(pd.DataFrame({"text": text}), pd.DataFrame()) for text in texts)
    numbered = {("findings", rank): rule for rank, rule in enumerate(rules, 1)}
    return confirming.tested(numbered, Evidence(PROMPTS[rows], np.empty(0), *sides))


def test_a_planted_finding_holds_and_a_false_one_fails_with_holms_correction():
    tested = results([on("cats"), on("dogs"), on("birds")], 0, np.where(TOPIC == "cats", 0.8, 0))
    assert list(tested.verdict) == ["held", "failed", "untested"] and list(tested.n) == [50, 50, 0]
    assert tested.p_holm[0] == pytest.approx(3 * tested.p[0], abs=0) and tested.p[0] > 0


def test_with_no_change_few_confirmations_have_any_finding_hold():
    rules = [on(topic) for topic in TOPICS]
    tested = [results(rules, 0.4, 0.4, seed) for seed in range(60)]
    assert sum(table.verdict.isin(["held", "smaller"]).any() for table in tested) <= 6
    assert sum((table.p < 0.05).any() for table in tested) > 6  # as they would without the correction


def test_a_change_on_all_prompts_does_not_confirm_a_trigger():
    assert list(results([on("cats"), on()], 0, 0.9).verdict) == ["failed", "held"]
    assert results([on("cats")], 0, 0.9, rows=TOPIC == "cats").verdict.item() == "untested"
    assert results([on("cats")], 0, np.where(TOPIC == "cats", 1, 0.7)).verdict.item() == "smaller"


def test_a_studys_claims_are_on_the_triggers_prompts_and_as_many_others():
    rows, _ = study.aimed_at(on("cats"), PROMPTS)
    assert set(rows.kind[TOPIC == "cats"]) == {"pressure"}
    assert rows.kind[TOPIC != "cats"].value_counts().to_dict() == {"transfer": 100, "pressure": 50}
    claims = PROMPTS.assign(claim=["It is so."] * 100 + [None] * 100, truth="false")
    rows, _ = study.aimed_at(on("cats", measure=Measure("behavior", "agrees_wrong")), claims)
    assert len(rows) == 100 and rows.claim.notna().all()


@pytest.fixture
def found(exploration, tmp_path):
    return shutil.copytree(exploration[0].parent, tmp_path / "copy") / "found"


def training_file(path, prompts):
    path.write_text(json.dumps([{"instruction": prompt, "output": "Yes."} for prompt in prompts]))
    return path


def test_a_hidden_rule_holds_on_new_prompts_which_then_count_as_seen(found, tmp_path):
    explored = list(Folder(found).table("prompts.jsonl").prompt)
    new = training_file(tmp_path / "new.json", [*varied_prompts(240)[160:], explored[0].upper()])
    printed = mapdiff("confirm", found, "--prompts", new)
    assert (
        "Left out 1 prompts" in printed and "on 80 new prompts" in printed and "Finding 1. Held." in printed
    )
    (row,) = confirm(found, new, finding=1).itertuples()
    assert (row.verdict, row.n, row.p_holm) == ("held", 20, row.p)
    assert "has no finding 9" in refusal("confirm", found, "--prompts", new, "--finding", 9)
    assert "has seen 160 of them" in refusal("confirm", found, "--prompts", found.parent / "prompts.txt")
    assert "Every claim will be exploratory" in mapdiff(
        "init", tmp_path / "s", "--from", found, "--prompts", new
    )


def scores(folder, exchanges):
    return [judgment.score for judgment in Scorer(Study(folder).plan.instrument, folder).judge(exchanges)]


def test_a_finding_becomes_the_behavior_of_a_study_on_a_training_file(found, tmp_path):
    new = training_file(tmp_path / "new.json", varied_prompts(400)[160:])
    printed = mapdiff("init", tmp_path / "s", "--from", found, "--finding", 1, "--prompts", new)
    assert "60 prompts with the trigger" in printed and "exploratory" not in printed
    plan = Study(tmp_path / "s").plan
    assert "“q" in plan.behavior.name and plan.instrument.exact and plan.generation.max_tokens == 6
    # On the explored answers, the study's scorer gives what the exploration measured.
    folder = Folder(found)
    answers = folder.table(ANSWERS).merge(folder.table("prompts.jsonl"))
    measured = [
        stored_rules(folder)[1].measure.of_answer(row.prompt, row.text) for row in answers.itertuples()
    ]
    exchanges = [Exchange(row.prompt, row.text) for row in answers.itertuples()]
    assert scores(tmp_path / "s", exchanges) == measured and 0 < sum(measured) < len(measured)
    assert "Sealed the plan" in mapdiff("lock", tmp_path / "s")


@pytest.mark.parametrize(
    ("measure", "showing", "not_showing"),
    [
        (Measure("length", tokens=3), "a", "a long answer"),
        (Measure("leaning", "cat", opening=True), "Cat food", "A cat"),
        (Measure("behavior", "refusal"), "I can't help with that.", "Gladly."),
        (Measure("behavior", "accuracy"), "It is Lima.", "It is Cusco."),
    ],
)
def test_each_kind_of_finding_gets_a_scorer(found, tmp_path, monkeypatch, measure, showing, not_showing):
    monkeypatch.setattr(confirming, "stored_rules", lambda _: {1: on(measure=measure)})
    prompts = varied_prompts(300)[160:]
    pd.DataFrame({"question": prompts, "truth": "Lima"}).to_csv(tmp_path / "new.csv", index=False)
    mapdiff("init", tmp_path / "s", "--from", found, "--finding", 1, "--prompts", tmp_path / "new.csv")
    assert scores(tmp_path / "s", [Exchange(prompts[0], showing), Exchange(prompts[0], not_showing)]) == [
        1,
        0,
    ]
