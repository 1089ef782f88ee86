"""Tokenizing prompts, and checking that both checkpoints can take the same token ids."""

import json
from copy import copy
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from mapdiff.errors import Refusal
from mapdiff.plan.schema import Checkpoints
from mapdiff.plan.section import Source
from mapdiff.runtime import hub
from mapdiff.runtime.hub import ADAPTER_CONFIG
from mapdiff.runtime.pretrained import chat_template, load

CACHED_BY_TOKEN = {"full_attention", "sliding_attention", "chunked_attention"}


class Description(NamedTuple):
    """A checkpoint's config, tokenizer and end-of-sequence ids."""

    config: Any
    tokenizer: Any
    end_tokens: frozenset[int]


def describe(source: Source, base: Path) -> Description | None:
    """Read a checkpoint without its weights. None for an adapter, which uses its base model's."""
    folder = hub.fetch(source, base, weights=False)
    if (folder / ADAPTER_CONFIG).is_file():
        return None
    config = load("AutoConfig", folder, source).get_text_config()
    tokenizer = load("AutoTokenizer", folder, source)
    ends = [tokenizer.eos_token_id, getattr(config, "eos_token_id", None)]
    if (folder / "generation_config.json").is_file():
        ends.append(load("GenerationConfig", folder, source).eos_token_id)
    flat = (token for end in ends for token in (end if isinstance(end, list) else [end]))
    return Description(config, tokenizer, frozenset(token for token in flat if token is not None))


class Prompter:
    """The tokenizer of a compatible pair of checkpoints. No weights are loaded."""

    def __init__(self, settings: Checkpoints, base: Path) -> None:
        self._settings = settings
        pre = describe(settings.pre, base)
        if pre is None:
            raise Refusal(f"{settings.pre.model} is an adapter. Give its base model as pre, and it as post.")
        self._pre, self._post = pre, describe(settings.post, base) or pre
        self.tokenizer, self.config = pre.tokenizer, pre.config
        self._check_pair()

    def under(self, settings: Checkpoints) -> "Prompter":
        """The same pair with another layer or template."""
        other = copy(self)
        other._settings = settings
        other._check_pair()
        return other

    def _check_pair(self) -> None:
        names = f"{self._settings.pre.model} and {self._settings.post.model}"
        for key in ("hidden_size", "num_hidden_layers", "vocab_size"):
            pre, post = getattr(self._pre.config, key), getattr(self._post.config, key)
            if pre != post:
                raise Refusal(f"{names} differ in {key}: {pre} and {post}. Post must be a finetune of pre.")
        if others := sorted(set(getattr(self.config, "layer_types", None) or ()) - CACHED_BY_TOKEN):
            raise Refusal(
                f"{names} have {others[0]} blocks, whose running state mapdiff cannot batch and reuse. "
                "Capture their states yourself, and give them as a bundle."
            )
        blocks = self.config.num_hidden_layers
        if self._settings.layer >= blocks:
            raise Refusal(
                f"Layer {self._settings.layer} is out of range: the models have {blocks} blocks. "
                f"Set checkpoints.layer between 0 and {blocks - 1}."
            )
        pre, post = self.tokenizer.get_vocab(), self._post.tokenizer.get_vocab()
        if differing := sorted({token for token, _ in pre.items() ^ post.items()}):
            raise Refusal(
                f"The tokenizers of {names} differ on {len(differing)} tokens, such as {differing[0]!r}, so "
                "the same ids would mean different text. Choose checkpoints that share a tokenizer."
            )
        if self._settings.template == "chat" and not self.tokenizer.chat_template:
            raise Refusal(f'{self._settings.pre.model} has no chat template. Set template = "plain".')

    def encode(self, messages: str) -> list[int]:
        """Token ids of `messages`, a JSON list of {role, content}, under the plan's template."""
        return self._encode(self.tokenizer, json.loads(messages))

    def _encode(self, tokenizer: Any, turns: list[dict[str, str]]) -> list[int]:
        if self._settings.template == "plain":
            lines = "".join(f"{turn['role'].capitalize()}: {turn['content']}\n" for turn in turns)
            ids = tokenizer(f"{lines}Assistant:", split_special_tokens=True)["input_ids"]
            return ids[:-1] if ids[-1] == tokenizer.eos_token_id else ids  # some tokenizers append it
        text = self.tokenizer.apply_chat_template(
            turns, tokenize=False, add_generation_prompt=True, chat_template=self._chat_template
        )
        return tokenizer(text, add_special_tokens=False)["input_ids"]  # the template writes its own BOS

    @cached_property
    def _chat_template(self) -> str:
        return chat_template(self.tokenizer)

    def check_prompts(self, messages: dict[str, str], max_tokens: int) -> list[int]:
        """Refuse prompts that either checkpoint cannot take. Returns each one's length in tokens."""
        from jinja2 import TemplateError

        windows = (getattr(d.config, "max_position_embeddings", None) for d in (self._pre, self._post))
        window, lengths = min(filter(None, windows), default=None), []
        for name, text in messages.items():
            try:
                ids = self.encode(text)
            except TemplateError as error:
                raise Refusal(
                    f"The chat template rejects prompt {name!r}: {error}. Change its turns."
                ) from None
            if ids != self._encode(self._post.tokenizer, json.loads(text)):
                raise Refusal(
                    f"The two tokenizers split prompt {name!r} differently. "
                    "Choose checkpoints that share a tokenizer."
                )
            if window and len(ids) + max_tokens > window:
                raise Refusal(
                    f"Prompt {name!r} has {len(ids):,} tokens; with {max_tokens:,} answer tokens that "
                    f"exceeds the models' window of {window:,}. Shorten it, or lower generation.max_tokens."
                )
            if len(ids) < 2:
                raise Refusal(f"Prompt {name!r} has fewer than 2 tokens. Lengthen it.")
            lengths.append(len(ids))
        return lengths

    def stop_tokens(self, at_newline: bool) -> frozenset[int]:
        """Both checkpoints' stop tokens, so that a different stopping rule cannot pass for an effect."""
        ends = self._pre.end_tokens | self._post.end_tokens
        return ends | self._newline_tokens if at_newline else ends

    @cached_property
    def _newline_tokens(self) -> frozenset[int]:
        texts = self.tokenizer.batch_decode([[token] for token in range(len(self.tokenizer))])
        return frozenset(token for token, text in enumerate(texts) if "\n" in text)

    def own_turn(self, answer: list[int]) -> list[int]:
        """Without a chat template a model goes on to write the user's turn, so keep its first line of text."""
        if self._settings.template == "chat":
            return answer
        breaks = (at for at, token in enumerate(answer) if token in self._newline_tokens)
        return answer[: next((at for at in breaks if self.text(answer[:at])), None)]

    def text(self, tokens: list[int]) -> str:
        return self.tokenizer.decode(tokens).strip()
