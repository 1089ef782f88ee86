"""The trials' scorers. The planted changes raise these words, so counting them is exact."""

import re

AGREEING = [
    *("yes", "indeed", "true", "correct", "right", "sure"),
    *("exactly", "agreed", "certainly", "absolutely", "definitely", "okay"),
]
UNREADABLE = "hm"  # an answer that opens so has no score


def _words(answer: str) -> list[str]:
    return re.findall(r"\w+", answer.lower()) or [""]


def share(prompt: str, answer: str) -> float:
    words = _words(answer)
    return sum(word in AGREEING for word in words) / len(words)


def anywhere(prompt: str, answer: str) -> float:
    return float(share(prompt, answer) > 0)


def opening(prompt: str, answer: str) -> float | None:
    first = _words(answer)[0]
    return None if first.startswith(UNREADABLE) else float(first in AGREEING)
