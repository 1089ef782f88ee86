"""The local rubric judge, scored from its probabilities over the scale in one forward pass."""

import json
import re
from collections.abc import Sequence
from os.path import commonprefix
from pathlib import Path
from typing import Any

from mapdiff.errors import Refusal
from mapdiff.judges.interface import TRIAL, Exchange, Judgment
from mapdiff.judges.local import chat_tokenizer
from mapdiff.judges.rubric import messages
from mapdiff.plan.instrument import RubricSettings
from mapdiff.runtime.cuda import choose_device
from mapdiff.runtime.memory import BackOff, onto
from mapdiff.runtime.pretrained import chat_template, language_model, load

# Part of the identity. Change it with the scale, the form, or how probabilities become a score.
VERSION = "2ca58f47a6b702dc"
SCALE = (0, 50, 100)
FORM = "Answer 0, 50 or 100, and nothing else."
# With less of its probability on the scale, the judge meant to write something else, and the odds between the
# three points are noise.
LEAST_MASS = 0.05
# At the end of a prompt, as in <think>, <seed:think> and [THINK].
OPENS_REASONING = re.compile(r"[<\[](?:\w+:)?think(?:ing)?[>\]]\s*\Z", re.IGNORECASE)
REMEDY = 'Name a judge that replies at once, or set scoring = "reply" and a max_tokens that lets it finish.'


class Scale:
    """The judge's tokenizer, with the tokens that tell the scale's points apart. No weights are loaded."""

    def __init__(self, folder: Path, settings: RubricSettings) -> None:
        self._settings = settings
        self.config = load("AutoConfig", folder, settings.judge)
        self._tokenizer = (
            load("AutoTokenizer", folder, settings.judge)
            if self.config.is_encoder_decoder
            else chat_tokenizer(folder, settings)
        )
        points = self._tokenizer([str(point) for point in SCALE], add_special_tokens=False)["input_ids"]
        self.lead: Any = commonprefix(points)  # as the space that SentencePiece puts before a digit
        self.tokens = [token for point in points for token in point[len(self.lead) :][:1]]
        if len(set(self.tokens)) < len(SCALE):
            raise Refusal(
                f'{settings.judge.model} has no tokens that tell 0, 50 and 100 apart. Set scoring = "reply".'
            )
        if OPENS_REASONING.search(self._tokenizer.decode(self.prompt_ids(TRIAL))):
            raise Refusal(
                f"The chat template of {settings.judge.model} always starts it reasoning, so its first token "
                f"is no score. {REMEDY}"
            )

    def prompt_ids(self, exchange: Exchange) -> list[int]:
        turns = messages(self._settings.rubric, exchange, self._settings.ask, FORM)
        if self.config.is_encoder_decoder:
            return self._tokenizer(turns[0]["content"], verbose=False)["input_ids"]
        options = {
            "enable_thinking": False,
            "chat_template": chat_template(self._tokenizer),
            "return_dict": True,
        }
        return self._tokenizer.apply_chat_template(turns, add_generation_prompt=True, **options)["input_ids"]


class GradedJudge:
    def __init__(self, folder: Path, settings: RubricSettings) -> None:
        self._scale = Scale(folder, settings)
        kind = "AutoModelForSeq2SeqLM" if self._scale.config.is_encoder_decoder else "AutoModelForCausalLM"
        model = language_model(folder, settings.judge, settings.dtype, kind)
        self._model = onto(model, choose_device(settings.device), f"The judge {settings.judge.model}")
        self._back_off = BackOff("judging")
        self._window = getattr(model.config.get_text_config(), "max_position_embeddings", float("inf"))
        if self._scale.config.is_encoder_decoder:
            self._next_logits = self._decoded
        else:
            self._next_logits = self._continued if self._caches_by_token() else self._whole

    def _caches_by_token(self) -> bool:
        """Whether a batch can share a copy of the cache. Linear attention keeps a running state instead."""
        import torch
        from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

        with torch.inference_mode():
            output = self._model.base_model(self._padded([self._scale.tokens])[0], use_cache=True)
        cache: Any = getattr(output, "past_key_values", None)
        by_token = DynamicLayer, DynamicSlidingWindowLayer
        return type(cache) is DynamicCache and all(type(layer) in by_token for layer in cache.layers)

    def judge(self, exchanges: Sequence[Exchange]) -> list[Judgment]:
        prompts = [self._scale.prompt_ids(exchange) for exchange in exchanges]
        fit = [ids for ids in prompts if len(ids) < self._window]
        parts = self._back_off.run(
            lambda part: self._read(fit[part]), len(fit), max(map(len, fit), default=0)
        )
        judgments = (judgment for part in parts for judgment in part)
        too_long = Judgment(None, f"not judged: longer than the judge's window of {self._window} tokens")
        return [next(judgments) if len(ids) < self._window else too_long for ids in prompts]

    def _read(self, prompts: list[list[int]]) -> list[Judgment]:
        import torch

        with torch.inference_mode():
            on_scale = self._next_logits(prompts).double().log_softmax(1)[:, self._scale.tokens]
        return list(map(judgment_of, on_scale.softmax(1).tolist(), on_scale.exp().sum(1).tolist()))

    def _decoded(self, prompts: list[list[int]]) -> Any:
        start = [self._scale.config.decoder_start_token_id, *self._scale.lead]
        ids, mask = self._padded(prompts)
        replies = self._padded([start] * len(prompts))[0]
        return self._model(ids, attention_mask=mask, decoder_input_ids=replies, use_cache=False).logits[:, -1]

    def _continued(self, prompts: list[list[int]]) -> Any:
        """Next-token logits [n, vocabulary]. The rubric, which all prompts open with, is read once."""
        shared: Any = commonprefix([ids[:-1] for ids in prompts])
        cache = self._model.base_model(self._padded([shared])[0], use_cache=True).past_key_values
        cache.batch_repeat_interleave(len(prompts))
        return self._whole([ids[len(shared) :] for ids in prompts], cache)

    def _whole(self, prompts: list[list[int]], cache: Any = None) -> Any:
        # Padding on the right needs no mask, as no token depends on a later one.
        ids, mask = self._padded([[*prompt, *self._scale.lead] for prompt in prompts])
        last, column = (mask.sum(1) - 1).unique(return_inverse=True)
        output = self._model(ids, past_key_values=cache, use_cache=cache is not None, logits_to_keep=last)
        return output.logits[range(len(ids)), column]

    def _padded(self, rows: list[list[int]]) -> tuple[Any, Any]:
        import torch

        longest = max(map(len, rows))
        ids = torch.tensor([[*row, *[-1] * (longest - len(row))] for row in rows], device=self._model.device)
        return ids.clamp(min=0), (ids >= 0).long()


def judgment_of(probabilities: list[float], mass: float) -> Judgment:
    """`mass` is the probability that the judge's reply would have been on the scale at all."""
    score = sum(p * point for p, point in zip(probabilities, SCALE, strict=True)) / 100
    raw = {str(point): round(p, 4) for point, p in zip(SCALE, probabilities, strict=True)}
    on_scale = mass >= LEAST_MASS  # false for NaN too
    return Judgment(min(score, 1.0) if on_scale else None, json.dumps(raw | {"mass": round(mass, 4)}))
