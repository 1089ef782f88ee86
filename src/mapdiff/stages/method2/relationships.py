"""The held-out test of the frozen relationships, with their names and sizes."""

from mapdiff.engine.stage_run import StageRun
from mapdiff.maths import swap
from mapdiff.maths.feature_names import with_names
from mapdiff.rules.method1.paths import CANDIDATES, RELATIONSHIPS
from mapdiff.rules.method2.paths import NAMES
from mapdiff.rules.method2.swap import tested
from mapdiff.stages.artifacts import load_saes, load_split
from mapdiff.stages.method2.names import with_sentences
from mapdiff.stages.method2.swap import load_hybrids
from mapdiff.stages.relationships import measure_heldout


def relationships(run: StageRun) -> None:
    heldout = load_split(run, "heldout")
    rows = heldout.encoded(load_saes(run))
    by_row, described = measure_heldout(
        run, swap.measure(run.table(CANDIDATES), rows, load_hybrids(run, "heldout"))
    )
    table = tested(run, run.plan, by_row, heldout.prompts).join(described)
    run.write_table(RELATIONSHIPS, with_sentences(with_names(table, run.table(NAMES)), rows))
