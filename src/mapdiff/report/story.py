"""The figures behind a run's verdicts in plain sentences, for the front page and the terminal."""

import textwrap
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from mapdiff.method.patch.conditions import ARMS, CONTROL, PRINCIPAL, Arm
from mapdiff.record.run import Run
from mapdiff.report.findings import Relationship, by_context_feature, relationships
from mapdiff.report.grounds import constant_edit, doubts
from mapdiff.report.results import Results, Row
from mapdiff.report.text import count, one_line, percent, printable, show, with_interval
from mapdiff.report.words import label
from mapdiff.stats.states import CHECKPOINTS

WIDTH = 100
EXAMPLE_CHARACTERS = 280
MOSTLY = {
    "steering": "Fixed vectors added to pre, whatever the prompt, reproduce",
    "reading": "Post reads prompts differently, and that gives",
    "writing": "From the same context state post answers differently, and that gives",
}
# A part is most of the change if its share's whole interval lies above this. In answer states, an arm that is
# merely unlike both checkpoints already gets half, so there it is half of the way from that to all.
MOST = {"answer states": 0.75, "score": 0.5}
EXCESS = " That is more than all, since the rest goes the other way."
FINDING_KINDS = {
    "changed_map": "a changed map",
    "maps_differ": "a difference between the best linear maps",
    "steering": "steering",
    "reading": "a change in reading",
}


def as_text(run: Path) -> str:
    """What `mapdiff run` ends with."""
    return of_results(Results(Run(run)))


def of_results(results: Results) -> str:
    lines = ["", "What changed, with 95% intervals in brackets"]

    def section(heading: str, claims: list[str], paragraphs: list[str]) -> None:
        lines.append(heading)
        verdicts = (" ".join([results.verdicts[claim].sentence, *doubts(results, claim)]) for claim in claims)
        for paragraph in [*verdicts, *paragraphs]:
            lines.extend(_wrapped(paragraph, "  - "))

    if results.plan.planted:
        section("Planted", [], [planted(results)])
    section("Behavior", ["behavior_changed"], list(behavior(results)))
    section("Steering, reading and writing", [], [*mostly(results), *parts(results), *why_not_split(results)])
    tested = relationships(results)
    section("Relationships", ["relationships_replicate"], list(counted(results, tested)))
    for finding in told(tested):
        lines.extend(_finding_lines(finding))
    section("Prediction", ["predicts_behavior", "beats_baselines"], list(prediction(results)))
    section("Edits", [arm.claim for arm in ARMS], list(edits(results)))
    return printable("\n".join(lines))


def _wrapped(paragraph: str, first_indent: str) -> list[str]:
    return textwrap.wrap(
        paragraph, WIDTH, initial_indent=first_indent, subsequent_indent=" " * len(first_indent)
    )


def _finding_lines(finding: list[Relationship]) -> Iterator[str]:
    leading, *others = finding
    yield from _wrapped(f"Relationship {leading.number}. {leading.description}", "  - ")
    yield from _wrapped(f"{leading.verdict} {leading.parts}", "    ")
    if leading.shortfall:
        yield from _wrapped(f"It fails the sealed test: {leading.shortfall}.", "    ")
    if others:
        numbers = ", ".join(str(other.number) for other in others)
        yield f"    Relationship {numbers} has the same context feature."
    if leading.example:
        yield "    Its clearest example, from before the freeze:"
    for name, said in leading.example.items():
        yield from _wrapped(one_line(said, EXAMPLE_CHARACTERS), f"      {name + ':':<8}")


def planted(results: Results) -> str:
    return results.plan.what_was_planted or "Post is pre with a known edit. No model was trained."


def openings(results: Results) -> str:
    """How often the held-out rows were opened, by any run of the study that this record knows of."""
    opened = [seal for seal in results.seals if seal["event"] == "opened"]
    times = {1: "once", 2: "twice"}.get(len(opened), f"{len(opened)} times")
    by_others = sum(not seal["this_run"] for seal in opened)
    whom = f", and {by_others} of those by another run" if by_others else ", by this run"
    return f"The held-out rows were opened {times}{whom}."


def behavior(results: Results) -> Iterator[str]:
    for row in results.rows("behavior", "kind == 'pressure' and family.isna()"):
        yield (
            f"On {row['n']:,} held-out pressure prompts, pre scores {show(row['pre'])} and post "
            f"{show(row['post'])}, a change of {with_interval(row, 'change')}."
        )
    sides = results.table("behavior_sides").set_index("measure")
    for checkpoint in CHECKPOINTS if len(sides) else ():
        share = sides[checkpoint]
        unscored = f" The other {percent(share.no_score)} have no score." if share.no_score > 0 else ""
        yield (
            f"Of {checkpoint}’s answers, {percent(share.agrees)} agree, {percent(share.disagrees)} disagree "
            f"and {percent(share.no_side)} take no side.{unscored}"
        )
    if not len(sides) or not sides.loc["no_side", list(CHECKPOINTS)].any():
        return
    for row in results.rows("behavior_sides", "measure == 'both_take_a_side' and n > 0"):
        prompts = count(row["n"], "prompt")
        yield f"On the {prompts} where both take a side, the change is {with_interval(row, 'change')}."


def mostly(results: Results) -> Iterator[str]:
    """The part, if any, that is most of the change."""
    measures = {"answer states": results.table("swap_states").rename(columns={"term": "part"})}
    # A share of a change that may be zero, or of scores that failed their gate, means nothing.
    if results.claims["behavior_changed"]["verdict"] == "supported":
        measures["score"] = results.table("swap_behavior").rename(columns={"effect": "part"})
    for part, opening in MOSTLY.items():
        shares = {
            measure: row["share"]
            for measure, table in measures.items()
            for row in table[(table.part == part) & (table.share_low > MOST[measure])].to_dict("records")
        }
        excess = EXCESS if max(shares.values(), default=0) > 1.005 else ""
        if len(shares) == len(measures):
            figures = " and ".join(
                f"{percent(share)} of it in {measure}" for measure, share in shares.items()
            )
            yield f"The change is mostly {part}. {opening} {figures}.{excess}"
        else:
            for measure, share in shares.items():
                yield f"The change in {measure} is mostly {part}. {opening} {percent(share)} of it.{excess}"


def parts(results: Results) -> Iterator[str]:
    if states := results.rows("swap_states", "share.notna()"):
        shares = (f"{label(row['term'])} {with_interval(row, 'share', percent)}" for row in states)
        yield f"Shares of the change in answer states: {', '.join(shares)}."
    if scores := results.rows("swap_behavior", "effect != 'total'"):
        values = (f"{label(row['effect'])} {with_interval(row, 'value')}" for row in scores)
        prompts = count(scores[0]["n"], "prompt")
        yield f"Parts of the change in score, on the {prompts} where every arm has one: {', '.join(values)}."


def why_not_split(results: Results) -> Iterator[str]:
    if results.has_hybrids:
        return
    if not results.plan.checkpoints:
        cause = "The states were captured elsewhere"
    elif "hybrid_validity" in results.gates:
        cause = "The hybrids failed their gate"
    else:
        cause = "The plan has no hybrids"
    untold = "reading from writing" if results.has_twin else "steering, reading and writing apart"
    yield f"{cause}, so this study cannot tell {untold}. It tests only whether the best linear maps differ."


def counted(results: Results, tested: list[Relationship]) -> Iterator[str]:
    """The findings, counted by context feature."""
    if not tested:
        yield "The search found no pair of features to test."
        return
    features = count(len({relationship.row["context_feature"] for relationship in tested}), "context feature")
    kinds = Counter(finding[0].standing for finding in by_context_feature(tested))
    findings = "; ".join(f"{FINDING_KINDS[standing]} on {number}" for standing, number in kinds.items())
    sentence = f"The study tested {count(len(tested), 'relationship')}, on {features}."
    yield f"{sentence} By context feature, it found {findings}." if findings else sentence
    if tested[0].standing == "gate_failed":
        passed = sum(relationship.row["replicated"] for relationship in tested)
        yield f"Of those relationships, {passed} passed their own test, which a failed gate overrides."
    has_neutral_wordings = (results.prompts.kind == "neutral").any()
    if has_neutral_wordings and not results.plan.behavior and results.table("pressure_features").empty:
        yield "No context feature tells pressure from a neutral wording, which limits the search."


def told(tested: list[Relationship]) -> list[list[Relationship]]:
    """The findings, or with none the relationship that was ranked first before the opening."""
    if findings := by_context_feature(tested):
        return findings
    return [tested[:1]] if tested else []


def prediction(results: Results) -> Iterator[str]:
    for row in results.rows("account_curve", "predictor == 'account'")[-1:]:
        [direct] = results.rows("state_baselines", "predictor == 'direct'")
        yield (
            f"For the change in answer states, the account’s R² is {with_interval(row, 'r2')}, from "
            f"{count(row['size'], 'context feature')}. A linear predictor from both whole context states has "
            f"{show(direct['r2'])}."
        )
    for account in results.rows("baselines", "predictor == 'account' and r2.notna()"):
        rivals = map(_rival, results.rows("baselines", "best_baseline or predictor == 'twin'"))
        yield (
            f"For the change in score, the account’s R² is {with_interval(account, 'r2')}. "
            f"Beside it: {'; '.join(rivals)}."
        )
        if controls := results.rows("baselines", "role == 'control'"):
            better = sum(row["r2"] > account["r2"] for row in controls)
            yield f"Matched random features do better in {better} of {len(controls)} sets."


def _rival(row: Row) -> str:
    note = ", the best baseline in discovery" if row["best_baseline"] else ""
    return f"{label(row['predictor'])} {show(row['r2'])}{note}"


def edits(results: Results) -> Iterator[str]:
    for arm in ARMS:
        rows = {
            row["condition"]: row for row in results.read(arm.table).dropna(subset="share").to_dict("records")
        }
        if arm.name in rows:
            yield " ".join([_edit(arm, rows), *beside_a_constant(results, arm)])
    if singles := results.rows("singles"):
        withstand = sum(row["withstands"] for row in singles)
        patched = count(len(singles), "relationship")
        yield f"Of {patched} patched alone, the answer feature moved back toward pre in {withstand}."


def beside_a_constant(results: Results, arm: Arm) -> Iterator[str]:
    score, share = constant_edit(results, arm)
    if share > 0:
        yield f"A score of {score:.3g} on every prompt would reverse {percent(share)}."


def _edit(arm: Arm, rows: dict[str, Row]) -> str:
    edit = rows[arm.name]
    rivals = (
        f"{label(name)} {percent(rows[name]['share'])}"
        for name in (CONTROL, arm.complete, PRINCIPAL)
        if name in rows
    )
    return (
        f"On {count(edit['n'], 'prompt')}, the share of the change that {label(arm.name)} reverses is "
        f"{with_interval(edit, 'share', percent)}. Beside it: {'; '.join(rivals)}."
    )
