"""The steered twin: pre plus constants after each attention and each block, for three kinds of position.

It is the simplest account of a finetune, a steering vector, run as a model. `models/twin.py` has the fit.
"""

from functools import partial

import numpy as np
import pandas as pd

from mapdiff.method.splits import teaching_prompts
from mapdiff.models.pair import Fit
from mapdiff.record.column_types import finite, table, text
from mapdiff.record.schemas import register
from mapdiff.runner.jobs import Models
from mapdiff.runner.stage_run import StageRun
from mapdiff.stats.arrays import Array

STEERING = "frozen/steering.safetensors"
STEERING_FIT = "tables/steering_fit.csv"
STEERED = ("twin", "steered_hybrid")
register({STEERING_FIT: table("arm", text("arm", *STEERED), finite(" ".join(Fit._fields)))})

MOST_TOKENS = 2**16  # of prompts and answers, whose states and KV caches the fit holds at once


def twin(run: StageRun) -> None:
    """Fit the constants of the twin, and of the steered hybrid if the plan has hybrids."""
    pair = run.pair()
    if not (pair and run.plan.twin.enabled):
        run.write_arrays(STEERING, {})
        run.write_table(STEERING_FIT, pd.DataFrame())
        return
    prompts = teaching_prompts(run, run.plan.twin.prompts)
    token_ids = [pair.prompter.encode(messages) for messages in prompts.messages]
    tokens_so_far = np.cumsum([len(prompt) + pair.generation.max_tokens for prompt in token_ids])
    count = max(int((tokens_so_far <= MOST_TOKENS).sum()), 1)
    job = partial(
        _fit, ids=prompts.id.tolist()[:count], prompts=token_ids[:count], hybrid=run.plan.swap.enabled
    )
    fitted = run.with_models(job)
    arms = [arm for arm in STEERED if arm in fitted]
    run.write_arrays(STEERING, {arm: fitted[arm] for arm in arms})
    fits = pd.DataFrame([fitted[f"fit_{arm}"] for arm in arms], columns=Fit._fields)
    run.write_table(STEERING_FIT, fits.assign(arm=arms))


def _fit(models: Models, ids: list[str], prompts: list[list[int]], hybrid: bool) -> dict[str, Array]:
    return models.pair.fit_steering(ids, prompts, hybrid)
