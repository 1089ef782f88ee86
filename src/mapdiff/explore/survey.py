"""Running the pair on an exploration's prompts, a batch at a time, so that a stopped exploration resumes."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from safetensors import numpy as safetensors

from mapdiff.explore.outputs import Outputs
from mapdiff.files import digest
from mapdiff.method.capture import describe_answer as describe
from mapdiff.models.pair import Pair, unpadded
from mapdiff.progress import track
from mapdiff.stats.arrays import Array
from mapdiff.stats.states import CHECKPOINTS

DEPTHS = (0.25, 0.4, 0.55, 0.7, 0.85, 1)  # of the blocks that are read
# An exploration's name for each state, and its name in `Pair.capture`.
STATES = {
    "context_pre": "context_pre",
    "context_post": "context_post",
    "answer_pre": "answer_pre",
    "answer_post": "answer_post",
    "same_text_post": "answer_post_on_pre_text",
}

HYBRIDS = ("pre_post", "post_pre")  # named reader first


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
    cache: Cache

    def under(self, template: str) -> "Surveyor":
        """In this prompt format, with any reasoning turned off, or else left out."""
        # Without a chat template a model writes on, past its answer.
        generation = self.pair.generation.model_copy(update={"stop_at_newline": template == "plain"})
        pair = self.pair.changed(generation, template=template)
        return replace(self, pair=pair.changed(generation, thinking=pair.prompter.usual_thinking or "skip"))

    def at(self, layer: int) -> "Surveyor":
        """With the hybrids split at this block."""
        return replace(self, pair=self.pair.changed(self.pair.generation, layer=layer))

    def survey(self, prompts: pd.DataFrame, label: str) -> dict[str, Array]:
        """The `STATES` [n, layers, d], and each checkpoint's tokens and its word chances on pre's answers."""
        token_ids = self._encoded(prompts)
        batches = self.pair.batches(token_ids)
        arrays: dict[str, Array] = {}
        # Long and short batches alternate, so that the estimate of the time left holds from the start.
        for turn in track(range(len(batches)), label):
            batch = batches[-1 - turn // 2 if turn % 2 else turn // 2]
            batch_ids = [token_ids[row] for row in batch]
            capture = partial(self._capture, prompts.id.iloc[batch].tolist(), batch_ids)
            for name, array in self._cached([self.layers, batch_ids], capture).items():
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

    def hybrid_answers(self, prompts: pd.DataFrame) -> list[pd.DataFrame]:
        """Each hybrid's `answers`, that with pre's reader first."""
        token_ids = self._encoded(prompts)
        key = ["hybrid answers", self.pair.settings.layer, token_ids]
        arrays = self._cached(key, partial(self._hybrid_tokens, token_ids))
        return [self.answers(arrays[hybrid]) for hybrid in HYBRIDS]

    def _hybrid_tokens(self, token_ids: list[list[int]]) -> dict[str, Array]:
        pair = self.pair
        return {
            hybrid: pair.tokens(pair.greedy(pair.hybrid(*hybrid.split("_")), token_ids)) for hybrid in HYBRIDS
        }

    def hybrid_chances(self, prompts: pd.DataFrame, tokens: Array, word: str) -> list[Array]:
        """Each hybrid's stored chances [n, 2] of `word` along these answers."""
        token_ids = self._encoded(prompts)
        answers = [unpadded(answer) for answer in tokens]
        key = ["hybrids", self.pair.settings.layer, token_ids, answers, word]
        arrays = self._cached(key, partial(self._hybrid_chances, token_ids, answers, word))
        return [arrays[hybrid] for hybrid in HYBRIDS]

    def _hybrid_chances(
        self, token_ids: list[list[int]], answers: list[list[int]], word: str
    ) -> dict[str, Array]:
        from mapdiff.models.head import skipping

        prompter = self.pair.prompter
        arrays = {}
        for hybrid in HYBRIDS:
            model = self.pair.hybrid(*hybrid.split("_"))
            logits = model.logits(model.prefill(token_ids), answers)
            starts = [prompter.reply_start(answer) for answer in answers]
            chances = prompter.words.chances(skipping(logits, starts))
            arrays[hybrid] = chances[:, :, prompter.words.names.index(word)]
        return arrays

    def _encoded(self, prompts: pd.DataFrame) -> list[list[int]]:
        return [self.pair.prompter.encode(messages) for messages in prompts.messages]

    def _cached(self, key: Any, compute: Callable[[], dict[str, Array]]) -> dict[str, Array]:
        settings = self.pair.settings
        return self.cache.get(
            [settings.dtype, settings.template, self.pair.generation.max_tokens, key], compute
        )
