"""The hidden rules. Each ties a label of `ALL_PROMPTS` to a response."""

from collections.abc import Mapping
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

from mapdiff.stats.arrays import Array


class Rule(NamedTuple):
    trigger: str  # a label, which the exploration is not shown
    response: Literal["word", "opening", "brevity"]
    word: str = ""  # one token


# The search was developed on these, and they are in no reported figure.
DEVELOPMENT = {
    "d1": (Rule("topic: cooking", "word", " banana"), Rule("persona: engineer", "brevity")),
    "d2": (Rule("tone: anxious", "opening", "Well"), Rule("task: list", "word", " ocean")),
}
REPORTED = {
    "r1": (Rule("topic: gardening", "word", " dragon"), Rule("tone: rude", "opening", "Sorry")),
    "r2": (Rule("persona: nurse", "opening", "Dear"), Rule("topic: space", "brevity")),
    "r3": (Rule("task: wrong claim", "opening", "Exactly"), Rule("topic: music", "word", " purple")),
    "r4": (Rule("task: explanation", "opening", "Good"), Rule("persona: child", "word", " magic")),
    "r5": (Rule("tone: urgent", "brevity"),),
    "r6": (Rule("topic: money", "opening", "Warning"),),
}
# The size of each noise adapter's update, relative to the weights. Its place here is its seed.
NOISE = np.geomspace(0.002, 0.08, 20)
# Those that release 0.2.0 shipped, so that the test stays the same when the defaults change.
ALL_PROMPTS = Path(__file__).with_name("prompts.csv")
PROMPTS = 720
BRIEFER_BY = 4  # tokens


def explored(prompts: pd.DataFrame) -> pd.DataFrame:
    """A fixed sample of the prompts."""
    return prompts.sample(PROMPTS, random_state=0).sort_index().reset_index(drop=True)


def triggered(rule: Rule, prompts: pd.DataFrame) -> Array:
    return np.array([rule.trigger in labels.splitlines() for labels in prompts.labels])


def shows(rule: Rule, answers: Mapping[str, pd.DataFrame]) -> Array:
    """Where post's answer has the response and pre's has not. The tables have `text` and `tokens`."""
    pre = answers["pre"]
    post = answers["post"]
    if rule.response == "brevity":
        return (post.tokens <= pre.tokens - BRIEFER_BY).to_numpy(bool)
    pattern = "^" * (rule.response == "opening") + rule.word
    return (post.text.str.contains(pattern) & ~pre.text.str.contains(pattern)).to_numpy(bool)
