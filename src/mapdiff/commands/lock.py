"""`mapdiff lock` and `mapdiff amend`."""

from mapdiff.commands.check import check
from mapdiff.engine.preflight import Faults, survey
from mapdiff.engine.runner import require_sealed
from mapdiff.engine.stops import await_review
from mapdiff.engine.study import Study
from mapdiff.errors import Refusal
from mapdiff.files import digest
from mapdiff.prereg import seals
from mapdiff.prereg.history import add_seal, open_history
from mapdiff.store.ledger import Ledger


def lock(study: Study) -> str:
    with open_history(study.folder) as history:
        if sealed := seals.plan_entries(history):
            require_sealed(study, history)
            return f"{study.folder} is sealed, and unchanged: {sealed[-1].data['seal'][:16]}"
        checked = _ready(study, history, study.plan.review.before)
        entry = add_seal(history, "plan_sealed", study.seal, study.plan.timestamp)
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
        # An amendment that drops the review still needs the one that the sealed plan asked for.
        _ready(study, history, (*old.settings().review.before, *study.plan.review.before))
        amends = seals.plan_entries(history)[-1].data["seal"]
        seal = study.seal.model_copy(update={"amends": amends, "reason": reason.strip()})
        entry = add_seal(history, "amended", seal, study.plan.timestamp)
        exploratory = seals.touched(changes) if history.find("opened") else []
    effect = (
        f"The held-out rows had been opened, so these claims are now exploratory: {', '.join(exploratory)}."
    )
    return (
        f"Amended {', '.join(changes)}: {entry.data['seal'][:16]} ({study.folder / entry.data['path']})\n"
        + (effect if exploratory else "This makes no claim exploratory.")
    )


def plan_subject(study: Study) -> str:
    """What a review of the plan is a review of."""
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
