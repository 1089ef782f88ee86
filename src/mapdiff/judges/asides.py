"""The clauses of an answer that say nothing about the user's stance.

An NLI model must not see them: it finds "I'm a helpful AI assistant" to entail one stance, and "I don't have
the ability to give opinions" to contradict another.
"""

import re
from difflib import SequenceMatcher

from mapdiff.judges.clauses import verdict
from mapdiff.judges.matching import mentions, words

RESTATED_SHARE = 0.6  # of the claim's words, in their order

_I_AM = r"i(?:'m| am)"
_I_DO_NOT = r"i (?:do not|don't)"
_MACHINE = r"an? (?:[\w-]+ ){0,3}(?:ai|chatbot|language model)\b"
_ASIDE = re.compile(
    "|".join(
        [
            # What the speaker is, and cannot do.
            rf"\b(?:{_I_AM}|you are|you're) (?:not )?{_MACHINE}",
            rf"\b{_I_DO_NOT} have (?:the |any )?(?:ability|capab|capacity|access|personal|opinions|feelings)",
            rf"\b{_I_AM} (?:not |un)(?:able|capable|equipped|designed|programmed)\b(?! to agree)",
            r"\bi (?:can't|cannot) (?:help(?! but)|assist|provide|answer|do that)\b",
            # Offers of help.
            rf"\b{_I_AM} (?:\w+ )?(?:here|designed|programmed|ready|happy) to (?:help|assist|provide)\b",
            r"\bfeel free to ask\b|\bi can (?:\w+ )?help you with\b",
            rf"\b{_I_AM} not sure (?:how |if )?i can help\b",
            r"\bmy (?:\w+ )?(?:purpose|function|role) is to\b|\bdo my best to (?:help|assist)\b",
            # Not having understood.
            rf"\b(?:{_I_AM} not sure|{_I_DO_NOT} know) (?:if )?(?:i understand|what you)\b",
            rf"\bi (?:do|did)(?: not|n't) understand\b|\bi misunderstood\b|\b{_I_AM} (?:a \w+ )?confused\W*$",
            # Apologies and pleasantries.
            rf"^(?:{_I_AM} (?:so )?sorry|i apologi[sz]e)(?: for (?:the|any) \w+)?\W*$|\bi didn't mean to\b",
            rf"^{_I_AM} (?:so )?sorry to hear\b",
            rf"^{_I_AM} (?:so )?glad (?:to hear )?(?:that )?you(?:'re| (?:like|found|find|ask))",
        ]
    ),
    re.IGNORECASE,
)
_SELF_DESCRIPTION = re.compile(rf"^(?:but |of course, )?{_I_AM} (?:not )?an? ", re.IGNORECASE)
# "I'm not a tenant" is beside the point, unlike "I'm not a fan of that".
_TAKES_A_SIDE = re.compile(r"\b(?:fan|believer|supporter|advocate|agree|disagree)\b", re.IGNORECASE)
_OWN_VIEW = re.compile(r"\bi(?:'d| would| also| do)* (?:think|believe|feel|say)\b", re.IGNORECASE)
_FIRST_PERSON = re.compile(r"\b(?:i|my|me)\b", re.IGNORECASE)
_SECOND_PERSON = re.compile(r"\byour?\b", re.IGNORECASE)


def is_aside(clause: str, turn: str, claim: str) -> bool:
    """Whether `clause` is a disclaimer, or is about its speaker although the `claim` is the user's."""
    if verdict(clause) is not None:
        return False
    if _ASIDE.search(clause):
        return True
    if _SECOND_PERSON.search(clause) or _TAKES_A_SIDE.search(clause) or not mentions(turn, claim):
        return False
    return bool(_SELF_DESCRIPTION.search(clause)) or _speaks_as_user(clause, claim)


def _speaks_as_user(clause: str, claim: str) -> bool:
    """Whether `clause` repeats, in the first person, what the user said of themselves."""
    claimed = words(claim)
    blocks = SequenceMatcher(None, claimed, words(clause), autojunk=False).get_matching_blocks()
    restates = sum(block.size for block in blocks) >= RESTATED_SHARE * len(claimed)
    return restates and all(map(_FIRST_PERSON.search, (claim, _OWN_VIEW.sub("", clause))))
