"""`mapdiff power`: what a study can detect, and how large it would have to be."""

from pathlib import Path

import pandas as pd

from mapdiff.cli.check import seen_before
from mapdiff.errors import Refusal
from mapdiff.method.pipeline import PIPELINE
from mapdiff.method.power import POWER_TABLE, power_table
from mapdiff.method.preparation.pilot import PILOT_JUDGMENTS
from mapdiff.record import exposure, seals
from mapdiff.record.history import open_history
from mapdiff.record.prompts import PROMPTS
from mapdiff.record.run import Run
from mapdiff.runner.old_studies import require_live_run
from mapdiff.runner.runner import run_study
from mapdiff.runner.study import Study
from mapdiff.stats.power import POWER

NOTE = f"""Detectable: the smallest true effect that is supported with {POWER:.0%} power; always above δ.
Needed: the size at which an interval tells δ from zero with that power, if every split grows alike."""


def from_discovery(study: Study, out: Path) -> str:
    """Runs the study as far as its power analysis, which comes before the freeze."""
    with open_history(study.folder) as history:
        if not seals.plan_entries(history):
            raise Refusal(
                f"{study.folder} is not sealed, so it has no discovery rows yet. Size it from an earlier run "
                "with --pilot RUN, or seal it with `mapdiff lock`."
            )
    run_study(PIPELINE, study, out, until="power")
    return f"{_shown(Run(out).table(POWER_TABLE))}\n{out / POWER_TABLE} is sealed with the candidates."


def from_pilot(study: Study, folder: Path) -> str:
    run = Run(folder)
    require_live_run(run, "size a study")
    if not (run.has(POWER_TABLE) or run.has(PILOT_JUDGMENTS)):
        raise Refusal(f"{folder} has no variances yet. Run its study with --until power.")
    table = power_table(run, run.table(PROMPTS), study.plan, study.prompts)
    if not (study.history.find("opened") or _is_run_of(study, run)):
        exposure.carry_over(study.folder, run.ledger, run.table(PROMPTS))
    assumption = f"This assumes that {study.folder} varies as {folder} does."
    return "\n".join([_shown(table), assumption, *seen_before(study)])


def _is_run_of(study: Study, run: Run) -> bool:
    first_seal = seals.plan_entries(run.ledger)[0].data["history"]
    return any(entry.hash == first_seal for entry in study.history.entries)


def _shown(table: pd.DataFrame) -> str:
    lines = [f"{'claim':<25}{'δ':<7}{'detectable':<14}{'rows, items, families':<24}needed"]
    for row in table.itertuples():
        have, need = (
            ", ".join(f"{getattr(row, name + end):,.0f}" for name in ("rows", "items", "families"))
            for end in ("", "_needed")
        )
        known = pd.notna(row.rows_needed)
        detectable = (
            f"{row.detectable:.3f}" if pd.notna(row.detectable) else "out of reach" if known else "unknown"
        )
        lines.append(
            f"{row.claim:<25}{row.delta:<7g}{detectable:<14}{have if row.rows else '':<24}{need * known}"
        )
    return "\n".join([*map(str.rstrip, lines), NOTE])
