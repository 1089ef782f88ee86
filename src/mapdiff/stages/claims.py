"""The verdicts, by the rules of the run's method."""

from typing import Any

from mapdiff.engine.stage_run import StageRun
from mapdiff.prereg.seals import latest_plan
from mapdiff.prereg.standing import standing
from mapdiff.store.run import CLAIMS, Run


def claims(run: StageRun) -> None:
    run.settings.update(["history", *latest_plan(run.ledger).plan])
    run.write_json(CLAIMS, decide(run))


def decide(run: Run) -> dict[str, Any]:
    seal, found = latest_plan(run.ledger), standing(run)
    verdicts = run.rules.decide(run, seal.settings(), seal.hypotheses, found.exploratory)
    return {"format": 1, "reproduction": found.reproduction} | verdicts
