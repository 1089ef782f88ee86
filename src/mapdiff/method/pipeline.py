"""The stages of a study, in order. Importing this file also registers the schema of each of their tables."""

from mapdiff.method.arms.gate import hybrid_gate
from mapdiff.method.arms.swap import swap, swap_effects
from mapdiff.method.arms.twin import twin
from mapdiff.method.behavior import behavior
from mapdiff.method.capture import capture, first_answers
from mapdiff.method.claims import claims
from mapdiff.method.features.fitness import reconstruction
from mapdiff.method.features.saes import sae
from mapdiff.method.features.semantics import semantics
from mapdiff.method.instrument import freeze_labels, record_coverage, require_covered
from mapdiff.method.judging import instrument, judge, require_valid
from mapdiff.method.maps.fit import map_fit, maps
from mapdiff.method.maps.nulls import operator_nulls
from mapdiff.method.maps.terms import decompose
from mapdiff.method.names import names
from mapdiff.method.patch.heldout import effects
from mapdiff.method.patch.restore import restore, restore_features
from mapdiff.method.patch.sensitivity import sensitivity
from mapdiff.method.patch.undo import intervene
from mapdiff.method.power import sealed_power
from mapdiff.method.predict.account import account
from mapdiff.method.predict.heldout import baselines, state_baselines
from mapdiff.method.preparation.pilot import pilot, require_change
from mapdiff.method.preparation.preview import preview
from mapdiff.method.preparation.smoke import smoke
from mapdiff.method.preparation.stored import (
    import_states,
    published,
    recapture,
    require_imported,
    require_recaptured,
)
from mapdiff.method.readouts import readouts
from mapdiff.method.rebuild import rebuild_states
from mapdiff.method.search.candidates import candidates
from mapdiff.method.search.shortlist import screen
from mapdiff.method.sides import sides
from mapdiff.method.test.control import shared_map_control
from mapdiff.method.test.heldout import relationships
from mapdiff.runner.stage import Pipeline, Replay, Stage
from mapdiff.runner.stage_run import StageRun


def _smoke(run: StageRun) -> None:
    smoke(run, PIPELINE)


PIPELINE = Pipeline(
    before_freeze=[
        # Preparation. A stage with a `table` runs only if the plan has that table.
        Stage("smoke", _smoke, table="smoke"),
        Stage("import", import_states, table="stored", stop=require_imported, needs_models=False),
        Stage("instrument", instrument, stop=require_valid),
        Stage("first-answers", first_answers, ("development",), table="first_answer"),
        Stage("pilot", pilot, table="pilot", stop=require_change),
        Stage("published", published, table="stored", needs_models=False),
        Stage("preview", preview, table="stored", needs_models=False),
        Stage("recapture", recapture, table="stored", stop=require_recaptured),
        # Answers, states and scores.
        Stage("twin", twin),
        Stage("capture", capture, ("development",), replay=Replay(rebuild_states, after="swap")),
        Stage("judge", judge, ("development",)),
        Stage("record-coverage", record_coverage, stop=require_covered),
        Stage("swap", swap, ("development",)),
        Stage("labels", freeze_labels, table="labels"),
        # The maps and the SAEs.
        Stage("maps", maps),
        Stage("map-fit", map_fit, ("discovery",)),
        Stage("nulls", operator_nulls),
        Stage("context-sae", sae, ("context",)),
        Stage("answer-sae", sae, ("answer",)),
        Stage("reconstruction", reconstruction, ("discovery",)),
        Stage("semantics", semantics),
        Stage("decompose", decompose, ("discovery",)),
        # The search, and all else that the freeze seals.
        Stage("hybrid-gate", hybrid_gate),
        Stage("screen", screen),
        Stage("candidates", candidates),
        Stage("account", account),
        Stage("readouts", readouts),
        Stage("restore-features", restore_features),
        Stage("names", names),
        Stage("sensitivity", sensitivity),
        Stage("power", sealed_power),
    ],
    after_freeze=[
        # Held-out answers, states and scores.
        Stage("heldout-first-answers", first_answers, ("heldout",), table="first_answer"),
        Stage("heldout-capture", capture, ("heldout",), replay=Replay(rebuild_states, after="heldout-swap")),
        Stage("heldout-judge", judge, ("heldout",)),
        Stage("heldout-swap", swap, ("heldout",)),
        # What changed.
        Stage("behavior", behavior),
        Stage("sides", sides),
        Stage("heldout-map-fit", map_fit, ("heldout",)),
        Stage("heldout-reconstruction", reconstruction, ("heldout",)),
        Stage("heldout-decompose", decompose, ("heldout",)),
        Stage("swap-effects", swap_effects),
        # Whether the relationships replicate, and whether the account predicts.
        Stage("relationships", relationships),
        Stage("shared-map-control", shared_map_control),
        Stage("state-baselines", state_baselines),
        Stage("baselines", baselines),
        # Whether editing the model moves behavior.
        Stage("intervene", intervene),
        Stage("restore", restore),
        Stage("effects", effects),
        Stage("claims", claims),
    ],
)
