"""The seal of the plan and the seal of the candidates, and finding them in a ledger."""

from typing import Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from mapdiff.errors import Refusal
from mapdiff.files import digest, sha256
from mapdiff.plan.hypotheses import Hypothesis
from mapdiff.plan.schema import Plan
from mapdiff.record.ledger import FORMAT, Entry, Ledger

# The commits of the releases whose seals do not name one.
RELEASE_COMMITS = {"0.1.0": "1a6a0ea", "0.2.0": "87acdb1"}
# Where and how fast the models run. These keys can change a number only by rounding.
MACHINE_KEYS = {
    "checkpoints": ("batch_size", "device"),
    "instrument": ("batch_size", "device", "concurrency", "timeout_seconds", "retries", "key_variable"),
}
# Each threshold in these tables is amended, and read by the stages, on its own.
THRESHOLD_TABLES = ("claims", "gates")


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

    @property
    def made_by(self) -> str:
        commit = self.commit or RELEASE_COMMITS.get(self.release)
        return f"mapdiff {self.release}" + (f" at commit {commit}" if commit else "")


class PlanSeal(_Seal):
    kind: Literal["plan"] = "plan"
    study: str
    amends: str | None = None  # the hash of the seal that this one follows
    reason: str | None = None
    drops_candidates: bool = False  # whether this amendment gives up the candidates sealed before it
    plan_sha256: str
    prompts_sha256: str
    inputs: dict[str, dict[str, str]]  # the hashes of the files that each table of the plan names
    hypotheses: tuple[Hypothesis, ...]
    plan: dict[str, Any]  # with every default written out, and folders reduced to their names

    def settings(self) -> Plan:
        return Plan.model_validate(self.plan)

    def tables(self) -> dict[str, str]:
        """A hash for each table of the plan with the files that it names, less the `MACHINE_KEYS`."""
        hashes = {}
        for name, table in self.plan.items():
            if table and name in MACHINE_KEYS:
                table = {key: value for key, value in table.items() if key not in MACHINE_KEYS[name]}
            hashes[name] = digest([table, self.inputs.get(name)])
        return hashes

    def parts(self) -> dict[str, str]:
        """A hash for each thing that can be amended."""
        parts = {"code": self.code, "prompts": self.prompts_sha256} | self.tables()
        for name in THRESHOLD_TABLES:
            del parts[name]
            parts |= {f"{name}.{key}": digest(threshold) for key, threshold in self.plan[name].items()}
        for name, keys in MACHINE_KEYS.items():
            table = self.plan[name] or {}
            parts |= {f"{name}.{key}": digest(table[key]) for key in keys if key in table}
        return parts

    def changes(self, newer: "PlanSeal") -> list[str]:
        changed = sorted({name for name, _ in self.parts().items() ^ newer.parts().items()})
        return changed or ["comments"] * (self.plan_sha256 != newer.plan_sha256)

    def changes_besides_code(self, newer: "PlanSeal") -> list[str]:
        return self.changes(newer.model_copy(update={"code": self.code}))

    def changed_files(self, newer: "PlanSeal") -> list[str]:
        """The input files whose hashes differ, each as `table: name`."""
        before, after = (
            {(f"{table}: {name}", sha) for table, files in seal.inputs.items() for name, sha in files.items()}
            for seal in (self, newer)
        )
        return sorted({name for name, _ in before ^ after if not name.endswith(": identity")})

    def pair(self) -> str:
        """A hash that names the two checkpoints, or a bundle's states, wherever their files lie."""
        if not (checkpoints := self.plan["checkpoints"]):
            return digest(self.inputs.get("data", {}).get("states"))
        models = []
        for name in ("pre", "post"):
            weights = [
                sha
                for path, sha in self.inputs.get("checkpoints", {}).items()
                if path.startswith(f"{name}/") and path.endswith((".safetensors", ".bin"))
            ]
            on_hub = [checkpoints[name].get(key) for key in ("model", "revision", "subfolder")]
            models.append(digest(sorted(weights) or on_hub))
        return digest(sorted(models))


class SealedStage(BaseModel):
    """A stage's entry in the ledger of the run that froze it."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    data: dict[str, Any]
    files: dict[str, str]


class CandidatesSeal(_Seal):
    kind: Literal["candidates"] = "candidates"
    plan: str  # the hash of the plan's seal
    run: str
    files: dict[str, str]  # everything that was made before the held-out rows were opened
    kept: tuple[str, ...] = ()  # those of them that cannot be made again, and so lie beside this seal
    stages: dict[str, SealedStage] = {}  # with these, any run can take the files over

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


def is_old(ledger: Ledger) -> bool:
    """Whether the latest plan in a study's history, or in a run, was sealed by an earlier release."""
    return bool(plan_entries(ledger)) and latest_plan(ledger).is_old


def run_id(ledger: Ledger) -> str:
    return ledger.entries[0].data["run"]


def own_candidates(ledger: Ledger) -> Entry | None:
    """The seal of the candidates under the latest plan. A plan's seal has one at most."""
    plan = plan_entries(ledger)[-1].data["seal"]
    return next((e for e in reversed(ledger.find("candidates_sealed")) if e.data["plan"] == plan), None)


def latest_candidates(ledger: Ledger) -> CandidatesSeal | None:
    """The candidates that every run must start from, unless an amendment has since given them up."""
    for entry in reversed(ledger.find("amended", "candidates_sealed")):
        if entry.event == "candidates_sealed":
            return read_seal(ledger, entry, CandidatesSeal)
        if read_seal(ledger, entry, PlanSeal).drops_candidates:
            break
    return None


def is_open(ledger: Ledger) -> bool:
    """Whether the run has recorded an opening of its own under both of the current seals."""
    if (candidates := own_candidates(ledger)) is None:
        return False
    openings = {(entry.data["run"], entry.data["candidates"]) for entry in ledger.find("opened")}
    if (run_id(ledger), candidates.data["seal"]) not in openings:
        return False
    return read_seal(ledger, candidates, CandidatesSeal).files.items() <= ledger.files().items()


def first_opened(ledger: Ledger) -> CandidatesSeal | None:
    """The candidates under which the study's held-out rows were first opened, by any run."""
    sealed = {entry.data["seal"]: entry for entry in ledger.find("candidates_sealed")}
    opened = ledger.find("opened")
    return read_seal(ledger, sealed[opened[0].data["candidates"]], CandidatesSeal) if opened else None


def first_opener(ledger: Ledger) -> str | None:
    """The run that first opened the study's held-out rows."""
    return next((entry.data["run"] for entry in ledger.find("opened")), None)
