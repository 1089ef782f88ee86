"""An exploration's measures, for a study's Python scorer. Sealed scorers import these names."""

from mapdiff.explore import behaviors
from mapdiff.judges.interface import Exchange
from mapdiff.stats.phrases import phrases_in


def has_phrase(phrase: str, prompt: str, answer: str) -> float:
    return float(phrase in phrases_in(answer, prompt))


def by_word_rules(behavior: str, prompt: str, answer: str, claim: str | None, truth: str | None) -> float:
    return behaviors.score(behavior, Exchange(prompt, answer, claim=claim, truth=truth))
