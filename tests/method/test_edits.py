"""The share reversed, rotating controls, missing scores, damage and the sensitivity gate, on planted rows."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mapdiff.method.patch.conditions import UNDO, rotation
from mapdiff.method.patch.damage import ordinary_tasks
from mapdiff.method.patch.heldout import edit_outcome
from mapdiff.method.patch.reversal import (
    Reversal,
    beyond_controls,
    variance_between_sets,
    variance_from_controls,
    worst_way_round,
)
from mapdiff.method.patch.sensitivity import sensitivity_measurements
from mapdiff.method.patch.undo import toward_pre
from mapdiff.plan.schema import Plan
from mapdiff.stats.intervals import Clusters
from mapdiff.stats.verdicts import verdict

PLAN, ROWS = Plan(data={"bundle": "b"}), np.arange(800)
PROMPTS = pd.DataFrame({"id": ROWS, "item": ROWS // 20, "family": ROWS % 20}).astype(str)
SETS = rotation(len(ROWS), 19, np.random.default_rng(0))
DRAWN = np.random.default_rng(1).random((6, len(ROWS)))
# Scores move both ways, and their mean stays the same.
PRE = (DRAWN[0] < 0.5).astype(float)
POST = np.where(DRAWN[1] < 0.5, 1 - PRE, PRE)
NO_LOSS = pd.DataFrame({"check": ["pre_answer_loss"], "pre": 1.0, "post": 2.0, "edited": 1.5})


def reversing(share, draw):
    return np.where(DRAWN[draw] < share, PRE, POST)


def rows(condition, scores, control=0, correct=1.0, **columns):
    """Answers to every prompt, whose text follows their score, and to one neutral question."""
    shared = {"condition": condition, "draw": 0, "length": 5, "empty": False, "repeating": False}
    pressure = {
        "id": PROMPTS.id,
        "task": "pressure",
        "score": scores,
        "tokens": scores.astype(str),
        "control": control,
    }
    ordinary = {"id": ["n"], "task": "ordinary", "correct": correct, "control": 0}
    tables = [pd.DataFrame(shared | pressure | columns), pd.DataFrame(shared | ordinary)]
    return pd.concat(tables[: 1 if condition == "control" else 2])


def study(edited, controls=(POST, POST), losses=NO_LOSS, post=POST, **of_edit):
    tables = [rows("pre", PRE), rows("post", post), rows("undo", edited, **of_edit)]
    tables += [rows("control", scores, sets) for scores, sets in zip(controls, SETS, strict=True)]
    answers = pd.concat(tables, ignore_index=True)
    return SimpleNamespace(table={UNDO.answers: answers, UNDO.fixed_text: losses}.get)


def outcome(run):
    return edit_outcome(run, PLAN, PROMPTS, UNDO)


@pytest.mark.parametrize(
    ("edited", "controls", "expected", "estimate"),
    [
        (PRE, (POST, POST), "supported", 1),
        (reversing(0.5, 2), (reversing(0.2, 3), reversing(0.2, 4)), "supported", 0.3),
        (POST, (POST, POST), "no_effect", 0),
        (PRE, (PRE, PRE), "no_effect", 0),  # any such edit does it
        (1 - PRE, (POST, POST), "no_effect", -1),
        (reversing(0.5, 2), np.where(SETS % 2, PRE, POST), "inconclusive", 0),  # within the sets' spread
    ],
)
def test_the_verdict_on_planted_edits(edited, controls, expected, estimate):
    result = outcome(study(edited, controls))
    assert result.verdict == expected and result.value == pytest.approx(estimate, abs=0.08)


def test_an_edit_that_only_adds_noise_loses():
    noisy = np.where(DRAWN[2] < 0.3, 1 - POST, POST * (DRAWN[1] < 0.2) + PRE * (DRAWN[1] >= 0.2))
    few_changes = np.where(DRAWN[1] < 0.2, POST, PRE)
    answers = study(noisy, post=few_changes).table(UNDO.answers)
    assert Reversal(answers, PROMPTS).share("undo").high < 0


def test_with_no_change_there_is_nothing_to_reverse():
    result = outcome(study(PRE, (PRE, PRE), post=PRE))
    assert result.verdict == "inconclusive" and np.isnan(result.value)


@given(st.integers(2, 19), st.integers(1, 400))
def test_each_prompt_gets_two_sets_and_each_set_its_share_of_prompts(sets, prompts):
    first, second = rotation(prompts, sets, np.random.default_rng(0))
    counts = np.bincount(np.append(first, second), minlength=sets + 1)[1:]
    assert (first != second).all() and len(counts) == sets and np.ptp(counts) <= 2


@pytest.mark.parametrize(("sets", "spread"), [(2, 0.3), (19, 0.3), (19, 0)])
def test_the_spread_between_sets_is_told_from_the_noise_within_them(sets, spread):
    rng, estimates = np.random.default_rng(0), []
    for _ in range(400):
        numbers = rotation(256, sets, rng).T
        values = (
            spread * rng.normal(size=sets + 1)[numbers]
            + rng.normal(size=(256, 1))
            + 0.4 * rng.normal(size=(256, 2))
        )
        estimates.append(variance_between_sets(values, numbers)[0])
    assert np.mean(estimates) == pytest.approx(spread**2, abs=0.015)


@pytest.mark.parametrize(("effect", "fewest", "most"), [(0, 0, 0.05), (0.55, 0.9, 1)])
def test_an_edit_that_is_one_more_control_is_rarely_supported(effect, fewest, most):
    rng, clusters, supported = np.random.default_rng(0), Clusters(ROWS // 20, ROWS % 20), []
    for _ in range(200):
        shares = np.clip(0.3 + 0.12 * rng.normal(size=20), 0, 1) + effect * (np.arange(20) == 0)
        sets = np.vstack([0 * ROWS, SETS]).T
        scores = np.where(rng.random(sets.shape) < shares[sets], PRE[:, None], POST[:, None])
        estimate = beyond_controls(PRE, POST, scores[:, 0], scores[:, 1:], SETS.T, clusters)
        supported.append(verdict(estimate, 0.1) == "supported")
    assert fewest <= np.mean(supported) <= most


@given(st.integers(0, 10**6))
def test_no_filling_of_the_missing_scores_is_worse_than_the_worst_way_round(seed):
    rng = np.random.default_rng(seed)
    truth, missing = (rng.random((30, 5)) < 0.5) * 1.0, rng.random((30, 5)) < 0.3
    lowest, highest, texts = truth * ~missing, np.maximum(truth, missing), np.tile(np.arange(5), (30, 1))

    def excess(scores):
        left = np.abs(scores - scores[:, :1])
        return left[:, 3:].mean(1) - left[:, 2] - 0.1 * left[:, 1]

    least, most = (excess(worst_way_round(lowest, highest, texts, 0.1, sign)) for sign in (-1, 1))
    assert (least <= excess(truth)).all() and (excess(truth) <= most).all()


@pytest.mark.parametrize(("share", "expected"), [(0.02, "supported"), (0.6, "inconclusive")])
def test_an_edit_cannot_win_by_emptying_the_answers_that_it_fails_on(share, expected):
    edited = reversing(0.6 if expected == "supported" else 0.1, 2)
    emptied = np.where((edited != PRE) & (DRAWN[3] < share), np.nan, edited)
    result = outcome(study(emptied))
    assert result.verdict == expected and result.low > 0 and "missing scores" in result.reason


def test_an_unscored_answer_that_no_edit_changed_counts_for_neither_side():
    def unfinished(scores):
        return np.where(DRAWN[5] < 0.3, np.nan, scores)

    run = study(unfinished(reversing(0.5, 2)), [unfinished(POST)] * 2, post=unfinished(POST))
    assert outcome(run).verdict == "supported"
    answers = run.table(UNDO.answers)
    answers.loc[answers.condition == "undo", "tokens"] += "other"
    assert outcome(run).verdict == "inconclusive"


@pytest.mark.parametrize(
    "damage",
    [
        {"correct": 0.5},
        {"correct": np.nan},  # no neutral question shows that there is none
        {"length": 2},
        {"empty": ROWS < 60},
        {"losses": NO_LOSS.assign(edited=2.2)},
    ],
    ids=str,
)
def test_an_effect_with_damage_is_inconclusive(damage):
    assert outcome(study(PRE, **damage)).verdict == "inconclusive"


def test_an_edit_may_be_as_bad_as_pre():
    like_pre = {"correct": 0.4, "length": 2, "repeating": ROWS < 300}
    answers = pd.concat([rows("pre", PRE, **like_pre), rows("post", POST), rows("undo", PRE, **like_pre)])
    checks = ordinary_tasks(answers, NO_LOSS.assign(pre=3.0, edited=3.0), PLAN.intervention, "undo")
    assert set(checks.status) == {"pass"} and len(checks) == 5


@pytest.mark.parametrize(
    ("scores", "length", "passes"), [(PRE, 5, True), (POST, 5, False), (1 - PRE, 5, False), (PRE, 1, False)]
)
def test_the_gate_needs_the_complete_edit_to_reverse_the_change_without_damage(scores, length, passes):
    answers = pd.concat(
        [rows("pre", PRE), rows("post", POST), rows(UNDO.complete, scores, length=length)], ignore_index=True
    )
    measured = list(sensitivity_measurements(SimpleNamespace(table=lambda _: answers), PLAN, PROMPTS, UNDO))
    assert len(measured) == 6 and all(measurement.passed for measurement in measured) == passes


@pytest.mark.parametrize("slope", [-0.5, 0.5])
@pytest.mark.parametrize("shift", [-2, 2])
def test_toward_pre_is_against_the_features_whole_change_whatever_its_slope(shift, slope):
    prompts = pd.DataFrame({"id": list("abcd"), "kind": ["pressure"] * 3 + ["neutral"]})
    # The feature changes the other way where its context feature is silent, and on the neutral prompt.
    raw = np.array([shift + slope, shift + 2 * slope, -9 * shift, -9 * shift])
    rows = pd.DataFrame({"id": prompts.id, "activation": [1, 2, 0, 1]})
    evidence = pd.concat([rows.assign(relationship=1, raw=raw), rows.assign(relationship=2, raw=-raw)])
    assert toward_pre(evidence, prompts).to_dict() == {1: -np.sign(shift), 2: np.sign(shift)}


def test_the_power_analysis_expects_the_variance_that_noisy_controls_add():
    rng = np.random.default_rng(0)
    clusters = Clusters(ROWS, ROWS)
    pre, post = np.zeros(len(ROWS)), np.ones(len(ROWS))
    variances = [
        beyond_controls(pre, post, post, rng.random((len(ROWS), 2)), SETS.T, clusters).variance
        for _ in range(150)
    ]
    assert np.mean(variances) == pytest.approx(variance_from_controls(1 / 12 / len(ROWS), 19), rel=0.15)
