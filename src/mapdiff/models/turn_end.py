"""Where an answer ends when the model writes on past a line break."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

SPEAKERS = ("User", "Assistant", "System")
# That the model writes on is no sign: a base model never ends its turn, even after "Paris."
LEAD_IN = re.compile(
    r"[:,][*_]*$"
    r"|\b(?:(?:we|you|i)(?:['’]ll| will)? (?:first )?(?:need|have) to|we can|let(?:['’]s| us| me))\b",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class TurnEnd:
    texts: Sequence[str]  # of every token
    plain: bool  # whether the model may go on to write another speaker's turn
    first_line: bool  # whether that ends the answer, unless it only leads in to it

    def stops(self, answer: Sequence[int], token: int) -> bool:
        """Whether `token` shows that its line is no part of the answer."""
        if not (start := self._line_start(answer)) or not (line := self._text([*answer[start:], token])):
            return False
        if self.plain and line.rstrip(":") in SPEAKERS:
            return True
        first = self._text(answer[:start]).partition("\n")[0].rstrip() if self.first_line else ""
        return bool(first) and not LEAD_IN.search(first)

    def kept(self, tokens: Sequence[int], most: int) -> tuple[int, bool]:
        """How many of the generated `tokens` are the answer, and whether the limit of `most` cut it off."""
        ended = bool(tokens) and self.stops(tokens[:-1], tokens[-1])
        own = tokens[: self._line_start(tokens[:-1])] if ended else tokens
        end = next((at for at in range(len(own), 0, -1) if not self.texts[own[at - 1]].isspace()), 0)
        return end, not ended and len(tokens) == most

    def _line_start(self, tokens: Sequence[int]) -> int:
        """The position after the last token that ends a line, or 0."""
        ends = (
            at for at in range(len(tokens), 0, -1) if self.texts[tokens[at - 1]].rstrip(" \t").endswith("\n")
        )
        return next(ends, 0)

    def _text(self, tokens: Sequence[int]) -> str:
        return "".join(self.texts[token] for token in tokens).strip()
