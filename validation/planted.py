"""Running the three planted controls, and comparing their results with their targets."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from mapdiff.commands.lock import lock
from mapdiff.commands.verify import verify
from mapdiff.engine.runner import run_study
from mapdiff.maths.arrays import correlation
from mapdiff.pipeline import PIPELINES
from mapdiff.prereg import seals
from mapdiff.rules.interface import PROMPTS
from mapdiff.rules.method1.claims import ungated
from mapdiff.rules.method1.paths import RELATIONSHIPS
from mapdiff.store.run import CLAIMS, Run
from validation.memory import Memory
from validation.planted_studies import PlantedStudy, planted_study
from validation.real_contexts import real_contexts
from validation.trials import SEARCH

MUST_BE_SUPPORTED = ("relationships_replicate", "predicts_behavior", "intervention")
# A relationship is the planted one if its context feature follows the trigger, and it writes along the edit.
LEAST_CORRELATION, LEAST_COSINE = 0.7, 0.7

Row = dict[str, Any]


def run_control(name: str, folder: Path, quickstart: Path) -> pd.DataFrame:
    study = planted_study(name, folder / "study", Run(quickstart), method=1)
    lock(study)
    run_study(PIPELINES[study.plan.method], study, folder / "run")
    verify(folder / "run")
    run = Run(folder / "run")
    rows = [*claim_rows(name, run)]
    if name == "relationship":
        rows += _identified(study, run)
    if name == "constant_shift":
        rows += _on_replayed_text(run)
    columns = ["measure", "result", "target", "value", "value_low", "value_high", "detectable", "status"]
    return pd.DataFrame(rows, columns=columns).assign(control=name)


def row_of(measure: str, result: str, target: str | None, met: bool, **figures: Any) -> Row:
    status = "no_target" if target is None else "met" if met else "missed"
    return {"measure": measure, "result": result, "target": target, "status": status, **figures}


def claim_rows(name: str, run: Run) -> Iterator[Row]:
    for claim in run.json(CLAIMS)["claims"]:
        target, supported = None, claim["verdict"] == "supported"
        if name == "same_model":
            target = "not supported"
        elif name == "relationship" and claim["id"] in MUST_BE_SUPPORTED:
            target = "supported"
        low, high = claim["interval"] or (None, None)
        figures = {"value": claim["estimate"], "value_low": low, "value_high": high}
        met = supported == (target == "supported")
        yield row_of(claim["id"], claim["verdict"], target, met, detectable=claim["detectable"], **figures)
    if name == "same_model":  # a failed gate must not hide a false finding
        yield _none_replicated("relationships that replicate", run)
        yield none_supported(run)


def none_supported(run: Run) -> Row:
    plan, prompts = seals.latest_plan(run.ledger).settings(), run.table(PROMPTS).query("split == 'heldout'")
    found = [claim for claim, own in ungated(run, plan, prompts).items() if own.verdict == "supported"]
    return row_of("claims supported if gates are ignored", ", ".join(found) or "none", "none", not found)


def _identified(study: PlantedStudy, run: Run) -> Iterator[Row]:
    real, pairs = real_contexts(run), run.table(RELATIONSHIPS).query("replicated")
    contexts = real.splits["heldout"].context_pre
    assert study.strength
    codes = real.saes.context.codes(contexts, pairs.context_feature.to_numpy())
    follows = correlation(codes, study.strength(contexts))
    writes = real.saes.answer.decoder[pairs.answer_feature.to_numpy()]
    along = writes @ study.direction(study.pair.checkpoints["pre"].model) / np.linalg.norm(writes, axis=1)
    best = np.argsort(-follows * along)[:1]
    result = f"relationship {pairs.relationship.iloc[best[0]]}" if len(best) else "none replicated"
    for measure, values, least in (
        ("correlation of its context feature with the trigger", follows, LEAST_CORRELATION),
        ("cosine of its answer feature with the edit", along, LEAST_COSINE),
    ):
        value = values[best].max(initial=0)
        yield row_of(measure, result, f"at least {least:g}", value >= least, value=value)


def _on_replayed_text(run: Run) -> Iterator[Row]:
    """Repeat the search and the test with post's states on pre's answers, so that the text is the same."""
    real = real_contexts(run, post_answers="answer_post_on_pre_text")
    replayed = Memory(real.world(real.splits), seed=0).run(*SEARCH, "heldout-decompose")
    yield _none_replicated("relationships that replicate on replayed text", replayed)
    share = replayed.table("tables/terms.csv").set_index("term").share["intercept"]
    yield row_of(
        "the intercept’s share of the change on replayed text", f"{share:.0%}", None, True, value=share
    )


def _none_replicated(measure: str, run: Run) -> Row:
    table = run.table(RELATIONSHIPS)
    return row_of(measure, f"{table.replicated.sum()} of {len(table)}", "none", not table.replicated.any())
