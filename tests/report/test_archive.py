"""The archive page of an old record, in real Chromium."""

import shutil
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from studies import HOSTILE, mapdiff

from mapdiff.legacy import open_record
from mapdiff.report.text import printable, show


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("archive")
    shutil.unpack_archive(Path(__file__).parents[1] / "released/method_2.tar.xz", folder)
    (folder / "models/finished-run.corrections.txt").write_text("A <i>correction</i>.")
    mapdiff("report", folder / "models/finished-run")
    return open_record(folder / "models/finished-run")


@pytest.fixture
def archive(run, page):
    page.goto((run.folder / "site/index.html").as_uri())
    return page


def test_it_has_every_claim_gate_table_seal_and_correction(run, archive):
    decided = run.json("claims.json")
    for claim in decided["claims"]:
        card = archive.text_content(f"#claim-{claim['id']}")
        verdict = claim["verdict"].replace("_", " ")
        assert all(part in card for part in (claim["statement"], claim["rule"], claim["reason"], verdict))
        assert claim["estimate"] is None or show(claim["estimate"]) in card
    for gate in decided["gates"]:
        measured = archive.locator(f"#gate-{gate['id']} td:first-child").all_text_contents()
        assert measured == [measurement["what"] for measurement in gate["measurements"]]
    for name, hash_ in run.ledger.files().items():
        if name.endswith(".csv"):
            assert archive.locator(f'[id="table-{name}"] tbody tr').count() == len(run.table(name))
        elif name.endswith((".parquet", ".jsonl")):
            assert archive.locator(f'[data-table="{name}"]').count() == bool(len(run.table(name)))
        elif name.startswith("seals/"):
            assert hash_ in archive.text_content("#seals + ol")
    assert archive.inner_text("#corrections ~ ol li") == "A <i>correction</i>."
    assert "These are random models." in archive.inner_text("#caveats + ul")


def test_answers_are_shown_beside_their_prompts_and_stay_text(run, archive):
    assert archive.text_content("h1") == f"Tiny {HOSTILE}"
    archive.get_by_label("Search").fill("<script>alert")
    [id_] = run.heldout.id[run.heldout.prompt.str.contains(HOSTILE, regex=False)]
    stored = run.table("answers/heldout.parquet").set_index("id").text[id_]
    assert archive.locator("[data-column=Answer] .said").all_text_contents() == list(map(printable, stored))
    assert HOSTILE in archive.text_content("[data-column=Prompt]")
    assert archive.locator("main script, main i, main b").count() == 0
    archive.get_by_role("link", name="rows/restore.parquet").first.click()
    archive.select_option("[name=Condition]", "restore in post")
    restored = run.table("rows/restore.parquet").condition == "restore in post"
    assert f"of {restored.sum()} matching" in archive.get_by_role("status").inner_text()


def test_it_fits_a_phone_and_every_link_leads_somewhere(run, archive):
    archive.locator("#claim-restore").get_by_role("link", name="tables/restore.csv").click()
    archive.wait_for_selector(":target[open]")
    archive.evaluate("document.querySelectorAll('details').forEach((fold) => { fold.open = true })")
    assert archive.evaluate("document.documentElement.scrollWidth") == 360
    anchors = archive.evaluate("[...document.querySelectorAll('[id]')].map((part) => part.id)")
    for link in map(urlsplit, archive.evaluate("[...document.links].map((link) => link.href)")):
        assert Path(unquote(link.path)).is_file() and (not link.fragment or link.fragment in anchors), link


def test_its_zip_verifies_with_the_correction(run):
    assert "Correction: A <i>correction</i>." in mapdiff("verify", run.folder / "site/record.zip")
