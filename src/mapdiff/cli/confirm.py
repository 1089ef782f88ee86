"""`mapdiff confirm`."""

from pathlib import Path
from typing import Any

from mapdiff.errors import naming_options
from mapdiff.explore import confirm as confirming
from mapdiff.explore.folder import Folder
from mapdiff.progress import console

VERDICTS = {
    "held": "Held",
    "smaller": "Real, but too small or too widespread to be this finding",
    "failed": "Did not hold",
    "inconclusive": "Not shown, and not ruled out: give more prompts",
    "untested": "Not tested",
}


@naming_options()
def confirm(exploration: Path, prompts: Path, finding: int | None) -> None:
    confirmation = confirming.confirm(Folder(exploration.expanduser()), prompts.expanduser(), finding)
    results = confirmation.results
    console.print(
        f"{(results.verdict == 'held').sum()} of {len(results)} held on {confirmation.prompts:,} new "
        "prompts. Each p is one-sided, after Holm's correction for that many tests."
    )
    for row in results.itertuples():
        label = f"Finding {row.rank}" if row.table == "findings" else "On all prompts"
        console.print(f"\n{label}. {VERDICTS[row.verdict]}.\n  {_evidence(row)}")
    console.print(f"\nWrote {confirmation.path}.")


def _evidence(row: Any) -> str:
    if row.verdict != "untested":
        return f"{row.sentence} (n = {row.n}, p = {row.p_holm:.2g})"
    return (
        f"{row.n} prompts that probe {row.answer_name} are like those with [{row.context_name}], and "
        f"{row.n_elsewhere} are not. A test needs {confirming.FEWEST_ITEMS} items of each."
    )
