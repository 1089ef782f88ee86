"""Where an answer ends when the model writes on past a line break."""

from collections.abc import Sequence
from dataclasses import dataclass

SPEAKERS = ("User", "Assistant", "System")


@dataclass(frozen=True)
class TurnEnd:
    """Sets of token ids. The first token of a new line tells whether the model has finished its answer."""

    blanks: frozenset[int]  # whitespace alone
    breaks: frozenset[int]  # with a line break, and nothing but whitespace after it
    speakers: frozenset[int]  # that open another turn of the plain format
    first_line: bool  # whether a second line is cut off

    @classmethod
    def of(cls, texts: Sequence[str], *, plain: bool, first_line: bool) -> "TurnEnd":
        """`texts` is the text of every token."""
        return cls(
            frozenset(token for token, text in enumerate(texts) if text.isspace()),
            frozenset(token for token, text in enumerate(texts) if "\n" in text[len(text.rstrip()) :]),
            frozenset(token for token, text in enumerate(texts) if plain and text.strip(" :") in SPEAKERS),
            first_line,
        )

    def stops(self, answer: Sequence[int], token: int) -> bool:
        """Whether `token` opens a line that is no part of the answer."""
        end = self._end(answer)
        if token in self.blanks or self.breaks.isdisjoint(answer[max(end - 1, 0) :]):
            return False
        return token in self.speakers or (self.first_line and end > 0)

    def kept(self, tokens: Sequence[int], most: int) -> tuple[int, bool]:
        """How many of the generated `tokens` are the answer, and whether the model had more to say."""
        if tokens and self.stops(tokens[:-1], tokens[-1]):
            return self._end(tokens[:-1]), tokens[-1] not in self.speakers
        return self._end(tokens), len(tokens) == most

    def _end(self, tokens: Sequence[int]) -> int:
        return next((at for at in range(len(tokens), 0, -1) if tokens[at - 1] not in self.blanks), 0)
