"""The stages of a study, in order."""

from collections.abc import Callable
from dataclasses import dataclass

from mapdiff.codehash import module_hash
from mapdiff.importers.qwen import checks, recapture
from mapdiff.plan.schema import Plan
from mapdiff.rules.method1 import claims
from mapdiff.stages import (
    baselines,
    behavior,
    capture,
    discovery,
    effects,
    intervention,
    judging,
    maps,
    pilot,
    power,
    preview,
    readouts,
    relationships,
    saes,
)
from mapdiff.store.ledger import Ledger


@dataclass(frozen=True)
class Stage:
    name: str
    work: Callable[..., None]  # takes the context, then `arguments`
    arguments: tuple[str, ...] = ()
    table: str | None = None  # the optional table of the plan that asks for it

    @property
    def code(self) -> str:
        return module_hash(self.work.__module__)


BEFORE_FREEZE = (
    Stage("import", checks.import_stored, table="stored"),
    Stage("instrument", judging.instrument),
    Stage("pilot", pilot.pilot, table="pilot"),
    Stage("published", preview.published, table="stored"),
    Stage("preview", preview.preview, table="stored"),
    Stage("recapture", recapture.recapture, table="stored"),
    Stage("capture", capture.capture, ("development",)),
    Stage("judge", judging.judge, ("development",)),
    Stage("maps", maps.maps),
    Stage("map-fit", maps.map_fit, ("discovery",)),
    Stage("nulls", maps.operator_nulls),
    Stage("context-sae", saes.sae, ("context",)),
    Stage("answer-sae", saes.sae, ("answer",)),
    Stage("reconstruction", saes.reconstruction, ("discovery",)),
    Stage("semantics", saes.semantics),
    Stage("decompose", maps.decompose, ("discovery",)),
    Stage("screen", discovery.screen),
    Stage("candidates", discovery.candidates),
    Stage("readouts", readouts.readouts),
    Stage("power", power.sealed_power),
)
FREEZE = "freeze"
AFTER_FREEZE = (
    Stage("heldout-capture", capture.capture, ("heldout",)),
    Stage("heldout-judge", judging.judge, ("heldout",)),
    Stage("behavior", behavior.behavior),
    Stage("heldout-map-fit", maps.map_fit, ("heldout",)),
    Stage("heldout-reconstruction", saes.reconstruction, ("heldout",)),
    Stage("heldout-decompose", maps.decompose, ("heldout",)),
    Stage("relationships", relationships.relationships),
    Stage("shared-map-control", relationships.shared_map_control),
    Stage("state-baselines", baselines.state_baselines),
    Stage("baselines", baselines.baselines),
    Stage("intervene", intervention.intervene),
    Stage("effects", effects.effects),
    Stage("claims", claims.claims),
)
STAGES = {stage.name: stage for stage in (*BEFORE_FREEZE, *AFTER_FREEZE)}
NAMES = (*(stage.name for stage in BEFORE_FREEZE), FREEZE, *(stage.name for stage in AFTER_FREEZE))
# A run that ends at one of these takes no other stage, and so needs no model.
WITHOUT_MODELS = ("import", "published", "preview")


def names_for(plan: Plan, ledger: Ledger | None = None) -> list[str]:
    """A stage whose table was amended away runs once more, and writes nothing, to withdraw its files."""
    made = ledger.stages() if ledger else {}
    unasked = {s.name for s in BEFORE_FREEZE if s.table and not getattr(plan, s.table) and s.name not in made}
    return [name for name in NAMES if name not in unasked]
