"""Whether a finding comes from the reader or the writer, by running both hybrids on some of its prompts."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy import stats

from mapdiff.exploration.capture import Surveyor
from mapdiff.exploration.findings import Change
from mapdiff.exploration.measures import FLOOR, phrases_of
from mapdiff.maths.arrays import Array
from mapdiff.maths.intervals import ALPHA
from mapdiff.maths.leanings import log_chances
from mapdiff.maths.swap import Hybrids
from mapdiff.models.pair import unpadded
from mapdiff.models.pooling import repeats
from mapdiff.progress import track

PROMPTS, FEWEST_PROMPTS = 12, 4
LEAST_SHARE = 0.25  # of the change, for a part to be named
MOST_BROKEN = 0.25  # the further share of empty or repetitive answers at which the hybrids are not trusted


def attribute(
    findings: Sequence[Change], surveyor: Surveyor, prompts: pd.DataFrame, arrays: dict[str, Array]
) -> list[tuple[str, float]]:
    """Each finding's class and the writer's share of it, on test prompts where it shows."""
    return [_attribute(f, surveyor, prompts, arrays) for f in track(findings, "swapping readers and writers")]


def _attribute(
    finding: Change, surveyor: Surveyor, prompts: pd.DataFrame, arrays: dict[str, Array]
) -> tuple[str, float]:
    rows, measure = finding.examples[:PROMPTS], finding.measure
    own = prompts.iloc[rows]
    if measure.kind == "leaning":
        chances = surveyor.hybrid_chances(own, arrays["tokens_pre"][rows], measure.words)
        values = [log_chances(each[:, int(not measure.opening)], FLOOR) for each in chances]
    else:
        tokens = surveyor.hybrid_answers(own)
        usual = max(_broken(arrays[f"tokens_{c}"][rows]) for c in ("pre", "post"))
        if max(map(_broken, tokens)) > usual + MOST_BROKEN:
            return "unclear", np.nan
        values = [_measured(finding, surveyor, own.prompt, each) for each in tokens]
    return classify(*(finding.sign * v for v in (finding.before[rows], finding.after[rows], *values)))


def _measured(finding: Change, surveyor: Surveyor, prompts: pd.Series, tokens: Array) -> Array:
    if finding.measure.kind == "length":
        return np.array([len(unpadded(answer)) / len(answer) for answer in tokens])
    texts = (surveyor.pair.prompter.text(unpadded(answer)) for answer in tokens)
    return np.array([finding.measure.phrase in own for own in map(phrases_of, texts, prompts)], float)


def _broken(tokens: Array) -> float:
    return float(np.mean([not answer or repeats(answer) for answer in map(unpadded, tokens)]))


def classify(pre: Array, post: Array, pre_post: Array, post_pre: Array) -> tuple[str, float]:
    """From a measure [n] that rises, under each checkpoint and each hybrid, named reader first."""
    if len(pre) < FEWEST_PROMPTS:
        return "unclear", np.nan
    effects, total = Hybrids(pre_post, post_pre).effects(pre, post), (post - pre).mean()
    margin = stats.t.isf(ALPHA, len(pre) - 1) / np.sqrt(len(pre))
    parts = [
        part
        for part in ("reader", "writer")
        if effects[part].mean() >= max(LEAST_SHARE * total, margin * effects[part].std(ddof=1))
    ]
    return "both" if len(parts) == 2 else next(iter(parts), "unclear"), effects["writer"].mean() / total
