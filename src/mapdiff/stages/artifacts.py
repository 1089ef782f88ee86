"""Loading and saving a run's splits, maps, SAEs and predictors."""

from functools import cached_property

import numpy as np
import pandas as pd

from mapdiff.engine.stage_run import StageRun
from mapdiff.errors import Refusal
from mapdiff.maths.arrays import Array
from mapdiff.maths.features import Encoded, Saes
from mapdiff.maths.maps import MapPair
from mapdiff.maths.predictors import Predictors
from mapdiff.maths.ridge import AffineMap
from mapdiff.maths.shared_map import SharedMap
from mapdiff.maths.states import FEWEST_ITEMS, States
from mapdiff.rules.method1.behavior import labels
from mapdiff.rules.method1.paths import CHOICES
from mapdiff.saes.formats import load_sae
from mapdiff.store.run import Run

MAPS = "frozen/maps.safetensors"
PREDICTORS = "frozen/predictors.safetensors"
CONTROLS = "frozen/controls.csv"


class Split:
    """The rows of one split that have an answer state on both checkpoints. Stages share it, read-only."""

    def __init__(self, split: str, prompts: pd.DataFrame, arrays: dict[str, Array]) -> None:
        answered = np.isfinite(arrays["answer_pre"][:, 0] + arrays["answer_post"][:, 0])
        keep = (prompts.split == split).to_numpy(bool) & answered
        self.prompts = prompts[keep].reset_index(drop=True)
        if self.prompts.item.nunique() < FEWEST_ITEMS:
            raise Refusal(
                f"Only {self.prompts.item.nunique()} {split} items have an answer from both checkpoints, and "
                f"{FEWEST_ITEMS} are the fewest that can be analysed. Add prompts, or if the answers are "
                "empty, check checkpoints.template and generation.stop_at_newline."
            )
        self.arrays = {name: array[keep] for name, array in arrays.items()}
        self.states = self.with_answers("answer")
        self._encoded: Encoded | None = None

    def with_answers(self, pooling: str) -> States:
        """The states under `answer` or `first_tokens` pooling, for the rows that have them."""
        contexts = self.arrays["context_pre"], self.arrays["context_post"]
        answers = self.arrays[f"{pooling}_pre"], self.arrays[f"{pooling}_post"]
        states = States(*contexts, *answers, *labels(self.prompts))
        present = np.isfinite(answers[0][:, 0] + answers[1][:, 0])
        return states if present.all() else states.take(present)

    def encoded(self, saes: Saes) -> Encoded:
        if self._encoded is None or self._encoded.saes is not saes:
            self._encoded = Encoded(self.states, saes)
        return self._encoded

    @cached_property
    def shared(self) -> SharedMap:
        return SharedMap(self.states)


def load_split(run: StageRun, split: str) -> Split:
    part = "heldout" if split == "heldout" else "development"
    prompts, name = run.prompts(part), f"states/{part}.safetensors"
    return run.kept(split, [name], lambda: Split(split, prompts, run.arrays(name)))


def spread(prompts: pd.DataFrame, most: int, rng: np.random.Generator) -> pd.DataFrame:
    """A random sample of at most `most` prompts, stratified by family."""
    shuffled = prompts.iloc[rng.permutation(len(prompts))]
    turn = shuffled.groupby("family").cumcount().to_numpy()
    return shuffled.iloc[np.argsort(turn, kind="stable")[:most]].sort_index()


def load_saes(run: Run) -> Saes:
    names = [name for name in run.ledger.files() if name.startswith("saes/")]

    def load() -> Saes:
        for name in names:
            run.path(name)
        return Saes(*(load_sae(run.folder / "saes" / kind) for kind in Saes._fields))

    return run.kept("saes", names, load)


def _affine_arrays(maps: dict[str, AffineMap], prefix: str) -> dict[str, Array]:
    return {f"{prefix}/{name}/{part}": value for name, m in maps.items() for part, value in vars(m).items()}


def _affines(arrays: dict[str, Array], prefix: str) -> dict[str, AffineMap]:
    names = sorted({key.split("/")[1] for key in arrays if key.startswith(f"{prefix}/")})
    return {n: AffineMap(arrays[f"{prefix}/{n}/weight"], arrays[f"{prefix}/{n}/bias"]) for n in names}


def maps_as_arrays(maps: MapPair) -> dict[str, Array]:
    rest = {"centre": maps.centre, "scale": maps.scale, "penalty": np.array([maps.penalty])}
    return _affine_arrays({"pre": maps.pre, "post": maps.post}, "map") | rest


def save_maps(run: StageRun, maps: MapPair) -> None:
    run.write_arrays(MAPS, maps_as_arrays(maps))


def load_maps(run: Run) -> MapPair:
    return maps_from_arrays(run.arrays(MAPS))


def maps_from_arrays(arrays: dict[str, Array]) -> MapPair:
    maps = _affines(arrays, "map")
    return MapPair(maps["pre"], maps["post"], arrays["centre"], arrays["scale"], float(arrays["penalty"][0]))


def save_predictors(run: StageRun, predictors: Predictors) -> None:
    arrays = {f"features/{name}": features for name, features in predictors.features.items()}
    arrays |= _affine_arrays(predictors.of_states, "states") | _affine_arrays(
        predictors.of_behavior, "behavior"
    )
    run.write_arrays(PREDICTORS, arrays | {"answer_weights": predictors.answer_weights})


def load_predictors(run: Run) -> Predictors:
    arrays = run.arrays(PREDICTORS)
    return Predictors(
        {
            key.removeprefix("features/"): value
            for key, value in arrays.items()
            if key.startswith("features/")
        },
        _affines(arrays, "states"),
        _affines(arrays, "behavior"),
        run.json(CHOICES)["best_baseline"],
        arrays["answer_weights"],
    )
