"""`mapdiff status`, and the verdicts as the terminal shows them."""

import textwrap
from collections.abc import Iterator

from mapdiff.engine.stage import FREEZE, candidate_files, fingerprints, is_finished
from mapdiff.engine.study import Study
from mapdiff.pipeline import PIPELINES
from mapdiff.prereg import seals
from mapdiff.prereg.standing import standing
from mapdiff.rules.interface import PROMPTS
from mapdiff.rules.method1.paths import ROBUSTNESS
from mapdiff.store.run import CLAIMS, Run


def status(run: Run, study: Study | None) -> str:
    """The state of each stage. With `study`, changes to it since the run's seal count too."""
    own = seals.latest_plan(run.ledger)
    seal = study.seal if study else own
    if is_finished(run.ledger):
        changes, names = (
            own.changes_besides_code(seal),
            PIPELINES[run.method].names(own.settings(), run.ledger),
        )
        lines = [*(f"{name:<24}done" for name in names), "The run is finished, and is never changed."]
    else:
        changes = own.changes(seal)
        lines = [*_progress(run, seal, changes), *against_first_opening(run)]
    if changes:
        lines.append(f"The study differs from this run's seal in: {', '.join(changes)}.")
    return "\n".join(lines)


def _progress(run: Run, seal: seals.PlanSeal, changes: list[str]) -> Iterator[str]:
    entries, settings = run.ledger.stages(), fingerprints(run.ledger, seal)
    unsettled, waiting = {PROMPTS} if "prompts" in changes else set(), False
    for name in PIPELINES[run.method].names(seal.settings(), run.ledger):
        if name == FREEZE:
            own = None if waiting or changes else seals.own_candidates(run.ledger)
            files = own and seals.read_seal(run.ledger, own, seals.CandidatesSeal).files
            sealed = files == candidate_files(run.ledger)
            why = None if sealed else "not run"
        else:
            why = PIPELINES[run.method].stages[name].staleness(run, settings)
            if entry := entries.get(name):
                why = why or next(
                    (f"it reads {path}" for path in entry.data["inputs"] if path in unsettled), None
                )
                unsettled |= set(entry.files if why else ())
        state = "done" if why is None else "to do" if why == "not run" else f"stale: {why}"
        yield f"{name:<24}{state}{'  <- next' if why and not waiting else ''}"
        waiting = waiting or why is not None


def against_first_opening(run: Run) -> Iterator[str]:
    """Whether a reproduction's files so far are the sealed ones, which it can learn before it goes on."""
    first = seals.first_opened(run.ledger)
    if not first or first.run == seals.run_id(run.ledger):
        return
    made = {name: own for name, own in candidate_files(run.ledger).items() if name in first.files}
    other = [name for name, own in made.items() if own != first.files[name]]
    yield (
        f"Of the {len(first.files)} files sealed at the first opening, this run has made {len(made)}, "
        f"and {len(made) - len(other)} of those are identical."
    )
    if frozen := [name for name in other if name in first.frozen()]:
        yield (
            f"{frozen[0]} differs, so the claims that rest on the candidates will be exploratory. "
            "`mapdiff run --reuse` keeps the sealed candidates, given a copy of the first run."
        )
    elif other:
        yield f"The first to differ is {other[0]}. No frozen file differs so far."


def verdicts(run: Run) -> str:
    return "\n".join(_verdicts(run))


def _verdicts(run: Run) -> Iterator[str]:
    found, plan = run.json(CLAIMS), seals.latest_plan(run.ledger).settings()
    yield f"\n{plan.title}" + " (a reproduction)" * found["reproduction"]
    for claim in found["claims"]:
        figure = "" if claim["estimate"] is None else f"{claim['estimate']:+.3f}"
        if claim["interval"]:
            figure += " [{:+.3f}, {:+.3f}]".format(*claim["interval"])
        if claim["id"] == "relationships_replicate" and figure:
            # Its estimate is the strongest of several, before any adjustment, and would flatter here.
            replicated = run.table(claim["artifact"]).replicated
            figure = f"{replicated.sum()} of {len(replicated)} replicated"
        figure += f", n = {claim['n']}" * bool(figure) + " (exploratory)" * (claim["kind"] == "exploratory")
        yield f"  {claim['id']:<25}{claim['verdict']:<14}{figure}".rstrip()
    for gate in found["gates"]:
        failed = [measurement["what"] for measurement in gate["measurements"] if not measurement["passed"]]
        yield f"  {gate['id']:<25}" + (
            "gate passed" if gate["passed"] else f"gate failed: {'; '.join(failed)}"
        )
    notes = [*dict.fromkeys(claim["exploratory_because"] for claim in found["claims"]), standing(run).warning]
    if run.has(ROBUSTNESS) and len(decisive := run.table(ROBUSTNESS).query("decisive")):
        notes.append(f"behavior_changed is not supported without the family {decisive.family.iloc[0]}.")
    for note in filter(None, [*notes, *plan.caveats]):
        yield textwrap.fill(note, 100, initial_indent="Note: ", subsequent_indent="      ")
