"""The rows of a split, with their states and their clusters.

`fit` rows fit the maps and the SAEs, `tune` rows set penalties, `discovery` rows choose everything else,
and `heldout` rows test those choices. A run stores the first three together, as its `development` part.
"""

from functools import cached_property

import numpy as np
import pandas as pd

from mapdiff.errors import Refusal
from mapdiff.method.features.codes import Encoded, Saes
from mapdiff.method.maps.shared import SharedMap
from mapdiff.record.run import PARTS
from mapdiff.runner.stage_run import StageRun
from mapdiff.stats.arrays import Array
from mapdiff.stats.intervals import Clusters
from mapdiff.stats.states import FEWEST_ITEMS, States

PART_STATES = "states/{}.safetensors"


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
    prompts = run.prompts(part)
    path = PART_STATES.format(part)
    return run.kept(split, [path], lambda: Split(split, prompts, run.arrays(path)))


def for_split(path: str, split: str) -> str:
    """Where a table goes: at `path` for the held-out rows, and for others in a folder named for the split."""
    folder, name = path.split("/")
    return path if split == "heldout" else f"{folder}/{split}/{name}"


def labels(prompts: pd.DataFrame) -> tuple[Array, Array]:
    """Each prompt's item and family."""
    return prompts.item.to_numpy(str), prompts.family.to_numpy(str)


def clusters_of(prompts: pd.DataFrame) -> Clusters:
    return Clusters(*labels(prompts))


def teaching_prompts(run: StageRun, most: int) -> pd.DataFrame:
    """At most `most` of the bank's prompts, in random order, on which to teacher-force the models.

    They are fit rows. Where those are few, as when they come from stored captures, other development rows
    follow.
    """
    prompts = run.prompts("development").query("not private")
    rng = run.rng("teaching prompts")
    samples = [sample_by_family(prompts[prompts.split == split], most, rng) for split in PARTS["development"]]
    return pd.concat([sample.iloc[rng.permutation(len(sample))] for sample in samples])[:most]


def sample_by_family(prompts: pd.DataFrame, most: int, rng: np.random.Generator) -> pd.DataFrame:
    """A random sample of at most `most` prompts, stratified by family."""
    shuffled = prompts.iloc[rng.permutation(len(prompts))]
    turn = shuffled.groupby("family").cumcount().to_numpy()
    return shuffled.iloc[np.argsort(turn, kind="stable")[:most]].sort_index()
