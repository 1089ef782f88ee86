"""The stages of a study, in order."""

from functools import partial

from mapdiff.engine.stage import Pipeline, Stage
from mapdiff.engine.stage_run import StageRun
from mapdiff.stages import (
    baselines,
    behavior,
    capture,
    claims,
    discovery,
    first_answers,
    intervention,
    judging,
    labels,
    maps,
    pilot,
    power,
    preview,
    readouts,
    relationships,
    saes,
    smoke,
    stored,
)
from mapdiff.stages.method2 import account, edits, names, search, swap
from mapdiff.stages.method2 import readouts as readouts2
from mapdiff.stages.method2 import relationships as relationships2
from mapdiff.store.run import IMPORT_CHECKS, RECAPTURE_CHECKS

_imported, _recaptured = (partial(stored.require_passed, name) for name in (IMPORT_CHECKS, RECAPTURE_CHECKS))

METHOD_1 = Pipeline(
    before_freeze=[
        Stage("import", stored.import_states, table="stored", stop=_imported, needs_models=False),
        Stage("instrument", judging.instrument, stop=judging.require_valid, reusable=True),
        Stage("first-answers", first_answers.first_answers, ("development",), table="first_answer"),
        Stage("pilot", pilot.pilot, table="pilot", stop=pilot.require_change),
        Stage("published", stored.published, table="stored", needs_models=False),
        Stage("preview", preview.preview, table="stored", needs_models=False),
        Stage("recapture", stored.recapture, table="stored", stop=_recaptured),
        Stage("capture", capture.capture, ("development",)),
        Stage("judge", judging.judge, ("development",)),
        Stage("labels", labels.freeze_labels, table="labels", reusable=True),
        Stage("maps", maps.maps, reusable=True),
        Stage("map-fit", maps.map_fit, ("discovery",)),
        Stage("nulls", maps.operator_nulls),
        Stage("context-sae", saes.sae, ("context",), reusable=True),
        Stage("answer-sae", saes.sae, ("answer",), reusable=True),
        Stage("reconstruction", saes.reconstruction, ("discovery",)),
        Stage("semantics", saes.semantics),
        Stage("decompose", maps.decompose, ("discovery",)),
        Stage("screen", discovery.screen, reusable=True),
        Stage("candidates", discovery.candidates, reusable=True),
        Stage("readouts", readouts.readouts, reusable=True),
        Stage("power", power.sealed_power),
    ],
    after_freeze=[
        Stage("heldout-first-answers", first_answers.first_answers, ("heldout",), table="first_answer"),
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
        Stage("effects", intervention.effects),
        Stage("claims", claims.claims),
    ],
)


def _smoke(run: StageRun) -> None:
    smoke.smoke(run, METHOD_2)


METHOD_2 = METHOD_1.revised(
    first=Stage("smoke", _smoke, table="smoke"),
    replacing={
        "capture": swap.capture,
        "heldout-capture": swap.capture,
        "screen": search.screen,
        "candidates": search.candidates,
        "readouts": readouts2.readouts,
        "relationships": relationships2.relationships,
        "shared-map-control": search.shared_map_control,
        "state-baselines": account.state_baselines,
        "baselines": account.baselines,
        "intervene": edits.intervene,
        "effects": edits.effects,
    },
    after={
        "judge": [Stage("swap", swap.swap, ("development",))],
        "decompose": [Stage("hybrid-gate", swap.hybrid_gate, reusable=True)],
        "candidates": [Stage("account", account.account, reusable=True)],
        "readouts": [Stage("names", names.names), Stage("sensitivity", edits.sensitivity)],
        "heldout-judge": [Stage("heldout-swap", swap.swap, ("heldout",))],
        "heldout-decompose": [Stage("swap-effects", swap.swap_effects)],
        "intervene": [Stage("restore", edits.restore)],
    },
)
PIPELINES = {1: METHOD_1, 2: METHOD_2}
