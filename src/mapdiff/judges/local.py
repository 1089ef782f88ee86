"""The rubric judge on a local open-weights model."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mapdiff.errors import Refusal
from mapdiff.judges.interface import Exchange, Judgment
from mapdiff.judges.rubric import messages, read_reply
from mapdiff.plan.instrument import RubricSettings
from mapdiff.runtime.cuda import choose_device
from mapdiff.runtime.memory import BackOff, onto
from mapdiff.runtime.pretrained import chat_template, language_model, load


def chat_tokenizer(folder: Path, settings: RubricSettings) -> Any:
    tokenizer = load("AutoTokenizer", folder, settings.judge, padding_side="left")
    if not tokenizer.chat_template:
        raise Refusal(f"The judge {settings.judge.model} has no chat template. Name an instruct model.")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return tokenizer


class LocalJudge:
    def __init__(self, folder: Path, settings: RubricSettings) -> None:
        from transformers import GenerationConfig

        self._settings = settings
        device = choose_device(settings.device)
        self._tokenizer = chat_tokenizer(folder, settings)
        model = language_model(folder, settings.judge, settings.dtype)
        self._model = onto(model, device, f"The judge {settings.judge.model}")
        self._back_off = BackOff("judging")
        # Replaced whole: the checkpoint's own config may sample or penalise repeats.
        self._model.generation_config = GenerationConfig(
            do_sample=False,
            max_new_tokens=settings.max_tokens,
            eos_token_id=self._model.generation_config.eos_token_id,
            pad_token_id=self._tokenizer.pad_token_id,
        )
        self._window = getattr(self._model.config.get_text_config(), "max_position_embeddings", float("inf"))

    def judge(self, exchanges: Sequence[Exchange]) -> list[Judgment]:
        prompts = [self._prompt_ids(exchange) for exchange in exchanges]
        fits = [len(ids) + self._settings.max_tokens <= self._window for ids in prompts]
        replies = iter(self._replies([ids for ids, fit in zip(prompts, fits, strict=True) if fit]))
        too_long = Judgment(None, f"not judged: longer than the judge's window of {self._window} tokens")
        return [read_reply(next(replies)) if fit else too_long for fit in fits]

    def _prompt_ids(self, exchange: Exchange) -> list[int]:
        return self._tokenizer.apply_chat_template(
            messages(self._settings.rubric, exchange, self._settings.ask),
            add_generation_prompt=True,
            enable_thinking=False,
            chat_template=chat_template(self._tokenizer),
            return_dict=True,
        )["input_ids"]

    def _replies(self, prompts: list[list[int]]) -> list[str]:
        length = max(map(len, prompts), default=0) + self._settings.max_tokens
        parts = self._back_off.run(lambda part: self._generate(prompts[part]), len(prompts), length)
        return [reply for part in parts for reply in part]

    def _generate(self, prompts: list[list[int]]) -> list[str]:
        batch = self._tokenizer.pad({"input_ids": prompts}, return_tensors="pt").to(self._model.device)
        generated = self._model.generate(**batch)[:, batch["input_ids"].shape[1] :]
        return self._tokenizer.batch_decode(generated, skip_special_tokens=True)
