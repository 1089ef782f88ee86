"""The seal of the plan and the seal of the candidates, and finding them in a ledger."""

from typing import Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from mapdiff.errors import Refusal
from mapdiff.files import digest, sha256
from mapdiff.plan.method2 import schema_for
from mapdiff.plan.schema import Plan
from mapdiff.rules.interface import Hypothesis
from mapdiff.store.ledger import Entry, Ledger

FORMAT = 3


class _Seal(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    format: Literal[1, 2, 3] = FORMAT
    release: str = "0.1.0"  # the only release that wrote format 1, which lacks this key
    commit: str | None = None  # of mapdiff's source, with "-dirty" if that had other changes
    code: str

    @property
    def is_old(self) -> bool:
        """Whether an earlier release made it, under a method that no longer runs."""
        return self.format < FORMAT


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
        return schema_for(self.plan).model_validate(self.plan)

    def parts(self) -> dict[str, str]:
        """A hash for each thing that can be amended."""
        parts = {"code": self.code, "prompts": self.prompts_sha256}
        for name, value in {"method": 1, **self.plan}.items():
            if name in ("claims", "gates"):
                parts |= {f"{name}.{key}": digest(threshold) for key, threshold in value.items()}
            else:
                parts[name] = digest([value, self.inputs.get(name)])
        return parts

    def changes(self, newer: "PlanSeal") -> list[str]:
        changed = sorted({name for name, _ in self.parts().items() ^ newer.parts().items()})
        return changed or ["comments"] * (self.plan_sha256 != newer.plan_sha256)

    def changes_besides_code(self, newer: "PlanSeal") -> list[str]:
        if newer.code != self.code:  # an instrument's identity follows its code
            inputs = newer.inputs | {"instrument": self.inputs.get("instrument")}
            newer = newer.model_copy(update={"code": self.code, "inputs": inputs})
        return self.changes(newer)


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
    if sha256(content := ledger.read(entry.data["path"])) != entry.data["seal"]:
        raise Refusal(f"{path} is not the seal that {ledger.path.name} records. Restore it.")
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


def is_open(ledger: Ledger) -> bool:
    """Whether the run has recorded an opening under both of its current seals."""
    own = own_candidates(ledger)
    if own is None or own.data["seal"] not in {entry.data["candidates"] for entry in ledger.find("opened")}:
        return False
    return read_seal(ledger, own, CandidatesSeal).files.items() <= ledger.files().items()


def first_opened(ledger: Ledger) -> CandidatesSeal | None:
    """The candidates under which the study's held-out rows were first opened, by any run."""
    sealed = {entry.data["seal"]: entry for entry in ledger.find("candidates_sealed")}
    opened = ledger.find("opened")
    return read_seal(ledger, sealed[opened[0].data["candidates"]], CandidatesSeal) if opened else None
