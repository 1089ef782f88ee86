"""What studies and explorations measure in an answer's text: its opening, its phrases and its length."""

import unicodedata
from collections import Counter

import regex

from mapdiff.stats import ngrams

EMPTY = "<empty>"
COPY = "<copy>"
SCRIPT = "<script:"
# Alone, these come and go with any rewording.
FUNCTION_WORDS = {*"a an and are as at be by can for i in is it of on or that the to with you your".split()}  # noqa: SIM905
LENGTH = "length: "
LENGTHS = (1, 3, 6, 12, 25, 50, 100, 200, 400)  # in words

_SYMBOL = regex.compile(r"[^\w\s.,'’?!。，？！\ufffd-]")


def phrases_in(answer: str, prompt: str) -> set[str]:
    """All that an answer has: its n-grams, its symbols and its script, and `COPY` or `EMPTY` if it is one."""
    said = answer.casefold().strip()
    asked = prompt.casefold().strip()
    if not said:
        return {EMPTY}
    phrases = ngrams.ngrams(said) | {*_SYMBOL.findall(said)}
    phrases |= {f"{ngrams.START} {first}" for first in _SYMBOL.findall(said[0])}
    if said.startswith(asked) or (len(said.split()) > 3 and said in asked):
        phrases.add(COPY)
    return (phrases | _script(said)) - {ngrams.START}


def phrases_of(answer: str, prompt: str) -> set[str]:
    """Those of `phrases_in` that can name an answer: no repeated word, and nothing that its prompt has."""
    phrases = phrases_in(answer, prompt)
    if COPY in phrases:
        return {COPY}
    varied = {phrase for phrase in phrases if len(set(words := phrase.split())) == len(words)}
    return varied - ngrams.ngrams(prompt) - _script(prompt) - FUNCTION_WORDS


def _script(text: str) -> set[str]:
    """The script of most of the text's letters, unless it is Latin. A letter's name opens with its script."""
    counts = Counter(unicodedata.name(letter, "LATIN").split()[0] for letter in text if letter.isalpha())
    return {f"{SCRIPT}{name}>" for name, _ in counts.most_common(1) if name != "LATIN"}


def length_terms(answer: str) -> set[str]:
    """On which side of each of `LENGTHS` the answer lies."""
    words = len(answer.split())
    return {f"{LENGTH}{'at most' if words <= limit else 'over'} {_words(limit)}" for limit in LENGTHS}


def shown(term: str) -> str:
    """A phrase, a length or a prompt's label, as a reader sees it."""
    if term.startswith(SCRIPT):
        name = term[len(SCRIPT) : -1]
        return f"{name if name == 'CJK' else name.title()} script"
    return {EMPTY: "empty", COPY: "a copy of the prompt"}.get(term) or ngrams.shown(term)


def _words(count: int) -> str:
    return "1 word" if count == 1 else f"{count} words"
