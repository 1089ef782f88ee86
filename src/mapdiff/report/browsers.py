"""The rows of the site's searchable tables, as assets/browse.js takes them."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from mapdiff.method.names import EXAMPLES, FEATURE_EXAMPLES
from mapdiff.method.patch.conditions import ARMS
from mapdiff.method.search.candidates import CANDIDATES
from mapdiff.report.examples import ABSENT, Answers, shown
from mapdiff.report.results import Results, Row
from mapdiff.report.text import cell, show
from mapdiff.report.words import label
from mapdiff.stats.states import CHECKPOINTS


def of(results: Results) -> dict[str, Row]:
    answers = Answers(results)
    return {
        "answers": _browser(
            ["Prompt", "Pre", "Post"], ["Split", "Kind", "Family", "Score"], _answers(answers)
        ),
        "edited": _browser(
            ["Prompt", "Pre", "Post", "Edited"], ["Edit", "Task", "Text", "Score"], _edited(answers)
        ),
        "features": _browser(
            ["Name", *(f"Example {number + 1}" for number in range(EXAMPLES))],
            ["SAE", "Feature", "Named"],
            _features(results, answers),
        ),
        "shortlist": _shortlist(results),
    }


def feature_link(sae: str, feature: int) -> str:
    return f"features.html?Feature={sae}+{feature}"


def _browser(columns: list[str], filters: list[str], rows: Iterator[Row], *, prose: bool = True) -> Row:
    return {"columns": columns, "filters": filters, "rows": list(rows), "prose": prose}


def _answer_cell(answer: Row) -> list[str]:
    return list(shown(answer).values())


def _answers(answers: Answers) -> Iterator[Row]:
    for id_, draw in dict.fromkeys((id_, draw) for id_, _, draw in answers.of_checkpoints):
        prompt = answers.prompts[id_]
        pre, post = (
            answers.of_checkpoints.get((id_, checkpoint, draw), ABSENT) for checkpoint in CHECKPOINTS
        )
        asked = [prompt["prompt"], f"{id_}, draw {draw}" if draw else id_]
        yield {
            "cells": [asked, _answer_cell(pre), _answer_cell(post)],
            "groups": [
                label(prompt["split"]),
                prompt["kind"],
                prompt["family"],
                _change(pre["score"], post["score"]),
            ],
        }


def _change(pre: Any, post: Any) -> list[str]:
    if pd.isna(pre) or pd.isna(post):
        return ["no score"]
    return ["same"] if pre == post else ["changed", "higher in post" if post > pre else "lower in post"]


def _edited(answers: Answers) -> Iterator[Row]:
    for arm in ARMS:
        rows = answers.edited(arm).to_dict("records")
        by_key = {(row["id"], row["condition"], row["draw"]): row for row in rows}
        for edited in rows:
            if edited["condition"] in CHECKPOINTS:
                continue
            pre, post = (by_key[edited["id"], checkpoint, edited["draw"]] for checkpoint in CHECKPOINTS)
            edit = label(edited["condition"])
            asked = [answers.prompts[edited["id"]]["prompt"], f"{edited['id']}, {edit}"]
            text = "same as post’s" if edited["tokens"] == post["tokens"] else "changed"
            yield {
                "cells": [asked, *map(_answer_cell, (pre, post, edited))],
                "groups": [edit, edited["task"], text, _way(pre["score"], post["score"], edited["score"])],
            }


def _way(pre: float, post: float, edited: float) -> str:
    nearer = abs(post - pre) - abs(edited - pre)
    if pd.isna(nearer):
        return "no score"
    return "no nearer or further" if nearer == 0 else "toward pre" if nearer > 0 else "away from pre"


def _features(results: Results, answers: Answers) -> Iterator[Row]:
    examples_of = dict(list(results.read(FEATURE_EXAMPLES).groupby(["sae", "feature"])))
    for row in results.rows("names"):
        cells = []
        for example in examples_of.get((row["sae"], row["feature"]), pd.DataFrame()).itertuples():
            prompt = answers.prompts[example.id]["prompt"]
            answer = answers.answer(example.id, example.checkpoint)["text"]
            cells.append(
                [prompt, ""] if row["sae"] == "context" else [answer, f"{example.checkpoint}, to: {prompt}"]
            )
        cells += [["", ""]] * (EXAMPLES - len(cells))
        name = [_name(row["name"]), f"{row['sae']} feature {row['feature']}, AUC {show(row['auc'])}"]
        groups = [row["sae"], f"{row['sae']} {row['feature']}", show(pd.notna(row["name"]))]
        yield {"cells": [name, *cells], "groups": groups}


def _name(name: Any) -> str:
    return "unnamed" if pd.isna(name) else name


def _shortlist(results: Results) -> Row:
    candidates = results.read(CANDIDATES)
    frozen = set(zip(candidates.context_feature, candidates.answer_feature, strict=True))
    names = results.table("names").set_index(["sae", "feature"])["name"]
    columns = {"Screen score": "score", "S": "sensitivity", "Stability": "stability", "Raw slope": "raw"}
    columns |= {"Writing": "writing"} if results.has_hybrids else {"Adjusted": "adjusted"}
    columns |= {"p": "p"}
    flags = {
        "Stable": "stable",
        "Passes in discovery": "passes",
        "Bears on the behavior": "aimed",
        "Echo": "echo",
    }

    def feature_cell(sae: str, feature: int) -> list[str]:
        return [str(feature), _name(names[sae, feature]), feature_link(sae, feature)]

    def rows() -> Iterator[Row]:
        for row in results.rows("shortlist"):
            pair = row["context_feature"], row["answer_feature"]
            features = map(feature_cell, ("context", "answer"), pair)
            yield {
                "cells": [*features, *(cell(row, column) for column in columns.values())],
                "groups": [*(show(row[column]) for column in flags.values()), show(pair in frozen)],
            }

    features = ["Context feature", "Answer feature"]
    return _browser([*features, *columns], [*flags, "Frozen"], rows(), prose=False) | {"keys": len(features)}
