"""The rows of the site's searchable tables, as assets/browse.js takes them."""

from typing import Any

import pandas as pd

from mapdiff.method.names import EXAMPLES
from mapdiff.method.search.candidates import CANDIDATES
from mapdiff.report import text
from mapdiff.report.examples import Answers
from mapdiff.report.results import Results

SHORTLIST = {
    "Screen score": "score",
    "S": "sensitivity",
    "Stability": "stability",
    "Raw slope": "raw",
    "Adjusted": "adjusted",
    "Gated": "gated",
    "p": "p",
}


def of(results: Results) -> dict[str, dict[str, Any]]:
    answers = Answers(results)
    return {
        "answers": answers.own_browser(),
        "edited": answers.edited_browser(),
        "shortlist": _shortlist(results),
        "features": _features(results, answers),
    }


def feature_link(sae: str, feature: int) -> str:
    return f"features.html?Feature={sae}+{feature}"


def _shortlist(results: Results) -> dict[str, Any]:
    chosen, names = results.read(CANDIDATES), results.features.names.set_index(["sae", "feature"])["name"]
    frozen = set(zip(chosen.context_feature, chosen.answer_feature, strict=True))
    rows, columns = [], SHORTLIST | ({"Writer": "writer", "Reader": "reader"} if results.swapped else {})

    def feature(sae: str, index: int) -> list[str]:
        if (sae, index) not in names:
            return [str(index), ""]
        return [
            str(index),
            "unnamed" if pd.isna(name := names[sae, index]) else name,
            feature_link(sae, index),
        ]

    for row in results.table("shortlist").to_dict("records"):
        pair = row["context_feature"], row["answer_feature"]
        flags = [row["stable"], row["passes"], row["tracks_behavior"], row["echo"], pair in frozen]
        cells = [*map(feature, ("context", "answer"), pair), *(text.cell(row, c) for c in columns.values())]
        rows.append({"cells": cells, "groups": [text.show(flag) for flag in flags]})
    filters = ["Stable", "Passes before the freeze", "Tracks behavior", "Echo of a larger pair", "Frozen"]
    headings = ["Context feature", "Answer feature", *columns]
    return {"columns": headings, "filters": filters, "rows": rows, "prose": False}


def _features(results: Results, answers: Answers) -> dict[str, Any]:
    top, rows = dict(list(results.features.examples.groupby(["sae", "feature"]))), []
    for row in results.features.names.to_dict("records"):
        key, unnamed, shown = f"{row['sae']} {row['feature']}", pd.isna(row["name"]), []
        for example in top.get((row["sae"], row["feature"]), pd.DataFrame()).itertuples():
            both = answers.both(example.id)
            said = [
                both["answers"][example.checkpoint]["text"],
                f"{example.checkpoint}, to: {both['prompt']}",
            ]
            shown.append([both["prompt"], ""] if row["sae"] == "context" else said)
        name = ["unnamed" if unnamed else row["name"], f"{key}, AUC {text.show(row['auc'])}"]
        cells = [name, *shown, *[["", ""]] * (EXAMPLES - len(shown))]
        rows.append({"cells": cells, "groups": [row["sae"], key, text.show(not unnamed)]})
    columns = ["Name", *(f"Example {number + 1}" for number in range(EXAMPLES))]
    return {"columns": columns, "filters": ["SAE", "Feature", "Named"], "rows": rows, "prose": True}
