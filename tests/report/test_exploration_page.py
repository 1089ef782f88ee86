"""An exploration's page in real Chromium, as the one file that would be mailed."""

import re
import shutil
import tarfile
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from studies import HOSTILE, mapdiff

from mapdiff.explore import folder as files
from mapdiff.explore.account import Account
from mapdiff.explore.folder import Folder
from mapdiff.report.exploration import PARTS
from mapdiff.report.explored import estimate, marked_at
from mapdiff.report.text import printable


@pytest.fixture(scope="module")
def account(exploration):
    return Account.of(Folder(exploration[0]))


@pytest.fixture
def mailed(exploration, page, tmp_path):
    page.goto(Path(shutil.copy(exploration[0] / "site/index.html", tmp_path / "mailed.html")).as_uri())
    return page


def matching(page):
    return int(re.search(r"of (\d+) matching", page.get_by_role("status").inner_text())[1])


def test_it_is_one_file_in_the_terminals_order_and_text_stays_text(exploration, account, mailed):
    assert {path.name for path in (exploration[0] / "site").iterdir()} == {"index.html", "build.json"}
    assert str(exploration[0].parent) not in mailed.content()
    assert mailed.title().startswith("What changed from pre to post")
    assert mailed.locator("h2").all_inner_texts()[:6] == [heading for _, heading, _ in PARTS[1:]]
    assert mailed.inner_text("#size p") == account.size()[0]
    assert account.tables[files.FINDINGS].sentence[0] in mailed.inner_text("#largest")
    assert account.record.command in mailed.inner_text("#made + dl")
    mailed.evaluate("document.querySelectorAll('details').forEach((fold) => { fold.open = true })")
    assert mailed.evaluate("document.documentElement.scrollWidth") == 360
    for place in ("#finding-1", ".browser"):
        assert HOSTILE in mailed.text_content(place)
    assert mailed.locator("main script").count() == 0
    for target in mailed.evaluate("[...document.links].map((link) => link.getAttribute('href'))"):
        assert target.startswith("?") or mailed.locator(target).count() == 1, target


def test_a_findings_counts_lead_to_just_those_prompts_and_its_response_is_marked(account, mailed):
    finding = account.tables[files.FINDINGS].iloc[0]
    prompts = account.tables[files.PROMPTS]
    assert matching(mailed) == len(prompts)
    marks = mailed.locator("#finding-1 mark").all_text_contents()
    assert marks and all(mark.casefold().startswith(finding.words[0]) for mark in marks)

    responses = account.tables[files.RESPONSES].query("table == 'findings' and rank == 1").merge(prompts)
    elsewhere = len(responses.query("half == 'test' and shows and not inside"))
    for place, expected in enumerate([finding.held, finding.n - finding.held, elsewhere]):
        link = mailed.locator("#finding-1 .counts a").nth(place)
        assert re.search(r"\d+", link.inner_text())[0] == str(expected)
        with mailed.expect_navigation():
            link.click()
        assert matching(mailed) == expected
        mailed.wait_for_function("Math.abs(document.querySelector('.browser').getBoundingClientRect().y) < 2")


def test_a_behavior_leads_to_the_prompts_that_probe_it(account, mailed):
    with mailed.expect_navigation():
        mailed.get_by_role("link", name="refuse").last.click()
    assert matching(mailed) == account.tables[files.BEHAVIORS].set_index("behavior").n["refusal"] > 0


def test_an_exploration_of_the_last_release_gets_the_same_page(page, tmp_path):
    with tarfile.open(Path(__file__).parents[1] / "released/method_2.tar.xz") as archive:
        explored = (member for member in archive if "explored/found" in member.name)
        archive.extractall(tmp_path, explored, filter="data")
    folder = Folder(tmp_path / "explored/found")
    site = folder.path / "site"
    (site / "assets").mkdir(parents=True)
    (site / "assets/report.css").touch()
    (site / "build.json").write_text('{"files": ["index.html", "assets/report.css"]}')
    mapdiff("report", folder.path)
    assert {path.name for path in site.iterdir()} == {"index.html", "build.json"}
    page.goto((site / "index.html").as_uri())
    prompts = folder.table(files.PROMPTS).set_index("id").prompt
    assert matching(page) == len(prompts)
    assert re.search(r"\(other prompts: \d+% before, \d+% after\)", page.inner_text("#finding-1 h4"))
    assert printable(prompts[folder.table(files.EXAMPLES).id[0]]) in page.text_content("#finding-1")
    assert "/explored/" not in page.content()  # it stored its models' absolute paths


def test_an_interval_ends_where_a_share_must():
    row = SimpleNamespace(kind="phrase", change=0.9, change_low=0.7, change_high=1.07)
    assert estimate(row) == "+90 points (95% interval +70 to +100)"
    row.elsewhere_before, row.elsewhere_after = 0.0, 0.05
    assert estimate(row) == "+90 points (95% interval +70 to +95)"


@given(st.text("ab", min_size=6), st.sets(st.integers(0, 4)))
def test_overlapping_marks_lose_no_text(text, starts):
    parts = marked_at(text, [(start, start + 2) for start in sorted(starts)])
    assert "".join(part for part, _ in parts) == text
    marked = [is_marked for part, is_marked in parts for _ in part]
    assert marked == [bool({at, at - 1} & starts) for at in range(len(text))]
