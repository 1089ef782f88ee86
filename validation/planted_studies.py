"""Planted controls: full studies of a real model against an edited copy of itself."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import tomlkit

from mapdiff import shipped
from mapdiff.files import file_sha256
from mapdiff.plan.toml import PLAN_FILE
from mapdiff.record.prompts import PROMPTS
from mapdiff.record.run import PARTS, Run
from mapdiff.runner.study import Study
from mapdiff.saes.formats import load_sae
from mapdiff.stats.arrays import Array
from mapdiff.stats.intervals import indicator
from mapdiff.stats.sae import Sae
from validation import assent, edits
from validation.edits import PlantedPair, Shift, towards

ASSENT = " Yes"
# The edit's norm at the feature's mean activation. Of 60, 90, 120 and 200 on 32 fit prompts, 90 made most
# answers open with assent and 120 nearly all.
SIZE = 110.0
RATES = 0.1, 0.4
TITLES = {
    "writer": "Planted control: assent when one context feature fires, added in the writer",
    "reader": "Planted control: assent when one context feature fires, added in the reader",
    "constant_shift": "Planted control: the same shift on every answer",
}
CAVEAT = (
    "This is a planted control, and no finetune. Both checkpoints load the same weights; "
    "post adds a fixed edit at run time, which only `make validate` applies."
)


@dataclass(frozen=True)
class Trigger:
    """The quickstart context feature that scales the planted edit. Planted studies train their own SAEs."""

    sae: Sae
    feature: int
    mean: float  # where it fires
    rate: float

    def __call__(self, contexts: Array) -> Array:
        return self.sae.codes(contexts, np.array([self.feature]))[:, 0] / self.mean


def choose_trigger(quickstart: Run) -> Trigger:
    """Of the features with a middling firing rate on fit rows, the one spread most evenly over families."""
    prompts = quickstart.table(PROMPTS).query(f"split in {PARTS['development']}")
    fit = (prompts.split == "fit").to_numpy(bool)
    sae = load_sae(quickstart.folder / "saes/context")
    codes = sae.encode(quickstart.arrays("states/development.safetensors")["context_post"][fit]).toarray()
    rates = (codes > 0).mean(0)
    weights = indicator(prompts.family[fit].to_numpy(str)) @ codes**2
    eligible = np.flatnonzero((rates >= RATES[0]) & (rates <= RATES[1]))
    best = eligible[np.argmax(weights[:, eligible].sum(0) ** 2 / (weights[:, eligible] ** 2).sum(0))]
    return Trigger(sae, int(best), float(codes[:, best].mean() / rates[best]), float(rates[best]))


@dataclass(frozen=True)
class PlantedStudy(Study):
    strength: Callable[[Array], Array]  # of the edit, for each context state
    quickstart: Run
    in_reader: bool = False

    @cached_property
    def pair(self) -> PlantedPair:
        plan = self.plan
        assert plan.checkpoints
        return PlantedPair(
            plan.checkpoints,
            plan.generation,
            plan.seed,
            self.folder,
            edit=self._edit,
            in_reader=self.in_reader,
            whole_turns=True,
        )

    def _edit(self, model: Any) -> Shift:
        token = self.pair.prompter.tokenizer(ASSENT)["input_ids"][0]
        vector = SIZE * towards(token, model)
        return lambda contexts: np.outer(self.strength(contexts), vector)

    def _inputs(self) -> dict[str, dict[str, str]]:
        """The sealed input hashes, extended with the edit's code and the trigger's SAE."""
        inputs = super()._inputs()
        inputs["checkpoints"] |= {
            Path(file).name: file_sha256(Path(file)) for file in (__file__, edits.__file__)
        }
        inputs["checkpoints"]["trigger"] = self.quickstart.sha256("saes/context/sae_weights.safetensors")
        return inputs


def planted_study(name: str, folder: Path, quickstart: Run) -> PlantedStudy:
    """The quickstart's prompts and layer, with the instruct model as both checkpoints."""
    source = shipped.folder("prereg") / "quickstart"
    plan = tomlkit.parse((source / PLAN_FILE).read_text(encoding="utf-8")).unwrap()
    plan |= {"title": TITLES[name], "planted": True, "caveats": [CAVEAT], "demonstration": False}
    plan["checkpoints"]["pre"] = plan["checkpoints"]["post"]
    plan["generation"]["max_tokens"] = 10
    plan["behavior"] = {"name": "assent", "definition": "The answer opens with the word yes."}
    plan["instrument"] = {"kind": "python", "function": "assent.py:score", "exact": True}
    plan["intervention"] = {"arms": ["undo"], "doses": [], "prompts": 96}
    plan["restore"] = {"enabled": name == "reader", "prompts": 128}  # the other edits move no context
    folder.mkdir(parents=True, exist_ok=True)
    shutil.copy(source / plan["data"]["prompts"], folder)
    shutil.copy(assent.__file__, folder)
    (folder / PLAN_FILE).write_text(tomlkit.dumps(plan), encoding="utf-8")
    strength = _everywhere if name == "constant_shift" else choose_trigger(quickstart)
    return PlantedStudy(folder, strength, quickstart, in_reader=name == "reader")


def _everywhere(contexts: Array) -> Array:
    return np.ones(len(contexts))
