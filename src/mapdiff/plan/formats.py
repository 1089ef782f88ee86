"""The formats that a prompt can be given in: by name, or as the user's own text with fields."""

import re
from typing import NamedTuple

from mapdiff.errors import Refusal

CHATS = ("chat", "pre_chat")
NAMED = (*CHATS, "plain", "raw")
PROMPT = "{prompt}"
SYSTEM = "{system}"
# Other braces are text, as in JSON or LaTeX.
FIELD = re.compile(r"(?<!\{)\{(?!system\})([^\W\d][\w -]*)\}")
# A format that was copied from a training script ends with the reply, and perhaps with a mark after it.
REPLY = re.compile(
    r" *\{(?:answer|output|response|completion|reply)\}\s*(<[^<>]+>|#+ ?End\w*|\{eos\w*\})?\s*\Z",
    re.IGNORECASE,
)


class OwnFormat(NamedTuple):
    """`body` runs from the first field to the last. With a row's cells filled in, it is the user's turn."""

    opening: str
    body: str
    cue: str  # after which the model answers
    closing: str  # that followed the reply in training, if the format shows it

    @property
    def fields(self) -> list[str]:
        return FIELD.findall(self.body)

    @property
    def for_filled_prompts(self) -> str:
        """The same format, for prompts that have the other columns in them already."""
        return self.opening + PROMPT + self.cue + (f"{{reply}}{self.closing}" if self.closing else "")


def own_format(template: str) -> OwnFormat:
    """Raises `ValueError` if the text is no format."""
    text = PROMPT if template == "raw" else template
    closing = ""
    if (reply := REPLY.search(text)) and FIELD.search(text[: reply.start()]):
        text = text[: reply.start()]
        closing = reply[1] if reply[1] and not FIELD.fullmatch(reply[1]) else ""
    if not (fields := list(FIELD.finditer(text))):
        raise ValueError(
            f"{template!r} is no format. Give {', '.join(NAMED)}, or a text that holds {PROMPT}, in single "
            "braces, or the names of other columns"
        )
    start = fields[0].start()
    end = fields[-1].end()
    if SYSTEM in text[start:]:
        raise ValueError(f"{SYSTEM} comes after the prompt in {template!r}. Put it before the other fields")
    return OwnFormat(text[:start], text[start:end], text[end:], closing)


def checked(template: str) -> str:
    if template not in NAMED:
        own_format(template)
    return template


def from_option(typed: str | None) -> str | None:
    """The value of `--template`. A shell passes a typed `\\n` on as two characters."""
    if typed is None:
        return None
    try:
        return checked(typed if "\n" in typed else typed.replace("\\n", "\n"))
    except ValueError as problem:
        raise Refusal(f"--template: {problem}.") from None


def as_released(template: str) -> str:
    """Today's name for a format that release 0.1.0 or 0.2.0 stored, whose "chat" was always pre's."""
    return "pre_chat" if template == "chat" else template
