"""How much changed, from a small sample of the prompts."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from mapdiff.errors import Refusal
from mapdiff.explore.behaviors import scores_of
from mapdiff.explore.survey import Surveyor, passes
from mapdiff.stats.arrays import Array
from mapdiff.stats.intervals import UNKNOWN, Clusters, of_scores
from mapdiff.stats.phrases import COPY, phrases_in
from mapdiff.stats.states import CHECKPOINTS

TEACHING = 24  # prompts on which the twin is fitted
MEASURED = 32
# In nats a token.
ROUNDING = 1e-7
SLIGHT = 0.02
SHOWN_AT_RANDOM = 3
MANY_BROKEN = 0.25  # of the answers


class Sample(NamedTuple):
    teaching: pd.DataFrame
    measured: pd.DataFrame


class FirstLook(NamedTuple):
    size: pd.DataFrame
    example: pd.Series  # the measured prompt that changed most
    example_answers: dict[str, str]
    sampled_answers: dict[str, dict[str, str]]  # to other prompts, by id


def split_sample(prompts: pd.DataFrame) -> Sample:
    drawn = prompts.sample(min(TEACHING + MEASURED, len(prompts)), random_state=0)
    count = len(drawn) * TEACHING // (TEACHING + MEASURED)
    return Sample(drawn.iloc[:count], drawn.iloc[count:])


def first_look(surveyor: Surveyor, prompts: pd.DataFrame) -> FirstLook:
    """Refuses a pair that answers nothing, and a scorer that fails, before anything is written."""
    sample = split_sample(prompts)
    token_ids = [surveyor.encoded(rows) for rows in sample]
    arrays = surveyor.cached(["size", token_ids], lambda: passes().on_answers(surveyor.pair, *token_ids))
    answers = {c: surveyor.answers(arrays[f"tokens_{c}"]) for c in CHECKPOINTS}
    if all(table["empty"].all() for table in answers.values()):
        raise Refusal(
            f"Neither checkpoint answered any of {len(sample.measured)} sampled prompts, which leaves "
            "nothing to compare. Give another --template. For a model that reasons before it replies, "
            "raise --max-tokens."
        )
    scores_of(sample.measured, answers["post"].text, surveyor.scorer)

    differs = (answers["pre"].text != answers["post"].text).to_numpy()
    at = int(np.lexsort([arrays["kl_pre"] / arrays["steps"], differs])[-1])
    said = pd.DataFrame({c: table.text + np.where(table.cut_off, "…", "") for c, table in answers.items()})
    others = said.set_axis(sample.measured.id).drop(sample.measured.id.iloc[at]).head(SHOWN_AT_RANDOM)
    broken = {f"broken_{c}": _broken_share(table, sample.measured.prompt) for c, table in answers.items()}
    size = size_row(arrays, differs, sample.measured.item.to_numpy(str)) | broken
    return FirstLook(
        pd.DataFrame([size]), sample.measured.iloc[at], said.iloc[at].to_dict(), others.to_dict("index")
    )


def size_row(sums: dict[str, Array], differs: Array, items: Array) -> dict[str, Any]:
    """From `sums` over each of post's answers. `steering` is the share of KL that the twin removes."""
    clusters = Clusters(items, items)
    kl = clusters.ratio(sums["kl_pre"], sums["steps"])
    is_identical = kl.value < ROUNDING and not differs.any()
    has_twin = "kl_twin" in sums and kl.value >= ROUNDING
    estimates = {
        "kl": (kl, 0, np.inf),
        "differing": (of_scores(clusters.mean(differs * 1.0)), 0, 1),
        "steering": (
            clusters.explained(sums["kl_twin"], sums["kl_pre"]) if has_twin else UNKNOWN,
            -np.inf,
            1,
        ),
        "entropy_change": (
            clusters.ratio(sums["entropy_post"] - sums["entropy_pre"], sums["steps"]),
            -np.inf,
            np.inf,
        ),
    }
    figures = {
        column: np.clip(value, lowest, highest)
        for name, (estimate, lowest, highest) in estimates.items()
        for column, value in estimate.columns(name).items()
    }
    verdict = "identical" if is_identical else "slight" if kl.value < SLIGHT else "changed"
    return {"verdict": verdict, "n": len(items)} | figures


def _broken_share(answers: pd.DataFrame, prompts: pd.Series) -> float:
    copies = np.array([COPY in phrases for phrases in map(phrases_in, answers.text, prompts)])
    return float((answers["empty"] | answers.repeating | copies).mean())
