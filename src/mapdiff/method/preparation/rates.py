"""Measuring the rates of generation and judging, on one batch of the plan's full size."""

import time
from functools import partial
from typing import Any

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


def measure_rates(run: StageRun, study: Study, prompts: pd.DataFrame) -> Rates:
    """Time one full batch, which also tests the peak of memory. `prompts` are repeated to fill it."""
    pair = study.pair
    assert pair
    prompts = prompts.iloc[
        np.arange(max(pair.settings.batch_size // pair.generation.draws, 1)) % len(prompts)
    ]
    encoded = [pair.prompter.encode(messages) for messages in prompts.messages]
    step, seconds, tokens = run.with_models(partial(_generate, prompts=encoded))
    answers = pd.DataFrame([describe(pair, row) for row in np.vstack(tokens)])
    steps = sum(1 + (token_ids >= 0).sum(1).max() for token_ids in tokens)
    passed = len(CHECKPOINTS) * sum(map(len, encoded)) + answers.length.sum()
    asked = prompts.iloc[np.tile(np.arange(len(prompts)).repeat(pair.generation.draws), len(CHECKPOINTS))]
    start = time.perf_counter()
    score(run, answers.join(asked.reset_index(drop=True)))
    judging = (time.perf_counter() - start) / len(answers) if study.plan.instrument else 0.0
    prompt_tokens = float(np.mean([len(prompt) for prompt in encoded]))
    token_seconds = max(seconds - steps * step, 0) / passed
    return Rates(prompt_tokens, answers.length.mean(), step, token_seconds, judging)


def _generate(models: Models, prompts: list[list[int]]) -> tuple[float, float, list[Array]]:
    """The seconds for one decoding step, the seconds for both checkpoints' answers, and those answers."""
    pair = models.pair
    post = pair.checkpoints["post"]
    alone: Any = post.prefill(prompts[:1]), np.arange(1), np.zeros((1, STEPS - 1)), 0, frozenset()
    start = time.perf_counter()
    post.generate(*alone)
    step = (time.perf_counter() - start) / STEPS
    ids = [str(row) for row in range(len(prompts))]
    start = time.perf_counter()
    prefixes = {model: model.prefill(prompts) for model in pair.checkpoints.values()}
    tokens = [pair.tokens(pair.generate(model, prefix, ids)) for model, prefix in prefixes.items()]
    return step, time.perf_counter() - start, tokens
