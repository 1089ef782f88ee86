"""Whether an old run's claims are confirmatory, from its study's amendments, openings and used rows."""

import json
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise

from mapdiff.files import digest, sha256
from mapdiff.legacy.run import PROMPTS, OldRun
from mapdiff.record import seals
from mapdiff.record.ledger import Ledger

CLAIMS = (
    *("behavior_changed", "relationships_replicate", "predicts_behavior", "beats_baselines"),
    *("intervention", "restore"),
)
FROM_DISCOVERY = CLAIMS[1:]
# The claims that a change to each part of a plan touches. A part that is not listed touches all of them.
TOUCHES: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("title", "caveats", "review", "timestamp", "names"), ()),
    **dict.fromkeys(("maps", "saes", "relationships", "swap", "account"), FROM_DISCOVERY),
    **dict.fromkeys(
        ("gates.variance_explained", "gates.variance_gap", "gates.changed_direction"), FROM_DISCOVERY
    ),
    **{f"claims.{claim}": (claim,) for claim in CLAIMS},
    "claims.relationships_replicate": FROM_DISCOVERY,  # this δ also picked the candidates
    **dict.fromkeys(("intervention", "sensitivity"), ("intervention", "restore")),
    "restore": ("restore",),
    "smoke": (),
}
OTHER_CANDIDATES = "The maps or candidates differ from those sealed when the held-out rows were first opened."
OTHER_CODE = "The analysis code differs from the code sealed when the held-out rows were first opened."
UNRECORDED = (
    "The prompts or their splits were changed after mapdiff 0.1.0 had used some of them, and it did not "
    "record which. Rows that discovery saw may now be held out."
)


@dataclass(frozen=True)
class Standing:
    reproduction: bool
    exploratory: dict[str, str]  # claim to reason
    warning: str | None = None  # a doubt about a run of release 0.1.0, whose stored claims cannot change


def claim_ids(run: OldRun) -> tuple[str, ...]:
    return CLAIMS if run.method == 2 else CLAIMS[:-1]


def standing(run: OldRun) -> Standing:
    ledger = run.ledger
    first = seals.first_opened(ledger)
    if not first:
        return Standing(reproduction=False, exploratory={})
    run_id = seals.run_id(ledger)
    after_opening = ledger.entries[ledger.entries.index(ledger.find("opened")[0]) :]
    exploratory: dict[str, str] = {}

    def demote(parts: Iterable[str], reason: str) -> None:
        touched = {claim for part in parts for claim in TOUCHES.get(part, CLAIMS)}
        exploratory.update({claim: reason for claim in claim_ids(run) if claim in touched})

    for entry in after_opening:
        if entry.event == "candidates_sealed":
            seal = seals.read_seal(ledger, entry, seals.CandidatesSeal)
            if seal.run == run_id and seal.code != first.code:
                demote(["code"], OTHER_CODE)
    candidates = seals.own_candidates(ledger)
    if candidates and _frozen(seals.read_seal(ledger, candidates, seals.CandidatesSeal)) != _frozen(first):
        demote(["relationships"], OTHER_CANDIDATES)
    plans = seals.plan_entries(ledger)
    for earlier, later in pairwise(plans):
        if later in after_opening:
            before = seals.read_seal(ledger, earlier, seals.PlanSeal)
            after = seals.read_seal(ledger, later, seals.PlanSeal)
            demote(
                amended_parts(before, after), f"Amended after the held-out rows were opened: {after.reason}"
            )

    warning = UNRECORDED if _has_unrecorded_use(ledger) else None
    leak = _overlap(run) or (warning if seals.latest_plan(ledger).format > 1 else None)
    if leak:
        demote(["prompts"], leak)
    reproduction = first.run != run_id and first.plan == plans[-1].data["seal"]
    return Standing(reproduction, exploratory, None if leak else warning)


def amended_parts(before: seals.PlanSeal, after: seals.PlanSeal) -> list[str]:
    return sorted({name for name, _ in _parts(before).items() ^ _parts(after).items()})


def fingerprints(ledger: Ledger) -> dict[str, str]:
    """The hashes under which a stage recorded the tables of the plan that it read, and the seals."""
    seal = seals.latest_plan(ledger)
    candidates = seals.own_candidates(ledger)
    history = [*seals.plan_entries(ledger), *ledger.find("opened")[:1], *([candidates] if candidates else [])]
    tables = {name: digest([value, seal.inputs.get(name)]) for name, value in seal.plan.items()}
    return tables | {"history": digest([entry.data["history"] for entry in history])}


def _parts(seal: seals.PlanSeal) -> dict[str, str]:
    """A hash for each thing that could be amended."""
    parts = {"code": seal.code, "prompts": seal.prompts_sha256}
    for name, value in {"method": 1, **seal.plan}.items():
        if name in ("claims", "gates"):
            parts |= {f"{name}.{key}": digest(threshold) for key, threshold in value.items()}
        else:
            parts[name] = digest([value, seal.inputs.get(name)])
    return parts


def _frozen(seal: seals.CandidatesSeal) -> dict[str, str]:
    return {name: hash_ for name, hash_ in seal.files.items() if name.startswith(("frozen/", "saes/"))}


def _overlap(run: OldRun) -> str | None:
    """What the held-out rows share with the rows recorded as used, if anything."""
    records = [json.loads(run.ledger.read(entry.data["path"])) for entry in run.ledger.find("rows_used")]
    shared = []
    for key, column in {"prompts": "prompt", "items": "item", "families": "family"}.items():
        used = {hash_ for record in records for hash_ in record[key]}
        texts = (" ".join(unicodedata.normalize("NFKC", text).split()) for text in run.heldout[column])
        if count := len(used.intersection(sha256(text)[:16] for text in texts)):
            shared.append(f"{count:,} of their {key}")
    if not shared:
        return None
    return f"The held-out rows are not new: a run used {', '.join(shared)} before the freeze."


def _has_unrecorded_use(ledger: Ledger) -> bool:
    """Whether rows of an earlier version of the prompts were used, with no record of which."""
    current = seals.latest_plan(ledger).prompts_sha256
    frozen_plans = {entry.data["plan"] for entry in ledger.find("candidates_sealed")}
    plans = (entry for entry in seals.plan_entries(ledger) if entry.data["seal"] in frozen_plans)
    used = {seals.read_seal(ledger, entry, seals.PlanSeal).prompts_sha256 for entry in plans}
    used |= {entry.data["inputs"].get(PROMPTS, current) for entry in ledger.find("stage")}
    recorded = {entry.data["prompts"] for entry in ledger.find("rows_used")}
    return bool(used - recorded - {current})
