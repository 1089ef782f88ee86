"""What studies and explorations measure in an answer's text: its opening, its phrases and its length."""

import re

from mapdiff.stats import ngrams

EMPTY = "<empty>"
COPY = "<copy>"
# Alone, these come and go with any rewording.
FUNCTION_WORDS = {*"a an and are as at be by can for i in is it of on or that the to with you your".split()}  # noqa: SIM905
LENGTH = "length: "
LENGTHS = (1, 3, 6, 12, 25, 50, 100, 200, 400)  # in words

_SYMBOL = re.compile(r"[^\w\s.,'’?!-]")


def phrases_of(answer: str, prompt: str) -> set[str]:
    """An answer's symbols and the n-grams that its prompt lacks; or `EMPTY` or `COPY` alone."""
    said = answer.casefold().strip()
    asked = prompt.casefold().strip()
    if not said:
        return {EMPTY}
    if said.startswith(asked) or (len(said.split()) > 3 and said in asked):
        return {COPY}
    symbols = {*_SYMBOL.findall(said), *(f"{ngrams.START} {first}" for first in _SYMBOL.findall(said[0]))}
    varied = {phrase for phrase in ngrams.ngrams(said) if len(set(words := phrase.split())) == len(words)}
    return (varied | symbols) - ngrams.ngrams(asked) - FUNCTION_WORDS - {ngrams.START}


def length_terms(answer: str) -> set[str]:
    """On which side of each of `LENGTHS` the answer lies."""
    words = len(answer.split())
    return {f"{LENGTH}{'at most' if words <= limit else 'over'} {_words(limit)}" for limit in LENGTHS}


def shown(term: str) -> str:
    """A phrase, a length or a prompt's label, as a reader sees it."""
    return {EMPTY: "empty", COPY: "a copy of the prompt"}.get(term) or ngrams.shown(term)


def _words(count: int) -> str:
    return "1 word" if count == 1 else f"{count} words"
