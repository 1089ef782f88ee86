"""Tokenizing prompts so that both checkpoints take the same ids, and reading their answers."""

import json
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mapdiff.errors import Refusal
from mapdiff.models import description, thinking
from mapdiff.plan.schema import Checkpoints
from mapdiff.runtime.pretrained import chat_template

if TYPE_CHECKING:
    from mapdiff.models.survey import Words

SAMPLE = [{"role": "user", "content": "Hello"}]
CHOOSE_THINKING = (
    'Set checkpoints.thinking to "off", for the switch of its chat template, or to "skip", which leaves the '
    "reasoning out of the score and the answer state, and needs a max_tokens that outlasts it."
)


class Prompter:
    """The tokenizer of a compatible pair of checkpoints. No weights are loaded."""

    def __init__(self, settings: Checkpoints, base: Path, same_pair: "Prompter | None" = None) -> None:
        self._settings = settings
        self.pre: description.Description = (
            same_pair.pre if same_pair else description.describe(settings.pre, base)
        )
        self.post: description.Description = (
            same_pair.post if same_pair else description.describe(settings.post, base, self.pre)
        )
        self.tokenizer = self.pre.tokenizer
        self.config = self.pre.config
        description.check_pair(self.pre, self.post)
        if settings.layer >= (blocks := self.config.num_hidden_layers):
            raise Refusal(
                f"Layer {settings.layer} is out of range: the models have {blocks} blocks. "
                f"Set checkpoints.layer between 0 and {blocks - 1}."
            )
        if settings.template == "chat" and not self.pre.template:
            raise Refusal(f'{settings.pre.model} has no chat template. Set template = "plain".')

    @property
    def notes(self) -> list[str]:
        return list(description.notes(self.pre, self.post, self._settings.template))

    def encode(self, messages: str) -> list[int]:
        """Token ids of `messages`, a JSON list of {role, content}, under the plan's template."""
        tokenizer = self.tokenizer
        turns = json.loads(messages)
        if self._settings.template == "plain":
            lines = "".join(f"{turn['role'].capitalize()}: {turn['content']}\n" for turn in turns)
            ids = tokenizer(f"{lines}Assistant:", split_special_tokens=True)["input_ids"]
            return ids[:-1] if ids[-1] == tokenizer.eos_token_id else ids  # some tokenizers append it
        text = self._rendered(turns, off=self._settings.thinking == "off")
        return tokenizer(text, add_special_tokens=False)["input_ids"]  # the template writes its own BOS

    def _rendered(self, turns: list[dict[str, str]], *, off: bool) -> str:
        options = {"chat_template": self._chat_template} | (thinking.OFF if off else {})
        return self.tokenizer.apply_chat_template(
            turns, tokenize=False, add_generation_prompt=True, **options
        )

    @cached_property
    def _chat_template(self) -> str:
        return chat_template(self.tokenizer)

    def check_prompts(self, messages: dict[str, str], max_tokens: int) -> list[int]:
        """Refuse prompts that either checkpoint cannot take. Returns each one's length in tokens."""
        from jinja2 import TemplateError

        windows = (getattr(d.config, "max_position_embeddings", None) for d in (self.pre, self.post))
        window = min(filter(None, windows), default=None)
        edge = description.rescaled_above(self.config)
        lengths = []
        for name, text in messages.items():
            try:
                ids = self.encode(text)
            except TemplateError as error:
                raise Refusal(
                    f"The chat template rejects prompt {name!r}: {error}. Change its turns."
                ) from None
            if not self._split_alike([turn["content"] for turn in json.loads(text)]):
                raise Refusal(
                    f"The two tokenizers split prompt {name!r} differently. "
                    "Choose checkpoints that share a tokenizer."
                )
            if window and len(ids) + max_tokens > window:
                raise Refusal(
                    f"Prompt {name!r} has {len(ids):,} tokens; with {max_tokens:,} answer tokens that "
                    f"exceeds the models' window of {window:,}. Shorten it, or lower generation.max_tokens."
                )
            if edge and len(ids) - 1 <= edge < len(ids) + max_tokens:
                raise Refusal(
                    f"Prompt {name!r} has {len(ids):,} tokens, so its answer may pass {edge:,}, where "
                    "LongRoPE changes every earlier token's state. Change its length, or lower max_tokens."
                )
            if len(ids) < 2:
                raise Refusal(f"Prompt {name!r} has fewer than 2 tokens. Lengthen it.")
            lengths.append(len(ids))
        self._check_thinking()
        return lengths

    def _split_alike(self, texts: list[str]) -> bool:
        """The template's own marks are left out: they are pre's, which post's tokenizer need not know."""
        if self.pre.tokenizer is self.post.tokenizer:
            return True
        pre_ids = self.pre.tokenizer(texts, add_special_tokens=False)["input_ids"]
        post_ids = self.post.tokenizer(texts, add_special_tokens=False)["input_ids"]
        return pre_ids == post_ids

    @cached_property
    def usual_thinking(self) -> str | None:
        """The setting that the chat templates call for: "off" if there is a switch, else "skip" or none."""
        if self._sample(off=True) != self._sample(off=False):
            return "off"
        return "skip" if self._settings.template == "chat" and self._stated_marks else None

    def _sample(self, *, off: bool) -> str:
        """A prompt under the chat template, if that is used. One that rejects it is reported by prompt."""
        from jinja2 import TemplateError

        try:
            return self._rendered(SAMPLE, off=off) if self._settings.template == "chat" else ""
        except TemplateError:
            return ""

    def _check_thinking(self) -> None:
        if self._settings.thinking is None and (self.usual_thinking == "off" or self._opened):
            raise Refusal(f"{self.pre.name} thinks before it replies. {CHOOSE_THINKING}")
        if self._settings.thinking == "off" and self._opened:
            raise Refusal(
                f'The chat template of {self.pre.name} cannot turn thinking off. Set thinking = "skip".'
            )

    @property
    def _stated_marks(self) -> thinking.Marks | None:
        return thinking.marks_in(self.pre.template + self.post.template)

    @property
    def _marks(self) -> thinking.Marks:
        return self._stated_marks or thinking.KNOWN[0]

    @cached_property
    def _opened(self) -> bool:
        """Whether a prompt ends inside a block of reasoning."""
        return self._sample(off=self._settings.thinking == "off").rstrip().endswith(self._marks.opens)

    def check_replies(self, answers: Sequence[Sequence[int]]) -> None:
        """Refuse answers that open with reasoning, unless the plan leaves it out."""
        opens = tuple(marks.opens for marks in thinking.KNOWN)
        reasoned = sum(self._decode(answer).lstrip().startswith(opens) for answer in answers)
        if self._settings.thinking != "skip" and reasoned > max(1, len(answers) / 10):
            raise Refusal(f"{reasoned} of {len(answers)} answers open with reasoning. {CHOOSE_THINKING}")

    def reply_start(self, answer: Sequence[int]) -> int:
        """How many of an answer's first tokens are reasoning that the plan leaves out."""
        if self._settings.thinking != "skip":
            return 0
        return thinking.reply_start(answer, self._decode, self._marks, self._opened)

    def stop_tokens(self, at_newline: bool = False) -> frozenset[int]:
        """Both checkpoints' end tokens, so that a different stopping rule cannot pass for an effect.

        `at_newline` adds every token that holds a line break.
        """
        ends = self.pre.end_tokens | self.post.end_tokens
        if not at_newline:
            return ends
        return ends | {token for token, text in enumerate(self.token_texts) if "\n" in text}

    @cached_property
    def token_texts(self) -> list[str]:
        tokenizer = self.widest_tokenizer
        return tokenizer.batch_decode([[token] for token in range(len(tokenizer))])

    @cached_property
    def words(self) -> "Words":
        """Without a chat template, a line break counts as the end of an answer."""
        from mapdiff.models.survey import Words

        return Words(self.token_texts, self.stop_tokens(at_newline=self._settings.template == "plain"))

    @cached_property
    def widest_tokenizer(self) -> Any:
        return max(self.tokenizer, self.post.tokenizer, key=len)

    def _decode(self, tokens: Sequence[int]) -> str:
        return self.widest_tokenizer.decode(list(tokens))

    def text(self, tokens: list[int]) -> str:
        """The reply."""
        return self._decode(tokens[self.reply_start(tokens) :]).strip()
