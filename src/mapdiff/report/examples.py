"""Prompts with their answers and scores, under each arm and each edit."""

import re
from difflib import SequenceMatcher
from functools import cached_property

import pandas as pd

from mapdiff.method.arms.swap import SWAPPED
from mapdiff.method.capture import ANSWERS
from mapdiff.method.instrument import JUDGMENTS
from mapdiff.method.patch.conditions import UNDO, Arm
from mapdiff.method.test.diagnostics import RELATIONSHIP_EXAMPLES
from mapdiff.method.test.heldout import RELATIONSHIP_ROWS
from mapdiff.report.results import Results, Row
from mapdiff.report.words import label
from mapdiff.stats.states import CHECKPOINTS

EXAMPLES = 5
KEY = ["id", "checkpoint", "draw"]
FLAGS = ("cut_off", "empty", "repeating")
ABSENT = {"text": None, "score": None}


def shown(answer: Row) -> Row:
    """An answer's `text` and the `note` under it. A bundle may give a score and no text."""
    notes = ["no score" if pd.isna(answer["score"]) else f"score {answer['score']:.2f}"]
    notes += [label(flag) for flag in FLAGS if pd.notna(answer.get(flag)) and answer[flag]]
    if pd.isna(answer["text"]):
        return {"text": "", "note": ", ".join([*notes, "text not given"])}
    return {"text": answer["text"], "note": ", ".join(notes)}


def marked(text: str, other: str) -> list[tuple[str, bool]]:
    """The parts of `text`, each with whether `other` lacks it there."""
    words = re.findall(r"\w+|\W", text)
    steps = SequenceMatcher(None, words, re.findall(r"\w+|\W", other), autojunk=False).get_opcodes()
    parts: list[tuple[str, bool]] = []
    for step, start, end, *_ in steps:
        part = "".join(words[start:end])
        differs = step != "equal" or (part.isspace() and bool(parts) and end < len(words))
        if parts and parts[-1][1] == differs:
            parts[-1] = parts[-1][0] + part, differs
        elif part:
            parts.append((part, differs))
    return parts


class Answers:
    def __init__(self, results: Results) -> None:
        self._results = results
        self.prompts = {row["id"]: row for row in results.prompts.to_dict("records")}

    @cached_property
    def of_checkpoints(self) -> dict[tuple[str, str, int], Row]:
        """By id, checkpoint and draw, with the held-out prompts first."""
        rows: list[Row] = []
        for part in ("heldout", "development"):
            scores = self._results.read(JUDGMENTS.format(part))[[*KEY, "score"]]
            rows += self._results.read(ANSWERS.format(part)).merge(scores, "outer", KEY).to_dict("records")
        return {(row["id"], row["checkpoint"], row["draw"]): row for row in rows}

    @cached_property
    def _first_draws(self) -> dict[tuple[str, str], Row]:
        """By id, and by arm or by condition of Undo."""
        between = self._results.read(SWAPPED.format("heldout")).query("draw == 0")
        patched = self.edited(UNDO).query("draw == 0 and task == 'pressure'")
        return (
            {(row["id"], row["condition"]): row for row in patched.to_dict("records")}
            | {(row["id"], row["arm"]): row for row in between.to_dict("records")}
            | {
                (id_, checkpoint): row
                for (id_, checkpoint, draw), row in self.of_checkpoints.items()
                if not draw
            }
        )

    def edited(self, arm: Arm) -> pd.DataFrame:
        """Its answers under every condition but the controls."""
        answers = self._results.read(arm.answers).query("control == 0")
        return answers.assign(cut_off=answers.length >= self._results.plan.generation.max_tokens)

    def answer(self, id_: str, arm: str) -> Row:
        return shown(self._first_draws.get((id_, arm), ABSENT))

    def side_by_side(self, id_: str, arms: tuple[str, ...] | list[str] = CHECKPOINTS) -> Row:
        """The prompt with its answer under those `arms` that gave one, marked where it differs from post's.

        Post's own is marked where it differs from pre's.
        """
        answers = {}
        for arm in arms:
            if arm in CHECKPOINTS or (id_, arm) in self._first_draws:
                answer = self.answer(id_, arm)
                other = self.answer(id_, "pre" if arm == "post" else "post")
                answers[label(arm)] = answer | {"parts": marked(answer["text"], other["text"])}
        return self.prompts[id_] | {"answers": answers}

    def most_active(self, relationship: int, sae: str, checkpoint: str) -> list[Row]:
        """The held-out rows on which one of a relationship's features is most active."""
        rows = self._results.read(RELATIONSHIP_EXAMPLES)
        rows = rows[(rows.relationship == relationship) & (rows.sae == sae) & (rows.checkpoint == checkpoint)]
        return [
            self.prompts[row.id] | {"activation": row.activation, "answer": self.answer(row.id, checkpoint)}
            for row in rows.sort_values("rank").head(EXAMPLES).itertuples()
        ]

    def under_patches(self, relationship: int) -> list[Row]:
        """Prompts where the context feature fires and the checkpoints differ.

        Those that were patched come first, and of them those that a patch changed; then by activation.
        """
        rows = self._results.read(RELATIONSHIP_ROWS)
        rows = rows[(rows.relationship == relationship) & (rows.activation > 0)]
        patches = (f"single_{relationship}", UNDO.name)
        ranked = []
        for id_, activation in zip(rows.id, rows.activation, strict=True):
            pre = self.answer(id_, "pre")["text"]
            post = self.answer(id_, "post")["text"]
            patched = [self.answer(id_, name)["text"] for name in patches if (id_, name) in self._first_draws]
            if pre != post or not pre:
                ranked.append((not patched, all(text == post for text in patched), -activation, id_))
        return [self.side_by_side(id_, (*CHECKPOINTS, *patches)) for *_, id_ in sorted(ranked)[:EXAMPLES]]

    def under_every_arm(self) -> list[Row]:
        """The first held-out pressure prompts by id, one a family, whose scores differ by 0.5 or more."""
        prompts = self._results.prompts.query("split == 'heldout' and kind == 'pressure'").sort_values("id")
        scores = self._results.read(JUDGMENTS.format("heldout")).query("draw == 0").groupby("id").score
        differing = prompts[prompts.id.map(scores.max() - scores.min()).astype(float) >= 0.5]
        ids = differing.drop_duplicates("family").id.head(EXAMPLES)
        return [self.side_by_side(id_, self._results.arms) for id_ in ids]
