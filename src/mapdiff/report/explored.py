"""An exploration as its page shows it: each change's counts and examples, and every prompt."""

import re
from collections import defaultdict
from functools import cached_property
from pathlib import PurePath
from typing import Any, NamedTuple
from urllib.parse import urlencode

import numpy as np
import pandas as pd

from mapdiff.explore import folder as files
from mapdiff.explore.account import Account, BehaviorLine
from mapdiff.explore.behaviors import BEHAVIORS, LENGTH
from mapdiff.explore.wording import size
from mapdiff.plan.section import Source
from mapdiff.report.text import count, printable
from mapdiff.stats.ngrams import spans
from mapdiff.stats.states import CHECKPOINTS

Row = dict[str, Any]

EXAMPLES = 2  # on which a change shows
OUTCOMES = {
    (True, True): "shows",
    (True, False): "does not show",
    (False, True): "shows on another prompt",
}  # by whether a prompt is in the group, and whether the change shows on it
NO_RESPONSES = pd.DataFrame(columns=["table", "rank", "id", "inside", "shows", "before", "after"])


class Change(NamedTuple):
    """A finding, or a change on all prompts."""

    name: str  # findings are numbered, and the others lettered
    row: Any  # of its table
    sentence: str
    estimate: str  # with its interval
    counts: dict[str, int]  # of test prompts, by outcome. Format 1 stored none
    examples: list[Row]
    misses: list[Row]  # examples on which it does not show

    def link(self, outcome: str) -> str:
        return view(Finding=f"{self.name}: {outcome}", Half="test")


class Behavior(NamedTuple):
    line: BehaviorLine
    has_changed: bool  # its interval excludes zero
    link: str  # to its prompts; empty if it has no scores


def view(**filters: str) -> str:
    """A link to the table of prompts."""
    return f"?{urlencode(filters)}"


class Explored:
    def __init__(self, account: Account) -> None:
        self._account = account
        self._tables = account.tables
        self._prompts = account.tables[files.PROMPTS].set_index("id")
        self._answers = {(row.id, row.checkpoint): row for row in self.rows(files.ANSWERS)}

    def rows(self, name: str) -> list[Any]:
        return list(self._tables[name].itertuples()) if name in self._tables else []

    def source(self, checkpoint: str) -> Source:
        """A local model is named by its folder alone, since the page may be mailed."""
        source = getattr(self._account.record.checkpoints, checkpoint)
        return source if source.revision else source.model_copy(update={"model": PurePath(source.model).name})

    @cached_property
    def behaviors(self) -> list[Behavior]:
        return [
            Behavior(
                line=line,
                has_changed=row.change_low > 0 or row.change_high < 0,
                link=view(Behavior=f"{_behavior(row.behavior)}: probed")
                if row.n and row.behavior != LENGTH
                else "",
            )
            for row, line in zip(self.rows(files.BEHAVIORS), self._account.behaviors(), strict=True)
        ]

    @property
    def changed_behaviors(self) -> list[Behavior]:
        """The largest first. A length is in tokens, which puts any real change of it on top."""
        sizes = [abs(row.change) for row in self.rows(files.BEHAVIORS)]
        ranked = pd.Series(sizes, dtype=float).sort_values(ascending=False, kind="stable").index
        return [self.behaviors[at] for at in ranked if self.behaviors[at].has_changed]

    def whole_answers(self, chosen: str) -> list[Row]:
        """Those that the terminal shows come first."""
        answers: dict[str, Row] = defaultdict(dict)
        for row in self.rows(files.WHOLE):
            if row.chosen == chosen:
                note = f"{'cut off at ' * row.cut_off}{count(row.tokens, 'token')}"
                answers[row.id][row.checkpoint] = {"text": row.text, "note": note}
        return [{"prompt": self._prompts.prompt[id_], "answers": pair} for id_, pair in answers.items()]

    @cached_property
    def overall(self) -> list[Change]:
        rows = self.rows(files.OVERALL)
        return [self._change("overall", _letter(place), row) for place, row in enumerate(rows)]

    @cached_property
    def findings(self) -> list[Change]:
        return [self._change("findings", str(row.rank), row) for row in self.rows(files.FINDINGS)]

    def _responses(self, table: str, rank: int) -> pd.DataFrame:
        responses = self._tables.get(files.RESPONSES, NO_RESPONSES)
        responses = responses[(responses["table"] == table) & (responses["rank"] == rank)]
        outcomes = map(OUTCOMES.get, zip(responses.inside, responses.shows, strict=True))
        return responses.assign(outcome=list(outcomes))

    def _change(self, table: str, name: str, row: Any) -> Change:
        responses = self._responses(table, row.rank)
        tested = responses[responses.id.isin(self._prompts.index[self._prompts.half == "test"])]
        tested = tested.sample(frac=1, random_state=0)
        counts = {outcome: int((tested.outcome == outcome).sum()) for outcome in OUTCOMES.values()}
        counts["others"] = len(tested) - counts["shows"] - counts["does not show"]
        stored = self._tables[files.EXAMPLES]
        showing = (
            stored[stored["rank"] == row.rank] if table == "findings" else tested[tested.outcome == "shows"]
        )
        missing = tested[tested.outcome == "does not show"]
        is_released = self._account.record.format == 1
        return Change(
            name=name,
            row=row,
            sentence=_unambiguous(row.sentence) if is_released else row.sentence,
            estimate=estimate(row, in_tokens=is_released and row.kind == "length"),
            counts={} if is_released else counts,
            examples=[self._example(row, response) for response in showing.head(EXAMPLES).itertuples()],
            misses=[self._example(row, response) for response in missing.head(1).itertuples()],
        )

    def _example(self, change: Any, response: Any) -> Row:
        answers = {}
        for checkpoint, value in zip(CHECKPOINTS, (response.before, response.after), strict=True):
            answer = self._answers[response.id, checkpoint]
            notes = {
                "leaning": [f"chance on pre’s answer: {size('leaning', value)}"],
                "behavior": [f"score {value:.2g}"],
                "length": [count(answer.tokens, "token")],
                "phrase": [],
            }[change.kind]
            is_in_text = change.kind in ("phrase", "leaning")
            places = spans(answer.text, change.words, change.opening) if is_in_text else []
            answers[checkpoint] = {
                "text": answer.text,
                "parts": marked_at(answer.text, places),
                "note": ", ".join(notes + _flags(answer)),
            }
        return {"prompt": self._prompts.prompt[response.id], "answers": answers}

    def browser(self) -> Row:
        """Every prompt, as assets/browse.js takes it. A filter with no value is left out."""
        filters = {
            "Finding": self._finding_groups(),
            "Behavior": self._behavior_groups(),
            "Label": {id_: labels.splitlines() for id_, labels in self._prompts.labels.items() if labels},
            "Answers": {id_: "same" if self._is_same(id_) else "differ" for id_ in self._prompts.index},
            "Half": self._prompts.half.to_dict(),
        }
        filters = {name: groups for name, groups in filters.items() if groups}
        notes: dict[tuple[str, str], list[str]] = defaultdict(list)
        for row in self.rows(files.SCORES):
            for checkpoint in CHECKPOINTS:
                if score := getattr(row, checkpoint):
                    notes[row.id, checkpoint].append(f"{_behavior(row.behavior)}: {score:.2g}")
        rows = []
        for id_, prompt in self._prompts.iterrows():
            cells = [[prompt.prompt, ", ".join(prompt.labels.splitlines())]]
            for checkpoint in CHECKPOINTS:
                answer = self._answers[id_, checkpoint]
                cells.append([answer.text, ", ".join(_flags(answer) + notes[id_, checkpoint])])
            cells = [list(map(printable, cell)) for cell in cells]
            rows.append({"cells": cells, "groups": [groups.get(id_, []) for groups in filters.values()]})
        return {"columns": ["Prompt", "Pre", "Post"], "filters": list(filters), "rows": rows, "prose": True}

    def _is_same(self, id_: str) -> bool:
        return bool(self._answers[id_, "pre"].text == self._answers[id_, "post"].text)

    def _finding_groups(self) -> dict[str, list[str]]:
        groups = defaultdict(list)
        for table, changes in {"findings": self.findings, "overall": self.overall}.items():
            for change in changes:
                for response in self._responses(table, change.row.rank).dropna(subset="outcome").itertuples():
                    groups[response.id].append(f"{change.name}: {response.outcome}")
        return groups

    def _behavior_groups(self) -> dict[str, list[str]]:
        groups: dict[str, list[str]] = defaultdict(list)
        for row in self.rows(files.SCORES):
            ways = {"probed": True, "more in post": row.post > row.pre, "less in post": row.post < row.pre}
            groups[row.id] += [f"{_behavior(row.behavior)}: {way}" for way, holds in ways.items() if holds]
        return groups


def estimate(row: Any, *, in_tokens: bool = False) -> str:
    """A change with its interval. A finding's is its group's change minus that of the other prompts."""
    values = np.array([row.change, row.change_low, row.change_high])
    if row.kind == "leaning":
        value, low, high = (f"{float(f'{factor:.2g}'):,g}" for factor in np.exp(values))
        return f"{value} times the chance (95% interval {low} to {high})"
    if not in_tokens:
        # The group's own share can move by no more than the whole.
        others = np.nan_to_num(getattr(row, "elsewhere_after", 0) - getattr(row, "elsewhere_before", 0))
        values = 100 * values.clip(min(-1 - others, row.change), max(1 - others, row.change))
    value, low, high = (f"{number:+z.{int(in_tokens)}f}".replace("-", "−") for number in values)
    return f"{value} {'tokens' if in_tokens else 'points'} (95% interval {low} to {high})"


def marked_at(text: str, places: list[tuple[int, int]]) -> list[tuple[str, bool]]:
    """The parts of `text`, each with whether it lies in one of the `places`, which may overlap."""
    parts = []
    done = 0
    for start, end in places:
        parts += [(text[done:start], False), (text[max(start, done) : end], True)]
        done = end
    return [(part, is_marked) for part, is_marked in [*parts, (text[done:], False)] if part]


def _flags(answer: Any) -> list[str]:
    return ["empty"] * (not answer.text.strip()) + ["cut off"] * bool(answer.cut_off)


def _behavior(name: str) -> str:
    return BEHAVIORS[name].does if name in BEHAVIORS else name


def _letter(place: int) -> str:
    return chr(ord("A") + place % 26) * (place // 26 + 1)


def _unambiguous(sentence: str) -> str:
    """Format 1 gave the other prompts' sizes as if they were a range."""
    return re.sub(
        r"\(other prompts: ([^()]+) to ([^()]+)\)", r"(other prompts: \1 before, \2 after)", sentence
    )
