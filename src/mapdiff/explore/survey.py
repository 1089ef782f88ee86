"""Running the pair on an exploration's prompts, a batch at a time, so that a stopped exploration resumes."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from safetensors import numpy as safetensors

from mapdiff.explore.behaviors import OwnScorer, scores_of
from mapdiff.explore.measures import Evidence, Responses
from mapdiff.explore.outputs import Outputs
from mapdiff.files import digest, sha256
from mapdiff.method.capture import describe_answer as describe
from mapdiff.models.pair import Pair
from mapdiff.progress import track
from mapdiff.stats.arrays import Array
from mapdiff.stats.states import CHECKPOINTS

if TYPE_CHECKING:
    from mapdiff.models.checkpoint import Checkpoint

DEPTHS = (0.25, 0.4, 0.55, 0.7, 0.85, 1)  # of the blocks that are read
# An exploration's name for each state, and its name in `Pair.capture`.
STATES = {
    "context_pre": "context_pre",
    "context_post": "context_post",
    "answer_pre": "answer_pre",
    "answer_post": "answer_post",
    "same_text_post": "answer_post_on_pre_text",
}


def surveyed_layers(blocks: int, chosen: int | None) -> tuple[int, ...]:
    layers = {round(depth * (blocks - 1)) for depth in DEPTHS}
    return tuple(sorted(layers if chosen is None else layers | {chosen}))


def array_bytes(arrays: dict[str, Array]) -> bytes:
    return safetensors.save({name: np.ascontiguousarray(array) for name, array in arrays.items()})


class Cache:
    """The results of model passes, in `cache/`. They stay in memory until `start_writing`."""

    def __init__(self, outputs: Outputs, origin: Any) -> None:
        """`origin` identifies the models and the code."""
        self._outputs = outputs
        self._origin = origin
        self._unwritten: dict[str, bytes] = {}
        self._is_writing = False

    def get(self, key: Any, compute: Callable[[], dict[str, Array]]) -> dict[str, Array]:
        name = f"cache/{digest([self._origin, key])[:24]}.safetensors"
        content = self._unwritten.get(name) or self._outputs.read(name)
        if content is None:
            content = array_bytes(compute())
            self._unwritten[name] = content
            self._flush()
        return safetensors.load(content)

    def start_writing(self) -> None:
        self._is_writing = True
        self._flush()

    def _flush(self) -> None:
        while self._is_writing and self._unwritten:
            name, content = self._unwritten.popitem()
            self._outputs.write(name, {}, {name: content})


@dataclass(frozen=True)
class Surveyor:
    """The models are loaded only if the cache lacks something."""

    pair: Pair
    layers: tuple[int, ...]
    cache: Cache | None = None
    scorer: OwnScorer | None = None
    steering: dict[str, Array] = field(default_factory=dict)  # see `with_arms`

    def up_to(self, max_tokens: int) -> "Surveyor":
        generation = self.pair.generation.model_copy(update={"max_tokens": max_tokens})
        return replace(self, pair=self.pair.changed(generation))

    def at(self, layer: int) -> "Surveyor":
        """With the reader ending at this block."""
        return replace(self, pair=self.pair.changed(self.pair.generation, layer=layer))

    def with_arms(self, teaching: pd.DataFrame, post_tokens: Array) -> "Surveyor":
        """With the twin and the steered hybrid, fitted on post's answers to these prompts."""
        token_ids = self.encoded(teaching)
        key = ["steering", self.pair.settings.layer, token_ids]
        fitted = self.cached(key, lambda: passes().steering(self.pair, token_ids, post_tokens, hybrid=True))
        return replace(self, steering=fitted)

    def survey(self, prompts: pd.DataFrame, label: str) -> dict[str, Array]:
        """The `STATES` [n, layers, d], and each checkpoint's tokens and its word chances on pre's answers."""
        token_ids = self.encoded(prompts)
        batches = self.pair.batches(token_ids)
        arrays: dict[str, Array] = {}
        # Long and short batches alternate, so that the estimate of the time left holds from the start.
        for turn in track(range(len(batches)), label):
            batch = batches[-1 - turn // 2 if turn % 2 else turn // 2]
            batch_ids = [token_ids[row] for row in batch]
            capture = partial(self._capture, prompts.id.iloc[batch].tolist(), batch_ids)
            for name, array in self.cached([self.layers, batch_ids], capture).items():
                if name not in arrays:
                    arrays[name] = np.empty((len(prompts), *array.shape[1:]), array.dtype)
                arrays[name][batch] = array
        return arrays

    def _capture(self, ids: list[str], token_ids: list[list[int]]) -> dict[str, Array]:
        captured = self.pair.surveying(self.layers).capture(ids, token_ids)
        shape = (len(ids), len(self.layers), -1)
        arrays = {name: captured[source].reshape(shape) for name, source in STATES.items()}
        for checkpoint in CHECKPOINTS:
            arrays[f"tokens_{checkpoint}"] = captured[f"tokens_{checkpoint}"][:, 0]
            arrays[f"chances_{checkpoint}"] = captured[f"chances_{checkpoint}"]
        return arrays

    def answers(self, tokens: Array) -> pd.DataFrame:
        """The `text` of each answer [n, max_tokens], its number of `tokens`, and a study's flags."""
        described = pd.DataFrame([describe(self.pair, answer) for answer in tokens])
        return described.drop(columns="tokens").rename(columns={"length": "tokens"})

    def responses(self, prompts: pd.DataFrame, answers: pd.DataFrame) -> Responses:
        return Responses(answers, scores_of(prompts, answers.text, self.scorer))

    def evidence(self, prompts: pd.DataFrame, arrays: dict[str, Array]) -> Evidence:
        """From the arrays of `survey`."""
        words = self.pair.prompter.words.names
        pre, post = (
            replace(
                self.responses(prompts, self.answers(arrays[f"tokens_{checkpoint}"])),
                chances=arrays[f"chances_{checkpoint}"],
                words=words,
            )
            for checkpoint in CHECKPOINTS
        )
        return Evidence(prompts, arrays["context_pre"], pre, post)

    def greedy_answers(self, arm: str, prompts: pd.DataFrame, *, at_loops: bool = False) -> pd.DataFrame:
        token_ids = self.encoded(prompts)
        arrays = self.cached(
            ["answers", self._identity(arm), token_ids, at_loops],
            lambda: {"tokens": passes().greedy_tokens(self.pair, self._model(arm), token_ids, at_loops)},
        )
        return self.answers(arrays["tokens"])

    def chances(self, arm: str, prompts: pd.DataFrame, tokens: Array, word: str) -> Array:
        """The arm's stored chances [n, 2] of `word` along these answers."""
        token_ids = self.encoded(prompts)
        arrays = self.cached(
            ["chances", self._identity(arm), token_ids, tokens.tolist(), word],
            lambda: {"chances": passes().word_chances(self.pair, self._model(arm), token_ids, tokens, word)},
        )
        return arrays["chances"]

    def _model(self, arm: str) -> "Checkpoint":
        if arm in CHECKPOINTS:
            return self.pair.checkpoints[arm]
        unsteered = self.pair.checkpoints["pre"] if arm == "twin" else self.pair.hybrid("post", "pre")
        return unsteered.steered(self.steering[arm])

    def _identity(self, arm: str) -> Any:
        return (
            arm
            if arm in CHECKPOINTS
            else [arm, self.pair.settings.layer, sha256(self.steering[arm].tobytes())]
        )

    def encoded(self, prompts: pd.DataFrame) -> list[list[int]]:
        return [self.pair.prompter.encode(messages) for messages in prompts.messages]

    def cached(self, key: Any, compute: Callable[[], dict[str, Array]]) -> dict[str, Array]:
        if self.cache is None:
            return compute()
        settings = self.pair.settings
        return self.cache.get(
            [settings.dtype, settings.template, self.pair.generation.max_tokens, key], compute
        )


def passes() -> Any:
    """The module of model passes. It imports torch, which printing a finished exploration does not need."""
    from mapdiff.explore import passes

    return passes
