"""`mapdiff run`: run the pipeline, and show its verdicts."""

from functools import partial
from pathlib import Path

from mapdiff.cli.downloads import fetch_all
from mapdiff.cli.review import with_reviews
from mapdiff.cli.status import verdicts
from mapdiff.method.pipeline import PIPELINE
from mapdiff.method.preparation import preview
from mapdiff.record import seals
from mapdiff.record.history import not_yet_copied
from mapdiff.record.ledger import Ledger
from mapdiff.record.run import CLAIMS, LEDGER_FILE, Run
from mapdiff.report.story import as_text
from mapdiff.runner.runner import run_study
from mapdiff.runner.study import Study


def run(
    study: Study,
    out: Path,
    until: str | None = None,
    ray_address: str | None = None,
    reuse: Path | None = None,
) -> str:
    if seals.is_old(ledger := Ledger(out / LEDGER_FILE)) and CLAIMS in ledger.files():
        not_yet_copied(study.history, ledger)
        return f"{out} is finished, so it is left as it is.\n{verdicts(Run(out))}"
    prepare = partial(fetch_all, study, out)
    with_reviews(study, out, partial(run_study, PIPELINE, study, out, until, ray_address, reuse, prepare))
    done = Run(out)
    if until in PIPELINE.without_models:
        return f"{preview.summary(done)}\n{out} is done up to {until}."
    if until not in (None, "claims"):
        return f"{out} is done up to {until}."
    comparison = _compared(done, Run(reuse)) if reuse and (reuse / CLAIMS).is_file() else ""
    return f"{verdicts(done)}{comparison}\n{as_text(out)}"


def _compared(repeat: Run, original: Run) -> str:
    pairs = list(zip(repeat.json(CLAIMS)["claims"], original.json(CLAIMS)["claims"], strict=True))
    same = sum(new["verdict"] == old["verdict"] for new, old in pairs)
    gap = max(abs((new["estimate"] or 0) - (old["estimate"] or 0)) for new, old in pairs)
    return f"\nAs in {original.folder}: {same} of {len(pairs)} verdicts, and the estimates to {gap:.2g}."
