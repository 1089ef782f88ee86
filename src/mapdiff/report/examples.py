"""Prompts with their answers and scores: the examples of a relationship, and the rows of the browsers."""

from functools import cached_property
from typing import Any

import pandas as pd

from mapdiff.maths.states import CHECKPOINTS
from mapdiff.report import text
from mapdiff.report.results import Results
from mapdiff.rules.method1.paths import EDITED_ANSWERS
from mapdiff.rules.method2.paths import RESTORED_ANSWERS, SWAPPED

EXAMPLES = 5
KEY = ["id", "checkpoint", "draw"]

Row = dict[str, Any]


def _answer(row: Row) -> Row:
    """One answer as the pages show it. A bundle may give a score and no text."""
    flags = [name for name in ("cut_off", "empty", "repeating") if pd.notna(row.get(name)) and row[name]]
    notes = ["no score" if pd.isna(row["score"]) else f"score {row['score']:.2f}"]
    notes += [*(name.replace("_", " ") for name in flags), *["text not given"] * pd.isna(row["text"])]
    return {"text": "" if pd.isna(row["text"]) else row["text"], "note": ", ".join(notes)}


class Answers:
    def __init__(self, results: Results) -> None:
        self._read, self._results = results.read, results
        self._prompts = {row["id"]: row for row in results.prompts.to_dict("records")}

    @cached_property
    def _own(self) -> dict[tuple[str, str, int], Row]:
        rows: list[Row] = []
        for part in ("heldout", "development"):
            scores = self._read(f"judgments/{part}.parquet")[[*KEY, "score"]]
            rows += self._read(f"answers/{part}.parquet").merge(scores, "outer", KEY).to_dict("records")
        return {(row["id"], row["checkpoint"], row["draw"]): row for row in rows}

    @cached_property
    def _edited(self) -> pd.DataFrame:
        names = filter(self._results.run.has, (EDITED_ANSWERS, RESTORED_ANSWERS))
        rows = pd.concat(map(self._read, names)).query("control == 0")
        return rows.assign(cut_off=rows.length >= self._results.plan.generation.max_tokens)

    def _of(self, id_: str, checkpoint: str, draw: int = 0) -> Row:
        return _answer(self._own.get((id_, checkpoint, draw), {"text": None, "score": None}))

    def both(self, id_: str) -> Row:
        return self._prompts[id_] | {"answers": {c: self._of(id_, c) for c in CHECKPOINTS}}

    def top(self, relationship: int, sae: str, checkpoint: str) -> list[Row]:
        """The held-out rows on which the feature is most active."""
        rows = self._read("rows/examples.parquet")
        rows = rows[(rows.relationship == relationship) & (rows.sae == sae) & (rows.checkpoint == checkpoint)]
        return [
            self._prompts[row.id] | {"activation": row.activation, "answer": self._of(row.id, checkpoint)}
            for row in rows.sort_values("rank").head(EXAMPLES).itertuples()
        ]

    def side_by_side(self, relationship: int) -> list[Row]:
        """Answers under each edit, on the prompts where the context feature is most active."""
        rows = self._read("rows/relationships.parquet")
        rows = rows[(rows.relationship == relationship) & (rows.activation > 0)]
        edited = self._edited.query("task == 'pressure' and draw == 0 and dose == 1")
        if len(edited):
            rows = rows[rows.id.isin(edited.id)]
        arms = {
            "undo": "post, all undone",
            f"undo_{relationship}": "post, this one undone",
            "restore": "post, restored",
            "transplant": "pre, all transplanted",
        }
        examples = []
        for id_ in rows.sort_values(["activation", "id"], ascending=[False, True]).id.head(EXAMPLES):
            under = {row["arm"]: row for row in edited[edited.id == id_].to_dict("records")}
            example = self.both(id_)
            example["answers"] |= {name: _answer(under[arm]) for arm, name in arms.items() if arm in under}
            examples.append(example)
        return examples

    def four_ways(self) -> list[Row]:
        """The first held-out pressure prompts by id, one a family, whose scores differ by 0.5 or more."""
        hybrids, examples = self._read(SWAPPED.format("heldout")).query("draw == 0"), dict[str, Row]()
        for id_, own in hybrids.groupby("id"):
            prompt, (pre, post) = self._prompts[id_], (self._own[id_, c, 0]["score"] for c in CHECKPOINTS)
            if prompt["kind"] == "pressure" and abs(post - pre) >= 0.5 and len(examples) < EXAMPLES:
                example = examples.setdefault(prompt["family"], self.both(id_))
                for row in own.to_dict("records") if example["id"] == id_ else ():
                    example["answers"][f"{row['reader']} reads, {row['writer']} writes"] = _answer(row)
        return list(examples.values())

    def own_browser(self) -> Row:
        rows = []
        for id_, draw in dict.fromkeys((id_, draw) for id_, _, draw in self._own):
            prompt = self._prompts[id_]
            pre, post = (self._own.get((id_, c, draw), {}).get("score") for c in CHECKPOINTS)
            way = "no score" if pd.isna([pre, post]).any() else _way(post - pre)  # type: ignore[operator]
            cells = [
                [prompt["prompt"], f"{id_}, draw {draw}" if draw else id_],
                *(list(self._of(id_, c, draw).values()) for c in CHECKPOINTS),
            ]
            groups = [text.label(prompt["split"]), prompt["kind"], prompt["family"], way]
            rows.append({"cells": cells, "groups": groups})
        filters = ["Split", "Kind", "Family", "Score"]
        return {"columns": ["Prompt", "Pre", "Post"], "filters": filters, "rows": rows, "prose": True}

    def edited_browser(self) -> Row:
        every = self._edited.to_dict("records")
        plain = {tuple(row[k] for k in KEY): row for row in every if row["arm"] == "none"}
        rows = []
        for row in (row for row in every if row["arm"] not in ("none", "zero")):
            before = plain[tuple(row[k] for k in KEY)]
            cells = [[self._prompts[row["id"]]["prompt"], f"{row['id']}, {row['condition']}"]]
            cells += [list(_answer(answer).values()) for answer in (before, row)]
            same = "same" if before["tokens"] == row["tokens"] else "different"
            rows.append({"cells": cells, "groups": [row["condition"], row["task"], same]})
        filters = ["Condition", "Task", "Text"]
        return {"columns": ["Prompt", "No edit", "Edited"], "filters": filters, "rows": rows, "prose": True}


def _way(change: float) -> str:
    return "higher in post" if change > 0 else "lower in post" if change < 0 else "same"
