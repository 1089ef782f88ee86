"""`mapdiff lock` and `mapdiff amend`."""

from collections.abc import Callable

from mapdiff.cli.check import check
from mapdiff.errors import Refusal
from mapdiff.files import digest, write_atomic
from mapdiff.plan.migration import migrated
from mapdiff.plan.toml import PLAN_FILE
from mapdiff.progress import console
from mapdiff.record import seals
from mapdiff.record.history import add_seal, open_history
from mapdiff.record.ledger import Ledger
from mapdiff.record.standing import CANDIDATES, cost_of, lost_by
from mapdiff.runner.old_studies import require_unopened
from mapdiff.runner.preflight import Faults, survey
from mapdiff.runner.stops import await_review, require_sealed
from mapdiff.runner.study import Study


def lock(study: Study) -> str:
    with open_history(study.folder) as history:
        if plans := seals.plan_entries(history):
            sealed = seals.latest_plan(history)
            short_hash = plans[-1].data["seal"][:16]
            if sealed.is_old:
                return f"{study.folder} was sealed by {sealed.made_by}: {short_hash}"
            require_sealed(study, history)
            other_code = ", but for mapdiff's code" * (sealed.code != study.seal.code)
            return f"{study.folder} is sealed, and unchanged{other_code}: {short_hash}"
        checked = _ready(study, history, study.plan.review.before)
        entry = add_seal(history, "plan_sealed", study.seal, study.plan.timestamp, method=study.plan.method)
    return f"{checked}\nSealed the plan: {entry.data['seal'][:16]} ({study.folder / entry.data['path']})"


def amend(study: Study, reason: str, *, new_candidates: bool, agrees: Callable[[], bool]) -> str:
    """Say what the amendment costs, then seal it. `agrees` is asked if claims would lose their standing."""
    if not reason.strip():
        raise Refusal("An amendment needs its reason. Give it with --reason.")
    with open_history(study.folder) as history:
        if not seals.plan_entries(history) and _migrate_plan(study):
            return f"{study.folder} has no seal to amend. Read its plan, then seal it with `mapdiff lock`."
        sealed = seals.latest_plan(history)
        if sealed.is_old:
            require_unopened(study)
            _migrate_plan(study, sealed=True)
            changes = ["method"]
        else:
            changes = _changes(study, history, new_candidates)
        console.print(f"This amends: {', '.join(changes)}.\n{_cost(study, history, changes)}")
        # An amendment that drops the review still needs the one that the sealed plan asked for.
        _ready(study, history, (*sealed.plan["review"]["before"], *study.plan.review.before))
        if lost_by(history, changes) and not agrees():
            raise Refusal("Nothing was sealed. Undo the change, or repeat the command with --yes.")
        amendment = {
            "amends": seals.plan_entries(history)[-1].data["seal"],
            "reason": reason.strip(),
            "drops_candidates": new_candidates or sealed.is_old,
        }
        entry = add_seal(history, "amended", study.seal.model_copy(update=amendment), study.plan.timestamp)
    return f"Amended {', '.join(changes)}: {entry.data['seal'][:16]} ({study.folder / entry.data['path']})"


def _migrate_plan(study: Study, *, sealed: bool = False) -> bool:
    """Rewrite a plan of an earlier method, and say how. Returns whether anything changed."""
    text, changes = migrated(path := study.folder / PLAN_FILE, sealed=sealed)
    if changes:
        write_atomic(path, text.encode())
        console.print("\n  ".join([f"Migrated {path}:", *changes]))
    return bool(changes)


def _changes(study: Study, history: Ledger, new_candidates: bool) -> list[str]:
    if new_candidates and not seals.latest_candidates(history):
        raise Refusal(f"{study.folder} has no sealed candidates to give up. Leave out --new-candidates.")
    if changes := seals.latest_plan(history).changes(study.seal) + [CANDIDATES] * new_candidates:
        return changes
    raise Refusal(f"{study.folder} matches its seal, so there is nothing to amend. Make the change first.")


def _cost(study: Study, history: Ledger, changes: list[str]) -> str:
    if not history.find("opened") and (leak := study.leak()):
        return f"{leak} Unless you undo that before the next run, every claim will be exploratory."
    return cost_of(history, changes)


def plan_subject(study: Study) -> str:
    """The hash that ties a review to this version of the plan."""
    return digest(study.seal.parts())


def _ready(study: Study, history: Ledger, reviewed: tuple[str, ...]) -> str:
    try:
        checked = check(study)
    except Refusal as refusal:
        if not study.plan.stored:
            raise
        # The stored files give a preview with no model, so only a fault that stops that stops the seal.
        faults = Faults()
        survey(study, faults, needs_models=False)
        if faults.listed():
            raise
        checked = f"{refusal}\nThat stops a whole run, but not the seal."
    if "plan" in reviewed:
        await_review(history, "plan", plan_subject(study))
    return checked
