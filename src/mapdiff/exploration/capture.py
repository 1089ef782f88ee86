"""The model passes of an exploration: choosing a prompt format, and one pass over every prompt."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from mapdiff.exploration.folder import Folder
from mapdiff.exploration.measures import COPY, EMPTY, phrases_of
from mapdiff.files import digest
from mapdiff.maths.arrays import Array
from mapdiff.maths.states import CHECKPOINTS
from mapdiff.models.pair import Pair, unpadded
from mapdiff.models.pooling import repeats
from mapdiff.progress import track

if TYPE_CHECKING:
    from mapdiff.models.checkpoint import Prefix, Tokens, Trace
    from mapdiff.models.survey import Survey, Words

DEPTHS = (0.25, 0.4, 0.55, 0.7, 0.85, 1)  # of the blocks that are read
TRIED_PROMPTS = 24
MOST_UNUSABLE = {"pre": 0.25, "post": 0.6}  # where only post fails, that may be the change to be found


def surveyed_layers(blocks: int, also: int | None) -> list[int]:
    return sorted({round(depth * (blocks - 1)) for depth in DEPTHS} | ({also} if also is not None else set()))


@dataclass(frozen=True)
class Surveyor:
    """Runs a pair on prompts, and keeps each batch's result in the folder. The models load on first need."""

    pair: Pair
    layers: list[int]
    folder: Folder
    inputs: dict[str, str]

    @cached_property
    def words(self) -> "Words":
        from mapdiff.models.survey import Words

        prompter = self.pair.prompter
        return Words(
            prompter.widest_tokenizer, prompter.stop_tokens(at_newline=self.pair.settings.template == "plain")
        )

    @property
    def _stop(self) -> frozenset[int]:
        return self.pair.prompter.stop_tokens(at_newline=False)

    def under(self, template: str) -> "Surveyor":
        """In this format, with any reasoning turned off, or else left out."""
        pair = self.pair.changed(self.pair.generation, template=template)
        return replace(
            self, pair=pair.changed(pair.generation, thinking=pair.prompter.usual_thinking or "skip")
        )

    def at(self, layer: int) -> "Surveyor":
        """With the hybrids split at this block."""
        return replace(self, pair=self.pair.changed(self.pair.generation, layer=layer))

    def unusable(self, prompts: pd.DataFrame) -> dict[str, float]:
        """The share of each checkpoint's answers that are empty, repetitive or a copy of the prompt."""
        messages = dict(zip(prompts.id, prompts.messages, strict=True))
        self.pair.prompter.check_prompts(messages, self.pair.generation.max_tokens)
        rows = prompts.iloc[np.unique(np.linspace(0, len(prompts) - 1, TRIED_PROMPTS).astype(int))]
        arrays = self.survey(rows, "trying a prompt format")
        return {
            c: float(np.mean([*map(self._is_unusable, rows.prompt, map(unpadded, arrays[f"tokens_{c}"]))]))
            for c in CHECKPOINTS
        }

    def _is_unusable(self, prompt: str, answer: list[int]) -> bool:
        return repeats(answer) or bool({EMPTY, COPY} & phrases_of(self.pair.prompter.text(answer), prompt))

    def survey(self, prompts: pd.DataFrame, label: str) -> dict[str, Array]:
        """For each checkpoint: tokens, states [n, layers, d], and word chances on pre's answers.

        `same_text_post` holds post's answer states on pre's answers.
        """
        ids = self._encoded(prompts)
        arrays: dict[str, Array] = {}
        batches = self.pair.batches(ids)
        # Long and short batches alternate, so that the estimate of the time left holds from the start.
        for turn in track(range(len(batches)), label):
            batch = batches[-1 - turn // 2 if turn % 2 else turn // 2]
            own = [ids[row] for row in batch]
            pre = self._cached("pre", own, partial(self._pre, own))
            for name, array in (pre | self._cached("post", own, partial(self._post, own, pre))).items():
                arrays.setdefault(name, np.empty((len(ids), *array.shape[1:]), array.dtype))[batch] = array
        return arrays

    def hybrid_answers(self, prompts: pd.DataFrame) -> list[Array]:
        """Each hybrid's tokens [n, max_tokens], that with pre's reader first."""
        ids = self._encoded(prompts)
        key = ["hybrids", self.pair.settings.layer, ids]
        arrays = self._cached("post", key, partial(self.pair.swapped, prompts.id.tolist(), ids))
        each = (map(unpadded, arrays[f"tokens_{hybrid}"][:, 0]) for hybrid in ("pre_post", "post_pre"))
        return [self.pair.padded([self.pair.prompter.own_turn(a) for a in answers]) for answers in each]

    def hybrid_chances(self, prompts: pd.DataFrame, tokens: Array, word: str) -> list[Array]:
        """Each hybrid's stored chances [n, 2] of `word` along these answers."""
        import torch

        ids, texts = self._encoded(prompts), list(map(unpadded, tokens))

        def chances(reader: str, writer: str) -> Array:
            model = self.pair.hybrid(reader, writer)
            each = zip(
                torch.as_tensor(model.log_probabilities(model.prefill(ids), texts)), texts, strict=True
            )
            found = np.stack(
                [
                    self.words.chances(own[self.pair.prompter.reply_start(text) : 1 + len(text)])
                    for own, text in each
                ]
            )
            return found[:, :, self.words.names.index(word)]

        key = ["hybrids", self.pair.settings.layer, ids, word]
        make = lambda: {"chances": np.stack([chances("pre", "post"), chances("post", "pre")])}  # noqa: E731
        return list(self._cached("post", key, make)["chances"])

    def _starts(self, answers: "Tokens") -> list[int]:
        return list(map(self.pair.prompter.reply_start, answers))

    def _encoded(self, prompts: pd.DataFrame) -> list[list[int]]:
        return [self.pair.prompter.encode(messages) for messages in prompts.messages]

    def _cached(self, checkpoint: str, key: Any, make: Callable[[], dict[str, Array]]) -> dict[str, Array]:
        models = [self.inputs["pre"], self.inputs[checkpoint], self.pair.settings.dtype]
        how = [self.layers, self.pair.generation.max_tokens, sorted(self._stop)]
        return self.folder.cached(f"{checkpoint}-{digest([models, how, key])[:24]}", make)

    def _pre(self, prompts: "Tokens") -> dict[str, Array]:
        model, _, trace, arrays = self._answer("pre", prompts)
        return arrays | {"chances_pre": model.chances(trace, self._starts(trace.answers), self.words)}

    def _post(self, prompts: "Tokens", pre: dict[str, Array]) -> dict[str, Array]:
        model, prefix, trace, arrays = self._answer("post", prompts)
        texts, recorded = [unpadded(tokens) for tokens in pre["tokens_pre"]], list(trace.recorded)
        if differing := [row for row, text in enumerate(texts) if text != trace.answers[row]]:
            replayed = model.replay(prefix, np.array(differing), [texts[row] for row in differing])
            for row, states in zip(differing, replayed.recorded, strict=True):
                recorded[row] = states
        same, starts = replace(trace, recorded=recorded), self._starts(texts)
        states = model.states(same, starts, self.pair.generation.sink_ratio.value)[1]
        return arrays | {"same_text_post": states, "chances_post": model.chances(same, starts, self.words)}

    def _answer(self, c: str, prompts: "Tokens") -> tuple["Survey", "Prefix", "Trace", dict[str, Array]]:
        from mapdiff.models.survey import PlainSurvey, Survey

        loaded = self.pair.checkpoints[c].model
        model = (PlainSurvey if self.pair.is_plain else Survey)(loaded, self.layers)
        prefix, greedy = model.prefill(prompts), np.zeros((len(prompts), self.pair.generation.max_tokens))
        trace = model.generate(prefix, np.arange(len(prompts)), greedy, 0, self._stop)
        answers = list(map(self.pair.prompter.own_turn, trace.answers))
        recorded = [states[: 1 + len(own)] for states, own in zip(trace.recorded, answers, strict=True)]
        trace = replace(trace, answers=answers, recorded=recorded)
        context, answer = model.states(trace, self._starts(answers), self.pair.generation.sink_ratio.value)
        arrays = {"tokens": self.pair.padded(trace.answers), "context": context, "answer": answer}
        return model, prefix, trace, {f"{name}_{c}": array for name, array in arrays.items()}


def choose_format(surveyor: Surveyor, prompts: pd.DataFrame) -> tuple[Surveyor, pd.DataFrame]:
    """Pre's chat template, if both checkpoints can answer in it; else the format in which they do better."""
    tried: dict[str, dict[str, float]] = {}

    def excess(template: str) -> float:
        return max(share / MOST_UNUSABLE[c] for c, share in tried[template].items())

    for template in ("chat", "plain") if surveyor.pair.prompter.tokenizer.chat_template else ("plain",):
        tried[template] = surveyor.under(template).unusable(prompts)
        if excess(template) <= 1:
            break
    best = min(tried, key=excess)
    rows = [
        {"template": template, "checkpoint": c, "unusable": share, "chosen": template == best}
        for template, shares in tried.items()
        for c, share in shares.items()
    ]
    return surveyor.under(best), pd.DataFrame(rows)
