"""Which prompts, items and families have been seen, and so cannot pass as held out.

Rows are seen by the study's own runs before the freeze, by an exploration that it starts from, and by another
study of the same checkpoints that it copies or is sized from. The history keeps only their hashes.
"""

import json
from collections.abc import Iterable
from pathlib import Path

import pandas as pd

from mapdiff.data.splits import normalised
from mapdiff.files import digest, json_bytes, keep_line_endings, sha256
from mapdiff.record import seals
from mapdiff.record.history import mirror, open_history
from mapdiff.record.ledger import Entry, Ledger
from mapdiff.record.prompts import PROMPTS
from mapdiff.record.run import PARTS

COLUMNS = {"prompts": "prompt", "items": "item", "families": "family"}
UNRECORDED = (
    "The prompts or their splits were changed after mapdiff 0.1.0 had used some of them, and it did not "
    "record which. Rows that discovery saw may now be held out."
)

Rows = dict[str, list[str]]  # for each key of COLUMNS, the sorted hashes of its values


def record_use(study: Path, run: Ledger, prompts: pd.DataFrame) -> None:
    """Note the development rows of the run's `prompts` in the study's history, unless they are there."""
    version = run.files()[PROMPTS]
    if version in _recorded_versions(run):
        return
    with open_history(study) as history:
        record_development(history, version, prompts)
        mirror(history, run)


def record_development(history: Ledger, version: str, prompts: pd.DataFrame) -> None:
    """`version` is the hash of the sealed `prompts`."""
    if version not in _recorded_versions(history):
        _append(history, {"prompts": version}, _rows(prompts, PARTS["development"]))


def record_opening(history: Ledger, prompts: pd.DataFrame, **data: str) -> None:
    """The opened rows are listed for the studies that follow this one."""
    content = _content(_rows(prompts, PARTS["heldout"]))
    name = f"used/opened-{sha256(content)[:8]}.json"
    history.append("opened", data | {"path": name}, {name: history.hold(name, content)})


def record_exploration(study: Path, prompts: Iterable[str], items: Iterable[str]) -> None:
    """`items` are those that the user's own file named. An exploration has no families."""
    with open_history(study) as history:
        rows = {"prompts": _hashes(prompts), "items": _hashes(items), "families": []}
        _append(history, {"prompts": "explored"}, rows)


def carry_over(study: Path, other: Ledger, prompts: pd.DataFrame) -> None:
    """Note all that was used or opened under another study's history, or in its run.

    Those rows count as seen only while the study has the checkpoints that they were seen with. `prompts` are
    the other study's, and stand in for the lists that earlier releases did not write.
    """
    carried: list[tuple[str | None, Rows]] = []
    pair = None
    for entry in other.entries:
        if entry.event in ("plan_sealed", "amended"):
            pair = seals.read_seal(other, entry, seals.PlanSeal).pair()
        elif entry.event in ("rows_used", "opened") and "path" in entry.data:
            # Explored rows come before any seal. They have no pair, and count with all checkpoints.
            carried.append((entry.data.get("pair", pair), _read(other, entry)))
        elif entry.event == "opened":
            carried.append((pair, _rows(prompts, PARTS["heldout"])))
        elif entry.event in ("stage", "candidates_sealed") and not _recorded_versions(other):
            carried.append((pair, _rows(prompts, PARTS["development"])))
    if not carried:
        return
    with open_history(study) as history:
        for seen_with, rows in carried:
            version = f"carried {digest([seen_with, rows])[:16]}"
            if version not in _recorded_versions(history):
                _append(history, {"prompts": version, "pair": seen_with}, rows)


def leak(ledger: Ledger, plan: seals.PlanSeal, prompts: pd.DataFrame) -> str | None:
    """Why the held-out rows of `prompts`, which are the `plan`'s, are not new, if they are not."""
    entries = (entry for entry in ledger.find("rows_used") if entry.data.get("pair") in (None, plan.pair()))
    seen = [_read(ledger, entry) for entry in entries]
    shared = []
    for key, heldout in _rows(prompts, PARTS["heldout"]).items():
        if count := len({hash_ for rows in seen for hash_ in rows[key]}.intersection(heldout)):
            shared.append(f"{count:,} of their {key}")
    if shared:
        return f"The held-out rows are not new: {', '.join(shared)} have been seen."
    return UNRECORDED if _has_unrecorded_use(ledger, plan.prompts_sha256) else None


def overlap(ledger: Ledger, prompts: pd.DataFrame) -> str | None:
    return leak(ledger, seals.latest_plan(ledger), prompts) if seals.plan_entries(ledger) else None


def _has_unrecorded_use(ledger: Ledger, version: str) -> bool:
    """Whether candidates were chosen, on rows that no list has, from other prompts than those `version`."""
    frozen_plans = {entry.data["plan"] for entry in ledger.find("candidates_sealed")}
    entries = (entry for entry in seals.plan_entries(ledger) if entry.data["seal"] in frozen_plans)
    used = {seals.read_seal(ledger, entry, seals.PlanSeal).prompts_sha256 for entry in entries}
    return bool(used - _recorded_versions(ledger) - {version})


def _recorded_versions(ledger: Ledger) -> set[str]:
    return {entry.data["prompts"] for entry in ledger.find("rows_used")}


def _append(history: Ledger, data: dict[str, str | None], rows: Rows) -> None:
    name = f"used/{len(history.find('rows_used')) + 1:03}.json"
    keep_line_endings(history.folder)
    history.append("rows_used", {"path": name} | data, {name: history.hold(name, _content(rows))})


def _content(rows: Rows) -> bytes:
    return json_bytes({"format": 1} | rows)


def _read(ledger: Ledger, entry: Entry) -> Rows:
    stored = json.loads(ledger.read(entry.data["path"]))
    return {key: stored[key] for key in COLUMNS}


def _rows(prompts: pd.DataFrame, splits: Iterable[str]) -> Rows:
    chosen = prompts[prompts.split.isin(splits)]
    return {key: _hashes(chosen[column]) for key, column in COLUMNS.items()}


def _hashes(texts: Iterable[str]) -> list[str]:
    return sorted({sha256(normalised(text))[:16] for text in set(texts)})
