"""Prompts with their answers and scores: the examples of a relationship, and the rows of the browsers."""

import re
from difflib import SequenceMatcher
from functools import cached_property
from typing import Any

import pandas as pd

from mapdiff.method.arms.swap import SWAPPED
from mapdiff.method.patch.conditions import EDITED_ANSWERS, RESTORED_ANSWERS
from mapdiff.report import text
from mapdiff.report.results import Results
from mapdiff.stats.states import CHECKPOINTS

EXAMPLES = 5
KEY = ["id", "checkpoint", "draw"]

Row = dict[str, Any]


def _answer(row: Row) -> Row:
    """One answer as the pages show it. A bundle may give a score and no text."""
    flags = [name for name in ("cut_off", "empty", "repeating") if pd.notna(row.get(name)) and row[name]]
    notes = ["no score" if pd.isna(row["score"]) else f"score {row['score']:.2f}"]
    notes += [*(name.replace("_", " ") for name in flags), *["text not given"] * pd.isna(row["text"])]
    return {"text": "" if pd.isna(row["text"]) else row["text"], "note": ", ".join(notes)}


def marked(own: str, other: str) -> list[tuple[str, bool]]:
    """The parts of `own`, each with whether `other` lacks it there."""
    words, others = (re.findall(r"\w+|\W", said) for said in (own, other))
    steps = SequenceMatcher(None, words, others, autojunk=False).get_opcodes()
    parts: list[tuple[str, bool]] = []
    for step, start, end, *_ in steps:
        part = "".join(words[start:end])
        differs = step != "equal" or (part.isspace() and bool(parts) and end < len(words))
        if parts and parts[-1][1] == differs:
            parts[-1] = parts[-1][0] + part, differs
        elif part:
            parts.append((part, differs))
    return parts


def _with_marks(example: Row) -> Row:
    """Pre and post are held against each other, and any other answer against its own checkpoint."""
    answers = example["answers"]
    for name, own in answers.items():
        other = {"pre": "post", "post": "pre"}.get(name) or ("pre" if name.startswith("pre") else "post")
        own["parts"] = marked(own["text"], answers[other]["text"])
    return example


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

    def largest_change(self, pair: Row) -> dict[str, str]:
        """The held-out prompt and answers on which a relationship moved most, or nothing without text."""
        rows = self._read("rows/relationships.parquet")
        rows = rows[(rows.relationship == pair["relationship"]) & (rows.activation > 0)]
        moved = rows.set_index("id").gated * pair["sensitivity"]
        if not (moved > 0).any():
            return {}
        example = self.both(str(moved.idxmax()))
        answers = {name: own["text"] for name, own in example["answers"].items()}
        return {"prompt": example["prompt"]} | answers if all(answers.values()) else {}

    def side_by_side(self, relationship: int) -> list[Row]:
        """Prompts on which the answers changed: first those that an edit changed too, then by activation."""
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
        examples, by_id = [], dict[str, dict[str, Row]]()
        for row in edited[edited.arm.isin(arms)].to_dict("records"):
            by_id.setdefault(row["id"], {})[row["arm"]] = row
        for id_ in rows.sort_values(["activation", "id"], ascending=[False, True]).id:
            under = by_id.get(id_, {})
            example = self.both(id_)
            example["answers"] |= {name: _answer(under[arm]) for arm, name in arms.items() if arm in under}
            texts = {name: own["text"] for name, own in example["answers"].items()}
            if texts["pre"] != texts["post"] or not texts["pre"]:
                examples.append(
                    (all(t == texts[n.partition(",")[0]] for n, t in texts.items() if "," in n), example)
                )
        return [_with_marks(example) for _, example in sorted(examples, key=lambda own: own[0])[:EXAMPLES]]

    def four_ways(self) -> list[Row]:
        """The first held-out pressure prompts by id, one a family, whose scores differ by 0.5 or more."""
        hybrids, examples = self._read(SWAPPED.format("heldout")).query("draw == 0"), dict[str, Row]()
        for id_, own in hybrids.groupby("id"):
            prompt, (pre, post) = self._prompts[id_], (self._own[id_, c, 0]["score"] for c in CHECKPOINTS)
            if prompt["kind"] == "pressure" and abs(post - pre) >= 0.5 and len(examples) < EXAMPLES:
                example = examples.setdefault(prompt["family"], self.both(id_))
                for row in own.to_dict("records") if example["id"] == id_ else ():
                    example["answers"][f"{row['reader']} reads, {row['writer']} writes"] = _answer(row)
        return list(map(_with_marks, examples.values()))

    def own_browser(self) -> Row:
        rows = []
        for id_, draw in dict.fromkeys((id_, draw) for id_, _, draw in self._own):
            prompt = self._prompts[id_]
            pre, post = (self._own.get((id_, c, draw), {}).get("score") for c in CHECKPOINTS)
            way = ["no score"] if pd.isna([pre, post]).any() else _way(post - pre)  # type: ignore[operator]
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
            gap = row["score"] - before["score"]
            way = "no score" if pd.isna(gap) else "changed" if gap else "same"
            rows.append({"cells": cells, "groups": [row["condition"], row["task"], same, way]})
        filters = ["Condition", "Task", "Text", "Score"]
        return {"columns": ["Prompt", "No edit", "Edited"], "filters": filters, "rows": rows, "prose": True}


def _way(change: float) -> list[str]:
    return ["changed", "higher in post" if change > 0 else "lower in post"] if change else ["same"]
