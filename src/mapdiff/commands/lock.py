"""`mapdiff lock` and `mapdiff amend`."""

from mapdiff.commands.check import check
from mapdiff.engine.preflight import Faults, survey
from mapdiff.engine.stops import await_review, require_sealed
from mapdiff.engine.study import Study
from mapdiff.errors import Refusal
from mapdiff.files import digest
from mapdiff.prereg import exposure, seals
from mapdiff.prereg.history import add_seal, open_history
from mapdiff.rules.methods import rules_of
from mapdiff.store.ledger import Ledger


def lock(study: Study) -> str:
    with open_history(study.folder) as history:
        if sealed := seals.plan_entries(history):
            require_sealed(study, history)
            other = ", but for mapdiff's code" * (seals.latest_plan(history).code != study.seal.code)
            return f"{study.folder} is sealed, and unchanged{other}: {sealed[-1].data['seal'][:16]}"
        checked = _ready(study, history, study.plan.review.before)
        entry = add_seal(history, "plan_sealed", study.seal, study.plan.timestamp, method=study.plan.method)
    return f"{checked}\nSealed the plan: {entry.data['seal'][:16]} ({study.folder / entry.data['path']})"


def amend(study: Study, reason: str) -> str:
    if not reason.strip():
        raise Refusal("An amendment needs its reason. Give it with --reason.")
    with open_history(study.folder) as history:
        old = seals.latest_plan(history)
        if not (changes := old.changes(study.seal)):
            raise Refusal(
                f"{study.folder} matches its seal, so there is nothing to amend. Make the change first."
            )
        if "method" in changes:
            raise Refusal(f"A sealed study keeps its method. Set method = {old.settings().method} again.")
        # An amendment that drops the review still needs the one that the sealed plan asked for.
        _ready(study, history, (*old.settings().review.before, *study.plan.review.before))
        amends = seals.plan_entries(history)[-1].data["seal"]
        seal = study.seal.model_copy(update={"amends": amends, "reason": reason.strip()})
        entry = add_seal(history, "amended", seal, study.plan.timestamp)
        made = (
            f"Amended {', '.join(changes)}: {entry.data['seal'][:16]} ({study.folder / entry.data['path']})"
        )
        return f"{made}\n{_cost(study, history, changes)}"


def _cost(study: Study, history: Ledger, changes: list[str]) -> str:
    if history.find("opened") and (claims := rules_of(study.plan.method).touched(changes)):
        return f"The held-out rows had been opened, so these claims are now exploratory: {', '.join(claims)}."
    unrecorded = exposure.has_unrecorded_use(history, study.seal.prompts_sha256) and exposure.UNRECORDED
    if leak := exposure.overlap(history, study.prompts) or unrecorded:
        return f"{leak} Unless you undo that before the next run, every claim will be exploratory."
    return "This makes no claim exploratory."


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
