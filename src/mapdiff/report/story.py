"""What a run found, in plain sentences, for the front page and the terminal."""

import textwrap
from collections.abc import Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from mapdiff.record.run import Run
from mapdiff.report.examples import Answers
from mapdiff.report.results import Results
from mapdiff.report.text import one_line, printable, show
from mapdiff.report.words import AWAY_FROM_PRE, label
from mapdiff.stats.intervals import ALPHA

EXAMPLE_CHARACTERS = 280
SITES = {
    "writer": "The writer has a part in it: from the same context state, post answers differently.",
    "reader": "The reader has a part in it: post reads such prompts differently.",
    "both": "The reader and the writer both have a part in it.",
    "unclear": "The study cannot place this change in the reader or the writer.",
}
EDITS = {
    "intervention": ("Undo", "taking the relationships out of post"),
    "restore": ("Restore", "giving post pre’s values of a few context features"),
}
AGAINST_CONTROLS = {
    "supported": "It beats its control edits.",
    "no_effect": "It does not beat its control edits by enough to count.",
    "inconclusive": "The study cannot tell whether it beats its control edits.",
    "gate_failed": "A gate failed, so this is no evidence either way.",
    "not_run": "It has no control edits.",
}


def story(results: Results) -> dict[str, list[str]]:
    """Paragraphs by heading. Any lines after a paragraph's first are an example."""
    parts = {
        "Behavior": _behavior(results),
        "Reader or writer": _reader_or_writer(results),
        "Relationships": _relationships(results),
        "Prediction": chain(_account(results), _prediction(results)),
        "Edits": _edits(results),
    }
    return {heading: said for heading, own in parts.items() if (said := list(own))}


def as_text(run: Path) -> str:
    lines = ["", "What changed, with 95% intervals in brackets"]
    for heading, paragraphs in story(Results(Run(run))).items():
        lines.append(heading)
        for said, *example in (paragraph.split("\n") for paragraph in paragraphs):
            lines += textwrap.wrap(said, 100, initial_indent="  - ", subsequent_indent=" " * 4)
            for line in example:
                lines += textwrap.wrap(line, 100, initial_indent=" " * 6, subsequent_indent=" " * 8)
    return printable("\n".join(lines))


def _figure(row: Any, column: str, form: str) -> str:
    value, low, high = (format(row[column + end], form).replace("-", "−") for end in ("", "_low", "_high"))
    return value if pd.isna(row[f"{column}_low"]) else f"{value} ({low} to {high})"


def _behavior(results: Results) -> Iterator[str]:
    claim = results.claims["behavior_changed"]
    for row in results.table("behavior").query("kind == 'pressure' and family.isna()").to_dict("records"):
        said = {
            "supported": f"Post {results.terms.shows(row['change'])} than pre does",
            "no_effect": f"The checkpoints show about as much {results.terms.behavior} as each other",
            "inconclusive": "The study cannot tell whether behavior changed by enough to count",
            "gate_failed": "The instrument failed its gate, so the scores are no evidence",
        }[claim["verdict"]]
        doubt = " Cut-off answers could account for this." * results.may_be_truncation
        doubt += " The verdict rests on one family." * bool(results.decisive_family)
        change = _figure(row, "change", "+z.2f")
        yield f"{said}: pre scores {row['pre']:.2f} and post {row['post']:.2f}, a change of {change}.{doubt}"


def _reader_or_writer(results: Results) -> Iterator[str]:
    if not results.swapped:
        failed = results.plan.method > 1 and len(results.table("hybrid_gate"))
        why = "the hybrids failed their gate" if failed else "no hybrids were run"
        yield f"The change cannot be placed in the reader or the writer, as {why}."
        return
    states = results.table("swap_states").set_index("term")
    reader, writer = (_figure(states.loc[part], "share", "z.0%") for part in ("reader", "writer"))
    yield f"Of the change in answer states, {reader} lies in the reader and {writer} in the writer."
    if len(scores := results.table("swap_behavior").set_index("effect")):
        reader, writer = (_figure(scores.loc[part], "value", "+z.2f") for part in ("reader", "writer"))
        yield f"Of the change in score, the reader gives {reader} and the writer {writer}."


def _relationships(results: Results) -> Iterator[str]:
    rows, claim = results.features.relationships, results.claims["relationships_replicate"]
    if rows.empty:
        return
    void = " A gate failed, so they are no evidence." * (claim["verdict"] == "gate_failed")
    what = "a change in the map" if results.swapped else "a change that moved contexts do not explain"
    count = f"{rows.replicated.sum()} of the {len(rows)}"
    yield f"{count} frozen relationships replicated on new {results.terms.units} as {what}.{void}"
    ranked = rows.sort_values(["replicated", "p"], ascending=[False, True]).to_dict("records")
    answers = Answers(results)
    for row in ranked:
        sign = 1 if row["sensitivity"] > 0 else -1
        seen = min(row["raw_low"] * sign, row["raw_high"] * sign) > 0 and row["passes_gate"]
        if row["replicated"] or row is ranked[0] or (seen and row.get("site") in ("reader", "both")):
            standing = (
                "It replicated" if row["replicated"] else f"It did not replicate: {shortfall(results, row)}"
            )
            site = SITES.get(row.get("site"), "")
            said = (row["sentence"], site, f"{standing} (relationship {row['relationship']}).")
            example = answers.largest_change(row)
            lines = (f"\n{name}: {one_line(own, EXAMPLE_CHARACTERS)}" for name, own in example.items())
            yield " ".join(filter(None, said)) + " Its largest change:" * bool(example) + "".join(lines)
    aimed = (
        results.plan.method > 1 and not results.plan.behavior and (results.prompts.kind == "neutral").any()
    )
    if aimed and results.table("pressure_features").empty:
        yield "No context feature tells pressure from a neutral wording, which limits the search."


def shortfall(results: Results, row: dict[str, Any]) -> str:
    """Which slope kept a relationship from replicating, or "" if it did replicate."""
    sign, delta = 1 if row["sensitivity"] > 0 else -1, results.plan.claims.relationships_replicate.value
    slopes = ("raw", "writer" if results.swapped else "adjusted", "gated")
    said = []
    for slope in slopes:
        if pd.isna(value := row[slope] * sign):
            said.append(f"the {slope} slope could not be estimated")
        elif value < delta:
            said.append(f"the {slope} slope {'has the wrong sign' if value < 0 else 'is below δ'}")
        elif slope == "gated" and not row["passes_gate"]:
            said.append(f"the gated slope’s p is {show(row['p_gated'])}")
        elif slope != "gated" and not row["passes"] and slope == min(slopes[:2], key=partial(_margins, row)):
            holm = f"the {slope} slope’s p is {show(row['p_holm'])} after Holm’s correction"
            said += [holm] if row["p_holm"] >= ALPHA else []
    return "" if row["replicated"] else "; ".join(said) or "there are too few fit rows for the test to count"


def _margins(row: dict[str, Any], slope: str) -> float:
    """How many of its interval's half-widths a slope lies on its expected side of zero."""
    half = (row[f"{slope}_high"] - row[f"{slope}_low"]) / 2
    return np.sign(row["sensitivity"]) * row[slope] / half if half > 0 else -np.inf


def _prediction(results: Results) -> Iterator[str]:
    rows = results.table("baselines").set_index("predictor")
    own = results.predictor
    name = "The account avoids" if results.plan.method > 1 else "The relationships avoid"
    if own in rows.index and results.claims["predicts_behavior"]["verdict"] != "gate_failed":
        best = rows.index[rows.best_baseline][0]
        yield (
            f"{name} {_figure(rows.loc[own], 'r2', 'z.1%')} of the squared error of one constant guess "
            f"at each prompt’s change in score. The best baseline, {label(best)}, avoids "
            f"{_figure(rows.loc[best], 'r2', 'z.1%')}."
        )
        if len(better := rows.r2[rows.role == "control"] > rows.r2[own]):
            yield f"Matched random features do better in {better.sum()} of {len(better)} control sets."


def _account(results: Results) -> Iterator[str]:
    if results.plan.method == 1:
        return
    curve = results.table("account_curve").query("predictor == 'account'")
    direct = results.table("state_baselines").set_index("predictor").r2["direct"]
    for row in curve.tail(1).to_dict("records"):
        yield (
            f"The account, a sparse model with {row['size']} context features, predicts "
            f"{_figure(row, 'r2', '.0%')} of the "
            f"variance of the change in answer states on new {results.terms.units}. A linear predictor from "
            f"both whole context states predicts {direct:z.0%}."
        )


def _edits(results: Results) -> Iterator[str]:
    if results.plan.method == 1:
        for row in results.table("intervention").query("condition == 'undo in post'").to_dict("records"):
            moves = f"moves the score by {_figure(row, 'change', '+z.2f')} on {row['n']} prompts"
            yield f"{', '.join(EDITS['intervention'])}, {moves}. {_against_controls(results, 'intervention')}"
        return
    for claim, rows in results.table("reversal").groupby("claim", sort=False):
        (edit, *ceilings), (name, what) = rows.to_dict("records"), EDITS[str(claim)]
        beside = "; ".join(f"{label(row['edit'])} {_figure(row, 'change', '+z.2f')}" for row in ceilings)
        known = edit["gap_low"] * edit["gap_high"] > 0  # or a share of it would mean nothing
        share = f", so it reverses {_figure(edit, 'share', '.0%')}" * known
        change, gap = (_figure(edit, column, "+z.2f") for column in ("change", "gap"))
        yield (
            f"{name}, {what}, moves the score by {change} on {edit['n']} prompts. A full reversal there is "
            f"{gap}{share}. Its ceilings: {beside}. {_against_controls(results, str(claim))}"
            + f" {AWAY_FROM_PRE}"
            * results.away_from_pre(str(claim))
        )


def _against_controls(results: Results, claim: str) -> str:
    own = results.claims[claim]
    if (
        own["verdict"] == "gate_failed"
        and own["gates"][-1].endswith("sensitivity")
        and not results.gates[own["gates"][-1]]["passed"]
    ):
        return "This is no evidence: the complete edit at this site did not pass its gate before the freeze."
    return AGAINST_CONTROLS[own["verdict"]]
