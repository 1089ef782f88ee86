"""Whether a run's claims are confirmatory, from its study's amendments, openings and seen rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from mapdiff.plan import hypotheses
from mapdiff.record import exposure, seals
from mapdiff.record.ledger import Ledger
from mapdiff.record.prompts import PROMPTS
from mapdiff.record.run import Run

CANDIDATES = "the candidates"  # as a part that an amendment changes
OTHER_CANDIDATES = "The maps or candidates differ from those sealed when the held-out rows were first opened."
OTHER_CODE = "The analysis code differs from the code sealed when the held-out rows were first opened."


@dataclass(frozen=True)
class Standing:
    reproduction: bool
    exploratory: dict[str, str]  # claim to reason


def touched(changes: Sequence[str]) -> list[str]:
    """The claims that a change to these parts of a seal can move."""
    free = {f"{table}.{key}" for table, keys in seals.MACHINE_KEYS.items() for key in keys}
    parts = ("relationships" if part == CANDIDATES else part for part in changes if part not in free)
    return hypotheses.touched(list(parts))


def lost_by(history: Ledger, changes: Sequence[str]) -> list[str]:
    """The claims that an amendment of these parts would make exploratory now."""
    return touched(changes) if history.find("opened") else []


def cost_of(history: Ledger, changes: Sequence[str]) -> str:
    """What an amendment of these parts would cost now, as a sentence."""
    if claims := lost_by(history, changes):
        return (
            "The held-out rows have been opened, so that amendment makes these claims exploratory for good: "
            f"{', '.join(claims)}."
        )
    return "That amendment makes no claim exploratory."


def standing(run: Run) -> Standing:
    ledger = run.ledger
    if not (first := seals.first_opened(ledger)):
        return Standing(False, {})
    openings = ledger.find("opened")
    exploratory = {}
    own_openings = (entry for entry in openings if entry.data["run"] == seals.run_id(ledger))
    if any(entry.data["code"] != first.code for entry in own_openings):
        exploratory = dict.fromkeys(touched(["code"]), OTHER_CODE)
    candidates = seals.own_candidates(ledger)
    if candidates and seals.read_seal(ledger, candidates, seals.CandidatesSeal).frozen() != first.frozen():
        exploratory |= dict.fromkeys(touched([CANDIDATES]), OTHER_CANDIDATES)
    plans = seals.plan_entries(ledger)
    for old, new in pairwise(plans):
        if ledger.entries.index(new) > ledger.entries.index(openings[0]):
            before = seals.read_seal(ledger, old, seals.PlanSeal)
            after = seals.read_seal(ledger, new, seals.PlanSeal)
            changes = before.changes(after) + [CANDIDATES] * after.drops_candidates
            reason = f"Amended after the held-out rows were opened: {after.reason}"
            exploratory |= dict.fromkeys(touched(changes), reason)
    if leak := exposure.leak(ledger, seals.latest_plan(ledger), run.table(PROMPTS)):
        exploratory |= dict.fromkeys(touched(["prompts"]), leak)
    repeated = seals.first_opener(ledger) != seals.run_id(ledger) and first.plan == plans[-1].data["seal"]
    return Standing(repeated, exploratory)
