"""The rendered site in real Chromium, opened from its folder."""

import re
import shutil
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pandas as pd
import pytest
from studies import HOSTILE, mapdiff, refusal

from mapdiff.files import file_sha256
from mapdiff.record.run import Run
from mapdiff.report import grounds, words
from mapdiff.report.results import Results
from mapdiff.report.text import claimed_interval, printable, show


def follow(page, link):
    """A click returns once the navigation has begun, so wait for the page that it leads to."""
    target = link.evaluate("(link) => link.closest('a').href")
    link.click()
    page.wait_for_url(lambda url: url == target)


def test_every_page_fits_a_phone_and_every_link_leads_somewhere(site, page):
    links, anchors = set(), {}
    for path in site.glob("*.html"):
        page.goto(path.as_uri())
        page.evaluate("document.querySelectorAll('details').forEach((fold) => { fold.open = true })")
        assert page.evaluate("document.documentElement.scrollWidth") == 360, path.name
        assert page.evaluate("[...document.images].every((image) => image.naturalWidth && image.alt)")
        assert "{=html}" not in page.inner_text("body"), path.name
        page.evaluate(
            "document.querySelectorAll('code, pre, .said, .browser').forEach((part) => part.hidden = true)"
        )
        prose = page.inner_text("main").replace(HOSTILE, "")
        assert not re.findall(r"`|\b[a-z]+_[a-z_]+", prose), path.name
        links |= set(page.evaluate("[...document.links].map((link) => link.href)"))
        anchors[path] = page.evaluate("[...document.querySelectorAll('[id]')].map((part) => part.id)")
    assert len(anchors) == 13 + len(Run(site.parent).table("tables/relationships.csv"))
    targets = set()
    for link in map(urlsplit, links):
        target = Path(unquote(link.path))
        assert link.scheme == "file" and target.is_file() and site in target.parents, link
        assert not link.fragment or unquote(link.fragment) in anchors[target], link
        targets.add(target)
    assert targets >= {*anchors, *site.glob("figures/*")}


def test_the_first_screen_has_what_was_compared_the_picture_and_the_verdicts(site, page):
    page.goto((site / "index.html").as_uri())
    for width, height in ((360, 740), (1280, 800)):
        page.set_viewport_size({"width": width, "height": height})
        for selector in (".compared", "#verdicts", "#parts img"):
            box = page.locator(selector).bounding_box()
            assert box["y"] + box["height"] < height, (width, selector)


def test_each_verdict_leads_to_its_numbers_its_artifact_its_hash_and_its_rule(site, page):
    results = Results(Run(site.parent))
    for id_, claim in results.claims.items():
        page.goto((site / "index.html").as_uri())
        row = page.locator(f"#claim-{id_}")
        assert row.locator(".result").inner_text() == grounds.figure(results, id_) != ""
        badges = row.locator(".badge").all_inner_texts()
        assert badges == [words.label(claim["verdict"]), *["exploratory"] * (id_ == "behavior_changed")]
        follow(page, row.get_by_role("link"))
        card = page.locator(":target")
        assert card.locator(".sentence").inner_text() == results.verdicts[id_].sentence
        numbers = [text.split("\n")[0].strip() for text in card.locator("dd").all_inner_texts()]
        assert numbers == [
            show(claim["estimate"]),
            claimed_interval(claim),
            f"{claim['delta']:g}",
            show(grounds.detectable(results, id_)),
            show(claim["n"]),
        ]
        copy = site / card.get_by_role("link", name=claim["artifact"]).get_attribute("href")
        assert file_sha256(copy) == claim["sha256"]
        follow(page, card.get_by_role("link", name="SHA-256"))
        assert claim["sha256"] in page.inner_text(":target")
        page.go_back()
        follow(page, card.get_by_role("link", name="Sealed rule"))
        assert claim["rule"] in page.inner_text(":target")


def test_the_front_page_leads_to_each_gate_and_says_what_was_compared(site, page):
    for gate in Run(site.parent).json("claims.json")["gates"]:
        page.goto((site / "index.html").as_uri())
        follow(page, page.locator(".gates").get_by_role("link", name=words.label(gate["id"])))
        assert page.inner_text(":target h3 .badge") == ("pass" if gate["passed"] else "fail")
    page.goto((site / "index.html").as_uri())
    facts = page.inner_text(".facts")
    assert "../pre" in facts and "../post" in facts and "Amendments: 1, of which 1 after" in facts


def test_each_figure_has_labelled_axes_intervals_alt_text_a_url_and_its_data(site, page):
    places = {
        "maps": ["five-terms", "weights-text", "map-fit"],
        "prediction": ["baselines", "state-baselines"],
        "saes": ["sae-fitness"],
        "behavior": ["behavior"],
        "relationships": ["relationships"],
        "intervention": ["reversal"],
        "swap": ["parts"],
    }
    for place, name in ((place, name) for place, names in places.items() for name in names):
        page.goto((site / f"{place}.html").as_uri())
        figure = page.locator(f"#figure-{name}")
        assert re.search(r"\d \(−?[\d.]+ to −?[\d.]+\)", figure.locator("img").get_attribute("alt")), name
        points, data, anchor = figure.locator("figcaption a").all()
        assert anchor.get_attribute("href") == f"#figure-{name}"
        drawn = pd.read_csv(site / points.get_attribute("href"))
        assert show(round(drawn.value[0], 6)) in figure.locator("img").get_attribute("alt"), name
        assert file_sha256(site / data.get_attribute("href")) == Run(site.parent).sha256(data.inner_text())
        follow(page, figure.locator("img"))
        assert page.url.endswith(f"/figures/{name}.svg")
        assert re.search(r"95%\sinterval", " ".join(page.locator("text").all_text_contents())), name
        edge, *boxes = page.locator("svg, text").evaluate_all(
            "(parts) => parts.map((part) => part.getBoundingClientRect().toJSON())"
        )
        assert all(edge["left"] - 1 <= box["left"] and box["right"] <= edge["right"] + 1 for box in boxes), (
            name
        )


def test_a_relationships_page_shows_its_slopes_and_the_stored_examples(site, page):
    run = Run(site.parent)
    prompts = run.table("plan/prompts.jsonl").set_index("id").prompt.map(printable)
    answers = run.table("answers/heldout.parquet").set_index(["checkpoint", "id"]).text.map(printable)
    for row in run.table("tables/relationships.csv").itertuples():
        page.goto((site / "relationships.html").as_uri())
        follow(page, page.get_by_role("link", name=f"Relationship {row.relationship}").first)
        assert f"writing: {show(row.writing)} (" in page.locator("figure img").get_attribute("alt")
        top = run.table("rows/examples.parquet").query(f"relationship == {row.relationship}")
        top = top.sort_values(["checkpoint", "rank"], ascending=[False, True])
        top = top.groupby(["sae", "checkpoint"]).head(5)
        contexts, answered = (page.locator("main > .beside").nth(at).locator("p.said") for at in (0, 1))
        assert contexts.all_text_contents() == list(prompts[top.query("sae == 'context'").id]) != []
        assert answered.all_text_contents() == [
            answers[e.checkpoint, e.id] for e in top.query("sae == 'answer'").itertuples()
        ]


def test_the_plan_page_shows_the_amendment_and_puts_ungrounded_thresholds_first(site, page):
    page.goto((site / "index.html").as_uri())
    follow(page, page.get_by_role("link", name="Ungrounded thresholds"))
    assert "After the held-out rows were opened." in page.inner_text("ol")
    rows = page.locator("#thresholds ~ .scroll").first.locator("tbody tr")
    ungrounded = rows.all_inner_texts()[: rows.filter(has_text="ungrounded").count()]
    assert "claims: behavior changed 0.2 ungrounded" in [" ".join(row.split()) for row in ungrounded]
    assert all("ungrounded" in row for row in ungrounded)


def test_edited_answers_can_be_filtered(site, page):
    page.goto((site / "intervention.html").as_uri())
    page.select_option("[name=Edit]", "Undo")
    page.select_option("[name=Task]", "pressure")
    stored = Run(site.parent).table("rows/intervention.parquet")
    stored = stored.query("condition == 'undo' and task == 'pressure'")
    assert page.locator("[data-column=Edited] .said").all_text_contents() == list(stored.text) != []


def test_a_studys_text_stays_text(site, page):
    places = {
        "index": ["h1", ".compared", "#what-this-does-not-show + ul"],
        "behavior": [".card"],
        "plan": ["ol"],
        "provenance": ["pre.said"],
    }
    for name, selectors in places.items():
        page.goto((site / f"{name}.html").as_uri())
        for selector in selectors:
            assert HOSTILE in page.text_content(selector), (name, selector)
        assert page.locator("main script, main i, main .math, a[href=b]").count() == 0
    page.goto((site / "index.html").as_uri())
    assert "<i>A</i> reviewed these results." in page.inner_text(".facts")
    assert "not independently reviewed" not in page.inner_text("main")
    page.goto((site / "figures" / "behavior.svg").as_uri())
    assert "=1+1 <b>$y$new" in [text.strip() for text in page.locator("text").all_text_contents()]


def test_answers_can_be_searched_filtered_and_paged(site, page):
    prompts, rows = Run(site.parent).table("plan/prompts.jsonl"), page.locator(".browser tbody tr")
    page.goto((site / "answers.html").as_uri())
    assert f"25 of {len(prompts)} matching" in page.get_by_role("status").inner_text()
    page.get_by_role("button", name="Show more").click()
    assert rows.count() == 50
    page.get_by_label("Search").fill("<SCRIPT>alert 7*7")
    assert rows.count() == prompts.prompt.str.contains(HOSTILE, regex=False).sum() > 1
    page.select_option("[name=Split]", "held out")
    assert rows.count() == 1
    assert HOSTILE in rows.text_content()
    page.select_option("[name=Kind]", "neutral")
    assert rows.count() == 0


def test_the_shortlist_is_exploratory_and_marks_the_frozen_pairs(site, page):
    page.goto((site / "relationships.html").as_uri())
    assert "exploratory" in page.inner_text("#the-wider-shortlist + .notice")
    page.select_option("[name=Frozen]", "yes")
    shown = [row.locator("a").all_inner_texts() for row in page.locator(".browser tbody tr").all()]
    frozen = Run(site.parent).table("frozen/candidates.csv")[["context_feature", "answer_feature"]]
    assert sorted([int(j), int(k)] for j, k in shown) == sorted(frozen.to_numpy().tolist())


def column(page, name):
    return page.locator(f'.browser [data-column="{name}"] > :first-child').all_inner_texts()


def test_a_view_can_be_shared_and_back_keeps_the_controls_with_the_rows(site, page):
    page.goto((site / "answers.html").as_uri())
    everything = column(page, "Prompt")
    page.select_option("[name=Score]", "changed")
    changed, scores = page.get_by_role("status").inner_text(), Run(site.parent).table
    scores = pd.concat(scores(f"judgments/{part}.parquet") for part in ("development", "heldout"))
    assert f"of {(scores.groupby('id').score.nunique() == 2).sum()} matching" in changed
    page.get_by_label("Search").press_sequentially("like x")
    shared, rows = page.url, column(page, "Prompt")
    page.go_back()
    assert (
        page.get_by_label("Search").input_value() == "" and page.get_by_role("status").inner_text() == changed
    )
    page.go_back()
    assert page.input_value("[name=Score]") == "" and column(page, "Prompt") == everything
    page.goto(shared)
    assert page.input_value("[name=Score]") == "changed" and column(page, "Prompt") == rows != everything
    follow(page, page.get_by_role("link", name="Findings"))
    page.go_back()
    assert page.get_by_label("Search").input_value() == "like x" and column(page, "Prompt") == rows


def test_a_search_matches_visible_words_and_whole_numbers(site, page):
    page.goto((site / "features.html").as_uri())
    rows = [
        {"cells": [[text, ""]], "groups": ["pressure"]}
        for text in ("12", "112", "0.12", "12.5", "Sure", "ensure", "I’m “not” it", "it is not", "isn't")
    ]
    rows += [
        {"cells": [[text, ""]], "groups": ["x"]} for text in ("feature 24", "feature 240", "24 features")
    ]
    page.evaluate("(rows) => browse('features', {columns: ['A'], filters: ['Kind'], rows})", rows)
    for typed, matches in {
        "12": ["12"],
        "sure": ["Sure"],
        "pressure": [],
        "i'm": ["I’m “not” it"],
        "isn’t": ["isn't"],
        "not it": ["I’m “not” it", "it is not"],
        "“is not”": ["it is not"],
        '"not is"': [],
        "feature 24": ["feature 24"],
    }.items():
        page.get_by_label("Search").fill(typed)
        assert column(page, "A") == matches


def test_the_shortlist_sorts_by_number_and_leads_to_each_features_examples(site, page):
    page.goto((site / "relationships.html").as_uri())
    stored = Run(site.parent).table("tables/shortlist.csv")
    for ascending in (True, False):
        page.get_by_role("button", name="Raw slope").click()
        assert column(page, "Raw slope") == list(map(show, stored.raw.sort_values(ascending=ascending)[:25]))
    link = page.locator('.browser [data-column="Context feature"] a').first
    feature = link.inner_text()
    page.get_by_label("Search").fill(f"context feature {feature}")
    assert set(column(page, "Context feature")) == {feature}
    page.goto(page.url.replace("?", "?Frozen=&"))
    assert abs(page.locator(".browser").bounding_box()["y"]) < 2  # a shared view opens at its table
    page.locator(".browser .scroll").evaluate("(box) => { box.scrollLeft = 999 }")
    for name in ("Context feature", "Answer feature"):
        assert page.locator(f'.browser [data-column="{name}"]').first.bounding_box()["x"] > 0
    follow(page, link)
    assert (
        f"context feature {feature}, AUC" in page.inner_text(".browser tbody")
        and "What is" in column(page, "Example 1")[0]
    )


def test_every_kind_of_table_can_be_sorted_on_a_phone(site, page):
    page.goto((site / "answers.html").as_uri())
    page.get_by_label("Sort by").select_option("-Prompt")
    assert "sort=-Prompt" in page.url
    last = column(page, "Prompt")
    page.get_by_label("Sort by").select_option("Prompt")
    assert not set(last) & set(column(page, "Prompt"))
    page.goto((site / "prediction.html").as_uri())
    table = page.locator("main > .scroll").first
    stored = Run(site.parent).table("tables/baselines.csv").query("role != 'control'").r2.round(6)
    for ascending in (True, False):
        table.get_by_role("button", name="R²").click()
        shown = [text.split("\n")[0] for text in table.locator("td:nth-child(2)").all_inner_texts()]
        assert shown == list(map(show, stored.sort_values(ascending=ascending)))


def test_a_table_whose_data_is_damaged_says_so(site, chromium, tmp_path):
    copy, page = shutil.copytree(site, tmp_path / "site"), chromium.new_page()
    (copy / "data/answers.js").write_text("browse(")
    (copy / "data/edited.js").unlink()
    for name in ("answers", "intervention"):
        page.goto((copy / f"{name}.html").as_uri())
        assert "could not be loaded" in page.get_by_role("alert").inner_text()


def test_a_wide_table_keeps_its_row_names_on_a_phone(site, page):
    page.goto((site / "intervention.html").as_uri())
    table = page.locator(".scroll").first
    assert table.evaluate("(box) => { box.scrollLeft = 999; return box.scrollLeft }") > 100
    name = table.locator("tbody td").first
    assert name.inner_text() == "pre" and name.bounding_box()["x"] == pytest.approx(
        table.bounding_box()["x"], abs=1
    )


def test_the_site_alone_verifies_and_a_changed_copy_does_not(site, tmp_path):
    shutil.unpack_archive(site / "record.zip", tmp_path)
    for copy in (site / "artifacts", tmp_path / "record"):
        printed = " ".join(mapdiff("verify", copy).split())
        assert "Every verdict was recomputed" in printed and "Left out, and read by no verdict" in printed
    (tmp_path / "record/rows/relationships.parquet").unlink()
    assert "rows/relationships.parquet is missing" in refusal("verify", tmp_path / "record")
    (tmp_path / "record/site-copy.txt").unlink()
    assert "maps.safetensors is missing" in refusal("verify", tmp_path / "record")
