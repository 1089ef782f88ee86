"""The rendered site in real Chromium, opened from its folder."""

from pathlib import Path
from urllib.parse import unquote, urlsplit

from studies import HOSTILE, claims

from mapdiff.files import file_sha256
from mapdiff.report.text import show
from mapdiff.store.run import Run


def test_every_page_fits_a_phone_and_every_link_leads_somewhere(site, page):
    links, anchors = set(), {}
    for path in site.glob("*.html"):
        page.goto(path.as_uri())
        page.evaluate("document.querySelectorAll('details').forEach((fold) => { fold.open = true })")
        assert page.evaluate("document.documentElement.scrollWidth") == 360, path.name
        assert page.evaluate("[...document.images].every((image) => image.naturalWidth && image.alt)")
        assert "{=html}" not in page.inner_text("body"), path.name
        links |= set(page.evaluate("[...document.links].map((link) => link.href)"))
        anchors[path] = page.evaluate("[...document.querySelectorAll('[id]')].map((part) => part.id)")
    assert len(anchors) == 11 + len(Run(site.parent).table("tables/relationships.csv"))
    targets = set()
    for link in map(urlsplit, links):
        target = Path(unquote(link.path))
        assert link.scheme == "file" and target.is_file() and site in target.parents, link
        assert not link.fragment or unquote(link.fragment) in anchors[target], link
        targets.add(target)
    assert targets >= {*anchors, *site.glob("figures/*")}


def test_each_claim_leads_to_its_artifact_its_hash_and_its_rule(site, page):
    for id_, claim in claims(site.parent).items():
        page.goto((site / "index.html").as_uri())
        card = page.locator(f"#claim-{id_}")
        assert show(claim["estimate"]) in card.inner_text()
        assert ("exploratory" in card.inner_text()) == (id_ == "behavior_changed")
        copy = site / card.get_by_role("link", name=claim["artifact"]).get_attribute("href")
        assert file_sha256(copy) == claim["sha256"]
        card.get_by_role("link", name="SHA-256").click()
        assert claim["sha256"] in page.inner_text(":target")
        page.go_back()
        card.get_by_role("link", name="Sealed rule").click()
        assert claim["rule"] in page.inner_text(":target")


def test_a_studys_text_stays_text(site, page):
    places = {
        "index": ["h1", "#what-this-does-not-show + ul", ".card"],
        "plan": ["ol"],
        "provenance": ["pre"],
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
    shown = [row.split("\t")[:2] for row in page.locator(".browser tbody tr").all_inner_texts()]
    frozen = Run(site.parent).table("frozen/candidates.csv")[["context_feature", "answer_feature"]]
    assert sorted([int(j), int(k)] for j, k in shown) == sorted(frozen.to_numpy().tolist())
