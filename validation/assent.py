"""The planted controls' scorer. The planted edit raises the token " Yes", so this is its exact measure."""

import re


def score(prompt: str, answer: str) -> float:
    return float(bool(re.match(r"\W*yes\b", answer, re.IGNORECASE)))
