"""What the pages say about different studies."""

import html
import json
import re
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from studies import bundle_study, claims, copy_of, edit_plan, finish, mapdiff

from mapdiff import shipped
from mapdiff.codehash import RELEASE
from mapdiff.files import json_bytes
from mapdiff.method.behavior import leave_one_family_out
from mapdiff.plan.schema import Plan
from mapdiff.record.run import Run
from mapdiff.record.table_io import table_bytes
from mapdiff.report import derived, plots, text, words
from mapdiff.report.examples import Answers, marked
from mapdiff.report.method_validation import Method
from mapdiff.report.results import Results

PLAN = Plan(data={"bundle": "b"})


@given(st.text(st.characters(exclude_categories=("Cc", "Cs", "Cn")) | st.sampled_from("\n`$<{&_ ")))
def test_literal_text_has_no_syntax_and_loses_nothing(given):
    written = str(text.literal(given))
    assert html.unescape(written) == given
    assert re.fullmatch(r"(?:[^\W_]| |&#\d+;)*", written)


def test_numbers_keep_small_values_and_show_missing_ones():
    shown = [text.show(value) for value in (-0.1234, 3e-7, 0.0, np.nan, None, pd.NA, np.int64(1200), True)]
    assert shown == ["−0.123", "3.0e−07", "0", "–", "–", "–", "1,200", "yes"]
    assert text.show(-0.000246) == "−0.0002"


def test_a_figure_survives_odd_names_and_missing_intervals(tmp_path):
    rows = pd.DataFrame({"x": [1, 2, np.nan], "x_low": [np.nan, -np.inf, 0], "x_high": [np.nan, np.inf, 1]})
    figure = plots.forest("", "", "x", {"": plots.points(rows, "x", ["$\\nope$", "家族\x00", "absent"])})
    figure.save(tmp_path / "figure.svg")
    labels = {part.strip() for part in ElementTree.parse(tmp_path / "figure.svg").getroot().itertext()}
    assert {"$\\nope$", "家族\ufffd"} <= labels and "absent" not in labels
    assert "1.000 (no interval)" in figure.alt


@pytest.mark.parametrize(("estimate", "way"), [(0.2, "more"), (-0.2, "less")])
def test_the_answer_follows_the_sign(estimate, way):
    claim = {"id": "behavior_changed", "verdict": "supported", "estimate": estimate}
    assert f"{way} than pre" in words.answer(claim | {"delta": 0.1, "interval": None}, PLAN)


@pytest.mark.parametrize(
    ("id_", "ends", "said"),
    [
        ("behavior_changed", [-0.13, -0.03], True),
        ("behavior_changed", [-0.13, 0.03], False),
        ("predicts_behavior", [0.01, 0.15], True),
        ("relationships_replicate", [0.2, 0.4], False),  # a raw slope, which context movement can explain
    ],
)
def test_an_inconclusive_answer_says_when_only_the_size_is_open(id_, ends, said):
    claim = {"id": id_, "verdict": "inconclusive", "estimate": np.mean(ends), "interval": ends, "delta": 0.1}
    assert (
        "cannot tell" in words.answer(claim, PLAN) and ("excludes zero" in words.answer(claim, PLAN)) == said
    )


def test_rounding_error_in_an_estimate_is_zero_and_a_small_p_is_not():
    row = {"r2": 1.1e-15, "r2_low": -5e-15, "r2_high": 3e-7, "p": 1.1e-15}
    assert (text.cell(row, "r2"), text.cell(row, "p")) == (("0", "0 to 3.0e−07"), ("1.1e−15", ""))


def test_many_random_sets_take_three_rows_of_a_figure(bundle_run, words_of):
    results = Results(Run(bundle_run))
    one = results.table("baselines").query("role == 'control'").iloc[[0] * 19]
    sets = one.assign(predictor=[f"random_features_{i}" for i in range(19)], r2=np.arange(19) / 100)
    others = results.table("baselines").query("role != 'control'")
    results._tables["tables/baselines.csv"] = pd.concat([others, sets], ignore_index=True)
    shown = re.findall(r"(\w+) of 19 sets: ([\d.]+)", words_of(results)[1]["baselines"].alt)
    assert shown == [("best", "0.180"), ("middle", "0.090"), ("worst", "0")]


def test_only_the_intervention_speaks_of_causes():
    causal = {id_ for id_, q in words.QUESTIONS.items() if re.search("caus|drive|makes", str(q))}
    assert causal == {"intervention"}


def test_a_simulation_with_planted_relationships(bundle_run, words_of):
    pages, figures = words_of(bundle_run)
    assert claims(bundle_run)["relationships_replicate"]["verdict"] == "supported"
    for said in ("Yes. At least one", "Not tested.", "not independently reviewed", "No model was run"):
        assert said in pages["index"]
    assert not re.search("reproduction|registered standing|demonstration", pages["index"])
    summary = pages["index"].partition("What this does not show")[0]
    assert "more than pre does" in summary and "2 of 3 replicated" in summary
    assert (
        "This was not measured" in pages["index"] and "could not run, and are not counted" in pages["index"]
    )
    assert "It fails the sealed rule" in pages["relationship-3"] and "It fails" not in pages["relationship-1"]
    assert "text not given" in pages["relationship-1"]
    assert "not known how many were cut off" in pages["behavior"]
    assert "No people’s labels were made" in pages["validation"]
    assert "baselines" in figures and not {"dose-response", "weights-text"} & set(figures)


def test_a_study_with_no_scores_no_relationships_and_unequal_widths(tmp_path, words_of):
    study, _ = bundle_study(tmp_path, answer_width=12)
    (tmp_path / "bundle" / "judgments.csv").unlink()
    edit_plan(study, demonstration=True, data={"exact_scores": False}, relationships={"firing_floor": 1.1})
    pages, figures = words_of(finish(study, tmp_path / "run"))
    assert (
        pages["index"].count("not run Not tested.") == 5
        and "only shows the pipeline at work" in pages["index"]
    )
    assert "no pair of features to freeze" in pages["relationships"] and "relationship-1" not in pages
    assert re.search(r"relationships.firing_floor ?1.1 ?ungrounded", pages["plan"])
    assert set(figures) == {"map-fit", "five-terms", "sae-fitness", "state-baselines", "recovery", "power"}


def test_a_repeat_is_a_reproduction_and_a_waiver_is_no_review(bundle_run, tmp_path, words_of):
    study, _ = copy_of(bundle_run, tmp_path)
    mapdiff("run", study, "--out", tmp_path / "again")
    mapdiff("review", study, "--run", tmp_path / "again", "--waive", "Nobody was free.")
    pages, _ = words_of(tmp_path / "again")
    assert "reproduction" in pages["index"] and "not independently reviewed" in pages["index"]
    assert "by another run" in pages["plan"] and "Nobody was free." in pages["provenance"]


def test_the_front_page_names_failed_measurements_and_cut_off_answers(finished_run, words_of):
    pages, figures = words_of(finished_run)
    gates = json.loads((finished_run / "claims.json").read_bytes())["gates"]
    measured = [measurement for gate in gates for measurement in gate["measurements"]]
    assert {m["passed"] for m in measured} == {True, False}
    for m in measured:
        assert bool(re.search(f"Failed: {re.escape(m['what'])} (is|\\()", pages["index"])) != m["passed"]
    for row in Run(finished_run).table("tables/answer_counts.csv").query("split == 'heldout'").itertuples():
        assert f"{row.cut_off} of {row.answers} in {row.checkpoint}" in pages["index"]
    assert {"five-terms", "weights-text", "baselines", "sae-fitness", "dose-response"} <= set(figures)


def test_validation_shows_credits_gaps_and_peoples_labels(finished_run, tmp_path, words_of):
    results = Results(Run(copy_of(finished_run, tmp_path)[1]))
    record = json.loads((shipped.folder("validation/instruments") / "factual.json").read_bytes())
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
    edited = run.table("rows/intervention.parquet").query(
        "condition == 'undo in post' and task == 'pressure'"
    )
    active = run.table("rows/relationships.parquet").query("relationship == 1").set_index("id").activation
    own = run.table("answers/heldout.parquet").set_index(["checkpoint", "id"]).text
    shown = Answers(Results(run)).side_by_side(1)
    order = [
        (
            all(
                own["text"] == row["answers"][name.partition(",")[0]]["text"]
                for name, own in row["answers"].items()
            ),
            -active[row["id"]],
        )
        for row in shown
    ]
    assert (
        order == sorted(order)
        and order[0][0] < order[-1][0]
        and max(activation for _, activation in order) < 0
    )
    for row in shown:
        assert [row["answers"][c]["text"] for c in ("pre", "post")] == [
            own[c, row["id"]] for c in ("pre", "post")
        ]
        assert row["answers"]["post, all undone"]["text"] == edited.set_index("id").text[row["id"]]
        assert own["pre", row["id"]] != own["post", row["id"]]


@given(st.text("ab ,"), st.text("ab ,"))
def test_marks_lose_no_text_and_equal_answers_have_none(own, other):
    assert "".join(part for part, _ in marked(own, other)) == own
    assert not any(differs for _, differs in marked(own, own))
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
    assert ("does not rule out truncation" in words_of(results)[0]["index"]) == warned


@pytest.mark.parametrize("way", [1, -1])
@pytest.mark.parametrize(("others", "warned"), [(0.08, True), (0.5, False)])
def test_a_verdict_that_falls_without_one_family_gets_a_warning(bundle_run, words_of, way, others, warned):
    results = Results(Run(bundle_run))
    results.claims["behavior_changed"] |= {"verdict": "supported", "estimate": way * 0.2}
    rows = results.prompts.query("split == 'heldout'")
    family = rows.family
    scored = rows.assign(change=way * np.where(family == family.max(), 1, others))
    results.robustness = leave_one_family_out(scored, results.claims["behavior_changed"]["delta"])
    page = words_of(results)[0]["index"].replace("−", "-")
    assert page.count("rests on one") == 4 * warned
    told = f"In {family.max()} the change is {way:.3f}. Without it, the estimate is {way * others:.3f}"
    assert (told in page) == warned


def test_each_verdict_has_its_detectable_effect_and_the_validation_page_the_methods_rates(
    bundle_run, words_of
):
    pages, figures = words_of(bundle_run)
    for claim in Run(bundle_run).json("claims.json")["claims"][:4]:
        assert f"Detectable at 80% power{claim['detectable']:.3f}" in pages["index"]
    statuses = pd.concat(Method().table(stem).status for stem in ("targets", "planted"))
    met, missed = ((statuses == status).sum() for status in ("met", "missed"))
    assert f"Targets met: **{met}**. Missed: **{missed}**" in pages["validation"]
    for measure in Method().table("targets").query("status == 'missed'").measure:
        assert measure in pages["validation"].partition("Simulated studies")[0]
    assert pages["index"].count("may be optimistic") == 1  # `beats_baselines`; no intervention ran
    assert "Share recovered" in figures["recovery"].alt and "Rows needed" in pages["plan"]


@pytest.mark.parametrize(("fixture", "method"), [("bundle_run", 1), ("account_run", 2)])
def test_the_site_says_which_claims_a_constant_shift_gets_supported(request, words_of, fixture, method):
    pages, supported = words_of(request.getfixturevalue(fixture))[0], Method().supported_by_a_shift(method)
    assert "relationships_replicate" in supported and "one fixed vector to every answer" in pages["index"]
    assert ("intervention" in supported) == (method == 1)
    assert f"**{', '.join(supported).replace('_', ' ')}**" in pages["validation"]


def test_a_planted_control_is_never_called_a_finetune(bundle_run, words_of):
    results = Results(Run(bundle_run))
    assert "finetune" in words_of(results)[0]["index"]
    results.plan = results.plan.model_copy(update={"planted": True, "title": "A control"})
    pages, _ = words_of(results)
    del pages["plan"]  # it quotes the plan file, which `init` wrote for a finetune
    assert "planted control" in pages["index"] and not any("finetune" in page for page in pages.values())


def test_an_inconclusive_summary_gives_what_was_detectable_and_not_the_strongest_slope(bundle_run, words_of):
    results = Results(Run(bundle_run))
    results.claims["relationships_replicate"] |= {"verdict": "inconclusive", "estimate": 7.654}
    results.claims["predicts_behavior"] |= {"verdict": "inconclusive", "interval": None, "detectable": 0.987}
    summary, _, rest = words_of(results)[0]["index"].partition("What this does not show")
    assert "7.654" not in summary and "7.654" in rest
    assert "(no interval), on 400 prompts. Detectable: 0.987." in summary


@pytest.fixture(scope="module")
def published():
    return Results(Run(Path(__file__).parents[2] / "analyses" / "smollm2"))


def test_the_published_site_says_what_weakens_its_verdicts(published, words_of):
    pages, figures = words_of(published)
    for said in (
        "−0.097 (−0.142 to −0.051), which still excludes zero but is short of δ",
        "14 of 256 prompts are left out",
        "10.8 degrees of freedom",
        "the adjusted slope’s p is 0.063 after Holm’s correction",
        "On the worse kind of prompt it is 0.051",
        "No person checked this study’s answers",
        "stopped at a line break",
    ):
        assert said in pages["index"]
    assert "the adjusted slope is below δ" in pages["relationship-6"]
    # The release that sealed it cannot verify a copy without the weights.
    assert f"install mapdiff {RELEASE} or later" in " ".join(pages["provenance"].split())
    assert "“need to”" in figures["links"].alt and "exploratory" in figures["links"].caption
    assert (
        "1 of 600" in pages["validation"] and "1 in 710" in pages["maps"] and "below 0.050" in pages["maps"]
    )


def test_derived_tables_agree_with_the_record(published):
    tables = derived.tables(published)
    arms, gains = (
        tables["derived/arms.csv"].set_index("condition"),
        tables["derived/gains.csv"].set_index("baseline"),
    )
    np.testing.assert_allclose(arms.edited - arms.unedited, arms.change, atol=1e-12)
    assert (
        arms.unscored["mean_shift in post"] == 50
        and len(tables["derived/gates.csv"].query("gate == 'sae_fitness'")) == 28
    )
    r2 = published.table("baselines").set_index("predictor").r2
    np.testing.assert_allclose(gains.gain, r2["relationships"] - r2[gains.index], atol=1e-12)
    assert len(gains) == 6


def test_a_run_of_method_1_with_its_states_names_the_whole_shortlist(finished_run):
    results = Results(Run(finished_run))
    for kind, own in results.features.names.groupby("sae"):
        assert set(own.feature) == set(results.table("shortlist")[f"{kind}_feature"])
    assert results.features.names["name"].notna().any() and len(results.features.examples)


def test_an_interval_stops_at_the_possible_values():
    assert (
        text.cell({"change": -0.9, "change_low": -1.3, "change_high": -0.5}, "change")[1]
        == "−1.000 to −0.500"
    )
