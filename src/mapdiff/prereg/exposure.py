"""Which prompts, items and families a study's runs have used before the freeze.

An amendment can split the prompts anew. Rows that discovery has seen must not then pass as held out.
"""

import json
from pathlib import Path

import pandas as pd

from mapdiff.files import json_bytes, sha256
from mapdiff.inputs.splits import normalised
from mapdiff.prereg import seals
from mapdiff.prereg.history import mirror, open_history
from mapdiff.rules.interface import PROMPTS
from mapdiff.store.ledger import Ledger
from mapdiff.store.run import PARTS

COLUMNS = {"prompts": "prompt", "items": "item", "families": "family"}
UNRECORDED = (
    "The prompts or their splits were changed after mapdiff 0.1.0 had used some of them, and it did not "
    "record which. Rows that discovery saw may now be held out."
)


def record_use(study: Path, run: Ledger, prompts: pd.DataFrame) -> None:
    """Note the development rows of the run's `prompts` in the study's history, unless they are there."""
    version = run.files()[PROMPTS]
    if version in _recorded(run):
        return
    with open_history(study) as history:
        if version not in _recorded(history):
            rows = prompts[prompts.split.isin(PARTS["development"])]
            used = {key: sorted(set(_hashes(rows[column]))) for key, column in COLUMNS.items()}
            _append(history, version, used)
        mirror(history, run)


def record_exploration(study: Path, prompts: pd.Series) -> None:
    """Note an exploration's prompts. Its labels are not the study's, so they are left out."""
    with open_history(study) as history:
        _append(history, "explored", {"prompts": sorted(_hashes(prompts)), "items": [], "families": []})


def _append(history: Ledger, version: str, used: dict[str, list[str]]) -> None:
    name = f"used/{len(history.find('rows_used')) + 1:03}.json"
    held = {name: history.hold(name, json_bytes({"format": 1} | used))}
    history.append("rows_used", {"path": name, "prompts": version}, held)


def overlap(ledger: Ledger, prompts: pd.DataFrame) -> str | None:
    """What the held-out rows of `prompts` share with the rows recorded as used, if anything."""
    heldout, found = prompts[prompts.split == "heldout"], []
    records = [json.loads(ledger.read(entry.data["path"])) for entry in ledger.find("rows_used")]
    for key, column in COLUMNS.items():
        used = {hash_ for record in records for hash_ in record[key]}
        if count := len(used.intersection(_hashes(heldout[column]))):
            found.append(f"{count:,} of their {key}")
    return (
        f"The held-out rows are not new: a run used {', '.join(found)} before the freeze." if found else None
    )


def has_unrecorded_use(ledger: Ledger, version: str) -> bool:
    """Whether rows were used, with no record of which, from other prompts than those hashed `version`."""
    frozen = {entry.data["plan"] for entry in ledger.find("candidates_sealed")}
    plans = (entry for entry in seals.plan_entries(ledger) if entry.data["seal"] in frozen)
    used = {seals.read_seal(ledger, entry, seals.PlanSeal).prompts_sha256 for entry in plans}
    used |= {entry.data["inputs"].get(PROMPTS, version) for entry in ledger.find("stage")}
    return bool(used - _recorded(ledger) - {version})


def _recorded(ledger: Ledger) -> set[str]:
    return {entry.data["prompts"] for entry in ledger.find("rows_used")}


def _hashes(texts: pd.Series) -> list[str]:
    return [sha256(normalised(text))[:16] for text in texts.unique()]
