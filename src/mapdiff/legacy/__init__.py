"""Records of methods 1 and 2, as releases 0.1.0 and 0.2.0 stored them. They are opened, and never run.

Only the front ends import this package. It imports no live rule, estimator or plan schema, so that those can
change without changing an old verdict.
"""

from pathlib import Path

from mapdiff.legacy.run import OldRun
from mapdiff.record import seals
from mapdiff.record.run import Run


def open_record(folder: Path) -> Run:
    """The run in `folder`: an `OldRun` if an earlier release sealed its latest plan."""
    run = Run(folder)
    is_old = bool(seals.plan_entries(run.ledger)) and seals.latest_plan(run.ledger).is_old
    return OldRun(folder, run.ledger) if is_old else run
