"""A stage, a pipeline of stages, and whether a stage's stored results are still valid."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from mapdiff.codehash import hash_of, imported_by
from mapdiff.files import digest
from mapdiff.plan.schema import Plan
from mapdiff.record import seals
from mapdiff.record.ledger import Entry, Ledger
from mapdiff.record.run import CLAIMS, Run, can_be_rebuilt

FREEZE = "freeze"


class Replay(NamedTuple):
    """How a stage's lost states are made again from its stored answers."""

    work: Callable[..., None]  # as the stage's, and takes the `files` to make
    after: str  # the later stage that stores the last of those answers


@dataclass(frozen=True)
class Stage:
    name: str
    work: Callable[..., None]  # takes a `StageRun`, then `arguments`
    arguments: tuple[str, ...] = ()
    table: str | None = None  # the optional table of the plan that asks for it
    stop: Callable[[Plan, Run], None] | None = None  # may refuse to go on, given the stored results
    needs_models: bool = True  # a run that ends at a stage without this takes only such stages
    replay: Replay | None = None

    @property
    def code(self) -> str:
        return hash_of(imported_by(self.work.__module__))

    def staleness(self, run: Run, settings: dict[str, str]) -> str | None:
        """Why the stage has to run, or None if its stored results are valid."""
        if (entry := run.ledger.stages().get(self.name)) is None:
            return "not run"
        if not self.is_sealed(run.ledger, settings) and (changed := self._changes(run.ledger, settings)):
            return f"{', '.join(changed)} changed"
        return next((f"{name} {fault}" for name in entry.files if (fault := run.fault(name))), None)

    def is_sealed(self, ledger: Ledger, settings: dict[str, str]) -> bool:
        """Whether the run holds this stage as the freeze sealed it, and no amendment has since touched it."""
        sealed = seals.latest_candidates(ledger)
        entry = ledger.stages().get(self.name)
        if not (sealed and entry and self.name in sealed.stages):
            return False
        if entry.files != sealed.stages[self.name].files:
            return False
        return seals.own_candidates(ledger) is not None or not self._changes(ledger, settings)

    def can_replay(self, run: Run, settings: dict[str, str]) -> bool:
        """Whether the run has all that the stage made, but perhaps its states, and every arm's answers."""
        entries = run.ledger.stages()
        if not (self.replay and {self.name, self.replay.after} <= entries.keys()):
            return False
        if not self.is_sealed(run.ledger, settings) and self._changes(run.ledger, settings):
            return False
        own, later = entries[self.name], entries[self.replay.after]
        is_of_these_states = own.files.keys().isdisjoint(changed_inputs(later, run.ledger.files()))
        needed = (name for name in (*own.files, *later.files) if not can_be_rebuilt(name))
        return is_of_these_states and not any(map(run.fault, needed))

    def _changes(self, ledger: Ledger, settings: dict[str, str]) -> list[str]:
        entry = ledger.stages()[self.name]
        return changed_inputs(entry, ledger.files() | settings) + ["its code"] * (
            entry.data["code"] != self.code
        )


class Pipeline:
    def __init__(self, before_freeze: list[Stage], after_freeze: list[Stage]) -> None:
        self.before_freeze = before_freeze
        self.after_freeze = after_freeze
        self.stages = {stage.name: stage for stage in before_freeze + after_freeze}
        self.without_models = [name for name, stage in self.stages.items() if not stage.needs_models]

    def names(self, plan: Plan) -> list[str]:
        """Names of the stages that this plan enables."""

        def asked(stages: list[Stage]) -> list[str]:
            return [stage.name for stage in stages if not stage.table or getattr(plan, stage.table)]

        return [*asked(self.before_freeze), FREEZE, *asked(self.after_freeze)]


def candidate_files(ledger: Ledger) -> dict[str, str]:
    """The hash of every file made before the freeze."""
    made = (entry for entry in ledger.stages().values() if not entry.data["heldout"])
    return {name: hash_ for entry in made for name, hash_ in entry.files.items()}


def fingerprints(ledger: Ledger, seal: seals.PlanSeal | None = None) -> dict[str, str]:
    """A hash for each table and threshold of the sealed plan, and one for all that decides the standing."""
    seal = seal or seals.latest_plan(ledger)
    candidates = seals.own_candidates(ledger)
    history = [*seals.plan_entries(ledger), *ledger.find("opened")[:1], *([candidates] if candidates else [])]
    return seal.parts() | seal.tables() | {"history": digest([entry.data["history"] for entry in history])}


def changed_inputs(stage: Entry, hashes: dict[str, str]) -> list[str]:
    """The files and settings that a stage read, and that now have other `hashes`."""
    read = stage.data["inputs"] | stage.data["settings"]
    return [name for name, hash_ in read.items() if hashes.get(name) != hash_]


def is_finished(ledger: Ledger) -> bool:
    """Whether the run has its verdicts, with nothing out of date. It is then read-only."""
    if CLAIMS not in ledger.files():
        return False
    hashes = ledger.files() | fingerprints(ledger)
    return not any(changed_inputs(entry, hashes) for entry in ledger.stages().values())
