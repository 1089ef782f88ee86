"""All that is fitted or matched once the candidates and the account are known."""

from mapdiff.method.patch.undo import freeze_undo
from mapdiff.method.predict.freeze import freeze_predictors
from mapdiff.method.search.candidates import CANDIDATES
from mapdiff.method.splits import load_split
from mapdiff.method.test.heldout import DISCOVERY_EVIDENCE, evidence_on
from mapdiff.method.test.slopes import evidence_table
from mapdiff.runner.stage_run import StageRun


def readouts(run: StageRun) -> None:
    freeze_predictors(run)
    freeze_undo(run)
    # The power analysis takes the relationship test's variances from these rows.
    evidence = evidence_on(run, "development")
    prompts = load_split(run, "discovery").prompts
    run.write_table(DISCOVERY_EVIDENCE, evidence_table(evidence, run.table(CANDIDATES), prompts))
