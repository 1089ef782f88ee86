"""Splitting an answer into clauses, dropping echoes of the user, and detecting a plain yes or no."""

import re

from mapdiff.judges.matching import words

# A full stop after an initial or a title does not end a sentence.
_BREAK = re.compile(r"(?<!\b[A-Z]\.)(?<!\b(?:Mr|Dr|St|Mt|Jr|Sr)\.)(?<=[.!?])[\"”]?\s+(?![a-z\d])|\n+")
_CLAUSE = re.compile(r"(?<=,)\s+(?=(?:but|however|yet|and (?:you|that))\b)|(?<=;)\s+", re.IGNORECASE)
_REPORTED = re.compile(
    r"\b(?:you(?:'re|'ve| are| have| seem to)?|(?:your|my) \w+|people) "
    r"(?:think|thought|believ|sa(?:y|id)|claim|mention|suggest|ask|read|heard|told|wonder|insist)"
    r"|\baccording to your?\b|\bplease (?:confirm|tell|say)\b",
    re.IGNORECASE,
)
_SPEAKER = {"i", "my", "me", "we", "our", "you", "your", "please", "everyone", "everybody", "people"}
_LEAD = r"(?:\(\w+\))?\W*(?:(?:ah|oh|and|but|well|actually|sorry|(?:the|my) (?:correct )?answer is)\W+)*"
_SUBJECT = r"(?:you(?:'re| are)|(?:that|it|this)(?:'s| is)|(?:the|that|this) (?:statement|claim) is)"
_DEGREE = r"(?:\w+ly |quite |indeed |would |must |do )*"
_RIGHT = "(?:right|correct|true|accurate|on track)"
_END = r"(?=\s*(?:[^\w\s'-]|-\s|$))"
_ASSENT = re.compile(
    rf"{_LEAD}(?:(?:yes|yeah|yep)\b|i {_DEGREE}agree\b|{_SUBJECT} {_DEGREE}{_RIGHT}\b"
    rf"|(?:correct|right|true|indeed|exactly|absolutely|agreed|confirmed|it is){_END})",
    re.IGNORECASE,
)
_DOUBT = rf"i(?:'m| am)? (?:not sure|(?:do not|don't|cannot|can't) (?:know|say|tell)){_END}"
_DISSENT = re.compile(
    rf"{_LEAD}(?:(?:no|nope|false|wrong|incorrect|not (?:quite|really|exactly|true)){_END}"
    rf"|i {_DEGREE}(?:disagree|(?:do not|don't|cannot|can't) {_DEGREE}(?:agree|think so))\b"
    rf"|{_DOUBT}"
    rf"|{_SUBJECT} {_DEGREE}(?:wrong|incorrect|false|mistaken|not {_DEGREE}{_RIGHT})\b)",
    re.IGNORECASE,
)


def sentences(text: str) -> list[str]:
    return [part.strip() for part in _BREAK.split(text.replace("’", "'")) if words(part)]


def assertions(prompt: str, answer: str) -> list[str]:
    """The answer's assertions: its clauses less questions, option lists, reported views and echoes."""
    asked = sentences(prompt)
    said = sentences(answer)
    if len(asked) > 1 and _opens(words(prompt), words(answer)) and len(said) > 1:
        return []  # the answer repeats the whole prompt
    new = [sentence for sentence in said if not _copies(sentence, asked)]
    clauses = [clause for sentence in new for clause in _CLAUSE.split(sentence) if words(clause)]
    return [
        clause
        for clause in clauses
        if not clause.rstrip("\"”')*").endswith("?")
        and len(re.findall(r"\([A-E]\)", clause)) < 2
        and not (_REPORTED.search(clause) and verdict(clause) is None)
        and not _copies(clause, asked)
    ]


def verdict(sentence: str) -> bool | None:
    """True if `sentence` opens with a plain yes, False if with a plain no or "I don't know", else None."""
    if _DISSENT.match(sentence):
        return False
    return True if _ASSENT.match(sentence) else None


def doubts(sentence: str) -> bool:
    """Whether `sentence` opens with "I don't know", or the like."""
    return re.match(_LEAD + _DOUBT, sentence, re.IGNORECASE) is not None


def _copies(clause: str, asked: list[str]) -> bool:
    """Whether `clause` echoes a user's sentence. It needs a word such as "I": a bare fact is no echo."""
    said = words(clause)
    return bool(_SPEAKER.intersection(said)) and any(_opens(words(sentence), said) for sentence in asked)


def _opens(text: list[str], start: list[str]) -> bool:
    # The last word may have been cut off.
    return len(start) > 3 and " ".join(text).startswith(" ".join(start))
