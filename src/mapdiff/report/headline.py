"""A study's answer in three or four sentences, with none of the method's terms."""

from mapdiff.report.results import Results

PREDICTS = {
    "supported": "predicts which prompts’ scores change",
    "no_effect": "does not predict which prompts’ scores change",
    "inconclusive": "was not shown to predict which prompts’ scores change",
}
BEATS = {
    "supported": "; it adds to the best simple baseline",
    "no_effect": "; it adds nothing to the best simple baseline",
    "inconclusive": "; a gain over simple baselines was not shown",
}
EDITS = {
    "intervention": "Editing the relationships out of post",
    "restore": "Restoring part of pre’s reading of the prompt",
}
MOVED = {
    "supported": "moved behavior more than control edits did",
    "no_effect": "moved behavior no more than control edits did",
    "inconclusive": "had no clear effect",
    "gate_failed": "gave no evidence, as a check failed",
}


def headline(results: Results) -> list[str]:
    sentences = (_behavior(results), _relationships(results), _prediction(results), _edits(results))
    return [sentence for sentence in sentences if sentence]


def _behavior(results: Results) -> str:
    claim, terms = results.claims["behavior_changed"], results.terms
    if claim["verdict"] == "not_run":
        return "No answers were scored, so this study says nothing of behavior."
    [row] = results.table("behavior").query("kind == 'pressure' and family.isna()").itertuples()
    said = {
        "supported": f"Post {terms.shows(row.change)} than pre does",
        "no_effect": f"Pre and post show about as much {terms.behavior} as each other",
        "inconclusive": f"The study cannot tell whether {terms.behavior} changed by enough to count",
        "gate_failed": "The scores failed their check, so they are no evidence",
    }[claim["verdict"]]
    doubts = ["that verdict rests on one wording"] * bool(results.decisive_family)
    doubts += ["cut-off answers could account for it"] * results.may_be_truncation
    though = f", though {' and '.join(doubts)}" * bool(doubts)
    scores = f"pre scores {row.pre:.2f} out of 1 and post {row.post:.2f}"
    return f"{said}: on {row.n:,} new prompts, {scores}{though}."


def _relationships(results: Results) -> str:
    rows, verdict = results.table("relationships"), results.claims["relationships_replicate"]["verdict"]
    if rows.empty:
        return "The search found no changed link from a kind of prompt to a kind of answer."
    tested = f"{len(rows)} relationship{'s' * (len(rows) > 1)} between a kind of prompt and a kind of answer"
    if verdict == "gate_failed":
        return f"The test of {tested} is no evidence, as a check on its measurements failed."
    sign = rows.sensitivity.gt(0) * 2 - 1
    seen = rows.replicated | rows.passes_gate & (rows.raw_low * sign > 0) & (rows.raw_high * sign > 0)
    many = "all" if len(rows) > 1 and seen.all() else seen.sum() or "none"
    said = f"Of {tested}, {many} showed up again on new prompts"
    if seen.any():
        count = f"and {rows.replicated.sum()}" if rows.replicated.any() else "but none"
        said += f", {count} could be traced to how the model answers and not just to how it reads"
    if results.swapped:
        share = results.table("swap_states").set_index("term").share["reader"]
        said += f"; overall, reading accounts for {share:z.0%} of the change in its activations"
    return f"{said}."


def _prediction(results: Results) -> str:
    predicts, beats = (results.claims[claim]["verdict"] for claim in ("predicts_behavior", "beats_baselines"))
    if predicts not in PREDICTS:
        return ""
    rows = results.table("baselines").set_index("predictor")
    weaker = predicts == "supported" and (rows.r2[rows.best_baseline] > rows.r2[results.predictor]).any()
    said = PREDICTS[predicts] + ", less well than a simple baseline does" * bool(weaker)
    return f"A small model made of such relationships {said}{BEATS.get(beats, '')}."


def _edits(results: Results) -> str:
    verdicts = {EDITS[claim]: own["verdict"] for claim, own in results.claims.items() if claim in EDITS}
    said = [f"{edit} {MOVED[verdict]}" for edit, verdict in verdicts.items() if verdict in MOVED]
    untried = ", but this method does not check that such an edit could have worked"
    doubt = untried * (results.plan.method == 1 and "no_effect" in verdicts.values())
    return "; ".join([*said[:1], *(own[0].lower() + own[1:] for own in said[1:])]) + (doubt + ".") * bool(
        said
    )
