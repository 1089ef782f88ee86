"""Testing an exploration's findings, unchanged, on prompts that it has not seen."""

from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from mapdiff.data.refusals import listing
from mapdiff.data.splits import normalised
from mapdiff.errors import Refusal
from mapdiff.explore.findings import LEAST_OVERALL, Change
from mapdiff.explore.folder import FINDINGS, OVERALL, PROMPTS, Folder
from mapdiff.explore.measures import Evidence
from mapdiff.explore.outputs import Outputs
from mapdiff.explore.prompts import read_rows
from mapdiff.explore.rules import Rule, stored_rules
from mapdiff.explore.run import observe_again
from mapdiff.explore.wording import row_of
from mapdiff.files import digest
from mapdiff.progress import console
from mapdiff.record.column_types import counts, estimates, numbers, table, text
from mapdiff.record.table_io import load_table, table_bytes
from mapdiff.stats.intervals import ALPHA, holm

FEWEST_ITEMS = 4  # with a trigger, and without it
VERDICTS = ("held", "smaller", "failed", "inconclusive", "untested")
RESULTS_SCHEMA = table(
    "table rank",
    text("table", "findings", "overall"),
    counts("rank n n_elsewhere"),
    text("verdict", *VERDICTS),
    text("context_name answer_name kind sentence"),
    numbers("before after elsewhere_before elsewhere_after p p_holm"),
    estimates("change"),
)
SEEN_SCHEMA = table("id", text("id prompt named_items"))
FOLDER = "confirmations"
SEEN = "prompts.jsonl"
RESULTS = "results.csv"

Rules = dict[tuple[str, int], Rule]  # by the stem of their table, and their rank in it


class Confirmation(NamedTuple):
    results: pd.DataFrame
    prompts: int
    path: Path


def confirm(folder: Folder, path: Path, finding: int | None = None) -> Confirmation:
    """Test one finding, or all of them and the changes on all prompts. The folder keeps the results."""
    rules = {("findings", finding): numbered_rule(folder, finding)} if finding is not None else _rules(folder)
    record = folder.finished()
    prompts = _unseen(folder, path, read_rows(path, record.checkpoints.template))
    name = f"{FOLDER}/{digest([record.finished, list(rules), prompts.to_csv()])[:8]}"
    outputs = Outputs(folder.path)
    with outputs.writing():
        outputs.require_room([f"{name}/{RESULTS}", f"{name}/{SEEN}"])
        earlier = _confirmed_on(folder, but=name)
        if repeated := prompts.prompt.map(_wording).isin(earlier.prompt.map(_wording)).sum():
            console.print(
                f"Note: another confirmation has used {repeated:,} of these prompts. This one is no second "
                "test, and its p does not allow for a finding that was picked from that one's results."
            )
        results = tested(rules, observe_again(folder, prompts))
        contents = {
            f"{name}/{RESULTS}": table_bytes(RESULTS, results, RESULTS_SCHEMA),
            f"{name}/{SEEN}": table_bytes(SEEN, prompts[list(SEEN_SCHEMA.columns)], SEEN_SCHEMA),
        }
        outputs.write(name, {}, contents)
    return Confirmation(results, len(prompts), folder.path / name / RESULTS)


def numbered_rule(folder: Folder, finding: int) -> Rule:
    rules = stored_rules(folder)
    if finding not in rules:
        remedy = f"Give --finding one of {listing(rules, 20)}." if rules else "Leave out --finding."
        raise Refusal(f"{folder.path} has no finding {finding}. {remedy}")
    return rules[finding]


def _rules(folder: Folder) -> Rules:
    rules = {
        (Path(name).stem, rank): rule
        for name in (FINDINGS, OVERALL)
        for rank, rule in stored_rules(folder, name).items()
    }
    if not rules:
        raise Refusal(f"{folder.path} has no finding to confirm. Explore the pair on other --prompts.")
    return rules


def tested(rules: Rules, evidence: Evidence) -> pd.DataFrame:
    """A row for each rule. Holm's correction counts them all, even those that these prompts cannot test."""
    changes = [_change(rule, evidence) for rule in rules.values()]
    p_values = np.array([change.contrast.p if _is_testable(change) else 1.0 for change in changes])
    rows: list[dict[str, Any]] = [
        row_of(change, evidence)
        | {"table": name, "rank": rank, "n_elsewhere": change.outside.sum()}
        | {"p": p, "p_holm": p_holm, "verdict": _verdict(change, p_holm)}
        for (name, rank), change, p, p_holm in zip(rules, changes, p_values, holm(p_values), strict=True)
    ]
    return pd.DataFrame(rows)[list(RESULTS_SCHEMA.columns)]


def _change(rule: Rule, evidence: Evidence) -> Change:
    """With the floor on its size that the search set, which is lower for the text of all prompts."""
    change = rule.on(evidence)
    is_lower = rule.trigger.kind == "all" and rule.measure.kind != "leaning"
    return replace(change, least=LEAST_OVERALL * change.least) if is_lower else change


def _is_testable(change: Change) -> bool:
    """Without other prompts, a change that is everywhere would pass for one that a trigger brings."""
    groups = [change.inside] if change.trigger.kind == "all" else [change.inside, change.outside]
    return all(len(set(change.items[group])) >= FEWEST_ITEMS for group in groups)


def _verdict(change: Change, p_holm: float) -> str:
    if not _is_testable(change):
        return "untested"
    if p_holm < ALPHA:
        return "held" if change.is_large else "smaller"
    farthest = change.contrast.high if change.sign > 0 else -change.contrast.low
    return "failed" if farthest < change.least else "inconclusive"


def _unseen(folder: Folder, path: Path, prompts: pd.DataFrame) -> pd.DataFrame:
    items = set(folder.named_items())
    is_seen = prompts.prompt.map(_wording).isin(folder.table(PROMPTS).prompt.map(_wording))
    is_seen |= np.array([not items.isdisjoint(names.splitlines()) for names in prompts.named_items], bool)
    unseen = prompts[~is_seen].reset_index(drop=True)
    if unseen.item.nunique() < FEWEST_ITEMS:
        raise Refusal(
            f"{path} has {len(prompts):,} prompts, and the exploration has seen {is_seen.sum():,} of them or "
            "their items. That leaves too few to test on. Give --prompts a file of new ones."
        )
    if is_seen.any():
        console.print(
            f"Left out {is_seen.sum():,} prompts, since the exploration has seen them or their items."
        )
    return unseen


def _wording(prompt: str) -> str:
    return normalised(prompt).casefold()


def _confirmed_on(folder: Folder, but: str = "") -> pd.DataFrame:
    """The prompts of the folder's confirmations. One that was deleted can no longer be told."""
    paths = (path for path in folder.path.glob(f"{FOLDER}/*/{SEEN}") if path.parent != folder.path / but)
    tables = [load_table(SEEN, path, SEEN_SCHEMA) for path in sorted(paths)]
    return pd.concat(tables) if tables else pd.DataFrame(columns=list(SEEN_SCHEMA.columns))


def seen(folder: Folder) -> tuple[list[str], list[str]]:
    """The prompts and the named items that the exploration and its confirmations have seen."""
    confirmed = _confirmed_on(folder)
    items = {*folder.named_items(), *(item for names in confirmed.named_items for item in names.splitlines())}
    return sorted({*folder.table(PROMPTS).prompt, *confirmed.prompt}), sorted(items)
