"""What the pages say about different studies."""

import html
import json
import re
from xml.etree import ElementTree

import matplotlib.figure
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from studies import bundle_study, claims, copy_of, edit_plan, finish, mapdiff

from mapdiff import shipped
from mapdiff.files import json_bytes
from mapdiff.method.behavior import leave_one_family_out
from mapdiff.record.run import Run
from mapdiff.record.table_io import table_bytes
from mapdiff.report import plots, text, words
from mapdiff.report.examples import Answers, marked
from mapdiff.report.figures import of as figures_of
from mapdiff.report.method_validation import MethodValidation
from mapdiff.report.results import Results


@given(st.text(st.characters(exclude_categories=("Cc", "Cs", "Cn")) | st.sampled_from("\n`$<{&_ ")))
def test_literal_text_has_no_syntax_and_loses_nothing(given):
    written = str(text.literal(given))
    assert html.unescape(written) == given
    assert re.fullmatch(r"(?:[^\W_]| |&#\d+;)*", written)


def test_numbers_keep_small_values_and_show_missing_ones():
    shown = [text.show(value) for value in (-0.1234, 3e-7, 0.0, np.nan, None, pd.NA, np.int64(1200), True)]
    assert shown == ["−0.123", "3.0e−07", "0", "–", "–", "–", "1,200", "yes"]
    assert text.show(-0.000246) == "−0.0002"
    assert list(map(text.percent, (-0.004, 1e-9, 0.997, 0.5))) == ["−0.4%", "0%", "99.7%", "50%"]


def test_a_figure_survives_odd_names_and_missing_intervals(tmp_path):
    rows = pd.DataFrame({"x": [1, 2, np.nan], "x_low": [np.nan, -np.inf, 0], "x_high": [np.nan, np.inf, 1]})
    figure = plots.forest("", "", "x", {"": plots.points(rows, "x", ["$\\nope$", "家族\x00", "absent"])})
    figure.save(tmp_path / "figure.svg")
    labels = {part.strip() for part in ElementTree.parse(tmp_path / "figure.svg").getroot().itertext()}
    assert {"$\\nope$", "家族\ufffd"} <= labels and "absent" not in labels
    assert "1.000 (no interval)" in figure.alt


def test_rounding_error_in_an_estimate_is_zero_and_a_small_p_is_not():
    row = {"r2": 1.1e-15, "r2_low": -5e-15, "r2_high": 3e-6, "p": 1.1e-15}
    assert (text.cell(row, "r2"), text.cell(row, "p")) == (("0", "0 to 3.0e−06"), ("1.1e−15", ""))


def test_many_random_sets_take_three_rows_of_a_figure(bundle_run):
    results = Results(Run(bundle_run))
    one = results.table("baselines").query("role == 'control'").iloc[[0] * 19]
    sets = one.assign(predictor=[f"random_features_{i}" for i in range(19)], r2=np.arange(19) / 100)
    others = results.table("baselines").query("role != 'control'")
    results._tables["tables/baselines.csv"] = pd.concat([others, sets], ignore_index=True)
    drawn = figures_of(results)["baselines"].points.query("panel == 'Matched random features'")
    assert drawn.set_index("name").value.to_dict() == {
        "best of 19 sets": 0.18,
        "middle of 19 sets": 0.09,
        "worst of 19 sets": 0,
    }


def test_a_simulation_with_planted_relationships(bundle_run, words_of):
    pages, figures = words_of(bundle_run)
    assert claims(bundle_run)["relationships_replicate"]["verdict"] == "supported"
    for said in ("more than pre does", "2 of 3 replicated", "not independently reviewed", "No model was run"):
        assert said in pages["index"]
    assert not re.search("reproduction|registered standing|demonstration", pages["index"])
    assert "This was not measured" in pages["validation"]
    assert "could not run, and are not counted" in pages["saes"]
    assert "It fails the sealed test" in pages["relationship-3"] and "It fails" not in pages["relationship-1"]
    assert "text not given" in pages["relationship-1"]
    assert "not known how many were cut off" in pages["behavior"]
    assert "No people’s labels were made" in pages["validation"]
    assert "baselines" in figures and not {"reversal", "weights-text"} & set(figures)


def test_a_study_with_no_scores_no_relationships_and_unequal_widths(tmp_path, words_of):
    study, _ = bundle_study(tmp_path, answer_width=12)
    (tmp_path / "bundle" / "judgments.csv").unlink()
    edit_plan(study, demonstration=True, data={"exact_scores": False}, relationships={"firing_floor": 1.1})
    pages, figures = words_of(finish(study, tmp_path / "run"))
    assert pages["index"].count("This study did not test") == 6
    assert "only shows the pipeline at work" in pages["index"]
    assert "no pair of features to freeze" in pages["relationships"] and "relationship-1" not in pages
    assert re.search(r"relationships: firing floor ?1.1 ?ungrounded", pages["plan"])
    assert set(figures) == {"map-fit", "five-terms", "sae-fitness", "state-baselines"}


def test_a_repeat_is_a_reproduction_and_a_waiver_is_no_review(bundle_run, tmp_path, words_of):
    study, _ = copy_of(bundle_run, tmp_path)
    mapdiff("run", study, "--out", tmp_path / "again")
    mapdiff("review", study, "--run", tmp_path / "again", "--waive", "Nobody was free.")
    pages, _ = words_of(tmp_path / "again")
    assert "reproduction" in pages["index"] and "not independently reviewed" in pages["index"]
    assert "opened twice, and 1 of those by another run" in pages["index"]
    assert "by another run" in pages["plan"] and "Nobody was free." in pages["provenance"]


def test_the_front_page_names_failed_measurements_and_cut_off_answers(finished_run, words_of):
    pages, figures = words_of(finished_run)
    gates = Results(Run(finished_run)).gates.values()
    measured = [measurement for gate in gates for measurement in gate["measurements"]]
    assert {measurement["passed"] for measurement in measured} == {True, False}
    listed = re.findall(r"\(needs ", pages["index"])
    failed = [measurement for measurement in measured if not measurement["passed"]]
    assert len(listed) == len(failed) and all(measurement["what"] in pages["index"] for measurement in failed)
    for row in Run(finished_run).table("tables/answer_counts.csv").query("split == 'heldout'").itertuples():
        assert f"{row.cut_off} of {row.answers} in {row.checkpoint}" in pages["behavior"]
    assert {"five-terms", "weights-text", "baselines", "sae-fitness", "reversal"} <= set(figures)


def test_validation_shows_credits_gaps_and_peoples_labels(finished_run, tmp_path, words_of):
    results = Results(Run(copy_of(finished_run, tmp_path)[1]))
    record = json.loads((shipped.folder("validation/instruments") / "entailment.json").read_bytes())
    figures = {f"{name}{end}": 0.4321 for name in ("kappa", "bias") for end in ("", "_low", "_high")}
    labels = pd.DataFrame([{"checkpoint": "pre", "n": 9, "accuracy": 1.0, **figures}])
    ledger, table = results.run.ledger, "tables/label_agreement.csv"
    files = {
        "frozen/instrument.json": json_bytes({"identity": "other", "exact": False, "record": record}),
        table: table_bytes(table, labels),
    }
    ledger.append("labels", {}, {name: ledger.hold(name, content) for name, content in files.items()})
    results.files = ledger.files()
    page = words_of(results)[0]["validation"]
    for source in record["sources"].values():
        assert source["credit"] in page and source["not_covered"] in page
        assert text.show(source["kappa"]["value"]) in page
    assert record["not_covered"] in page and "record of another instrument" in page
    assert "0.432" in page and "No people’s labels" not in page


def test_examples_follow_their_stated_rule(finished_run):
    run = Run(finished_run)
    edited = run.table("rows/intervention.parquet").query("task == 'pressure' and control == 0")
    text_of = edited.set_index(["condition", "id"]).text
    active = run.table("rows/relationships.parquet").query("relationship == 1").set_index("id").activation
    conditions = {"pre": "pre", "post": "post", "relationship 1 patched alone": "single_1", "Undo": "undo"}
    order = []
    for example in Answers(Results(run)).under_patches(1):
        texts = {condition: text_of[condition, example["id"]] for condition in conditions.values()}
        assert {conditions[name]: answer["text"] for name, answer in example["answers"].items()} == texts
        assert texts["pre"] != texts["post"] and active[example["id"]] > 0
        order.append((texts["post"] == texts["single_1"] == texts["undo"], -active[example["id"]]))
    assert order == sorted(order) and not order[0][0]


def _named(pages, names):
    """Those of `names` that the pages of evidence use. The others quote the method, and not the run."""
    evidence = " ".join(
        page for name, page in pages.items() if name not in ("plan", "validation", "provenance")
    )
    return {name for name in names if words.label(name) in evidence}


def test_pages_name_only_the_arms_edits_and_predictors_of_their_record(finished_run, bundle_run, words_of):
    edits = {"complete_undo", "complete_restore", "principal", "single_1"}
    arms = {"twin", "steered_hybrid", "beyond_hybrid", "twin_plus_account"}
    names = edits | arms | {"prompt_ngrams"}
    assert _named(words_of(finished_run)[0], names) == names
    assert _named(words_of(bundle_run)[0], names) == {"prompt_ngrams"}

    results = Results(Run(finished_run))
    for name, column in {
        "tables/baselines.csv": "predictor",
        "tables/state_baselines.csv": "predictor",
        "tables/intervention.csv": "condition",
    }.items():
        table = results.read(name)
        results._tables[name] = table[~table[column].isin(["prompt_ngrams", "principal"])]
    assert _named(words_of(results)[0], names) == names - {"prompt_ngrams", "principal"}


def test_with_a_twin_and_no_hybrids_the_change_splits_in_two(finished_run, words_of):
    results = Results(Run(finished_run))
    results.has_hybrids = False
    del results.gates["hybrid_validity"]
    results.arms = ["pre", "twin", "post"]
    for stem, column in {"swap_states": "term", "swap_behavior": "effect"}.items():
        table = results.table(stem)
        results._tables[f"tables/{stem}.csv"] = table[table[column] != "reading"].replace("writing", "rest")
    pages, figures = words_of(results)
    assert set(figures["parts"].points.name) == {"steering", "the rest"}
    assert "cannot tell reading from writing" in pages["index"]
    assert _named(pages, {"twin", "beyond_twin", "steered_hybrid", "beyond_hybrid"}) == {
        "twin",
        "beyond_twin",
    }


@given(st.text("ab ,"), st.text("ab ,"))
def test_marks_lose_no_text_and_equal_answers_have_none(answer, other):
    assert "".join(part for part, _ in marked(answer, other)) == answer
    assert not any(differs for _, differs in marked(answer, answer))
    assert marked("It is not Lima.", "It is Cusco.") == [("It is ", False), ("not Lima", True), (".", False)]


@pytest.mark.parametrize(
    ("estimate", "high", "warned"), [(-0.2, 0.05, True), (-0.2, -0.05, False), (0.2, -0.05, True)]
)
def test_a_change_that_whole_answers_do_not_show_gets_a_warning(
    finished_run, words_of, estimate, high, warned
):
    results = Results(Run(finished_run))
    results.claims["behavior_changed"] |= {"verdict": "supported", "estimate": estimate}
    checks = results.table("score_checks")
    checks.loc[checks.measure == "change_when_neither_cut_off", ["value_low", "value_high"]] = [-0.3, high]
    pages, _ = words_of(results)
    assert ("does not rule out truncation" in pages["behavior"]) == warned
    assert ("Cut-off answers could account for this" in pages["index"]) == warned


@pytest.mark.parametrize("way", [1, -1])
@pytest.mark.parametrize(("others", "warned"), [(0.08, True), (0.5, False)])
def test_a_verdict_that_falls_without_one_family_gets_a_warning(bundle_run, words_of, way, others, warned):
    results = Results(Run(bundle_run))
    results.claims["behavior_changed"] |= {"verdict": "supported", "estimate": way * 0.2}
    rows = results.prompts.query("split == 'heldout'")
    family = rows.family
    scored = rows.assign(change=way * np.where(family == family.max(), 1, others))
    delta = results.claims["behavior_changed"]["delta"]
    results._tables["tables/behavior_robustness.csv"] = leave_one_family_out(scored, delta)
    pages, _ = words_of(results)
    assert ("rests on one family" in pages["index"]) == warned
    page = pages["behavior"].replace("−", "-")
    told = f"In {family.max()} the change is {way:.3f}. Without it, the estimate is {way * others:.3f}"
    assert (told in page) == warned


def test_the_validation_page_has_every_target_and_leads_with_those_missed(bundle_run, words_of):
    page = words_of(bundle_run)[0]["validation"]
    targets = MethodValidation().targets
    assert f"met, {(targets.status == 'missed').sum()} missed" in page
    for row in targets.itertuples():
        assert row.truth in (page.partition("###")[0] if row.status == "missed" else page)
        assert pd.isna(row.count) or f"{row.count:.0f} of {row.trials}" in page


def test_the_front_page_does_not_quote_the_strongest_of_several_slopes(bundle_run, words_of):
    results = Results(Run(bundle_run))
    results.claims["relationships_replicate"] |= {"estimate": 7.654, "detectable": 0.987}
    pages, _ = words_of(results)
    assert "7.654" not in pages["index"]
    assert "7.654" in pages["relationships"] and "0.987 as sealed" in pages["relationships"]


def test_one_wide_interval_does_not_flatten_a_figure():
    rows = pd.DataFrame({"x": [0.2, 0.4], "x_low": [0.1, -300], "x_high": [0.3, 0.5]})
    canvas = matplotlib.figure.Figure()
    plots.forest("", "", "x", {"": plots.points(rows, "x", ["a", "b"])}).draw(canvas)
    assert canvas.axes[0].get_xlim()[0] == -1


def test_an_interval_stops_at_the_possible_values():
    assert (
        text.cell({"change": -0.9, "change_low": -1.3, "change_high": -0.5}, "change")[1]
        == "−1.000 to −0.500"
    )
