"""The tested relationships as a reader meets them: what each is, why, and which are one finding."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from mapdiff.method.names import PAIR_EXAMPLES, PAIR_NAMES
from mapdiff.method.test import adjusted, writing
from mapdiff.report.results import Results, Row
from mapdiff.report.sentences import PASSED_IN_VAIN, STANDINGS
from mapdiff.report.text import show, with_interval
from mapdiff.report.words import label
from mapdiff.stats.intervals import ALPHA

PAIR = ["context_feature", "answer_feature"]
FINDINGS = ("changed_map", "maps_differ", "steering", "reading")  # the standings that are findings
PART_AT_SITE = {site: part for part, site in writing.SITES.items()}


class Relationship(NamedTuple):
    number: int
    row: Row  # of its table
    standing: str  # a key of `sentences.STANDINGS`
    description: str  # what changed, with the features' names
    verdict: str
    parts: str  # its slope, and the parts of that; empty if there are none
    shortfall: str  # which slopes failed; empty if it replicated
    example: dict[str, str]  # the prompt and both answers; empty if the study has no text


def relationships(results: Results) -> list[Relationship]:
    """In their frozen order."""
    table = results.table("relationships").merge(results.read(PAIR_NAMES)[[*PAIR, "contrast"]], "left", PAIR)
    return [_relationship(results, row) for row in table.to_dict("records")]


def by_context_feature(tested: list[Relationship]) -> list[list[Relationship]]:
    """The findings, changed maps first. Each is a context feature's relationships, its leading one first."""
    findings: dict[int, list[Relationship]] = {}
    for standing in FINDINGS:
        for relationship in tested:
            if relationship.standing == standing:
                findings.setdefault(relationship.row["context_feature"], []).append(relationship)
    return list(findings.values())


def strongest(results: Results) -> Row:
    """The row of the relationship whose slope is the claim's estimate."""
    table = results.table("relationships")
    return table.sort_values(["replicated", "p"], ascending=[False, True]).to_dict("records")[0]


def deciding_slopes(results: Results) -> list[str]:
    """The slopes that must all pass, in the test that the freeze sealed."""
    if results.has_hybrids:
        return [*writing.DECIDING, "gated"]
    return [*adjusted.DECIDING, *(["beyond_twin"] if results.has_twin else []), "gated"]


def _relationship(results: Results, row: Row) -> Relationship:
    standing = _standing(results, row)
    verdict = PASSED_IN_VAIN if standing == "gate_failed" and row["replicated"] else STANDINGS[standing]
    if standing == "changed_map" and row["site"] != "writer":
        verdict += f" {STANDINGS[PART_AT_SITE[row['site']]]}"
    delta = results.plan.claims.relationships_replicate.value
    return Relationship(
        number=row["relationship"],
        row=row,
        standing=standing,
        description=" ".join(_description(results, row)),
        verdict=verdict,
        parts=_parts(results, row),
        shortfall=shortfall(row, deciding_slopes(results), delta),
        example=_example(results, row),
    )


def _standing(results: Results, row: Row) -> str:
    if results.claims["relationships_replicate"]["verdict"] == "gate_failed":
        return "gate_failed"
    if row["replicated"]:
        return "changed_map" if results.has_hybrids else "maps_differ"
    if results.has_hybrids and row["site"] in ("steering", "reader"):
        return PART_AT_SITE[row["site"]]
    return "not_replicated"


def _description(results: Results, row: Row) -> Iterator[str]:
    yield row["sentence"]
    if pd.isna(row["context_name"]):
        terms = results.table("names").set_index(["sae", "feature"]).terms["context", row["context_feature"]]
        if pd.notna(terms):
            yield f"Loosely, such prompts have {terms}."
    if pd.notna(row["contrast"]):
        yield row["contrast"]


def _parts(results: Results, row: Row) -> str:
    if pd.isna(row["raw"]):
        return ""
    parts = ", ".join(f"{label(name)} {with_interval(row, name)}" for name in results.slopes_beside_raw)
    return f"Its slope, in sds, is {with_interval(row, 'raw')}: {parts}."


def shortfall(row: Row, deciding: list[str], delta: float) -> str:
    """Which of the `deciding` slopes kept a relationship from replicating, and how."""
    if row["replicated"]:
        return ""
    sign = np.sign(row["sensitivity"])
    # Holm's correction is applied to the largest p of these.
    corrected = [name for name in deciding if name != "gated"]
    least_certain = min(corrected, key=lambda name: _half_widths_from_zero(row, name) * sign)
    faults = []
    for name in deciding:
        slope = f"the {label(name)} slope"
        if pd.isna(row[name]):
            faults.append(f"{slope} could not be estimated")
        elif row[name] * sign <= -delta:
            faults.append(f"{slope} has the wrong sign")
        elif row[name] * sign < delta:
            faults.append(f"{slope} is below δ")
        elif name == "gated" and not row["passes_gate"]:
            faults.append(f"{slope}’s p is {show(row['p_gated'])}")
        elif name == least_certain and row["p_holm"] >= ALPHA:
            faults.append(f"{slope}’s p is {show(row['p_holm'])} after Holm’s correction")
    return "; ".join(faults) or "there are too few fit rows for the test to count"


def _half_widths_from_zero(row: Row, slope: str) -> float:
    half_width = (row[f"{slope}_high"] - row[f"{slope}_low"]) / 2
    return row[slope] / half_width if half_width > 0 else 0


def _example(results: Results, row: Row) -> dict[str, Any]:
    examples = results.read(PAIR_EXAMPLES)
    answers = examples[(examples[PAIR] == [row[feature] for feature in PAIR]).all(axis=1)]
    if answers.empty:
        return {}
    answer_of = answers.set_index("checkpoint").answer
    return {"prompt": answers.prompt.iloc[0], "pre": answer_of["pre"], "post": answer_of["post"]}
