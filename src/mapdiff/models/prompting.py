"""Tokenizing prompts so that both checkpoints take the same ids, and reading their answers."""

import json
from collections.abc import Sequence
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jinja2 import TemplateError

from mapdiff.errors import Refusal, SettingRefusal
from mapdiff.models import description, formats, thinking
from mapdiff.models.turn_end import TAG, TurnEnd
from mapdiff.plan.schema import Checkpoints, Generation

if TYPE_CHECKING:
    from mapdiff.models.survey import Words

SAMPLE = [{"role": "user", "content": "Hello"}]
BROKEN = "\ufffd"  # what a part of a character is decoded as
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
            raise SettingRefusal(
                f"Layer {settings.layer} is out of range: the models have {blocks} blocks.",
                f"Set checkpoints.layer between 0 and {blocks - 1}.",
                f"Give a --layer between 0 and {blocks - 1}.",
            )
        self._format = formats.choose(settings, self.pre, self.post)
        self.template = self._format.template
        self.format_name = self._format.name

    @property
    def notes(self) -> list[str]:
        return list(description.notes(self.pre, self.post, self.template))

    def encode(self, messages: str) -> list[int]:
        """Token ids of `messages`, a JSON list of {role, content}, in the format."""
        return self._format.ids(self._turns(messages))

    def encode_text(self, text: str) -> list[int]:
        """Token ids of text in no format."""
        return formats.text_ids(self.tokenizer, text)

    def shown(self, messages: str) -> str:
        """The exact text that the models read."""
        return self._format.tokenizer.decode(self.encode(messages), clean_up_tokenization_spaces=False)

    def _turns(self, messages: str) -> formats.Turns:
        turns = json.loads(messages)
        if not (system := self._settings.system):
            return turns
        if turns[0]["role"] == "system":
            of_row = turns.pop(0)["content"]
            system = system if of_row == system else f"{system}\n\n{of_row}"
        return [{"role": "system", "content": system}, *turns]

    def check_prompts(self, messages: dict[str, str], max_tokens: int) -> list[int]:
        """Refuse prompts that either checkpoint cannot take. Returns each one's length in tokens."""
        windows = (getattr(d.config, "max_position_embeddings", None) for d in (self.pre, self.post))
        window = min(filter(None, windows), default=None)
        edge = description.rescaled_above(self.config)
        self._check_turns(messages)
        lengths = []
        for name, text in messages.items():
            try:
                ids = self.encode(text)
            except TemplateError as error:
                raise SettingRefusal(
                    f"The chat template rejects prompt {name!r}: {error}. Change its turns,",
                    *formats.OTHER_FORMAT,
                ) from None
            if not self._split_alike([turn["content"] for turn in json.loads(text)]):
                raise Refusal(
                    f"The two tokenizers split prompt {name!r} differently. "
                    "Choose checkpoints that share a tokenizer."
                )
            if window and len(ids) + max_tokens > window:
                raise SettingRefusal(
                    f"Prompt {name!r} has {len(ids):,} tokens; with {max_tokens:,} answer tokens that "
                    f"exceeds the models' window of {window:,}.",
                    "Shorten it, or lower generation.max_tokens.",
                    "Shorten it, or lower --max-tokens.",
                )
            if edge and len(ids) - 1 <= edge < len(ids) + max_tokens:
                raise SettingRefusal(
                    f"Prompt {name!r} has {len(ids):,} tokens, so its answer may pass {edge:,}, where "
                    "LongRoPE changes every earlier token's state.",
                    "Change its length, or lower generation.max_tokens.",
                    "Change its length, or lower --max-tokens.",
                )
            if len(ids) < 2:
                raise Refusal(f"Prompt {name!r} has fewer than 2 tokens. Lengthen it.")
            lengths.append(len(ids))
        self._check_thinking()
        return lengths

    def _check_turns(self, messages: dict[str, str]) -> None:
        """Refuse a chat template that would silently keep a turn from the models."""
        if not isinstance(self._format, formats.Chat):
            return
        dropped_role = cache(self._format.dropped_role)
        for name, text in messages.items():
            with suppress(TemplateError):  # which is reported with the prompt's own text
                if role := dropped_role(tuple(turn["role"] for turn in self._turns(text))):
                    turn = "the system prompt" if role == "system" else f"a turn of the {role}"
                    raise SettingRefusal(
                        f"{self.format_name.capitalize()} leaves out {turn} of prompt {name!r}, so the "
                        "models would never read it. Put it into the user's last turn,",
                        *formats.OTHER_FORMAT,
                    )

    def check_embedded(self, prompts: Sequence[Sequence[int]], embeddings: int) -> None:
        """Refuse a format that needs a token which was added to post's tokenizer, and not to its weights."""
        if lacking := [token for prompt in prompts for token in prompt if token >= embeddings]:
            raise SettingRefusal(
                f"The format has the token {self._decode(lacking[:1])!r}, for which {self.post.name} has no "
                "embedding. Save it with the embeddings that it was trained with,",
                *formats.OTHER_FORMAT,
            )

    def _split_alike(self, texts: list[str]) -> bool:
        """The format's own marks are left out, since only one of the tokenizers need know them."""
        if self.pre.tokenizer is self.post.tokenizer or self.template == "raw":  # raw prompts hold theirs
            return True
        pre_ids = self.pre.tokenizer(texts, add_special_tokens=False)["input_ids"]
        post_ids = self.post.tokenizer(texts, add_special_tokens=False)["input_ids"]
        return pre_ids == post_ids

    @cached_property
    def usual_thinking(self) -> str | None:
        """The setting that the chat templates call for: "off" if there is a switch, else "skip" or none."""
        if self._sample(off=True) != self._sample(off=False):
            return "off"
        is_stated = isinstance(self._format, formats.Chat) and self._stated_marks
        return "skip" if is_stated or self._opened else None

    def _sample(self, *, off: bool) -> str:
        """A prompt in the format. A chat template that rejects it is reported by prompt."""
        if not isinstance(self._format, formats.Chat):
            return self.shown(json.dumps(SAMPLE))
        try:
            return self._format.text(SAMPLE, off=off)
        except TemplateError:
            return ""

    def _check_thinking(self) -> None:
        if self._settings.thinking is None and (self.usual_thinking == "off" or self._opened):
            raise Refusal(f"In {self.format_name}, a model thinks before it replies. {CHOOSE_THINKING}")
        if self._settings.thinking == "off" and self._opened:
            raise SettingRefusal(
                f"{self.format_name.capitalize()} cannot turn thinking off.",
                'Set thinking = "skip".',
                "Give another --template.",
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
        """The end tokens of both checkpoints and the format, so that stopping cannot pass for an effect.

        `at_newline` adds every token that holds a line break.
        """
        if not at_newline:
            return self._end_tokens
        return self._end_tokens | {token for token, text in enumerate(self.token_texts) if "\n" in text}

    @cached_property
    def _end_tokens(self) -> frozenset[int]:
        """With those of the format's marks that are a tag with a token of its own."""
        added = self._format.tokenizer.get_added_vocab()
        tags = {added[mark] for mark in self._format.marks() & added.keys() if TAG.fullmatch(mark)}
        return self.pre.end_tokens | self.post.end_tokens | tags

    def turn_end(self, generation: Generation, at_loops: bool = False) -> TurnEnd | None:
        """What ends an answer besides a stop token, if anything does."""
        stops = [text for token in self._end_tokens if (text := self._decode([token]).strip())]
        marks = [mark for mark in self._format.marks() if not any(stop in mark for stop in stops)]
        if not (marks or generation.stop_at_newline or generation.stop_at_sentence or at_loops):
            return None
        return TurnEnd(
            self._decode,
            marks,
            inline=self._format.inline,
            first_line=generation.stop_at_newline,
            sentence_at=generation.stop_at_sentence,
            at_loops=at_loops,
        )

    @cached_property
    def token_texts(self) -> list[str]:
        return self.widest_tokenizer.batch_decode([[token] for token in range(self._vocabulary_size)])

    @cached_property
    def words(self) -> "Words":
        from mapdiff.models.survey import Words

        return Words(self.token_texts, self.stop_tokens())

    @cached_property
    def widest_tokenizer(self) -> Any:
        return max(self.tokenizer, self.post.tokenizer, key=len)

    @cached_property
    def _vocabulary_size(self) -> int:
        return len(self.widest_tokenizer)

    def _decode(self, tokens: Sequence[int]) -> str:
        """A model's vocabulary may be padded with ids that its tokenizer lacks. They have no text."""
        return self.widest_tokenizer.decode([token for token in tokens if token < self._vocabulary_size])

    def text(self, tokens: list[int]) -> str:
        """The reply, without a last character of which only some bytes were written."""
        reply = tokens[self.reply_start(tokens) :]
        text = self._decode(reply)
        if text.endswith(BROKEN):
            # A tokenizer with byte fallback also loses the whole characters before it, unless the bytes go.
            texts = [text[:-1], *(self._decode(reply[:-count]) for count in (1, 2, 3))]
            text = max(texts, key=lambda option: (len(option.replace(BROKEN, "")), -len(option)))
        return text.strip()
