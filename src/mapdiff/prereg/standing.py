"""Whether a run's claims are confirmatory, from its study's amendments, openings and used rows."""

from dataclasses import dataclass
from itertools import pairwise

from mapdiff.prereg import exposure, seals
from mapdiff.rules.interface import PROMPTS
from mapdiff.store.run import Run

OTHER_CANDIDATES = (
    "The maps or candidates differ from those sealed when the held-out rows were first opened. "
    "A reproduction keeps them with `mapdiff run --reuse`."
)
OTHER_CODE = "The analysis code differs from the code sealed when the held-out rows were first opened."


@dataclass(frozen=True)
class Standing:
    reproduction: bool
    exploratory: dict[str, str]  # claim to reason
    warning: str | None = None  # a doubt about a run of release 0.1.0, whose stored claims cannot change


def standing(run: Run) -> Standing:
    ledger, touched = run.ledger, run.rules.touched
    if not (first := seals.first_opened(ledger)):
        return Standing(False, {})
    opened_at, exploratory = ledger.entries.index(ledger.find("opened")[0]), {}
    later = (e for e in ledger.entries[opened_at:] if e.event == "candidates_sealed")
    frozen = (seals.read_seal(ledger, entry, seals.CandidatesSeal) for entry in later)
    if any(seal.run == seals.run_id(ledger) and seal.code != first.code for seal in frozen):
        exploratory = dict.fromkeys(touched(["code"]), OTHER_CODE)
    own = seals.own_candidates(ledger)
    if own and seals.read_seal(ledger, own, seals.CandidatesSeal).frozen() != first.frozen():
        exploratory |= dict.fromkeys(touched(["relationships"]), OTHER_CANDIDATES)
    for old, new in pairwise(plans := seals.plan_entries(ledger)):
        if ledger.entries.index(new) > opened_at:
            before, after = (seals.read_seal(ledger, entry, seals.PlanSeal) for entry in (old, new))
            why = f"Amended after the held-out rows were opened: {after.reason}"
            exploratory |= dict.fromkeys(touched(before.changes(after)), why)
    plan = seals.latest_plan(ledger)
    doubt = exposure.UNRECORDED if exposure.has_unrecorded_use(ledger, plan.prompts_sha256) else None
    if leak := exposure.overlap(ledger, run.table(PROMPTS)) or (plan.format > 1 and doubt):
        exploratory, doubt = exploratory | dict.fromkeys(touched(["prompts"]), leak), None
    repeated = first.run != seals.run_id(ledger) and first.plan == plans[-1].data["seal"]
    return Standing(repeated, exploratory, doubt)
