"""`mapdiff status`, and the verdicts as the terminal shows them."""

import textwrap
from collections.abc import Iterator
from typing import Any

from mapdiff.files import file_sha256
from mapdiff.legacy import OldRun, open_record
from mapdiff.legacy.standing import standing as old_standing
from mapdiff.method.behavior import ROBUSTNESS
from mapdiff.method.pipeline import PIPELINE
from mapdiff.plan.toml import PLAN_FILE
from mapdiff.record import seals
from mapdiff.record.prompts import PROMPTS
from mapdiff.record.run import CLAIMS, Run
from mapdiff.report.text import printable
from mapdiff.report.words import study_title
from mapdiff.runner.stage import FREEZE, candidate_files, fingerprints, is_finished
from mapdiff.runner.study import Study

FINISHED = "The run is finished, and is never changed."


def status(run: Run, study: Study | None) -> str:
    """The state of each stage. With `study`, changes to it since the run's seal count too."""
    record = open_record(run.folder)
    return "\n".join(_old_status(record, study) if isinstance(record, OldRun) else _status(run, study))


def _old_status(run: OldRun, study: Study | None) -> Iterator[str]:
    seal = seals.latest_plan(run.ledger)
    for entry in run.ledger.entries:
        if entry in run.ledger.stages().values():
            yield f"{entry.data['stage']:<24}done"
        elif entry == seals.own_candidates(run.ledger):
            yield f"{FREEZE:<24}done"
    yield f"It was made by {seal.made_by} under method {run.method}, and this release only opens it."
    if run.has(CLAIMS):
        yield FINISHED
    elif seals.first_opened(run.ledger):
        yield "The run is unfinished, and its held-out rows were opened. Only that release can finish it."
    else:
        yield "The run is unfinished. `mapdiff amend` migrates its study, and makes no claim exploratory."
    if study and file_sha256(study.folder / PLAN_FILE) != seal.plan_sha256:
        yield f"The study's {PLAN_FILE} differs from this run's."


def _status(run: Run, study: Study | None) -> Iterator[str]:
    run_seal = seals.latest_plan(run.ledger)
    seal = study.seal if study else run_seal
    if is_finished(run.ledger):
        changes = run_seal.changes_besides_code(seal)
        yield from (f"{name:<24}done" for name in PIPELINE.names(run_seal.settings()))
        yield FINISHED
    else:
        changes = run_seal.changes(seal)
        yield from _progress(run, seal, changes)
    if changes:
        yield f"The study differs from this run's seal in: {', '.join(changes)}."


def _progress(run: Run, seal: seals.PlanSeal, changes: list[str]) -> Iterator[str]:
    entries = run.ledger.stages()
    settings = fingerprints(run.ledger, seal)
    stale_files = {PROMPTS} if "prompts" in changes else set()
    waiting = False  # for an earlier stage
    for name in PIPELINE.names(seal.settings()):
        if name == FREEZE:
            why = None if not (waiting or changes) and _is_frozen(run) else "not run"
        else:
            why = PIPELINE.stages[name].staleness(run, settings)
            if entry := entries.get(name):
                stale_inputs = (f"it reads {path}" for path in entry.data["inputs"] if path in stale_files)
                why = why or next(stale_inputs, None)
                stale_files.update(entry.files if why else ())
        if why is None:
            yield f"{name:<24}done"
            continue
        state = "to do" if why == "not run" else f"stale: {why}"
        yield f"{name:<24}{state}" if waiting else f"{name:<24}{state}  <- next"
        waiting = True


def _is_frozen(run: Run) -> bool:
    entry = seals.own_candidates(run.ledger)
    if entry is None:
        return False
    return seals.read_seal(run.ledger, entry, seals.CandidatesSeal).files == candidate_files(run.ledger)


def verdicts(run: Run) -> str:
    return printable("\n".join(_verdicts(open_record(run.folder))))


def _verdicts(run: Run) -> Iterator[str]:
    decided = run.json(CLAIMS)
    plan = seals.latest_plan(run.ledger).plan
    yield ""
    title = study_title(plan["title"], plan.get("planted", False))
    yield f"{title} (a reproduction)" if decided["reproduction"] else title
    for claim in decided["claims"]:
        standing = " (exploratory)" if claim["kind"] == "exploratory" else ""
        yield f"  {claim['id']:<25}{claim['verdict']:<14}{_estimate(run, claim)}{standing}".rstrip()
    for gate in decided["gates"]:
        failed = [measurement["what"] for measurement in gate["measurements"] if not measurement["passed"]]
        outcome = "gate passed" if gate["passed"] else f"gate failed: {'; '.join(failed)}"
        yield f"  {gate['id']:<25}{outcome}"
    notes = list(dict.fromkeys(claim["exploratory_because"] for claim in decided["claims"]))
    if isinstance(run, OldRun):
        notes.append(old_standing(run).warning)
    if run.has(ROBUSTNESS) and len(decisive := run.table(ROBUSTNESS).query("decisive")):
        notes.append(f"behavior_changed is not supported without the family {decisive.family.iloc[0]}.")
    for note in filter(None, [*notes, *plan["caveats"]]):
        yield textwrap.fill(note, 100, initial_indent="Note: ", subsequent_indent="      ")


def _estimate(run: Run, claim: dict[str, Any]) -> str:
    if claim["estimate"] is None:
        return ""
    if claim["id"] == "relationships_replicate":
        # Its estimate is the strongest of several, before any adjustment, and would flatter here.
        replicated = run.table(claim["artifact"]).replicated
        return f"{replicated.sum()} of {len(replicated)} replicated, n = {claim['n']}"
    interval = " [{:+.3f}, {:+.3f}]".format(*claim["interval"]) if claim["interval"] else ""
    return f"{claim['estimate']:+.3f}{interval}, n = {claim['n']}"
