"""`mapdiff run`: run the pipeline, and show its verdicts."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from mapdiff.commands.downloads import fetch_all
from mapdiff.commands.review import with_reviews
from mapdiff.commands.status import against_first_opening, verdicts
from mapdiff.engine.runner import run_study
from mapdiff.engine.stops import command
from mapdiff.engine.study import Study
from mapdiff.pipeline import PIPELINES
from mapdiff.prereg import seals
from mapdiff.stages import preview
from mapdiff.store.run import CLAIMS, Run


def run(
    study: Study,
    out: Path,
    until: str | None = None,
    ray_address: str | None = None,
    reuse: Path | None = None,
) -> str:
    original = Run(reuse) if reuse else None
    pipeline, prepare = PIPELINES[study.plan.method], partial(fetch_all, study, out)
    with_reviews(study, out, partial(run_study, pipeline, study, out, until, ray_address, original, prepare))
    if until not in (None, "claims"):
        shown = [preview.summary(Run(out))] if until in pipeline.without_models else []
        return "\n".join([*shown, f"{out} is done up to {until}.", *_before_going_on(Run(out))])
    return verdicts(Run(out)) + (_compared(Run(out), original) if original and original.has(CLAIMS) else "")


def _before_going_on(run: Run) -> Iterator[str]:
    if seals.first_opened(run.ledger):
        yield from against_first_opening(run)
    elif seals.own_candidates(run.ledger):
        yield (
            "Keep a copy on another machine before opening the held-out rows. If the run is lost after that, "
            "--reuse needs the copy to keep the claims confirmatory:\n"
            f"  {command('publish', run.folder, '--no-states', '--to', 'FOLDER')}"
        )


def _compared(own: Run, original: Run) -> str:
    pairs = list(zip(own.json(CLAIMS)["claims"], original.json(CLAIMS)["claims"], strict=True))
    same = sum(new["verdict"] == old["verdict"] for new, old in pairs)
    gap = max(abs((new["estimate"] or 0) - (old["estimate"] or 0)) for new, old in pairs)
    return f"\nAs in {original.folder}: {same} of {len(pairs)} verdicts, and the estimates to {gap:.2g}."
