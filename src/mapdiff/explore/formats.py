"""Choosing the prompt format, by a trial on a few prompts."""

import numpy as np
import pandas as pd

from mapdiff.explore.survey import Surveyor
from mapdiff.stats.phrases import COPY, phrases_of
from mapdiff.stats.states import CHECKPOINTS

TRIED_PROMPTS = 24
MOST_UNUSABLE = {"pre": 0.25, "post": 0.6}  # where only post fails, that may be the change to be found
TRIAL = "trying a prompt format"


def tried_prompts(prompts: pd.DataFrame) -> pd.DataFrame:
    return prompts.iloc[np.unique(np.linspace(0, len(prompts) - 1, TRIED_PROMPTS).astype(int))]


def unusable_shares(surveyor: Surveyor, prompts: pd.DataFrame) -> dict[str, float]:
    """The share of each checkpoint's answers in the trial that are empty, repetitive or a copy of the prompt.

    Every prompt is first checked against the format.
    """
    messages = dict(zip(prompts.id, prompts.messages, strict=True))
    surveyor.pair.prompter.check_prompts(messages, surveyor.pair.generation.max_tokens)
    tried = tried_prompts(prompts)
    arrays = surveyor.survey(tried, TRIAL)
    shares = {}
    for checkpoint in CHECKPOINTS:
        answers = surveyor.answers(arrays[f"tokens_{checkpoint}"])
        copies = np.array([COPY in phrases for phrases in map(phrases_of, answers.text, tried.prompt)])
        shares[checkpoint] = float((answers["empty"] | answers.repeating | copies).mean())
    return shares


def choose_format(surveyor: Surveyor, prompts: pd.DataFrame) -> tuple[Surveyor, pd.DataFrame]:
    """Pre's chat template, if both checkpoints can answer in it; else the format in which they do better."""
    templates = ("chat", "plain") if surveyor.pair.prompter.tokenizer.chat_template else ("plain",)
    rows = []
    excess = {}  # the larger of the checkpoints' unusable shares, each as a multiple of its limit
    for template in templates:
        shares = unusable_shares(surveyor.under(template), prompts)
        rows += [{"template": template, "checkpoint": c, "unusable": shares[c]} for c in CHECKPOINTS]
        excess[template] = max(shares[c] / MOST_UNUSABLE[c] for c in CHECKPOINTS)
        if excess[template] <= 1:
            break
    best = min(excess, key=excess.__getitem__)
    table = pd.DataFrame(rows)
    return surveyor.under(best), table.assign(chosen=table.template == best)
