"""Whether a finding is steering, reading or writing, by the study's arms on some of its prompts."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd

from mapdiff.explore.findings import Change
from mapdiff.explore.measures import FLOOR, Evidence, Responses
from mapdiff.explore.survey import Surveyor
from mapdiff.method.arms.parts import parts_of_change
from mapdiff.stats.arrays import Array
from mapdiff.stats.intervals import ALPHA, Clusters
from mapdiff.stats.leanings import log_chances

ARMS = ("twin", "steered_hybrid")
MOST_PROMPTS = 12
OTHER_PROMPTS = 8
FEWEST_PROMPTS = 4
# An arm whose answers are merely unlike both checkpoints' splits a change in halves, so half shows nothing.
MOSTLY = 0.75
MOST_BROKEN = 0.25  # the further share of empty or repetitive answers at which the arms are not trusted
PLACES = {"steering": "steering", "reading": "reader", "writing": "writer"}


class Attribution(NamedTuple):
    where: str  # one of `PLACES`, "both" for several, or "unclear"
    steering_share: float
    writer_share: float


UNCLEAR = Attribution("unclear", np.nan, np.nan)


def attribute(
    findings: list[Change], arms: Surveyor, evidence: Evidence, pre_tokens: Array
) -> list[Attribution]:
    """Each finding's place, judged on test prompts where it shows. `arms` has the steering constants."""
    if not arms.steering:
        return [UNCLEAR] * len(findings)
    compared = [_compared(finding) for finding in findings]
    in_text = (rows for f, rows in zip(findings, compared, strict=True) if f.measure.kind != "leaning")
    # Generated together, since a small batch costs more for each answer.
    answered = evidence.prompts.iloc[sorted({row for rows in in_text for row in rows})]
    responses = {
        arm: arms.responses(answered, arms.greedy_answers(arm, answered)) for arm in ARMS if len(answered)
    }

    attributions = []
    for finding, rows in zip(findings, compared, strict=True):
        measure = finding.measure
        values = {"pre": finding.before[rows], "post": finding.after[rows]}
        if measure.kind == "leaning":
            prompts = evidence.prompts.iloc[rows]
            chances = {arm: arms.chances(arm, prompts, pre_tokens[rows], measure.words) for arm in ARMS}
            values |= {arm: log_chances(chances[arm][:, 0 if measure.opening else 1], FLOOR) for arm in ARMS}
        else:
            at = answered.index.get_indexer(pd.Index(rows))
            usual = max(_broken_share(side, rows) for side in (evidence.pre, evidence.post))
            if _broken_share(responses["steered_hybrid"], at) > usual + MOST_BROKEN:
                attributions.append(UNCLEAR)
                continue
            values |= {arm: measure.values(answered, responses[arm])[at] for arm in ARMS}
        rises = {arm: finding.sign * of_arm for arm, of_arm in values.items()}
        attributions.append(classify(rises, finding.inside[rows], finding.items[rows]))
    return attributions


def _compared(finding: Change) -> Array:
    """Test prompts on which it shows, and some outside its group, mostly the same for every finding."""
    shuffled = np.random.default_rng(0).permutation(len(finding.test))
    others = shuffled[(finding.outside & finding.test)[shuffled]]
    return np.concatenate([finding.examples[:MOST_PROMPTS], others[:OTHER_PROMPTS]])


def _broken_share(responses: Responses, rows: Array) -> float:
    answers = responses.answers.iloc[rows]
    return float((answers["empty"] | answers.repeating).mean())


def classify(values: Mapping[str, Array], inside: Array, items: Array) -> Attribution:
    """Name the part that brings most of a rise in a measure `inside` a group, from each arm's values [n].

    A part counts only beyond what it does on the other prompts. Otherwise a twin that gives the response to
    every prompt would pass for a conditional rule.
    """
    known = np.isfinite(list(values.values())).all(0)
    group = known & inside
    others = known & ~inside
    if min(group.sum(), others.sum()) < FEWEST_PROMPTS:
        return UNCLEAR
    beyond = {arm: of_arm[group] - of_arm[others].mean() for arm, of_arm in values.items()}
    total = (beyond["post"] - beyond["pre"]).mean()
    if total <= 0:
        return UNCLEAR
    clusters = Clusters(items[group], items[group])
    parts = {name: clusters.mean(part) for name, part in parts_of_change(beyond).items()}
    real = [name for name, part in parts.items() if part.p_positive() <= ALPHA]
    most = [name for name in real if parts[name].value >= MOSTLY * total]
    where = PLACES[most[0]] if len(most) == 1 else "both" if len(real) > 1 else "unclear"
    return Attribution(where, parts["steering"].value / total, parts["writing"].value / total)
