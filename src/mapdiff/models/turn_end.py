"""Where an answer ends when the model writes on past a line break."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

SPEAKERS = ("User", "Assistant", "System")
# A line that only leads in to the answer. It is judged by its words, since a base model always writes on.
LEAD_IN = re.compile(
    r"[:,][*_]*$"
    r"|\b(?:(?:we|you|i)(?:['’]ll| will)? (?:first )?(?:need|have) to|we can|let(?:['’]s| us| me))\b",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class TurnEnd:
    texts: Sequence[str]  # of every token
    plain: bool  # whether the model may go on to write another speaker's turn
    first_line: bool  # whether the answer is one line, unless that line only leads in to it

    def stops(self, answer: Sequence[int], token: int) -> bool:
        """Whether `token` shows that its line is no part of the answer."""
        start = self._line_start(answer)
        line = self._text([*answer[start:], token]) if start else ""
        if not line:
            return False
        if self.plain and line.rstrip(":") in SPEAKERS:
            return True
        first = self._text(answer[:start]).partition("\n")[0].rstrip() if self.first_line else ""
        return bool(first) and not LEAD_IN.search(first)

    def kept(self, tokens: Sequence[int], most: int) -> tuple[int, bool]:
        """How many of the generated `tokens` are the answer, and whether the limit of `most` cut it off."""
        ended = bool(tokens) and self.stops(tokens[:-1], tokens[-1])
        length = self._line_start(tokens[:-1]) if ended else len(tokens)
        while length and self._token_text(tokens[length - 1]).isspace():
            length -= 1
        return length, not ended and len(tokens) == most

    def _line_start(self, tokens: Sequence[int]) -> int:
        """The position after the last token that ends a line, or 0."""
        for at in range(len(tokens), 0, -1):
            if self._token_text(tokens[at - 1]).rstrip(" \t").endswith("\n"):
                return at
        return 0

    def _text(self, tokens: Sequence[int]) -> str:
        return "".join(map(self._token_text, tokens)).strip()

    def _token_text(self, token: int) -> str:
        """A model's vocabulary may be padded with ids that its tokenizer lacks."""
        return self.texts[token] if token < len(self.texts) else ""
