"""The pages and the sentences of a run of method 2."""

from pathlib import Path

import pytest
from mapdiff.report.headline import headline
from studies import copy_of, mapdiff

from mapdiff.record.run import Run
from mapdiff.report.examples import Answers
from mapdiff.report.results import Results
from mapdiff.report.story import as_text, story
from mapdiff.report.words import AWAY_FROM_PRE


def test_the_front_page_says_what_changed_where_and_what_each_edit_reversed(swapped_run, words_of):
    pages, figures = words_of(swapped_run)
    run, front = Run(swapped_run), pages["index"].replace("−", "-").partition("How sure we are")[0]
    reader = run.table("tables/swap_states.csv").set_index("term").share["reader"]
    assert f"Of the change in answer states, {reader:.0%} (" in front
    for row in run.table("tables/reversal.csv").itertuples():
        assert f" {row.change:+z.2f}" in front
    assert "pre’s whole context state" in front and "This is no evidence" in front
    for row in run.table("tables/relationships.csv").itertuples():
        assert (
            row.sentence in pages["relationships"]
            and row.sentence in pages[f"relationship-{row.relationship}"]
        )
    assert {"reader-writer", "reversal"} <= figures.keys() and "pre reads, post writes" in pages["swap"]


def test_every_feature_that_is_shown_has_a_name_and_examples(swapped_run):
    run, features = Run(swapped_run), Results(Run(swapped_run)).features
    for kind in ("context", "answer"):
        shown = {
            *run.table("tables/shortlist.csv")[f"{kind}_feature"],
            *run.table("tables/account.csv")[f"{kind}_feature"],
        }
        for table in (features.names, features.examples):
            assert shown <= set(table.feature[table.sae == kind])


def test_a_sentence_gives_the_firing_rates_of_the_heldout_answers(account_run):
    from mapdiff.saes.formats import load_sae

    run = Run(account_run)
    row, states = run.table("tables/relationships.csv").iloc[0], run.arrays("states/heldout.safetensors")
    context, answer = (load_sae(account_run / "saes" / kind) for kind in ("context", "answer"))
    where = (
        sum(context.codes(states[f"context_{c}"], [row.context_feature])[:, 0] for c in ("pre", "post")) > 0
    )
    pre, post = (
        (answer.codes(states[f"answer_{c}"][where], [row.answer_feature]) > 0).mean() for c in ("pre", "post")
    )
    assert f"go from {pre:.0%} to {post:.0%};" in row.sentence and post - pre > 0.05
    assert any(said.startswith(row.sentence) for said in story(Results(run))["Relationships"])


def test_a_bundles_site_and_summary_say_that_it_has_no_hybrids(account_run, words_of, tmp_path):
    pages, figures = words_of(account_run)
    assert "captured elsewhere" in pages["swap"] and "account" in figures and "reader-writer" not in figures
    study, run = copy_of(account_run, tmp_path / "copy")
    assert "as no hybrids were run" in " ".join(mapdiff("run", study, "--out", run).split())


def test_each_told_relationship_comes_with_the_prompt_where_it_moved_most(swapped_run, words_of):
    run = Run(swapped_run)
    rows, prompts = run.table("rows/relationships.parquet"), run.asked().set_index("id").prompt
    answers = run.table("answers/heldout.parquet").query("draw == 0").set_index(["id", "checkpoint"]).text
    told, front = story(Results(run))["Relationships"], words_of(swapped_run)[0]["index"]
    cases = 0
    for pair in run.table("tables/relationships.csv").itertuples():
        own = rows[(rows.relationship == pair.relationship) & (rows.activation > 0)].set_index("id").gated
        for said in (said for said in told if f"(relationship {pair.relationship})" in said):
            id_ = own.idxmax() if pair.sensitivity > 0 else own.idxmin()
            texts = {"prompt": prompts[id_], "pre": answers[id_, "pre"], "post": answers[id_, "post"]}
            lines = [f"{name}: {' '.join(text.split())}" for name, text in texts.items()]
            assert said.splitlines()[1:] == lines and all(line in front for line in lines)
            cases += 1
    assert cases


def test_a_relationship_has_no_example_where_the_bundle_has_no_text(account_run):
    assert Run(account_run).table("answers/heldout.parquet").text.isna().all()
    assert not any("\n" in said for said in story(Results(Run(account_run)))["Relationships"])


def test_an_example_cannot_drive_the_terminal(swapped_run, monkeypatch):
    answer = {"text": "\x1b[2J" + "long\n" * 200, "note": ""}
    monkeypatch.setattr(Answers, "_of", lambda *_: answer)
    lines = as_text(swapped_run).splitlines()
    assert any(line.startswith("      pre: \ufffd[2Jlong long") for line in lines)
    assert any(line.endswith("…") for line in lines) and "\x1b" not in "".join(lines)


@pytest.fixture
def published():
    return Results(Run(Path(__file__).parents[2] / "analyses" / "smollm2-swap"))


def test_an_edit_says_when_its_sealed_direction_leads_away_from_pre(published):
    undo, restore = story(published)["Edits"]
    assert "moves the score by +0.04 (" in restore and "A full reversal there is −0.04 (" in restore
    assert AWAY_FROM_PRE in undo and AWAY_FROM_PRE in restore
    rows = published.table("reversal")
    rows.loc[rows.claim == "restore", "gap"] *= -1
    assert [AWAY_FROM_PRE in said for said in story(published)["Edits"]] == [True, False]


def test_a_supported_prediction_is_told_beside_what_predicts_better(published):
    assert "less well than a simple baseline" in headline(published)[2]
    assert "do better in 3 of 5 control sets" in story(published)["Prediction"][-1]
    rows = published.table("baselines")
    rows.loc[rows.predictor == "account", "r2"] = 0.5
    assert "less well" not in headline(published)[2]
    assert "do better in 0 of 5 control sets" in story(published)["Prediction"][-1]
