"""The published study: its record still opens, and the docs quote it rightly."""

from pathlib import Path

import pytest
from studies import claims, mapdiff

from mapdiff.engine.study import Study
from mapdiff.files import file_sha256, sha256
from mapdiff.prereg import seals
from mapdiff.rules.interface import PROMPTS
from mapdiff.store.ledger import Ledger
from mapdiff.store.run import Run
from mapdiff.store.table_io import table_bytes

ROOT = Path(__file__).parents[2]
RECORD, STUDY = ROOT / "analyses" / "smollm2", ROOT / "prereg" / "smollm2"


def test_the_record_verifies_and_every_table_opens():
    assert "Every verdict was recomputed" in mapdiff("verify", RECORD)
    run = Run(RECORD)
    tables = [name for name in run.ledger.files() if name.endswith((".csv", ".parquet", ".jsonl"))]
    assert all(len(run.table(name)) for name in tables) and len(tables) > 30


def test_the_record_is_the_first_opening_of_the_committed_seals():
    history, ledger = Ledger(STUDY / "history.jsonl"), Run(RECORD).ledger
    copied = [entry for entry in ledger.entries if "history" in entry.data]
    assert [entry.event for entry in copied] == ["plan_sealed", "candidates_sealed", "opened"]
    assert [entry.data["history"] for entry in copied] == [entry.hash for entry in history.entries[:3]]
    for name in ("seals/001-plan.json", "seals/002-candidates.json"):
        assert file_sha256(STUDY / name) == ledger.files()[name]


def test_the_unfinished_study_is_as_it_was_sealed_and_opened():
    study = Study(ROOT / "prereg" / "smollm2-swap")
    history = Ledger(study.folder / "history.jsonl")
    assert len(seals.plan_entries(history)) == 1
    assert seals.first_opened(history).plan == history.entries[0].data["seal"]
    sealed = seals.latest_plan(history)
    assert sealed.plan_sha256 == file_sha256(study.folder / "prereg.toml")
    assert sealed.prompts_sha256 == sha256(table_bytes(PROMPTS, study.prompts, 2))


@pytest.mark.parametrize("page", ["README.md", "docs/smollm2.md"])
def test_the_docs_quote_each_verdict_with_its_estimate(page):
    lines = (ROOT / page).read_text(encoding="utf-8").replace("−", "-").splitlines()
    for claim in claims(RECORD).values():
        figure = "{:z.3f} [{:z.3f}, {:z.3f}]".format(claim["estimate"], *claim["interval"])
        if claim["id"] == "relationships_replicate":
            replicated = Run(RECORD).table(claim["artifact"]).replicated
            figure = f"{replicated.sum()} of {len(replicated)} replicate"
        (row,) = (line for line in lines if f"| {figure} |" in line)
        assert f"| {claim['verdict'].replace('_', ' ')}" in row
