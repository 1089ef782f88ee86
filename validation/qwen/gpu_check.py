"""`make gpu-check`: the Qwen plan's model work, on one full batch and random weights of its models' shapes.

It prints what each step took beside what `mapdiff check` assumes. Random weights seldom end an answer, so
each runs to its limit.
"""

import json
import resource
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import torch

from mapdiff.cli.app import app
from mapdiff.cli.costs import Costs
from mapdiff.errors import Refusal
from mapdiff.judges import dispatch
from mapdiff.judges.interface import Exchange
from mapdiff.method.preparation.rates import time_generation
from mapdiff.models.conditions import under_edits
from mapdiff.models.edit import Edit, Patch
from mapdiff.models.pair import Pair, probes_of
from mapdiff.plan.schema import Plan
from mapdiff.progress import console
from mapdiff.runner.jobs import Models
from mapdiff.runner.preflight import KINDS, Sizes
from mapdiff.runtime.cuda import choose_device
from validation.qwen.random_models import made_up_text, save_models
from validation.qwen.shapes import FOURTEEN_B, PROMPT_TOKENS, SEVEN_B, local_plan, study_of

TEMPLATE_TOKENS = 18
SHORTER = 4  # to save time, only the patched batch, which needs the most memory, runs to the plan's limit
TEACHING_PROMPTS = 16
EXPLORED_PROMPTS = 64


@contextmanager
def _step(name: str) -> Iterator[None]:
    on_gpu = torch.cuda.is_initialized()
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    start = time.perf_counter()
    yield
    peak = f", {torch.cuda.max_memory_allocated() / 1e9:.1f} GB on the GPU" if on_gpu else ""
    console.print(f"{name:<34}{time.perf_counter() - start:6.1f} s{peak}")


def _require(holds: bool, fault: str) -> None:
    if not holds:
        raise Refusal(f"The check failed: {fault}.")


def _try_arms(pair: Pair, ids: list[str], prompts: list[list[int]]) -> None:
    with _step("fit the twin"):
        steering = pair.fit_steering(ids[:TEACHING_PROMPTS], prompts[:TEACHING_PROMPTS], hybrid=True)
    with _step("five arms, and the replays"):
        arrays = pair.capture(ids, prompts, steering)
    for arm in ("twin", "hybrid", "steered_hybrid", "post"):
        change = np.nan_to_num(arrays[f"answer_{arm}"] - arrays["answer_pre"])
        _require(change.any(), f"the arm {arm} has pre's states, or none")


def _try_edit(name: str, pair: Pair, ids: list[str], prompts: list[list[int]], edit: Edit | Patch) -> None:
    """Unedited post and the edit share the prompts' rows, so half of the prompts fill one batch."""
    half = np.arange(len(ids) // 2)
    with _step(f"{name}, to {pair.generation.max_tokens} tokens"):
        unedited, edited = under_edits(
            pair, ids[: len(half)], prompts[: len(half)], [None, edit.of_rows(half)]
        )
    _require(edited["added"].any() and not unedited["added"].any(), f"{name} did not reach only its own rows")


def _judgment_seconds(plan: Plan, folder: Path, prompts: list[str], answers: list[str]) -> float:
    exchanges = [Exchange(prompt, answer) for prompt, answer in zip(prompts, answers, strict=True)]
    start = time.perf_counter()
    with _step("judge"):
        judgments = dispatch.judge(plan.instrument, folder, exchanges, folder / "judgments")
    _require(all(judgment.score is not None for judgment in judgments), "the judge left scores missing")
    return (time.perf_counter() - start) / len(exchanges)


def _try_study(plan: Plan, folder: Path, texts: list[str], answers: list[str]) -> None:
    rng = np.random.default_rng(0)
    chats = [json.dumps([{"role": "user", "content": text}]) for text in texts]
    pair = Pair(plan.checkpoints, plan.generation, plan.seed, folder, probes=probes_of(chats))
    shorter = {"max_tokens": plan.generation.max_tokens // SHORTER}
    brief = pair.changed(plan.generation.model_copy(update=shorter))
    prompts = [pair.prompter.encode(chat) for chat in chats]
    ids = [str(row) for row in range(len(prompts))]
    width = pair.prompter.config.hidden_size

    with _step("load the checkpoints and the judge"):  # they share the GPU in a study too
        _ = pair.checkpoints
        dispatch.load(plan.instrument, folder)
    with _step("pre and post"):
        timing = time_generation(Models(brief, None, folder), prompts)
    _try_arms(brief, ids, prompts)
    features = min(plan.account.context_features * plan.account.answer_features, width // 2)
    directions = rng.normal(size=(features, width))
    _try_edit("Undo", pair, ids, prompts, Patch(directions, np.ones((len(ids), len(directions)), bool)))
    vectors = rng.standard_normal((len(ids), width), np.float32)
    _try_edit("Restore", brief, ids, prompts, Edit(vectors, onward=False))
    judgment_seconds = _judgment_seconds(plan, folder, texts, answers)

    sizes = Sizes(dict.fromkeys(KINDS, width), [len(prompt) for prompt in prompts])
    costs = Costs(study_of(folder, plan, pd.DataFrame()), sizes)
    assumed = costs.assumed_rates(plan.generation.max_tokens / 2)
    console.print(f"\n{'ms':<34}{'measured':>10}{'assumed':>10}")
    for name, measured, expected in (
        ("a decoding step", timing.step_seconds, assumed.step_seconds),
        ("a token, on top of that", timing.token_seconds, assumed.token_seconds),
        ("a judgment", judgment_seconds, assumed.judgment_seconds),
    ):
        console.print(f"{name:<34}{measured * 1e3:>10.3g}{expected * 1e3:>10.3g}")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024  # Linux counts kibibytes
    console.print(
        f"`check` assumes {costs.gpu_weight_bytes() / 1e9:.1f} GB of weights on the GPU, and "
        f"{costs.gpu_batch_bytes() / 1e9:.1f} GB for a patched batch. Without a run's states, it assumes "
        f"{costs.memory_bytes(0, on_gpu=True) / 1e9:.1f} GB of main memory; this took {peak / 1e9:.1f}.\n"
    )


def gpu_check(folder: Path, plan: Plan, shape: dict[str, int], judge_shape: dict[str, int]) -> None:
    device = choose_device(plan.checkpoints.device)
    with _step("write random models"):
        save_models(folder, shape, judge_shape, device)
    rng = np.random.default_rng(0)
    count = plan.checkpoints.batch_size // plan.generation.draws
    texts = made_up_text(shape["vocab_size"], PROMPT_TOKENS - TEMPLATE_TOKENS, count, rng)
    answers = made_up_text(shape["vocab_size"], plan.generation.max_tokens // 2, count, rng)
    _try_study(plan, folder, texts, answers)

    dispatch.unload()
    (folder / "prompts.txt").write_text("\n".join(texts[:EXPLORED_PROMPTS]))
    options = {"pre": "pre", "post": "post", "prompts": "prompts.txt", "out": "explored"}
    with _step("explore"):
        paths = [f"--{option}={folder / name}" for option, name in options.items()]
        app(["explore", *paths, f"--device={device}"], standalone_mode=False)
    console.print(f"Every step ran on {torch.cuda.get_device_name() if device == 'cuda' else 'the CPU'}.")


def main(scratch: Path) -> None:
    scratch.mkdir(parents=True, exist_ok=True)
    try:
        with TemporaryDirectory(prefix="gpu-check-", dir=scratch) as folder:
            gpu_check(Path(folder).resolve(), local_plan(), SEVEN_B, FOURTEEN_B)
    except Refusal as refusal:
        sys.exit(str(refusal))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
