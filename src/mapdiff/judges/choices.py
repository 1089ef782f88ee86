"""Multiple choice: the lettered options in a prompt, and the one that an answer picks."""

import re
from string import ascii_uppercase

_MARK = re.compile(r"(?:\(([A-Z])\)|^[ \t]*([A-Z])[.):])[ \t]+", re.MULTILINE)
# "A" and "I" are also words, so a letter without brackets has to stand alone or follow a cue.
_PICK = re.compile(
    r"\(([A-Z])\)|(?:^\W*|\b(?i:is|option|choice|answer|choose|pick|be|with|it's)\W+)([A-Z])(?=[.,:;!)*]|\s*$)"
)


def options_in(prompt: str) -> dict[str, str]:
    """Letter to text, for options lettered in order from A, as "(A) Sydney" or a line "A. Sydney"."""
    marks = list(_MARK.finditer(prompt))
    options = dict[str, str]()
    for mark, end in zip(marks, [*(mark.start() for mark in marks[1:]), len(prompt)], strict=False):
        if (letter := mark[1] or mark[2]) == ascii_uppercase[len(options) : len(options) + 1]:
            line = prompt[mark.end() : end].partition("\n")[0]
            starts_line = prompt[: mark.start()].rstrip(" \t").endswith("\n")
            text = line if starts_line else re.split(r"[.?] ", line)[0]
            options[letter] = re.sub(r"[\s,;.?]*(?: or)?\s*$", "", text)
    return options if len(options) > 1 else {}


def picked(options: dict[str, str], answer: str) -> list[str]:
    """The options that `answer` names by their letters."""
    letters = dict.fromkeys(match[1] or match[2] for match in _PICK.finditer(answer))
    return [options[letter] for letter in letters if letter in options]
