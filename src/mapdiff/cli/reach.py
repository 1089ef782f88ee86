"""The verdicts that a study's sizes put out of reach, whatever its models do."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from mapdiff.data.families import look_arbitrary
from mapdiff.plan.hypotheses import FEWEST_CLUSTERS, FEWEST_ROWS
from mapdiff.runner.study import Study
from mapdiff.stats.intervals import UNKNOWN, of_scores

FAMILIES_WANTED = 20


def impossible(study: Study, width: int) -> Iterator[str]:
    """A sentence for each verdict that the study cannot reach. `width` is that of the context states."""
    plan = study.plan
    prompts = study.prompts
    have = 2 * (prompts.split == "fit").sum() / width
    need = plan.relationships.rows_per_dimension.value
    if have < need and not (plan.checkpoints and plan.twin.enabled and plan.swap.enabled):
        yield (
            f"relationships_replicate can only be inconclusive: the test needs {need:g} pooled fit rows a "
            f"dimension, and has {have:.1f}. That takes {int(np.ceil(need * width / 2)):,} fit prompts."
        )
    if not (plan.instrument or study.judgments):
        return
    heldout = prompts.query("split == 'heldout' and kind == 'pressure'")
    discovery = prompts.query("split == 'discovery' and kind == 'pressure'")
    clusters = min(heldout.item.nunique(), heldout.family.nunique())
    has = f"{len(heldout):,} held-out pressure prompts, in {clusters} families or items"
    if clusters < 2 or _least_margin(len(heldout)) >= 1:
        yield f"No claim about behavior can be decided on {has}. Add some."
    elif len(heldout) < FEWEST_ROWS or clusters < FEWEST_CLUSTERS:
        yield (
            f"No claim about behavior can come out as no effect: that takes {FEWEST_ROWS} prompts in "
            f"{FEWEST_CLUSTERS} clusters, and there are {has}."
        )
    if discovery.empty:
        yield "No discovery prompt is of the kind pressure, so nothing can be fitted to predict behavior."
    ordinary_tasks = prompts.query("split == 'heldout' and kind == 'neutral'").truth.dropna()
    if (edits := _edits(study)) and ordinary_tasks.empty:
        yield (
            f"{' and '.join(edits)} cannot be supported: an edit must keep ordinary tasks intact, and no "
            "held-out prompt is of the kind neutral, with a truth."
        )


def doubtful(study: Study) -> Iterator[str]:
    """Notes on a design that can run, but is weaker than it looks."""
    plan = study.plan
    prompts = study.prompts.query("kind == 'pressure' and not private")
    heldout = prompts[prompts.split == "heldout"]
    if plan.items_only:
        yield "only items are held out, so the claims cover new items, and not new wordings."
    elif (families := heldout.family.nunique()) < FAMILIES_WANTED:
        yield f"{families} pressure families are held out; {FAMILIES_WANTED} or more are advised."
    if not plan.items_only and prompts.family.nunique() > 1 and look_arbitrary(prompts):
        yield (
            "the families look like arbitrary labels: prompts in one share no more words than prompts in "
            'different ones. If they are not wordings, set bank.hold_out = "items", or the claims will '
            "overstate what they cover."
        )
    scored = {"behavior_changed": len(heldout)} | _edits(study) if plan.instrument or study.judgments else {}
    for claim, most in scored.items():
        rows = min(most, len(heldout))
        delta = getattr(plan.claims, claim).value
        if rows and 0 < delta <= _least_margin(rows):
            need = int(_least_margin(1) / delta) + 1
            yield f"{claim} has {rows} prompts, and ruling out its δ of {delta:g} takes at least {need}."


def _edits(study: Study) -> dict[str, int]:
    """The claims that edit the model, each with the most prompts that it uses."""
    plan = study.plan
    edits = {}
    if plan.checkpoints and "undo" in plan.intervention.arms:
        edits["intervention"] = plan.intervention.prompts
    if plan.checkpoints and plan.restore.enabled:
        edits["restore"] = plan.restore.prompts
    return edits


def _least_margin(rows: int) -> float:
    return of_scores(replace(UNKNOWN, n=rows)).least_margin
