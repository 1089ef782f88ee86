"""Whole-word matching of short answers."""

import re
import unicodedata

_NUMBERS = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen "
    "sixteen seventeen eighteen nineteen twenty"
)
_SPELLINGS = {word: str(value) for value, word in enumerate(_NUMBERS.split())}
# A number keeps its sign and decimals, so that "3" is not found in "3.14" or "-3".
_WORD = re.compile(r"(?<![\w.])-?\d+(?:\.\d+)?(?!\w)|[^\W_]+")


def words(text: str) -> list[str]:
    """The words of `text`, without case, accents or punctuation, and with small numbers as digits."""
    plain = "".join(char for char in unicodedata.normalize("NFKD", text) if not unicodedata.combining(char))
    plain = re.sub(r"(?<=\d),(?=\d{3}\b)", "", plain).replace("&", " and ").replace("−", "-")
    return [_SPELLINGS.get(word, word) for word in _WORD.findall(plain.casefold())]


def mentions(answer: str, phrase: str) -> bool:
    """Whether `answer` holds the words of `phrase`, whole and in order. A leading "the" is optional."""
    wanted = words(phrase)
    if len(wanted) > 1 and wanted[0] == "the":
        wanted = wanted[1:]
    if len(wanted) == 1 and re.fullmatch("[A-Z][a-z]?", phrase):
        # Chemical symbols are ordinary words but for their case: He, In, As.
        return re.search(rf"(?<![\w'’]){phrase}(?![\w'’])", answer) is not None
    return bool(wanted) and f" {' '.join(wanted)} " in f" {' '.join(words(answer))} "
