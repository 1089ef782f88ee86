"""Writing a chat out as the text that the models read, and the marks with which that text ends a turn."""

import re
from dataclasses import dataclass
from typing import Any

from jinja2 import TemplateError

from mapdiff.errors import SettingRefusal
from mapdiff.models import thinking
from mapdiff.models.description import Description
from mapdiff.models.turn_end import TAG
from mapdiff.plan.formats import CHATS, SYSTEM, OwnFormat, own_format
from mapdiff.plan.schema import Checkpoints
from mapdiff.runtime.pretrained import with_fixed_date

Turns = list[dict[str, str]]
OTHER_FORMAT = ("or set another checkpoints.template.", "or give another --template.")


def text_ids(tokenizer: Any, text: str, **options: Any) -> list[int]:
    """After what the tokenizer puts first, such as BOS, unless the text has it. No end token is appended."""
    marked = tokenizer("a")["input_ids"]
    leading = marked[: marked.index(tokenizer("a", add_special_tokens=False)["input_ids"][0])]
    ids = tokenizer(text, add_special_tokens=False, **options)["input_ids"]
    return ids if ids[: len(leading)] == leading else leading + ids


@dataclass(frozen=True)
class Plain:
    tokenizer: Any
    template = "plain"
    name = "plain “User:” and “Assistant:” lines"
    inline = False

    def ids(self, turns: Turns) -> list[int]:
        lines = "".join(f"{turn['role'].capitalize()}: {turn['content']}\n" for turn in turns)
        return text_ids(self.tokenizer, f"{lines}Assistant:", split_special_tokens=True)

    def marks(self) -> set[str]:
        return {"User:", "Assistant:", "System:"}


@dataclass(frozen=True)
class Own:
    """The user's own text around each of their turns. "raw" has none."""

    tokenizer: Any
    template: str
    parts: OwnFormat

    @property
    def name(self) -> str:
        return "raw text" if self.template == "raw" else "your own format"

    @property
    def inline(self) -> bool:
        return "\n" not in self.parts.opening + self.parts.cue

    def ids(self, turns: Turns) -> list[int]:
        opening, _, cue, closing = self.parts
        system = turns[0]["content"] if turns[0]["role"] == "system" else ""
        text = f"{system}\n\n" if system and SYSTEM not in opening else ""
        for turn in turns:
            if turn["role"] == "user":
                text += opening.replace(SYSTEM, system) + turn["content"] + cue
                system = ""
            elif turn["role"] == "assistant":
                gap = "" if text[-1:].isspace() else " "
                text += f"{gap}{turn['content']}{closing}\n"
        return text_ids(self.tokenizer, text)

    def marks(self) -> set[str]:
        """Whatever closes the user's turn with a tag, such as <|im_end|>, closes the reply with it too."""
        opening, _, cue, closing = self.parts
        return {
            *_lines(opening.replace(SYSTEM, "\n")),
            *_lines(cue)[-1:],
            *_first_tag(cue),
            *_lines(closing),
        }


@dataclass(frozen=True)
class Chat:
    """A checkpoint's chat template, with the tokenizer that knows its marks."""

    tokenizer: Any
    template: str
    name: str
    jinja: str
    thinking_off: bool
    inline = False

    def ids(self, turns: Turns) -> list[int]:
        text = self.text(turns, off=self.thinking_off)
        return self.tokenizer(text, add_special_tokens=False)["input_ids"]  # the template writes its own BOS

    def text(self, turns: Turns, *, off: bool = False, cued: bool = True) -> str:
        options = {"chat_template": self.jinja} | (thinking.OFF if off else {})
        return self.tokenizer.apply_chat_template(
            turns, tokenize=False, add_generation_prompt=cued, **options
        )

    def marks(self) -> set[str]:
        """What follows a last reply, and what lies between a reply and the user's next turn.

        A tag after an earlier reply is no mark alone: gpt-oss closes its reasoning with the same one.
        """
        turns = _numbered(("user", "assistant", "user"))
        reply = turns[1]["content"]
        try:
            after = self.text(turns[:2], cued=False).partition(reply)[2]
            between = self.text(turns).partition(reply)[2].partition(turns[2]["content"])[0]
        except TemplateError:
            return set()
        return {*(_first_tag(after) or _first_tag(between)), *_lines(between)}

    def dropped_role(self, roles: tuple[str, ...]) -> str | None:
        """The first of a chat's roles whose turn the template leaves out without an error."""
        turns = _numbered(roles)
        text = self.text(turns)
        return next((turn["role"] for turn in turns if turn["content"] not in text), None)


Format = Plain | Own | Chat


def choose(settings: Checkpoints, pre: Description, post: Description) -> Format:
    """The format that was asked for, or else the one that post is used in."""
    template = settings.template or ("chat" if post.template or pre.template else "plain")
    if template == "plain":
        return Plain(pre.tokenizer)
    if template not in CHATS:
        return Own(post.tokenizer, template, own_format(template))
    owner = post if template == "chat" and post.template else pre
    if not owner.template:
        either = f"Neither {pre.name} nor {post.name} has a" if template == "chat" else f"{pre.name} has no"
        raise SettingRefusal(
            f"{either} chat template.",
            'Set template = "plain", or the format that post was trained in.',
            "Give --template plain, or the format that post was trained in.",
        )
    name = f"{'post' if owner is post else 'pre'}’s chat template"
    return Chat(owner.tokenizer, template, name, with_fixed_date(owner.template), settings.thinking == "off")


def _numbered(roles: tuple[str, ...]) -> Turns:
    """Turns whose texts can be found again in a template's output."""
    return [{"role": role, "content": f"TURN{number}X"} for number, role in enumerate(roles)]


def _lines(text: str) -> list[str]:
    """Those that have a word. A lone quotation mark or rule also occurs within answers."""
    return [line.strip() for line in text.splitlines() if re.search(r"\w", line)]


def _first_tag(text: str) -> list[str]:
    tag = TAG.match(text.lstrip())
    return [tag[0]] if tag else []
