"""The two seals, and what an amendment or a repeat does to a claim's standing."""

from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from mapdiff.errors import Refusal
from mapdiff.files import digest, sha256
from mapdiff.plan.schema import Plan
from mapdiff.rules.method1.hypotheses import HYPOTHESES, Hypothesis
from mapdiff.store.ledger import Entry, Ledger

EVERY_CLAIM = tuple(hypothesis.id for hypothesis in HYPOTHESES)
FROM_RELATIONSHIPS = EVERY_CLAIM[1:]
# The claims that each part of a plan can touch. A part that is not listed touches all of them.
TOUCHES: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("title", "caveats", "review", "timestamp"), ()),
    **dict.fromkeys(("maps", "saes", "relationships"), FROM_RELATIONSHIPS),
    **dict.fromkeys(
        ("gates.variance_explained", "gates.variance_gap", "gates.changed_direction"), FROM_RELATIONSHIPS
    ),
    **{f"claims.{claim}": (claim,) for claim in EVERY_CLAIM},
    "claims.relationships_replicate": FROM_RELATIONSHIPS,  # this δ also picks the candidates
    "intervention": ("intervention",),
}


class _Seal(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    format: Literal[1] = 1
    code: str


class PlanSeal(_Seal):
    kind: Literal["plan"] = "plan"
    study: str
    amends: str | None = None  # the hash of the seal that this one follows
    reason: str | None = None
    plan_sha256: str
    prompts_sha256: str
    inputs: dict[str, dict[str, str]]  # the hashes of the files that each table of the plan names
    hypotheses: tuple[Hypothesis, ...]
    plan: dict[str, Any]  # with every default written out, and folders reduced to their names

    def settings(self) -> Plan:
        return Plan.model_validate(self.plan)

    def parts(self) -> dict[str, str]:
        """A hash for each thing that can be amended."""
        parts = {"code": self.code, "prompts": self.prompts_sha256}
        for name, value in self.plan.items():
            if name in ("claims", "gates"):
                parts |= {f"{name}.{key}": digest(threshold) for key, threshold in value.items()}
            else:
                parts[name] = digest([value, self.inputs.get(name)])
        return parts

    def changes(self, newer: "PlanSeal") -> list[str]:
        changed = sorted({name for name, _ in self.parts().items() ^ newer.parts().items()})
        return changed or ["comments"] * (self.plan_sha256 != newer.plan_sha256)


class CandidatesSeal(_Seal):
    kind: Literal["candidates"] = "candidates"
    plan: str  # the hash of the plan's seal
    run: str
    files: dict[str, str]  # everything that was made before the held-out rows were opened

    def frozen(self) -> dict[str, str]:
        """The files that the held-out tests use."""
        return {name: hash_ for name, hash_ in self.files.items() if name.startswith(("frozen/", "saes/"))}


Seal = TypeVar("Seal", PlanSeal, CandidatesSeal)


def read_seal(ledger: Ledger, entry: Entry, kind: type[Seal]) -> Seal:
    path = ledger.folder / entry.data["path"]
    content = path.read_bytes() if path.is_file() else b""
    if sha256(content) != entry.data["seal"]:
        raise Refusal(f"{path} is missing, or is not the seal that {ledger.path.name} records. Restore it.")
    try:
        return kind.model_validate_json(content)
    except ValidationError:
        raise Refusal(f"{path} is not a seal that this mapdiff can read. Upgrade mapdiff.") from None


def plan_entries(ledger: Ledger) -> list[Entry]:
    return ledger.find("plan_sealed", "amended")


def latest_plan(ledger: Ledger) -> PlanSeal:
    if not plan_entries(ledger):
        raise Refusal(f"{ledger.folder} has no sealed plan. Seal it with `mapdiff lock`, then run it.")
    return read_seal(ledger, plan_entries(ledger)[-1], PlanSeal)


def run_id(ledger: Ledger) -> str:
    return ledger.entries[0].data["run"]


def own_candidates(ledger: Ledger) -> Entry | None:
    """The run's latest candidates' seal, if it was made under the latest plan."""
    plan, run = plan_entries(ledger)[-1].data["seal"], run_id(ledger)
    own = [e for e in ledger.find("candidates_sealed") if (e.data["run"], e.data["plan"]) == (run, plan)]
    return own[-1] if own else None


def touched(changes: list[str]) -> list[str]:
    claims = {claim for part in changes if part != "comments" for claim in TOUCHES.get(part, EVERY_CLAIM)}
    return [claim for claim in EVERY_CLAIM if claim in claims]


@dataclass(frozen=True)
class Standing:
    reproduction: bool
    exploratory: dict[str, str]  # claim to reason


def standing(ledger: Ledger) -> Standing:
    """From a run's ledger, which holds every opening and amendment of its study."""
    openings, exploratory = ledger.find("opened"), {}
    if not openings:
        return Standing(False, {})
    sealed = {entry.data["seal"]: entry for entry in ledger.find("candidates_sealed")}
    first, own = sealed[openings[0].data["candidates"]], own_candidates(ledger)
    if own:
        then, now = (read_seal(ledger, entry, CandidatesSeal).frozen() for entry in (first, own))
        if then != now:
            why = "The maps or candidates differ from those sealed when the held-out rows were first opened."
            exploratory = dict.fromkeys(FROM_RELATIONSHIPS, why)
    plans = plan_entries(ledger)
    for old, new in zip(plans, plans[1:], strict=False):
        if ledger.entries.index(new) > ledger.entries.index(openings[0]):
            before, after = (read_seal(ledger, entry, PlanSeal) for entry in (old, new))
            why = f"Amended after the held-out rows were opened: {after.reason}"
            exploratory |= dict.fromkeys(touched(before.changes(after)), why)
    repeated = openings[0].data["run"] != run_id(ledger)
    return Standing(repeated and first.data["plan"] == plans[-1].data["seal"], exploratory)
