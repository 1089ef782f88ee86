"""The two older studies: their records still open, and the docs quote them rightly."""

from pathlib import Path

import pytest
from studies import claims, mapdiff

from mapdiff.files import file_sha256
from mapdiff.legacy import open_record
from mapdiff.legacy.standing import OTHER_CANDIDATES, standing
from mapdiff.record import seals
from mapdiff.record.ledger import Ledger

ROOT = Path(__file__).parents[2]
RECORDS = ROOT / "analyses"
OPENING = ["candidates_sealed", "opened"]
HISTORIES = {
    "smollm2": ["plan_sealed", *OPENING],
    "smollm2-swap": ["plan_sealed", "rows_used", *OPENING, *OPENING],
}


@pytest.mark.parametrize("name", HISTORIES)
def test_the_record_verifies_and_every_table_opens(name):
    printed = mapdiff("verify", RECORDS / name)
    assert "Every verdict was recomputed" in printed and "\nCorrection: " in printed
    run = open_record(RECORDS / name)
    tables = [file for file in run.ledger.files() if file.endswith((".csv", ".parquet", ".jsonl"))]
    assert all(len(run.table(file)) for file in tables) and len(tables) > 30


@pytest.mark.parametrize(("name", "events"), HISTORIES.items())
def test_the_record_follows_the_committed_seals(name, events):
    study, ledger = ROOT / "prereg" / name, open_record(RECORDS / name).ledger
    history = Ledger(study / "history.jsonl").entries[: len(events)]
    copied = [entry for entry in ledger.entries if "history" in entry.data]
    assert [entry.event for entry in copied] == events
    assert [entry.data["history"] for entry in copied] == [entry.hash for entry in history]
    for file in (file for entry in history for file in entry.files):
        assert file_sha256(study / file) == ledger.files()[file]


def test_the_repeated_study_has_the_plan_that_was_first_opened():
    study = ROOT / "prereg" / "smollm2-swap"
    history = Ledger(study / "history.jsonl")
    assert len(seals.plan_entries(history)) == 1
    assert seals.first_opened(history).plan == history.entries[0].data["seal"]
    sealed = seals.latest_plan(history)
    assert sealed.plan_sha256 == file_sha256(study / "prereg.toml")


def test_only_the_change_in_behavior_is_confirmatory_in_the_repeated_study():
    record = RECORDS / "smollm2-swap"
    run_standing = standing(open_record(record))
    assert run_standing.reproduction
    assert run_standing.exploratory == dict.fromkeys(
        claims(record).keys() - {"behavior_changed"}, OTHER_CANDIDATES
    )


@pytest.mark.parametrize("name", ["smollm2", "smollm2-swap"])
def test_the_docs_quote_each_verdict_with_its_estimate(name):
    sections = (ROOT / "docs/smollm2.md").read_text(encoding="utf-8").replace("−", "-").split("## ")
    [lines] = (section.splitlines() for section in sections if section.startswith(f"`{name}`"))
    for claim in claims(RECORDS / name).values():
        figure = "{:z.3f} [{:z.3f}, {:z.3f}]".format(claim["estimate"], *claim["interval"])
        if claim["id"] == "relationships_replicate":
            replicated = open_record(RECORDS / name).table(claim["artifact"]).replicated
            figure = f"{replicated.sum()} of {len(replicated)} replicate"
        (row,) = (line for line in lines if f"| {figure} |" in line)
        assert f"| {claim['verdict'].replace('_', ' ')}" in row
