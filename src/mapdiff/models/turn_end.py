"""Where an answer ends when the model writes on past its turn, without an end token."""

import re
from collections.abc import Callable, Iterable, Sequence
from functools import cache

from mapdiff.models.pooling import repeats

SHORTEST_LOOP = 48  # tokens
# A line that only leads in to the answer. It is judged by its words, since a base model always writes on.
LEAD_IN = re.compile(
    r"[:,][*_]*$"
    r"|\b(?:(?:we|you|i)(?:['’]ll| will)? (?:first )?(?:need|have) to|we can|let(?:['’]s| us| me))\b",
    re.IGNORECASE,
)
SENTENCE_END = re.compile(r"(?<!\b[A-Za-z])(?<!\b(?:Mr|Ms|Dr|St|vs))(?<!\bMrs)[.!?][\"”’')*]*$")
TAG = re.compile(r"<[^<>\s]+>|\[[/A-Z_]{2,}\]")  # such as <|im_end|> or [INST]


class TurnEnd:
    def __init__(
        self,
        decode: Callable[[Sequence[int]], str],
        marks: Iterable[str],
        *,
        inline: bool = False,
        first_line: bool = False,
        sentence_at: int | None = None,
        at_loops: bool = False,
    ) -> None:
        """`marks` are the format's own texts that close a turn or open another. They count at the start of a
        line, and a tag anywhere, as does a speaker's label if the format is `inline`, on one line.

        With `first_line` the answer is one line, unless that line only leads in to it. With `sentence_at`,
        it ends with the first sentence or line that reaches so many tokens. With `at_loops`, one that mostly
        repeats itself is cut off early.
        """
        marks = sorted(marks)
        self._decode = decode
        self._token_text = cache(lambda token: decode([token]))
        self._mark = re.compile("|".join(_pattern(mark, inline) for mark in marks) or "(?!)")
        # At worst a token is a byte. A few more show what comes before and after the mark.
        self._reach = max((len(mark.encode()) + 4 for mark in marks), default=0)
        self._first_line = first_line
        self._sentence_at = sentence_at
        self._at_loops = at_loops

    def stops(self, answer: Sequence[int], token: int) -> bool:
        """Whether `token` shows that the answer has ended before it."""
        tokens = [*answer, token]
        return (
            self._has_mark(tokens)
            or self._opens_second_line(answer, token)
            or self._follows_last_sentence(answer, token)
            or self._loops(tokens)
        )

    def kept(self, tokens: Sequence[int], most: int) -> tuple[int, bool]:
        """How many of the generated `tokens` are the answer, and whether a loop or `most` cut it off."""
        length = len(tokens)
        # An end token or the limit can come straight after a mark, and so ends its last word.
        if mark := self._mark.search(self._decode(tokens) + "\n"):
            before = mark.string[: mark.start()].rstrip()
            length = next(end for end in range(length + 1) if self._decode(tokens[:end]).startswith(before))
        if tokens and self._opens_second_line(tokens[:-1], tokens[-1]):
            length = min(length, self._line_start(tokens[:-1]))
        if tokens and self._follows_last_sentence(tokens[:-1], tokens[-1]):
            length = min(length, len(tokens) - 1)
        ended = length < len(tokens) or mark is not None
        while self._first_line and length and self._token_text(tokens[length - 1]).isspace():
            length -= 1
        return length, not ended and (len(tokens) == most or self._loops(tokens))

    def _loops(self, tokens: Sequence[int]) -> bool:
        return self._at_loops and len(tokens) >= SHORTEST_LOOP and repeats(tokens)

    def _has_mark(self, tokens: Sequence[int]) -> bool:
        """The last tokens are searched first, which is quick, but may begin in the middle of a word."""
        if not (self._reach and self._mark.search(self._decode(tokens[-self._reach :]))):
            return False
        return bool(self._mark.search(self._decode(tokens)))

    def _opens_second_line(self, answer: Sequence[int], token: int) -> bool:
        start = self._line_start(answer) if self._first_line else 0
        if not (start and self._decode([*answer[start:], token]).strip()):
            return False
        first = self._decode(answer[:start]).strip().partition("\n")[0].rstrip()
        return bool(first) and not LEAD_IN.search(first)

    def _follows_last_sentence(self, answer: Sequence[int], token: int) -> bool:
        """A full stop ends a sentence only before a space, unlike that of "3.5"."""
        if self._sentence_at is None or len(answer) < self._sentence_at:
            return False
        following = self._token_text(token)
        if following.startswith("\n") or self._token_text(answer[-1]).endswith("\n"):
            return True
        # A tokenizer may drop the space at the start of what it decodes.
        text = self._decode(answer[-4:])
        return (
            bool(SENTENCE_END.search(text)) and self._decode([*answer[-4:], token])[len(text) :][:1].isspace()
        )

    def _line_start(self, tokens: Sequence[int]) -> int:
        """The position after the last token that ends a line, or 0."""
        for at in range(len(tokens), 0, -1):
            if self._token_text(tokens[at - 1]).rstrip(" \t").endswith("\n"):
                return at
        return 0


def _pattern(mark: str, inline: bool) -> str:
    if TAG.match(mark):
        before = ""
    elif inline and mark.endswith(":"):
        before = r"\s"
    else:
        before = r"\n[ \t]*"
    after = r"(?=\W)" if mark[-1].isalnum() else ""
    return before + re.escape(mark) + after
