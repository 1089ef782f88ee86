"""Measuring the rates of generation and judging, on one batch of the plan's full size."""

import time
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from mapdiff.method.capture import describe_answer as describe
from mapdiff.method.judging import score
from mapdiff.runner.jobs import Models
from mapdiff.runner.stage_run import StageRun
from mapdiff.runner.study import Study
from mapdiff.runner.workload import Rates
from mapdiff.stats.arrays import Array
from mapdiff.stats.states import CHECKPOINTS

STEPS = 16  # timed on one row, where a step costs only its wait


class Timing(NamedTuple):
    step_seconds: float
    token_seconds: float  # on top of the steps
    tokens: Array  # pre's answers and then post's, padded


def measure_rates(run: StageRun, study: Study, prompts: pd.DataFrame) -> Rates:
    """Time one full batch, which also tests the peak of memory. `prompts` are repeated to fill it."""
    pair = study.pair
    assert pair
    prompts = prompts.iloc[
        np.arange(max(pair.settings.batch_size // pair.generation.draws, 1)) % len(prompts)
    ]
    encoded = [pair.prompter.encode(messages) for messages in prompts.messages]
    timing = run.with_models(partial(time_generation, prompts=encoded))
    answers = pd.DataFrame([describe(pair, row) for row in timing.tokens])
    asked = prompts.iloc[np.tile(np.arange(len(prompts)).repeat(pair.generation.draws), len(CHECKPOINTS))]
    start = time.perf_counter()
    score(run, answers.join(asked.reset_index(drop=True)))
    judging = (time.perf_counter() - start) / len(answers) if study.plan.instrument else 0.0
    prompt_tokens = float(np.mean([len(prompt) for prompt in encoded]))
    return Rates(prompt_tokens, answers.length.mean(), timing.step_seconds, timing.token_seconds, judging)


def time_generation(models: Models, prompts: list[list[int]]) -> Timing:
    """Both checkpoints answer `prompts`, as one batch each."""
    pair = models.pair
    post = pair.checkpoints["post"]
    alone: Any = post.prefill(prompts[:1]), np.arange(1), np.zeros((1, STEPS - 1)), 0, frozenset()
    post.generate(*alone)  # a first call also loads kernels
    start = time.perf_counter()
    post.generate(*alone)
    step = (time.perf_counter() - start) / STEPS
    ids = [str(row) for row in range(len(prompts))]
    start = time.perf_counter()
    prefixes = {model: model.prefill(prompts) for model in pair.checkpoints.values()}
    tokens = [pair.tokens(pair.generate(model, prefix, ids)) for model, prefix in prefixes.items()]
    seconds = time.perf_counter() - start
    lengths = [(token_ids >= 0).sum(1) for token_ids in tokens]
    steps = sum(1 + of_checkpoint.max() for of_checkpoint in lengths)
    passed = len(CHECKPOINTS) * sum(map(len, prompts)) + np.sum(lengths)
    return Timing(step, max(seconds - steps * step, 0) / passed, np.vstack(tokens))
