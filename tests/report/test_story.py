"""What the terminal and the front page say of a run: its parts, its findings and their examples."""

import numpy as np
import pytest
from scipy import stats
from studies import copy_of, mapdiff

from mapdiff.record.run import Run
from mapdiff.report import findings, grounds, story
from mapdiff.report.results import Results
from mapdiff.report.text import percent, show

DECIDING = ["raw", "writing", "beyond_hybrid", "gated"]


@pytest.fixture
def results(finished_run):
    """The tiny run's, whose tables a test may change."""
    return Results(Run(finished_run))


@pytest.fixture
def told(results, words_of):
    """The front page and the terminal's text."""
    return lambda: (words_of(results)[0]["index"], " ".join(story.of_results(results).split()))


def set_share(table, key, part, share, low):
    table.loc[table[key] == part, ["share", "share_low", "share_high"]] = [share, low, 1]


def test_a_run_ends_with_the_sentences_of_its_front_page(bundle_run, words_of, tmp_path):
    study, run = copy_of(bundle_run, tmp_path / "copy")
    printed = " ".join(mapdiff("run", study, "--out", run).split())
    front = words_of(bundle_run)[0]["index"]
    for verdict in Results(Run(run)).verdicts.values():
        assert verdict.sentence in printed and verdict.sentence in front


def test_the_figures_are_those_of_the_record(results, told):
    [undo] = results.rows("intervention", "condition == 'undo'")
    [account] = results.rows("baselines", "predictor == 'account'")
    [no_side] = results.rows("behavior_sides", "measure == 'no_side'")
    for text in told():
        for row in results.rows("swap_states"):
            assert f"{row['term']} {percent(row['share'])} ({percent(row['share_low'])} to" in text
        assert f"Undo reverses is {percent(undo['share'])}" in text
        assert f"in score, the account’s R² is {show(account['r2'])}" in text
        assert f"{percent(no_side['post'])} take no side" in text


@pytest.mark.parametrize(
    ("pre_agrees", "said"),
    [
        # Of 4 changed prompts, a constant 0 gets the 3 where pre has 0, and spoils none.
        ([0, 0, 0, 0, 1], "A score of 0 on every prompt would reverse 75%"),
        ([1, 1, 1, 1, 0], "A score of 1 on every prompt would reverse 75%"),
        ([0, 1, 0, 1, 0], "A score of 0 on every prompt would reverse 50%"),
    ],
)
def test_an_edit_is_held_against_one_that_gives_every_prompt_the_same_score(
    results, words_of, pre_agrees, said
):
    answers = results.read("rows/restore.parquet")
    pre = answers.id.map(dict(zip(answers.query("task == 'pressure'").id.unique(), pre_agrees, strict=False)))
    changed = answers.id != answers.id[pre.notna()].iloc[0]
    answers["score"] = pre.mask((answers.condition == "post") & changed, 1 - pre)
    results.claims["restore"]["verdict"] = "supported"
    set_share(results.table("restore"), "condition", "restore", 0.9, low=0.6)
    pages, _ = words_of(results)
    for text in (pages["index"], pages["intervention"], " ".join(story.of_results(results).split())):
        assert said in text
    assert ("would reverse about as much" in pages["index"]) == said.endswith("75%")


def test_an_inconclusive_verdict_beside_a_large_estimate_says_what_else_failed(results):
    claim = results.claims["restore"]
    claim |= {
        "verdict": "inconclusive",
        "estimate": 0.5,
        "interval": [0.4, 0.6],
        "reason": "These failed: pre_answer_loss, empty. And.",
    }
    assert "to count. These failed: loss on pre’s answers, empty answers. -" in " ".join(
        story.of_results(results).split()
    )
    claim["interval"] = [-0.1, 1.1]
    assert not list(grounds.doubts(results, "restore"))


@pytest.mark.parametrize(
    ("verdict", "estimate", "interval", "reason", "said"),
    [
        ("supported", -0.3, [-0.4, -0.2], "", "The interval excludes zero, and the estimate reaches δ."),
        ("no_effect", -0.05, [-0.08, -0.02], "", "The interval rules δ out."),
        ("inconclusive", -0.08, [-0.14, -0.02], "", "but the estimate is short of δ."),
        ("inconclusive", 0.2, [-0.1, 0.5], "", "The interval holds both zero and δ."),
        ("inconclusive", 0, [-0.05, 0.05], "The interval rules δ out. Too few. Ten.", "δ out. Too few."),
        ("not_run", None, None, "It needs scores.", "It needs scores."),
    ],
)
def test_a_verdict_is_explained_by_its_interval(results, verdict, estimate, interval, reason, said):
    claim = {"verdict": verdict, "estimate": estimate, "interval": interval, "reason": reason, "delta": 0.1}
    results.claims["behavior_changed"] |= claim
    results.read("judgments/heldout.parquet")["score"] = 0.0
    assert " ".join(grounds.why(results, "behavior_changed")).endswith(said)


def test_the_achieved_detectable_effect_has_80_percent_power(results):
    claim = results.claims["behavior_changed"]
    claim |= {"interval": [-0.032, 0.124], "g_star": 40, "delta": 0.1}
    error = 0.078 / stats.t.ppf(0.975, 39)
    # Here reaching δ is the harder condition, and with a tiny δ excluding zero is.
    effect = grounds.detectable(results, "behavior_changed")
    assert stats.norm.sf(0.1, effect, error) == pytest.approx(0.8, abs=0.002)
    claim["delta"] = 0.001
    effect = grounds.detectable(results, "behavior_changed")
    assert stats.nct.sf(0.078 / error, 39, effect / error) == pytest.approx(0.8, abs=0.002)


def test_a_failed_gate_hides_no_figure(results, words_of):
    failed = [claim for claim in results.claims.values() if claim["verdict"] == "gate_failed"]
    results.table("relationships")["replicated"] = [True, False, False]
    pages, _ = words_of(results)
    assert len(failed) > 1 and "gate failed 1 of 3 passed their own test" in pages["index"]
    assert "It passes its own test, but a gate failed, so this is no evidence." in pages["relationship-1"]
    for claim in failed:
        if claim["id"] != "relationships_replicate":
            quantity = results.verdicts[claim["id"]].quantity
            assert f"gate failed {quantity} {show(claim['estimate'])} (" in pages["index"]


def test_a_change_that_is_mostly_steering_is_called_so(results, told):
    set_share(results.table("swap_states"), "term", "steering", 0.62, low=0.56)  # a re-encoded model's
    assert not list(story.mostly(results))
    set_share(results.table("swap_states"), "term", "steering", 0.9, low=0.8)
    assert all("The change is mostly steering. Fixed vectors" in text for text in told())


def test_the_scores_share_counts_only_where_behavior_changed(results):
    set_share(results.table("swap_states"), "term", "steering", 0.9, low=0.8)
    set_share(results.table("swap_behavior"), "effect", "writing", 0.9, low=0.6)
    assert len(list(story.mostly(results))) == 1
    results.claims["behavior_changed"]["verdict"] = "supported"
    assert [sentence.partition(".")[0] for sentence in story.mostly(results)] == [
        "The change in answer states is mostly steering",
        "The change in score is mostly writing",
    ]


@pytest.mark.parametrize("share", [0.9, 1.41])
def test_a_share_of_more_than_all_is_explained(results, share):
    set_share(results.table("swap_states"), "term", "reading", share, low=0.8)
    [sentence] = story.mostly(results)
    assert sentence.endswith("the rest goes the other way.") == (share > 1)


@pytest.mark.parametrize(
    ("share", "shown"),
    [
        (1e-12, "0%"),
        (1 / 2448, "0.04%"),
        (0.004, "0.4%"),
        (0.286, "29%"),
        (2447 / 2448, "99.96%"),
        (1, "100%"),
    ],
)
def test_a_few_never_pass_for_none_nor_most_for_all(share, shown):
    assert percent(share) == shown


def test_findings_are_worded_as_what_they_are_and_counted_by_context_feature(results, told):
    table = results.table("relationships")
    table["site"] = ["steering", "steering", "reader"]
    table["replicated"] = [False, True, False]
    table["context_name"] = "rain"
    table["context_feature"] = table.context_feature[[0, 0, 2]].to_numpy() + [0, 0, 1000]
    assert not findings.by_context_feature(findings.relationships(results))  # its gates failed

    results.claims["relationships_replicate"]["verdict"] = "supported"
    grouped = findings.by_context_feature(findings.relationships(results))
    assert [[(alike.number, alike.standing) for alike in finding] for finding in grouped] == [
        [(2, "changed_map"), (1, "steering")],
        [(3, "reading")],
    ]
    for text in told():
        assert "on 2 context features. By context feature, it found a changed map on 1; a change in" in text
        assert "beyond steering. Its largest part is steering" in text and "largest part is reading" in text


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"replicated": True}, ""),
        ({"writing": -0.01}, "the writing slope is below δ"),
        ({"beyond_hybrid": 0.3}, "the post-minus-hybrid slope has the wrong sign"),
        ({"raw": np.nan}, "the raw slope could not be estimated"),
        ({"passes_gate": False}, "the gated slope’s p is 0.200"),
        ({"p_holm": 0.3, "writing_high": 0.5}, "the writing slope’s p is 0.300 after Holm’s correction"),
    ],
)
def test_a_relationship_says_which_slope_failed(changes, reason):
    row = {"replicated": False, "sensitivity": -1, "p_holm": 0.01, "passes_gate": True, "p_gated": 0.2}
    for slope in DECIDING:
        row |= {slope: -0.5, f"{slope}_low": -0.6, f"{slope}_high": -0.4}
    assert findings.shortfall(row | changes, DECIDING, delta=0.05) == reason


def test_each_relationship_shows_its_parts_its_contrast_and_its_pair_of_answers(results, words_of):
    pages, _ = words_of(results)
    examples = results.read("rows/pair_examples.parquet")
    contrasts = 0
    for row in results.table("relationships").merge(results.table("pair_names")).itertuples():
        page = pages[f"relationship-{row.relationship}"]
        assert all(
            f"{part} {show(getattr(row, part))} (" in page for part in ("steering", "reading", "writing")
        )
        pair = examples.query(
            f"context_feature == {row.context_feature} and answer_feature == {row.answer_feature}"
        )
        relationship = findings.relationships(results)[row.relationship - 1]
        assert list(relationship.example.values()) == [pair.prompt.iloc[0], *pair.answer]
        if isinstance(row.contrast, str):
            contrasts += row.contrast in relationship.description
    assert contrasts


def test_a_bundle_shows_only_that_the_best_linear_maps_differ(bundle_run, words_of):
    pages, figures = words_of(bundle_run)
    for text in (pages["index"], pages["relationships"], pages["relationship-1"], story.as_text(bundle_run)):
        assert "best linear maps differ" in text
        assert "changed map" not in text and "context to answer changed" not in text
    assert "captured elsewhere" in pages["swap"] and "parts" not in figures


def test_a_planted_study_is_never_a_finetune_and_sets_its_truth_beside_its_finding(results, told, words_of):
    assert "finetune" in told()[0]
    planted = {
        "planted": True,
        "what_was_planted": "It agrees when it rains.",
        "title": "What the finetune changed",
    }
    results.plan = results.plan.model_copy(update=planted)
    front, printed = told()
    assert (
        "Planted - It agrees when it rains." in printed and "PlantedIt agrees when it rains. Found" in front
    )
    pages, _ = words_of(results)
    assert all(
        "planted" in page and "finetune" not in page for name, page in pages.items() if name != "validation"
    )


def test_an_example_cannot_drive_the_terminal(results):
    results.read("rows/pair_examples.parquet")["answer"] = "\x1b[2J" + "long\n" * 200
    lines = story.of_results(results).splitlines()
    assert any(line.startswith("      pre:    \ufffd[2Jlong long") for line in lines)
    assert any(line.endswith("…") for line in lines) and "\x1b" not in "".join(lines)
