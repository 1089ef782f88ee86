"""The stages of a study, in order."""

from collections.abc import Callable
from dataclasses import dataclass

from mapdiff.registry.code import module_hash
from mapdiff.stages import (
    baselines,
    behavior,
    capture,
    claims,
    discovery,
    effects,
    intervention,
    judging,
    mapping,
    relationships,
    saes,
)


@dataclass(frozen=True)
class Stage:
    name: str
    work: Callable[..., None]  # takes the context, then `arguments`
    arguments: tuple[str, ...] = ()

    @property
    def code(self) -> str:
        return module_hash(self.work.__module__)


BEFORE_FREEZE = (
    Stage("instrument", judging.instrument),
    Stage("capture", capture.capture, ("development",)),
    Stage("judge", judging.judge, ("development",)),
    Stage("maps", mapping.maps),
    Stage("map-fit", mapping.map_fit, ("discovery",)),
    Stage("nulls", mapping.operator_nulls),
    Stage("context-sae", saes.sae, ("context",)),
    Stage("answer-sae", saes.sae, ("answer",)),
    Stage("reconstruction", saes.reconstruction, ("discovery",)),
    Stage("semantics", saes.semantics),
    Stage("decompose", mapping.decompose, ("discovery",)),
    Stage("screen", discovery.screen),
    Stage("candidates", discovery.candidates),
)
FREEZE = "freeze"
AFTER_FREEZE = (
    Stage("heldout-capture", capture.capture, ("heldout",)),
    Stage("heldout-judge", judging.judge, ("heldout",)),
    Stage("behavior", behavior.behavior),
    Stage("heldout-map-fit", mapping.map_fit, ("heldout",)),
    Stage("heldout-reconstruction", saes.reconstruction, ("heldout",)),
    Stage("heldout-decompose", mapping.decompose, ("heldout",)),
    Stage("relationships", relationships.relationships),
    Stage("shared-map-control", relationships.shared_map_control),
    Stage("baselines", baselines.baselines),
    Stage("intervene", intervention.intervene),
    Stage("effects", effects.effects),
    Stage("claims", claims.claims),
)
STAGES = {stage.name: stage for stage in (*BEFORE_FREEZE, *AFTER_FREEZE)}
NAMES = (*(stage.name for stage in BEFORE_FREEZE), FREEZE, *(stage.name for stage in AFTER_FREEZE))
