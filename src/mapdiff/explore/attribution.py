"""Whether a finding comes from the reader or the writer, by running both hybrids on some of its prompts."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from mapdiff.explore.findings import Change
from mapdiff.explore.measures import FLOOR, Measure
from mapdiff.explore.survey import Surveyor
from mapdiff.stats.arrays import Array
from mapdiff.stats.intervals import ALPHA, Clusters
from mapdiff.stats.leanings import log_chances
from mapdiff.stats.phrases import phrases_of

MOST_PROMPTS = 12
FEWEST_PROMPTS = 4
LEAST_SHARE = 0.25  # of the change, for a part to be named
MOST_BROKEN = 0.25  # the further share of empty or repetitive answers at which the hybrids are not trusted


class Hybrids(NamedTuple):
    """A value for each row under the two hybrids, named reader first."""

    pre_post: Array
    post_pre: Array

    def effects(self, pre: Array, post: Array) -> dict[str, Array]:
        """`writer` is post's writer minus pre's, averaged over the readers. `reader` is the rest."""
        writer = (self.pre_post - pre + post - self.post_pre) / 2
        return {"writer": writer, "reader": post - pre - writer}


class Attribution(NamedTuple):
    where: str  # "reader", "writer", "both" or "unclear"
    writer_share: float


UNCLEAR = Attribution("unclear", np.nan)


def attribute(
    finding: Change,
    surveyor: Surveyor,
    prompts: pd.DataFrame,
    answers: dict[str, pd.DataFrame],
    pre_tokens: Array,
) -> Attribution:
    """Where a finding comes from, judged on test prompts where it shows."""
    rows = finding.examples[:MOST_PROMPTS]
    examples = prompts.iloc[rows]
    measure = finding.measure
    if measure.kind == "leaning":
        place = 0 if measure.opening else 1
        chances = surveyor.hybrid_chances(examples, pre_tokens[rows], measure.words)
        under_hybrids = [log_chances(stored[:, place], FLOOR) for stored in chances]
    else:
        hybrid_answers = surveyor.hybrid_answers(examples)
        usually_broken = max(_broken_share(table.iloc[rows]) for table in answers.values())
        if max(map(_broken_share, hybrid_answers)) > usually_broken + MOST_BROKEN:
            return UNCLEAR
        limit = surveyor.pair.generation.max_tokens
        under_hybrids = [_measured(measure, table, examples.prompt, limit) for table in hybrid_answers]
    measured = (finding.before[rows], finding.after[rows], *under_hybrids)
    pre, post, pre_post, post_pre = (finding.sign * values for values in measured)
    return classify(pre, post, Hybrids(pre_post, post_pre), finding.items[rows])


def _measured(measure: Measure, answers: pd.DataFrame, prompts: pd.Series, limit: int) -> Array:
    if measure.kind == "length":
        return answers.tokens.to_numpy() / limit
    return np.array([measure.phrase in phrases for phrases in map(phrases_of, answers.text, prompts)], float)


def _broken_share(answers: pd.DataFrame) -> float:
    return float((answers["empty"] | answers.repeating).mean())


def classify(pre: Array, post: Array, hybrids: Hybrids, items: Array) -> Attribution:
    """Name the parts that bring a rise in a measure [n], from its values under the four models."""
    if len(pre) < FEWEST_PROMPTS:
        return UNCLEAR
    effects = hybrids.effects(pre, post)
    total = (post - pre).mean()
    clusters = Clusters(items, items)
    parts = []
    for part in ("reader", "writer"):
        effect = clusters.mean(effects[part])
        if effect.value >= LEAST_SHARE * total and effect.p_positive() <= ALPHA:
            parts.append(part)
    where = "both" if len(parts) == 2 else parts[0] if parts else "unclear"
    return Attribution(where, effects["writer"].mean() / total)
